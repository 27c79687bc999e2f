"""A recipe is everything that is decided before any job runs: a dataset's settings, inputs and tasks.

Each task makes one artifact, a folder named by a key of what it depends on. Its receipt is written last, so a
folder with a receipt is complete and valid.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct

from pipeline.config import Dataset
from pipeline.errors import DatasetError
from pipeline.files import TEMPORARY_SUFFIX, Lock, StoredFile, describe_file, file_fault, write_atomically
from pipeline.object_store import is_remote
from pipeline.readers.sources import Source
from pipeline.shards.manifest import MANIFEST

STORE = ".prepad"
RECEIPT = "receipt.json"
Stage = Literal["counts", "vocabularies", "tokens", "shapes", "plans", "shards", "published"]
SHARED_STAGES = ("counts", "vocabularies", "tokens")  # In the store. The others lie in their dataset's folder.
T = TypeVar("T")


class Part(Struct, frozen=True, omit_defaults=True):
    """The rows that one job reads."""

    sources: list[Source]
    bytes: int
    share: tuple[float, float] | None = None  # under `holdout`: the range of the content hash to keep
    blocks: tuple[int, int] | None = None  # of a file that cannot be cut: those that start in this byte range
    rows: tuple[int, int] | None = None  # a range of the rows of a manifest of audio or array files
    linked: list[str] = []  # the files that those rows name

    @property
    def paths(self) -> list[str]:
        return [path for source in self.sources for path in source.paths]


class Task(Struct, frozen=True, omit_defaults=True):
    stage: Stage
    folder: str  # relative to the results folder
    needs: list[str] = []  # the folders of other tasks
    split: str = ""
    field: str = ""  # whose vocabulary it counts or fits
    number: int = 0  # which part, or which writer
    of: int = 1
    bytes: int = 0  # of raw input behind it

    @property
    def key(self) -> str:
        return self.folder.rsplit("/", 1)[1]

    def describe(self, name: str) -> str:
        verbs = {
            "counts": f"count tokens of {self.field}",
            "vocabularies": f"fit the vocabulary of {self.field}",
            "tokens": f"read and tokenize {self.split}",
            "shapes": f"shape info of {self.split}",
            "plans": f"plan the batches of {self.split}",
            "shards": f"pad and write {self.split}",
            "published": "publish",
        }
        return f"{name}: {verbs[self.stage]}" + (f" ({self.number + 1} of {self.of})" if self.of > 1 else "")


class Recipe(Struct, frozen=True, dict=True):
    name: str
    results: str
    dataset: Dataset
    digests: dict[str, str]  # of every file that the dataset is made from
    tokenizers: dict[str, dict[str, str]]  # the files of each pretrained one
    parts: dict[str, list[Part]]
    tasks: list[Task]  # the last one publishes

    @property
    def key(self) -> str:
        return self.tasks[-1].key

    @property
    def path(self) -> str:
        return f"{self.name}/recipes/{self.key}.json"

    @cached_property
    def by_folder(self) -> dict[str, Task]:
        return {task.folder: task for task in self.tasks}

    def remote_files(self, task: Task) -> list[str]:
        reads = task.stage in ("counts", "tokens")
        return list(filter(is_remote, self.parts[task.split][task.number].paths)) if reads else []

    def find(self, stage: Stage, split: str = "", field: str = "") -> list[Task]:
        return [task for task in self.tasks if (task.stage, task.split or split, task.field) == (stage, split, field)]


def read_recipe(path: Path) -> Recipe:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Recipe)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise DatasetError(f"{path} cannot be read ({error}).\nRun the build again.") from None


def project_root(home: Path, recipe: Recipe) -> Path:
    """The folder that the build ran in, which has moved along if the results folder lies inside it."""
    results = Path(recipe.results)
    parents = Path(os.path.normpath(home)).parents
    inside = not results.is_absolute() and ".." not in results.parts and len(parents) > len(results.parts)
    return parents[len(results.parts)] if inside else Path.cwd()


class Receipt(Struct):
    files: list[StoredFile]
    info: msgspec.Raw  # what the stage has to tell later ones


@dataclass(frozen=True)
class Artifacts:
    """The artifacts in one results folder."""

    results: Path

    def path(self, folder: str) -> Path:
        return self.results / folder

    def receipt(self, folder: str) -> Receipt:
        return msgspec.json.decode((self.results / folder / RECEIPT).read_bytes(), type=Receipt)

    def info(self, folder: str, kind: type[T]) -> T:
        return msgspec.json.decode(self.receipt(folder).info, type=kind)

    def seal(self, folder: str, files: Iterable[str | StoredFile], info: Any = None) -> None:
        described = [describe_file(self.path(folder), file) if isinstance(file, str) else file for file in files]
        receipt = Receipt(described, msgspec.Raw(msgspec.json.encode(info)))
        write_atomically(self.path(folder) / RECEIPT, msgspec.json.encode(receipt))

    def fault(self, folder: str, *, read: bool = False) -> str | None:
        """Why an artifact cannot be used, if it cannot."""
        try:
            files = self.receipt(folder).files
        except FileNotFoundError:
            return f"{self.path(folder)} is missing"
        except (ValueError, msgspec.DecodeError):
            return f"{self.path(folder) / RECEIPT} is damaged"
        # Two manifests can be of one size, and the manifest is the one file with no key in its path.
        faults = (file_fault(self.path(folder), file, read=read or file.path.endswith(MANIFEST)) for file in files)
        return next(filter(None, faults), None)

    def void(self, folder: str) -> None:
        (self.path(folder) / RECEIPT).unlink(missing_ok=True)

    @contextmanager
    def making(self, folder: str) -> Iterator[bool]:
        """Take an artifact's lock. Yields whether it is still to be made, or another process was first."""
        with Lock(self.path(folder) / ".lock"):
            if is_needed := bool(self.fault(folder)):
                self.void(folder)
                for leftover in self.path(folder).glob(f".*{TEMPORARY_SUFFIX}"):
                    leftover.unlink()
            yield is_needed

    def pending(self, recipe: Recipe, goals: Iterable[str]) -> list[Task]:
        """The tasks that must run for these artifacts to exist, in order."""
        pending: dict[str, Task] = {}
        wanted = list(goals)
        checked = set()
        while wanted:
            if (folder := wanted.pop()) not in checked and self.fault(folder):
                pending[folder] = recipe.by_folder[folder]
                wanted += pending[folder].needs
            checked.add(folder)
        return sorted(pending.values(), key=lambda task: (get_args(Stage).index(task.stage), task.split, task.number))
