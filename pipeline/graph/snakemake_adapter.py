"""Everything that touches Snakemake's internals. tests/graph/test_snakemake_adapter.py fails if they move."""

import logging
import os
from typing import Any, NamedTuple


class JobFailed(Exception):
    """Fails a job whose message is in its log already."""


class Invocation(NamedTuple):
    """How Snakemake was started."""

    is_module: bool  # of another workflow
    is_dry: bool
    is_main: bool  # not the process of one job on a cluster
    cores: int
    config_files: list[str]
    overrides: dict[str, Any]  # from --config


def invocation_of(workflow: Any) -> Invocation:
    return Invocation(
        is_module=not workflow.modifier.is_main_snakefile(),
        is_dry=workflow.output_settings.dryrun,
        is_main=workflow.is_main_process,
        cores=workflow.resource_settings.cores or os.cpu_count() or 1,
        config_files=list(map(os.path.relpath, workflow.config_settings.configfiles)),
        overrides=dict(workflow.config_settings.config),
    )


def runs_jobs_here(workflow: Any) -> bool:
    """Or on a cluster. Snakemake knows that only once it has read the Snakefile."""
    return bool(workflow.local_exec)


def lift_rate_limit(workflow: Any) -> None:
    """The limiter's timer would hold up the exit by a second, and no setting turns it off."""
    workflow.scheduler.job_rate_limiter = None


def hide_tracebacks_of_failed_jobs() -> None:
    """Snakemake prints one for any exception that leaves a rule."""
    logging.getLogger("snakemake.logging").addFilter(lambda record: JobFailed.__name__ not in str(record.msg))


def positional_arguments(arguments: list[str]) -> list[str]:
    """Those of a command line that are not the value of one of Snakemake's options."""
    from snakemake.cli import get_argument_parser

    known, unknown = get_argument_parser().parse_known_args(arguments)
    return [*known.targets, *(each for each in unknown if not each.startswith("-"))]
