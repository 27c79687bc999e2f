"""Which artifacts no current dataset needs, and removing them."""

import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.build.artifacts import RECEIPT
from pipeline.build.digests import Digests
from pipeline.build.recipe import SHARED_STAGES, STORE, Recipe, read_recipe
from pipeline.build.stages.publish import first_use_key
from pipeline.build.survey import Survey
from pipeline.config import LazyStrategy
from pipeline.files import Lock
from pipeline.shards.manifest import MANIFEST, read_manifest

_OWN_NAME = re.compile(r"([a-z]+-(.+-)?)?(?P<key>[0-9a-f]{20})(-\d+|\.json|\.log)?")
_DATASET_FOLDERS = ("shapes", "plans", "shards", "published", "tokens", "tokenizers", "recipes")


def build_lock(results: Path) -> Lock:
    return Lock(results / STORE / "lock")


def _keys(recipe: Recipe) -> set[str]:
    dataset = recipe.dataset
    if dataset.lazy == LazyStrategy.ALL:  # Its loaders run the tasks of this release.
        recipe = Survey.renewed(recipe, Digests(Path(), Path(recipe.results)))
    keys = {task.key for task in recipe.tasks if task.is_kept(dataset)}
    return keys | {first_use_key(task, dataset.shards.format) for task in recipe.tasks if task.stage == "plans"}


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
    found, shared = [], set()
    for home in sorted(recipes.parent for recipes in results.glob("*/recipes")):
        manifest = read_manifest(home) if (home / MANIFEST).exists() else None
        recipes = [
            path for path, key in _own(home / "recipes") if (manifest and key == manifest.key) or _is_being_loaded(path)
        ]
        keys = set().union(*(_keys(read_recipe(path)) for path in recipes))
        shared |= keys
        if home.is_symlink():  # It may be another project's.
            continue
        if manifest:
            keys |= {Path(file.path).parent.name for file in manifest.files()}
        # Which tokenizer files belong to a lazy or a replaced dataset is in no manifest.
        unsure = len(recipes) > 1 or (manifest is not None and not manifest.splits)
        folders = [name for name in _DATASET_FOLDERS if not (unsure and name == "tokenizers")]
        found += [path for name in folders for path, key in _own(home / name) if key not in keys]
    return found + [
        path for name in (*SHARED_STAGES, "logs") for path, key in _own(results / STORE / name) if key not in shared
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


def discard_uncached_tokens(results: Path, recipes: Iterable[Recipe]) -> None:
    """`cache: none`: tokens go once the shards are published, unless another dataset keeps them."""
    passing = {results / task.folder for recipe in recipes if not recipe.dataset.keeps_tokens for task in recipe.tasks}
    for path in unneeded(results) if any(path.exists() for path in passing) else ():
        if path in passing:
            remove(path)
