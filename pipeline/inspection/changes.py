"""What the next build will redo, and why."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from pipeline.build.artifacts import RECEIPT
from pipeline.build.recipe import Recipe, read_recipe
from pipeline.build.schedule import Schedule
from pipeline.errors import DatasetError, quoted
from pipeline.shards.manifest import MANIFEST, read_manifest

_MOST_CAUSES = 20


def explain(schedule: Schedule) -> dict[str, dict[str, Any]]:
    """For each dataset: `jobs` by stage, as [to do, in all], and `causes`."""
    answer = {}
    for name, recipe in schedule.recipes.items():
        todo, total = (
            Counter(task.stage for task in tasks) for tasks in (schedule.pending[name], recipe.by_folder.values())
        )
        causes = list(dict.fromkeys(_causes(schedule, recipe))) if todo else []
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = [f"and {len(causes) - _MOST_CAUSES:,} more"]
        answer[name] = {"jobs": {stage: [count, total[stage]] for stage, count in todo.items()}, "causes": causes}
    return answer


def _causes(schedule: Schedule, recipe: Recipe) -> Iterator[str]:
    artifacts = schedule.artifacts
    home = artifacts.path(recipe.name)
    if not (home / MANIFEST).exists():
        yield "it has not been built yet"
        return
    try:
        before = read_recipe(home / read_manifest(home).recipe.path)
    except DatasetError as error:
        yield str(error).split("\n")[0]
        return
    changes = [
        *_setting_changes("", *map(msgspec.to_builtins, (before.dataset, recipe.dataset))),
        *_file_changes(before, recipe),
    ]
    yield from changes
    if before.key != recipe.key and not changes:
        yield "the order of the config's entries, or the way this version of prepad builds, has changed"
    kept = before.tasks[-1].needs
    faults = [artifacts.fault(task.folder) for task in schedule.pending[recipe.name] if task.folder in kept]
    yield from filter(None, faults)
    if before.key == recipe.key and not faults:
        publish = recipe.tasks[-1].folder
        has_receipt = (artifacts.path(publish) / RECEIPT).exists()
        yield (has_receipt and artifacts.fault(publish)) or "the last build did not finish"


def _setting_changes(path: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _setting_changes(f"{path}.{key}".lstrip("."), before.get(key), now.get(key))
    elif before != now:
        yield f"{path} changed from {quoted(before)} to {quoted(now)}"


def _file_changes(before: Recipe, now: Recipe) -> Iterator[str]:
    roles = {
        path: "the tokenizer file "
        for recipe in (before, now)
        for files in recipe.tokenizers.values()
        for path in files.values()
    }
    roles |= dict.fromkeys(now.dataset.template_files, "the chat template ")
    roles |= {now.dataset.hook[0]: "the transform "} if now.dataset.hook else {}
    gone = {digest: path for path, digest in before.digests.items() if path not in now.digests}
    for path, digest in now.digests.items():
        if path not in before.digests:
            yield f"{gone.pop(digest)} moved to {path}" if digest in gone else f"{roles.get(path, '')}{path} was added"
        elif before.digests[path] != digest:
            yield f"{roles.get(path, '')}{path} changed"
    yield from (f"{roles.get(path, '')}{path} was removed" for path in gone.values())
