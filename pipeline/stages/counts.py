"""`counts`: count the words or characters in one part of the training split, for a tokenizer that is fitted."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.config.settings import tag_of
from pipeline.sources.rows import Rejection, Rows
from pipeline.stages.reading import ReadingStage
from pipeline.stages.task import Task
from pipeline.tokenization.counting import CountWriter, count_units
from pipeline.tokenization.settings import Counted, Fitted


class Counts(ReadingStage):
    name, version = "counts", 4

    def tasks(self) -> Iterator[Task]:
        fields = self.workspace.fields
        for owner, users in fields.tokenizer_users.items():
            if isinstance(settings := users[0].tokenizer, Fitted) and owner not in self.graph.tokenizers:
                unit = (tag_of(settings), settings.lowercase) if isinstance(settings, Counted) else "pieces"
                texts = [(u.text_settings(), self.workspace.digests_of(fields.input_files(u.name))) for u in users]
                key, split = (texts, unit, settings.special_tokens), self.dataset.training_split
                yield from self.part_tasks(split, key, [], field=owner, kept=self.dataset.keeps_tokens)

    def run(self, task: Task) -> None:
        with self.open_part(task) as (reader, fields):
            users = fields.tokenizer_users[task.field]
            settings: Any = users[0].tokenizer
            writer = CountWriter(self.artifacts.path(task.folder), settings)

            def count(rows: Rows, _: list[Rejection]) -> list[pa.Table]:
                reader.refuse(rows.bad)
                return [count_units(field.texts(rows), settings) for field in users]

            for tables in reader.map(count, self.workspace.threads):
                for table in tables:
                    writer.add(table)
                self.workspace.report(reader.progress)
        writer.flush()
        self.artifacts.seal(task.folder, writer.files)
