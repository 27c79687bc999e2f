"""What prepad assumes of Snakemake's internals. After a failure here, mend pipeline/graph/snakemake_adapter.py."""

import json

from pipeline.graph.snakemake_adapter import positional_arguments

SNAKEFILE = """
import json
from pipeline.graph.snakemake_adapter import *
hide_tracebacks_of_failed_jobs()
print("seen", json.dumps(invocation_of(workflow)._asdict()))
onstart:
    assert workflow.scheduler.job_rate_limiter is not None, "the rate limiter has moved"
    assert runs_jobs_here(workflow) is True
    lift_rate_limit(workflow)
rule fail:
    run:
        print("limiter", workflow.scheduler.job_rate_limiter, flush=True)
        raise JobFailed
"""


def run(project, *arguments, **options):
    project.write("Snakefile", SNAKEFILE)
    output = project.snakemake("-s", "Snakefile", "--force-use-threads", *arguments, **options)
    return json.loads(output.split("seen ")[1].splitlines()[0]), output


def test_the_invocation_can_be_read(project):
    seen, _ = run(project, "-n", "--config", "results=a", "--configfile", project.write("c.yaml", "b: 2"), cores=3)
    flags = {"is_module": False, "is_dry": True, "is_main": True}
    assert seen == flags | {"cores": 3, "config_files": ["c.yaml"], "overrides": {"results": "a"}}


def test_the_rate_limit_can_be_lifted_and_a_failed_job_has_no_traceback(project):
    _, output = run(project, succeeds=False)
    assert "limiter None" in output and "Error in rule fail" in output and "JobFailed" not in output


def test_an_option_s_value_is_told_from_a_positional_argument():
    arguments = ["--workflow-profile", "a.yaml", "-n", "b.yaml", "--cores", "2", "c.yaml"]
    assert positional_arguments(arguments) == ["b.yaml", "c.yaml"]
