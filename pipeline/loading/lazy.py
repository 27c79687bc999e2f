"""`lazy: all`: the stages that the build has left to the training job."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from pipeline.config import CacheStrategy
from pipeline.errors import DatasetError, InputError
from pipeline.graph.in_process import own_threads_only, usable_threads
from pipeline.graph.planning import pending_tasks, renewed, run_task
from pipeline.loading.folders import LocalFolder, writing_to
from pipeline.sources.inputs import Digests
from pipeline.stages.base import Workspace
from pipeline.stages.published import Published
from pipeline.stages.task import read_graph
from pipeline.storage.artifacts import Artifacts
from pipeline.storage.manifest import Manifest


def load_split(folder: LocalFolder, manifest: Manifest, split: str) -> tuple[LocalFolder, Manifest]:
    """Tokenize and plan one split. The result reads like a `lazy: process` dataset."""
    graph = read_graph(folder.path(manifest.recipe))
    root, results = graph.project_root(folder.home), Path(os.path.normpath(folder.home)).parent
    if manifest.cache == CacheStrategy.NONE:
        results = Path(tempfile.mkdtemp(prefix="prepad-"))
        folder = LocalFolder(results / graph.name)
        weakref.finalize(folder, _remove_if_owner, results, os.getpid())
    elif folder.home.name != graph.name:
        raise DatasetError(f"{folder.home}: a dataset with lazy: all must stay where it was built, as {graph.name}/.")
    graph, digests = renewed(graph, root), Digests(root, root / graph.results)
    try:
        digests.require(graph.digests, graph.digests, "the manifest was written")
    except InputError as error:
        advice = "" if graph.lies_in_project else " Or, if it ran in another folder, open the dataset from there."
        raise InputError(f"{error}{advice}") from None
    workspace = Workspace(graph, root, Artifacts(results), usable_threads(), known=digests.known)
    goals = [each for stage in ("plans", "shapes", "outlines", "tokens") for each in graph.folders(stage, split)]
    goals += [task.folder for task in graph.tasks if task.stage == "vocabularies"]
    with writing_to(results), own_threads_only():
        for task in pending_tasks(workspace, goals):
            run_task(workspace, task)
        return folder, Published(workspace).with_splits(manifest, [split])


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked DataLoader worker
        shutil.rmtree(folder, ignore_errors=True)
