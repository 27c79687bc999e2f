from snakemake.utils import min_version

min_version("9.27")


include: "workflow/rules/common.smk"


rule all:
    message:
        "All datasets are built."
    default_target: True
    input:
        [dataset(name) for name in SCHEDULE.recipes],
        uploads(),
    localrule: True


include: "workflow/rules/load.smk"
include: "workflow/rules/process.smk"
include: "workflow/rules/publish.smk"


onstart:
    start()


onsuccess:
    succeed()


onerror:
    fail()
