"""What the workflow does and says when it ends."""

from pipeline.build.housekeeping import discard_uncached_tokens, disk_size, unneeded
from pipeline.build.job import ERROR_MARK
from pipeline.build.schedule import Schedule
from pipeline.build.summary import format_size, summary
from pipeline.errors import DatasetError
from pipeline.shards.manifest import read_manifest

WORTH_PRUNING = 200_000_000


def finish(schedule: Schedule) -> str:
    artifacts, results = schedule.artifacts, schedule.artifacts.results
    published = [recipe for recipe in schedule.recipes.values() if not artifacts.fault(recipe.tasks[-1].folder)]
    lines = [summary(results / recipe.name, read_manifest(results / recipe.name)) for recipe in published]
    try:
        discard_uncached_tokens(results, published)
        if (spare := disk_size(unneeded(results))) >= WORTH_PRUNING:
            lines.append(f"{format_size(spare)} in {results}/ belongs to earlier builds; `prepad prune` frees it.")
    except (DatasetError, OSError) as error:
        lines.append(f"Cached artifacts were not tidied: {error}")
    return "\n\n".join(lines)


def forget_logs(schedule: Schedule) -> None:
    for task in schedule.pending_tasks():
        schedule.log(task).unlink(missing_ok=True)


def failures(schedule: Schedule) -> str:
    """The jobs' own messages once more, as Snakemake's report of the failure has scrolled them away."""
    logs = (log.read_text(encoding="utf-8") for log in map(schedule.log, schedule.pending_tasks()) if log.exists())
    return "".join(dict.fromkeys(ERROR_MARK + log.split(ERROR_MARK, 1)[1] for log in logs if ERROR_MARK in log))
