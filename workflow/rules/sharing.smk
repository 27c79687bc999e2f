# What may follow once a dataset is published.


def upload_dataset(name):
    from pipeline.graph.upload import upload

    PREPAD.attempt(lambda: upload(RESULTS / name, f"{UPLOAD.rstrip('/')}/{name}"))


def write_report(name, path):
    from pipeline.inspection.report import report_page
    from pipeline.loading.folders import open_folder

    Path(path).write_text(report_page(open_folder(RESULTS / name)), encoding="utf-8")


def reports():
    """`snakemake --report` runs no jobs, so the pages that it takes in are written here."""
    if not any(argument.split("=")[0] == "--report" for argument in sys.argv):
        return []
    for name in DATASETS:
        if PREPAD.is_planned(name) and not PREPAD.build.pending[name]:
            write_report(name, dataset(name, "report.html"))
    return [dataset(name, "report.html") for name in DATASETS]


rule upload:
    """Copy the published dataset to the config's `upload` address."""
    input:
        artifact("published"),
    output:
        touch(artifact("published", UPLOADED)),
    localrule: True
    message:
        "{wildcards.dataset}: upload"
    run:
        upload_dataset(wildcards.dataset)


rule report_page:
    """The page of `prepad report`, for `snakemake --report`."""
    input:
        artifact("published"),
    output:
        report(artifact("published", "report.html"), category="Datasets", labels={"dataset": "{dataset}"}),
    localrule: True
    message:
        "{wildcards.dataset}: report"
    run:
        write_report(wildcards.dataset, output[0])
