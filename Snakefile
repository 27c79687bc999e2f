from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"
include: "workflow/rules/stages.smk"
include: "workflow/rules/sharing.smk"


rule all:
    default_target: True
    input:
        [dataset(name, UPLOADED if UPLOAD else RECEIPT) for name in DATASETS],
        reports(),
    localrule: True
    message:
        "All datasets are built."


onstart:
    PREPAD.start()


onsuccess:
    PREPAD.end(succeeded=True)


onerror:
    PREPAD.end(succeeded=False)
