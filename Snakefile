from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"


rule all:
    default_target: True
    input:
        [dataset(name) for name in SCHEDULE.recipes],
        uploads(),
        reports(),
    localrule: True
    message:
        "All datasets are built."


include: "workflow/rules/load.smk"
include: "workflow/rules/process.smk"
include: "workflow/rules/publish.smk"


onstart:
    start()


onsuccess:
    succeed()


onerror:
    fail()
