"""A build is a graph of tasks. Each task makes one artifact: a folder that is named by a key of its inputs."""

import os
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Struct

from pipeline.config import Dataset
from pipeline.errors import DatasetError
from pipeline.files import content_key
from pipeline.sources.base import Part
from pipeline.storage.manifest import FieldInfo


class Task(Struct, frozen=True, omit_defaults=True):
    """One stage's work on one share of a dataset."""

    stage: str
    folder: str  # of its artifact, relative to the results folder
    needs: list[str] = []  # the folders of other tasks
    split: str = ""
    field: str = ""  # whose vocabulary it counts or makes
    file: str = ""  # that it downloads
    number: int = 0  # among the tasks of its stage and split
    of: int = 1
    share: tuple[int, int] = (0, 1)  # of its inputs: a range of parts, or which of how many slices
    bytes: int = 0  # of raw input behind it
    kept: bool = True  # whether its artifact stays once the dataset is published

    @property
    def key(self) -> str:
        return self.folder.rsplit("/", 1)[1]

    def inputs(self, stage: str) -> list[str]:
        """The folders of that stage among its needs."""
        return [folder for folder in self.needs if folder.split("/")[1] == stage]

    def describe(self, dataset: str) -> str:
        subject = self.field or self.split or self.file
        share = f" ({self.number + 1} of {self.of})" if self.of > 1 else ""
        return f"{dataset}: {self.stage}" + (f" of {subject}{share}" if subject else "")


class TaskGraph(Struct, dict=True):
    """All that is decided about a dataset before its tasks run. It is stored with the dataset, as its recipe."""

    name: str
    results: str
    dataset: Dataset
    digests: dict[str, str]  # of every file that the dataset is made from
    tokenizers: dict[str, dict[str, str]] = {}  # the files of each that is pretrained, or that `like` gives
    like: dict[str, FieldInfo] = {}  # what fields take from another dataset, instead of learning it
    parts: dict[str, list[Part]] = {}  # of each split
    tasks: list[Task] = []  # each after those that it needs
    listings: list[str] = []  # the keys of the listings by which the parts were cut
    versions: dict[str, int] = {}  # of the stages that made the tasks
    bytes_of_whole: int | None = None  # set in a job's share of a graph, which has no other task's parts

    @property
    def key(self) -> str:
        return self.tasks[-1].key

    @property
    def path(self) -> str:
        return f"{self.name}/recipes/{self.key}.json"

    @property
    def is_complete(self) -> bool:
        """If not, its tasks are known once its listings have run or, if it has none, the dataset that it is like."""
        return bool(self.tasks) and self.tasks[-1].stage == "published"

    @cached_property
    def bytes(self) -> int:
        """Of all its raw input."""
        if self.bytes_of_whole is not None:
            return self.bytes_of_whole
        return sum(part.bytes for parts in self.parts.values() for part in parts)

    @property
    def lies_in_project(self) -> bool:
        """Whether the results folder tells where the raw files are."""
        return not Path(self.results).is_absolute() and ".." not in Path(self.results).parts

    @cached_property
    def by_folder(self) -> dict[str, Task]:
        return {task.folder: task for task in self.tasks}

    @cached_property
    def settings_files(self) -> list[str]:
        """The inputs that hold no rows: tokenizers, templates, the user's code and what that reads."""
        data = {path for parts in self.parts.values() for part in parts for path in (*part.paths, *part.linked)}
        return [path for path in self.digests if path not in data]

    @property
    def is_share(self) -> bool:
        return self.bytes_of_whole is not None

    def find_all(self, stage: str) -> list[Task]:
        return [task for task in self.tasks if task.stage == stage]

    def find(self, stage: str, split: str = "", field: str = "") -> list[Task]:
        return [task for task in self.find_all(stage) if (task.split or split, task.field) == (split, field)]

    def folders(self, stage: str, split: str = "", field: str = "") -> list[str]:
        return [task.folder for task in self.find(stage, split, field)]

    def source_names(self, split: str) -> list[str]:
        """The raw files of a split, each once, in the order that numbers them."""
        return list(dict.fromkeys(path for part in self.parts[split] for path in part.paths))

    def first_use_key(self, plan: Task) -> str:
        """For the shards that a lazy loader writes."""
        return content_key(plan.key, self.dataset.shards)

    def project_root(self, home: Path) -> Path:
        """The folder that the build ran in, which has moved along if the results folder lies inside it."""
        depth, parents = len(Path(self.results).parts), Path(os.path.normpath(home)).parents
        return parents[depth] if self.lies_in_project and len(parents) > depth else Path.cwd()


def read_graph(path: Path) -> TaskGraph:
    try:
        return msgspec.json.decode(path.read_bytes(), type=TaskGraph)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise DatasetError(f"{path} cannot be read ({error}).\nRun the build again.") from None
