"""`vocabularies`: make a field's tokenizer ready, by fitting it on the counts or by examining a pretrained one."""

from collections.abc import Iterator
from typing import Any

from pipeline.errors import ConfigError
from pipeline.files import write_atomically
from pipeline.stages.base import Stage
from pipeline.stages.task import Task
from pipeline.tokenization.fitting import fit
from pipeline.tokenization.preparation import made_files, prepare, prepare_for_speed, prepare_word_list
from pipeline.tokenization.pretrained import CONFIG, MODEL
from pipeline.tokenization.settings import Fitted, Jieba, Word
from pipeline.tokenization.spec import SMALL_DATASET, SPEC


class Vocabularies(Stage):
    name, version, is_shared = "vocabularies", 3, True

    def tasks(self) -> Iterator[Task]:
        graph, split = self.graph, self.dataset.training_split
        size = sum(part.bytes for part in graph.parts[split])
        for owner, users in self.workspace.fields.tokenizer_users.items():
            counts, given = graph.folders("counts", split, owner), graph.tokenizers.get(owner, {})
            fitted = isinstance(users[0].tokenizer, Fitted) and users[0].tokenizer
            key = {name: graph.digests[path] for name, path in given.items()}, counts, fitted
            yield self.task(key, counts, field=owner, bytes=size)

    def run(self, task: Task) -> None:
        workspace, folder = self.workspace, self.artifacts.path(task.folder)
        settings, given = workspace.fields.tokenized[task.field].tokenizer, self.graph.tokenizers.get(task.field, {})
        for leftover in (MODEL, CONFIG):
            (folder / leftover).unlink(missing_ok=True)
        if not given:
            write_atomically(folder / MODEL, self._fitted(task, settings))
        files = {name: workspace.root / path for name, path in given.items()} or made_files(folder)
        with workspace.reading(list(given.values())):
            if isinstance(settings, Word | Jieba):
                spec = prepare_word_list(files, folder)
            elif given and self.graph.bytes >= SMALL_DATASET:
                spec = prepare_for_speed(files, folder)
            else:
                spec = prepare(files, folder)
        self.artifacts.seal(task.folder, [*made_files(folder), SPEC])
        workspace.encoder(task.field, spec)  # The tasks that follow in this process find whatever has been loaded.

    def _fitted(self, task: Task, settings: Any) -> bytes:
        artifacts = self.artifacts
        counts = [artifacts.path(each) / file.path for each in task.needs for file in artifacts.receipt(each).files]
        try:
            return fit(settings, counts)
        except ConfigError as error:
            raise ConfigError(f"datasets.{self.graph.name}.fields.{task.field}.tokenizer: {error}") from None
