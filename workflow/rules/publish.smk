# Publish: only this step changes what a loader sees.


rule publish:
    """Replace the dataset's manifest."""
    input:
        needs=needs_of("published"),
        recipe=ask("published", "recipe"),
    output:
        receipt_of("published"),
    log:
        log_of("published"),
    localrule: True
    threads: 1
    resources:
        mem_mb=ask("published", "mem_mb"),
        runtime=ask("published", "runtime_minutes"),
    params:
        job=job_of("published"),
    message:
        "{params.job}"
    run:
        run_job(params.job, threads, log)


rule upload:
    """Copy the published dataset to the config's `upload` address."""
    input:
        receipt_of("published"),
    output:
        touch(receipt_of("published").replace(RECEIPT, UPLOADED)),
    log:
        log_of("upload"),
    localrule: True
    threads: 1
    resources:
        mem_mb=500,
        runtime=600,
    params:
        command=upload_command,
    message:
        "{wildcards.dataset}: upload"
    run:
        shell("{params.command:q} | tee {log:q}")


rule report_page:
    """The page of `prepad report`, for `snakemake --report`."""
    input:
        receipt_of("published"),
    output:
        report(receipt_of("published").replace(RECEIPT, REPORT), category="Datasets", labels={"dataset": "{dataset}"}),
    log:
        log_of("report"),
    localrule: True
    threads: 1
    resources:
        mem_mb=1000,
        runtime=30,
    params:
        command=report_command,
    message:
        "{wildcards.dataset}: report"
    run:
        shell("{params.command:q} > {log:q}")
