"""What every stage implements, and what it is given."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from pipeline.fields.collection import Fields
from pipeline.files import STORE, content_key
from pipeline.sources.inputs import Digests, Known
from pipeline.stages.task import Task, TaskGraph, read_graph
from pipeline.storage.artifacts import Artifacts
from pipeline.tokenization.encoder import Encoder, engines_for
from pipeline.tokenization.engines import Engine
from pipeline.tokenization.pretrained import COMPANIONS, MODEL, SENTENCEPIECE
from pipeline.tokenization.spec import Spec, read_spec
from pipeline.user_code import UserCode

MAX_THREADS = 6  # in one task. Each holds a block of some 100 MB.


@dataclass
class Workspace:
    """One dataset's graph, and the place where its tasks run."""

    graph: TaskGraph
    root: Path  # what the graph's paths are relative to
    artifacts: Artifacts
    threads: int = 1
    report: Callable[[float], None] = field(default=lambda done: None)  # takes the share of a task that is done
    encoders: dict[str, Encoder] = field(default_factory=dict)  # that earlier tasks have loaded, by content key
    known: Known = field(default_factory=dict)  # the digests that planning has taken
    remarks: list[str] = field(default_factory=list)  # for the task's log

    @cached_property
    def fields(self) -> Fields:
        return Fields(self.graph.dataset, self.root)

    @cached_property
    def extensions(self) -> dict[UserCode, Any]:
        """The user's own stages and engines."""
        return {code: code.load() for code in (UserCode(each, self.root) for each in self.graph.dataset.extensions)}

    @cached_property
    def engines(self) -> dict[UserCode, type[Engine]]:
        return {code: kind for code, kind in self.extensions.items() if issubclass(kind, Engine)}

    def digests_of(self, paths: Iterable[str]) -> list[str | None]:
        return list(map(self.graph.digests.get, paths))

    def source_names(self, split: str) -> list[str]:
        graph = self.graph
        return (read_graph(self.artifacts.path(graph.path)) if graph.is_share else graph).source_names(split)

    def reading(self, paths: list[str]) -> AbstractContextManager[None]:
        """A block that fails unless these files are, and stay, as they were when the keys were made."""
        return Digests(self.root, self.root / self.graph.results, self.known).unchanged(paths, self.graph.digests)

    def tokenizer_files(self, owner: str) -> dict[str, Path]:
        """The files of a field's tokenizer once it is fitted or prepared, the tokenizer itself first."""
        (folder,) = self.graph.folders("vocabularies", field=owner)
        made = {file.path: self.artifacts.path(folder) / file.path for file in self.artifacts.receipt(folder).files}
        files = {name: self.root / path for name, path in self.graph.tokenizers.get(owner, {}).items()} | made
        return {name: files[name] for name in (MODEL, SENTENCEPIECE, *COMPANIONS) if name in files}

    def encoder_key(self, owner: str) -> str:
        graph, builtin = self.graph, len(engines_for(self.graph.bytes))
        own = [self.digests_of(code.files()) for code in self.engines]
        return content_key(graph.folders("vocabularies", field=owner), graph.tokenizers.get(owner), builtin, own)

    def encoder(self, owner: str, spec: Spec | None = None) -> Encoder:
        """The tokenizer that a field defines, ready to run. It is loaded once for all the tasks of a process."""
        if (key := self.encoder_key(owner)) not in self.encoders:
            files, (folder,) = self.tokenizer_files(owner), self.graph.folders("vocabularies", field=owner)
            kinds = [*self.engines.values(), *engines_for(self.graph.bytes)]
            self.encoders[key] = Encoder(spec or read_spec(self.artifacts.path(folder), files), files, kinds)
        return self.encoders[key]


class Stage:
    """One step of a build. The rules, `pipeline.build` and the lazy loader all go through these methods."""

    name: ClassVar[str]  # of its rule and of its artifacts' folder, and in messages
    version: ClassVar[int] = 1  # Raise it whenever its output changes for the same input.
    is_shared: ClassVar[bool] = False  # Whether datasets share its artifacts, or each has them in its own folder.
    reads_whole_graph: ClassVar[bool] = True  # If not, a job gets only its own task and part of `graph`.

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.graph, self.artifacts = workspace, workspace.graph, workspace.artifacts
        self.dataset = workspace.graph.dataset
        # Of a user's own stage, the source is part of each key.
        self._code = [
            workspace.digests_of(code.files()) for code, kind in workspace.extensions.items() if kind is type(self)
        ]

    def tasks(self) -> Iterator[Task]:
        """Its tasks for a dataset. The graph holds those of the earlier stages."""
        raise NotImplementedError

    def task(self, key: Any, needs: Iterable[str] = (), **details: Any) -> Task:
        """`key` is all that decides the artifact, as JSON-like values. `needs` are the folders that it reads."""
        folder = (
            f"{STORE if self.is_shared else self.graph.name}/{self.name}/{content_key(self.version, self._code, key)}"
        )
        return Task(self.name, folder, list(dict.fromkeys(needs)), **details)

    def run(self, task: Task) -> None:
        """Write the artifact's files into its folder, and end by sealing it."""
        raise NotImplementedError

    def threads(self, task: Task, cores: int) -> int:
        return 1

    def mem_mb(self, task: Task) -> int:
        return min(1000, 600 + 10 * (task.bytes >> 20))

    def minutes(self, task: Task) -> int:
        return 10 + (task.bytes >> 20) // 1200
