"""What the next build will redo, and why."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from pipeline.errors import DatasetError, quoted
from pipeline.graph.build import Build
from pipeline.stages.task import TaskGraph, read_graph
from pipeline.storage.manifest import MANIFEST, read_manifest

_MOST_CAUSES = 20


def explain(build: Build) -> dict[str, dict[str, Any]]:
    """For each dataset: `jobs` by stage, as [to do, in all], and `causes`."""
    answer = {}
    build.plan(build.config.datasets)
    for name, workspace in build.workspaces.items():
        recipe = workspace.graph
        todo, total = (
            Counter(task.stage for task in tasks) for tasks in (build.pending[name], recipe.by_folder.values())
        )
        causes = list(dict.fromkeys(_causes(build, recipe))) if todo else []
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = [f"and {len(causes) - _MOST_CAUSES:,} more"]
        answer[name] = {"jobs": {stage: [count, total[stage]] for stage, count in todo.items()}, "causes": causes}
    return answer


def _causes(build: Build, recipe: TaskGraph) -> Iterator[str]:
    artifacts = build.artifacts
    home = artifacts.path(recipe.name)
    if not (home / MANIFEST).exists():
        yield "it has not been built yet"
        return
    try:
        before = read_graph(home / read_manifest(home).recipe.path)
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
    faults = [artifacts.problem(task.folder) for task in build.pending[recipe.name] if task.folder in kept]
    yield from filter(None, faults)
    if before.key == recipe.key and not faults:
        publish = recipe.tasks[-1].folder
        has_receipt = artifacts.receipt_path(publish).exists()
        yield (has_receipt and artifacts.problem(publish)) or "the last build did not finish"


def _setting_changes(path: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _setting_changes(f"{path}.{key}".lstrip("."), before.get(key), now.get(key))
    elif before != now:
        yield f"{path} changed from {quoted(before)} to {quoted(now)}"


def _file_changes(before: TaskGraph, now: TaskGraph) -> Iterator[str]:
    roles = {
        path: "the tokenizer file "
        for recipe in (before, now)
        for files in recipe.tokenizers.values()
        for path in files.values()
    }
    roles[(now.dataset.transform or "").rpartition(":")[0]] = "the transform "
    gone = {digest: path for path, digest in before.digests.items() if path not in now.digests and now.is_complete}
    for path, digest in now.digests.items():
        if path not in before.digests:
            yield f"{gone.pop(digest)} moved to {path}" if digest in gone else f"{roles.get(path, '')}{path} was added"
        elif before.digests[path] != digest:
            yield f"{roles.get(path, '')}{path} changed"
    yield from (f"{roles.get(path, '')}{path} was removed" for path in gone.values())
