"""From a dataset's settings and files to its task graph."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from pathlib import Path

from msgspec.structs import replace

from pipeline.config import Dataset, LazyStrategy
from pipeline.errors import ConfigError
from pipeline.files import STORE
from pipeline.graph.likeness import take_from_model
from pipeline.object_store import is_remote
from pipeline.sources.inputs import Digests, Inputs
from pipeline.sources.matching import identity
from pipeline.sources.reading import code_files, open_source, own_source
from pipeline.stages.base import Stage, Workspace
from pipeline.stages.buckets import Buckets
from pipeline.stages.counts import Counts
from pipeline.stages.downloads import Downloads
from pipeline.stages.listings import Listings
from pipeline.stages.outlines import Outlines
from pipeline.stages.overlaps import Overlaps
from pipeline.stages.plans import Plans
from pipeline.stages.published import Published
from pipeline.stages.shapes import Shapes
from pipeline.stages.shards import Shards
from pipeline.stages.task import Task, TaskGraph
from pipeline.stages.tokens import Tokens
from pipeline.stages.vocabularies import Vocabularies
from pipeline.storage.artifacts import Artifacts
from pipeline.tokenization.engines import Engine
from pipeline.tokenization.pretrained import pretrained_files
from pipeline.tokenization.settings import Pretrained

STAGES: list[type[Stage]] = [
    Listings,
    Downloads,
    Counts,
    Vocabularies,
    Tokens,
    Outlines,
    Shapes,
    Buckets,
    Plans,
    Shards,
    Overlaps,
    Published,
]
_VERSIONS = {stage.name: stage.version for stage in STAGES}


def stages_of(workspace: Workspace) -> dict[str, Stage]:
    """A dataset's stages by name, in order. The user's own come just before it is published."""
    for code, kind in workspace.extensions.items():
        if (
            not (isinstance(kind, type) and issubclass(kind, Stage | Engine))
            or getattr(kind, "name", "tokens") in _VERSIONS
        ):
            raise ConfigError(
                f"{code.path}: {code.name} must be a subclass of Stage or Engine, with a `name` of its own."
            )
    own = [kind for kind in workspace.extensions.values() if issubclass(kind, Stage)]
    return {kind.name: kind(workspace) for kind in (*STAGES[:-1], *own, STAGES[-1])}


def run_task(workspace: Workspace, task: Task) -> None:
    """Make an artifact, unless another process does so first."""
    with workspace.artifacts.making(task.folder) as is_needed:
        if is_needed:
            stages_of(workspace)[task.stage].run(task)


def pending_tasks(workspace: Workspace, goals: Iterable[str]) -> list[Task]:
    """The tasks that must run for these artifacts to exist, in order."""
    by_folder, wanted, is_pending = workspace.graph.by_folder, list(goals), dict[str, bool]()
    for folder in wanted:
        if folder not in is_pending:
            is_pending[folder] = bool(workspace.artifacts.problem(folder))
            wanted += by_folder[folder].needs if is_pending[folder] else []
    return [task for folder, task in by_folder.items() if is_pending.get(folder)]


def make_tasks(name: str, dataset: Dataset, results: str, inputs: Inputs, like: Path | None = None) -> Workspace:
    """Take the digest of every input, cut each split into parts, and ask each stage for its tasks."""
    graph = TaskGraph(name, results, dataset, inputs.digests)
    if like:
        take_from_model(graph, like)
    workspace = Workspace(graph, Path(), Artifacts(Path(results)), known=inputs.known)
    fields, settings_files = workspace.fields, [path for code in workspace.extensions for path in code.files()]
    for split in dataset.splits:
        graph.parts[split] = open_source(dataset, split, Path()).parts(inputs, fields.cost)
        if not graph.parts[split]:
            raise ConfigError(f"datasets.{name}.splits.{split}: its source has no parts.")
        settings_files += code_files(dataset, split, Path())
    _refuse_test_files_in_training(graph)
    for owner, users in fields.tokenizer_users.items():
        if isinstance(users[0].tokenizer, Pretrained) and owner not in graph.tokenizers:
            graph.tokenizers[owner] = pretrained_files(users[0].tokenizer, Path(results, STORE, "hub"))
        settings_files += graph.tokenizers.get(owner, {}).values()
    for path in [*settings_files, *(path for field in fields for path in fields.input_files(field))]:
        inputs.digest(path)
    if dataset.lazy == LazyStrategy.ALL and any(map(is_remote, graph.digests)):
        raise ConfigError(f"datasets.{name}.lazy: only a build fetches remote files, so `all` cannot.")
    if _cut_by_listings(workspace, inputs):
        _split_off_holdouts(graph)
        _add_tasks(workspace)
    return workspace


def _refuse_test_files_in_training(graph: TaskGraph) -> None:
    """A folder or a glob may take in another split's file. One that is named in both splits is meant."""
    dataset, training = graph.dataset, graph.dataset.training_split
    if dataset.read.split_column or "{split}" in (dataset.read.records or "") or own_source(dataset, training):
        return
    given = dataset.splits[training]
    groups = given.values() if isinstance(given, dict) else [given]
    named = {identity(path) for paths in groups for path in ([paths] if isinstance(paths, str) else paths)}
    others = {identity(p): s for s in dataset.splits if dataset.splits[s] != given for p in graph.source_names(s)}
    for path in graph.source_names(training) if others else ():
        if (split := others.get(identity(path))) and identity(path) not in named:
            problem = f"{path} is the data of {split}, but {training} matches it too."
            raise ConfigError(
                f"datasets.{graph.name}.splits: {problem}\nNarrow the glob, or list the files of {training}."
            )


def _cut_by_listings(workspace: Workspace, inputs: Inputs) -> bool:
    """False if that has to wait for jobs: a listing is quick to make here, but must not run the user's hook."""
    graph, stage = workspace.graph, Listings(workspace)
    listings = list(stage.tasks())
    if graph.dataset.transform and any(workspace.artifacts.problem(task.folder) for task in listings):
        graph.tasks = listings
        return False
    for task in listings:
        run_task(workspace, task)
    for split in dict.fromkeys(task.split for task in listings):
        graph.parts[split] = [part for task in listings if task.split == split for part in stage.cut(task, inputs)]
    graph.listings = [task.key for task in listings]
    return True


def _split_off_holdouts(graph: TaskGraph) -> None:
    dataset = graph.dataset
    if dataset.holdout:
        whole, shares = graph.parts[dataset.training_split], pairwise([0.0, *accumulate(dataset.holdout.values()), 1.0])
        for split, (low, high) in zip((*dataset.holdout, dataset.training_split), shares, strict=True):
            graph.parts[split] = [replace(p, share=(low, high), bytes=int(p.bytes * (high - low))) for p in whole]


def _add_tasks(workspace: Workspace) -> None:
    workspace.graph.versions = _VERSIONS
    for stage in stages_of(workspace).values():
        workspace.graph.tasks += list(stage.tasks())


def renewed(graph: TaskGraph, root: Path) -> TaskGraph:
    """A stored graph with the tasks of this release, for the same files. It keeps its key."""
    if graph.versions == _VERSIONS:
        return graph
    graph = replace(graph, digests=Digests(root, root / graph.results).upgraded(graph.digests))
    workspace = Workspace(replace(graph, tasks=[]), root, Artifacts(root / graph.results))
    _add_tasks(workspace)
    return replace(graph, tasks=[*workspace.graph.tasks[:-1], graph.tasks[-1]])
