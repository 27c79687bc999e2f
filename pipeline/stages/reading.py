"""What the stages that read rows share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.fields.collection import Fields
from pipeline.object_store import is_remote
from pipeline.sources.base import ALL_ROWS, Part, Source
from pipeline.sources.reading import LINKED_ROWS, PartReader, code_files, open_source
from pipeline.sources.rows import FILE, FOLDER
from pipeline.stages.base import MAX_THREADS, Stage
from pipeline.stages.downloads import OBJECT
from pipeline.stages.task import Task

BYTES_A_THREAD = 2 << 20


class ReadingStage(Stage):
    """A stage with a task for each part of a split."""

    is_shared, reads_whole_graph = True, False

    @cached_property
    def _downloads(self) -> dict[str, str]:
        return {task.file: task.folder for task in self.graph.find_all("downloads")}

    def _source(self, split: str) -> Source:
        def local_path(path: str) -> str:
            return str(self.artifacts.path(self._downloads[path]) / OBJECT) if is_remote(path) else path

        return open_source(self.dataset, split, self.workspace.root, local_path)

    def part_tasks(self, split: str, key: Any, needs: list[str], **details: Any) -> Iterator[Task]:
        """To `key` comes everything that decides which rows a part has. File names do not, unless it sees them."""
        dataset, fields, parts = self.dataset, self.workspace.fields, self.graph.parts[split]
        source, digests_of = self._source(split), self.workspace.digests_of
        hook = (dataset.transform or "").rpartition(":")[2], digests_of(code_files(dataset, split, self.workspace.root))
        reading = (
            dataset.reading_of(split),
            dataset.read.split_column and (dataset.read_as(split), list(dataset.splits)),
            dataset.on_bad_row,
            hook,
            dataset.transform and dataset.read_as(split),
            fields.wanted_in(split),
        )
        sees_names = {FILE, FOLDER} & set(fields.wanted_in(split).names)
        for number, part in enumerate(parts):
            names = sees_names and [Path(path).parts[-2:] for path in part.paths]
            share = part.share and (part.share, dataset.holdout_seed, dataset.holdout_by, fields.input_columns)
            rows = source.fingerprint(part, self.graph.digests), digests_of(part.linked), part.rows, part.blocks, share
            own_needs = [*needs, *(self._downloads[path] for path in part.paths if path in self._downloads)]
            place = {"split": split, "number": number, "of": len(parts), "bytes": part.bytes}
            yield self.task((key, reading, rows, names or None), own_needs, **place, **details)

    def part(self, task: Task) -> Part:
        return self.graph.parts[task.split][0 if self.graph.is_share else task.number]

    @contextmanager
    def open_part(self, task: Task) -> Iterator[tuple[PartReader, Fields]]:
        workspace, part = self.workspace, self.part(task)
        with workspace.reading([*part.paths, *part.linked, *self.graph.settings_files]):
            folders = (
                [workspace.root / piece.folder for piece in part.pieces] if part.rows not in (None, ALL_ROWS) else []
            )
            fields = Fields(self.dataset, workspace.root, workspace.encoder, folders, split=task.split)
            for unused in workspace.encoders.keys() - map(workspace.encoder_key, fields.tokenizer_users):
                del workspace.encoders[unused]
            source = self._source(task.split)
            wanted = fields.wanted_in(task.split)
            yield PartReader(source, part, self.dataset, task.split, workspace.root, wanted, fields.sides), fields

    def threads(self, task: Task, cores: int) -> int:
        """As many as it can use: threads share one loaded tokenizer, where each process must load its own."""
        if self.workspace.fields.cost > 1:
            return 1
        rows = self.part(task).rows  # Segments of one long recording make much work of few bytes.
        useful = (rows[1] - rows[0]) // LINKED_ROWS if rows else task.bytes // BYTES_A_THREAD
        # With 8 cores, two jobs of 4 threads keep all busy, and one of 6 would not.
        return max(1, min(useful, MAX_THREADS, cores // min(-(-cores // MAX_THREADS), task.of)))

    def minutes(self, task: Task) -> int:
        """Enough for the slowest path: the reference tokenizer on one thread, at 2 MB a second."""
        return 10 + (task.bytes >> 20) // 120
