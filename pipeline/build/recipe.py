"""A recipe is everything that is decided before any job runs: a dataset's settings, inputs and tasks."""

import os
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from pipeline.config import Dataset
from pipeline.errors import DatasetError
from pipeline.object_store import is_remote
from pipeline.readers.sources import Source

STORE = ".prepad"
Stage = Literal["counts", "vocabularies", "tokens", "shapes", "plans", "shards", "published"]
SHARED_STAGES = ("counts", "vocabularies", "tokens")  # In the store. The others lie in their dataset's folder.
MAX_THREADS = 6  # in one job. Each holds a block of some 100 MB.
LINKED_ROWS = 8  # in a block. A row with an audio file is worth megabytes of text.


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

    def is_kept(self, dataset: Dataset) -> bool:
        """Whether its artifact stays once the dataset is published."""
        return dataset.keeps_tokens or self.stage not in ("counts", "tokens")

    def describe(self, name: str) -> str:
        verbs = {
            "counts": f"count tokens of {self.field}",
            "vocabularies": f"prepare the tokenizer of {self.field}",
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

    @property
    def bytes(self) -> int:
        """Of all its raw input."""
        return sum(part.bytes for parts in self.parts.values() for part in parts)

    @property
    def lies_in_project(self) -> bool:
        """Whether the results folder tells where the raw files are."""
        return not Path(self.results).is_absolute() and ".." not in Path(self.results).parts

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
    inside = recipe.lies_in_project and len(parents) > len(results.parts)
    return parents[len(results.parts)] if inside else Path.cwd()
