"""The work that `lazy` leaves to the training job, done by the workflow's own stage functions."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.build.artifacts import Artifacts
from pipeline.build.digests import Digests
from pipeline.build.recipe import project_root, read_recipe
from pipeline.build.stages import run_task
from pipeline.build.stages.publish import with_splits
from pipeline.build.stages.write import write_one
from pipeline.build.survey import Survey
from pipeline.build.workspace import Workspace
from pipeline.config import CacheStrategy
from pipeline.errors import DatasetError, InputError
from pipeline.loading.folders import LocalFolder
from pipeline.shards.assembly import Assembler
from pipeline.shards.manifest import Manifest, Split

_MAX_THREADS = 4


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"This lazy dataset has work to store in {folder}, but cannot: {error.strerror}.\n"
            "Make the folder writable and give it room, or build with lazy: none."
        ) from None


def load_split(folder: LocalFolder, manifest: Manifest, split: str) -> tuple[LocalFolder, Manifest]:
    """`lazy: all`: tokenize and plan one split. The result reads like a `lazy: process` dataset."""
    recipe = read_recipe(folder.path(manifest.recipe))
    root, results = project_root(folder.home, recipe), Path(os.path.normpath(folder.home)).parent
    recipe = Survey.renewed(recipe, Digests(root, results))  # An earlier release may have written it.
    if manifest.cache == CacheStrategy.NONE:
        results = Path(tempfile.mkdtemp(prefix="prepad-"))
        folder = LocalFolder(results / recipe.name)
        weakref.finalize(folder, _remove_if_owner, results, os.getpid())
    elif folder.home.name != recipe.name:
        raise DatasetError(f"{folder.home}: a dataset with lazy: all must stay where it was built, as {recipe.name}/.")
    workspace = Workspace(recipe, root, Artifacts(results), min(os.cpu_count() or 1, _MAX_THREADS))
    try:
        workspace.digests().require(recipe.digests, recipe.digests, "the manifest was written")
    except InputError as error:
        advice = "" if recipe.lies_in_project else " Or, if it ran in another folder, open the dataset from there."
        raise InputError(f"{error}{advice}") from None
    goals = [task.folder for stage in ("plans", "shapes", "tokens") for task in recipe.find(stage, split)]
    goals += [task.folder for task in recipe.tasks if task.stage == "vocabularies"]
    with _writing(results):
        for task in workspace.artifacts.pending(recipe, goals):
            run_task(workspace, task)
        return folder, with_splits(workspace, manifest, [split])


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked DataLoader worker
        shutil.rmtree(folder, ignore_errors=True)


def shard_on_first_use(
    home: Path, assembler: Assembler, split: Split, name: str, number: int, shard_format: str
) -> Path:
    artifacts, folder = Artifacts(home), f"{split.first_use}-{number}"
    if artifacts.fault(folder):
        with _writing(home), artifacts.making(folder) as is_needed:
            if is_needed:
                artifacts.seal(
                    folder, [write_one(assembler, split, number, artifacts.path(folder), name, shard_format)]
                )
    return artifacts.path(folder) / artifacts.receipt(folder).files[0].path
