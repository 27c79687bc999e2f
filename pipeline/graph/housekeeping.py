"""Which artifacts no current dataset needs, and removing them."""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.config import LazyStrategy
from pipeline.errors import DatasetError
from pipeline.files import STORE, Lock
from pipeline.graph.planning import STAGES, renewed
from pipeline.sources.base import TABLES, is_saved_table
from pipeline.stages.task import TaskGraph, read_graph
from pipeline.storage.artifacts import RECEIPT
from pipeline.storage.manifest import MANIFEST, read_manifest

_OWN_NAME = re.compile(r"(\w+-(.+-)?)?(?P<key>[0-9a-f]{20})(-\d+|\.jsonl?|\.arrow|\.log)?")


def build_lock(results: Path) -> Lock:
    return Lock(results / STORE / "lock")


def _kept_keys(graph: TaskGraph, home: Path) -> set[str]:
    if graph.dataset.lazy == LazyStrategy.ALL:  # Its loaders run the tasks of this release.
        graph = renewed(graph, graph.project_root(home.absolute()))
    keys = {task.key for task in graph.tasks if task.kept} | set(graph.listings)
    keys |= {Path(path).stem for path in graph.digests if is_saved_table(path)}
    return keys | {graph.first_use_key(task) for task in graph.tasks if task.stage == "plans"}


def _is_being_loaded(recipe: Path) -> bool:
    lock = Lock(recipe)
    try:
        return not lock.try_acquire()
    finally:
        lock.close()


def _own(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.glob("*")):
        if (match := _OWN_NAME.fullmatch(path.name)) and not path.is_symlink():
            yield path, match["key"]


def unneeded(results: Path) -> list[Path]:
    """Artifacts that neither a published manifest nor an open loader refers to. The caller holds the build lock."""
    found, shared, stages = [], set[str](), {stage.name for stage in STAGES}
    for home in sorted(recipes.parent for recipes in results.glob("*/recipes")):
        try:
            manifest = read_manifest(home) if (home / MANIFEST).exists() else None
        except DatasetError:
            if any(_own(home / "recipes")):
                raise
            continue  # It is a folder of the user's.
        paths = [
            path for path, key in _own(home / "recipes") if (manifest and key == manifest.key) or _is_being_loaded(path)
        ]
        graphs = list(map(read_graph, paths))
        keys = set().union(*(_kept_keys(graph, home) for graph in graphs))
        shared, stages = shared | keys, stages | {task.stage for graph in graphs for task in graph.tasks}
        if home.is_symlink():  # It may be another project's.
            continue
        if manifest:
            keys |= {Path(file.path).parent.name for file in manifest.files()}
            keys |= {Path(split.first_use or "").name for split in manifest.splits.values()}
        # Which tokenizer files belong to a lazy or a replaced dataset is in no manifest.
        unsure = len(graphs) > 1 or (manifest is not None and not manifest.splits)
        folders = [*sorted(stages), "recipes", *([] if unsure else ["tokenizers"])]
        found += [path for name in folders for path, key in _own(home / name) if key not in keys]
    return found + [
        path
        for name in (*sorted(stages), "logs", TABLES)
        for path, key in _own(results / STORE / name)
        if key not in shared
    ]


def disk_size(paths: Iterable[Path]) -> int:
    """A file with two names counts once."""
    files = (file.stat() for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
    return sum({status.st_ino: status.st_size for status in files}.values())


def remove(path: Path) -> None:
    if path.is_dir():
        (path / RECEIPT).unlink(missing_ok=True)  # First, so that half a removal is not taken for an artifact.
        shutil.rmtree(path)
    else:
        path.unlink()
