"""What the stages share that come between a split's tokens and its shards."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from pipeline.errors import InputError
from pipeline.files import atomic_writer
from pipeline.ragged import Ragged
from pipeline.sources.base import Piece
from pipeline.sources.reading import open_source
from pipeline.stages.base import Stage
from pipeline.stages.task import Task
from pipeline.stages.tokens import EXAMPLE_TABLE, LENGTHS, OPENS_ROW, REJECTS, TokensInfo
from pipeline.storage.layout import Axis, Layout
from pipeline.storage.manifest import FieldInfo, Rejected, TokenPart
from pipeline.storage.shard import mapped

# Of raw input. A batch takes its rows from one pool, so that no job needs a whole split.
POOL_BYTES = 256 << 20
LINKED_POOL_BYTES = 64 << 30  # of sound files, which make few rows
POOL_EXAMPLES = 4_000_000
EXAMPLES_AT_ONCE = 1 << 20


class Place(Struct, array_like=True):
    """Where a part lies in its split."""

    files: list[list[int]]  # for each of its pieces, the numbers of its files
    lines_before: int
    rows_before: int


class Outline(Struct):
    """All that is known of a split as a whole. It is the receipt of the `outlines` stage."""

    layout: Layout
    fields: dict[str, FieldInfo]
    parts: list[TokenPart]
    places: list[Place]
    longest: list[tuple[Axis, int]]  # for each column of lengths in EXAMPLE_TABLE
    ranges: dict[str, tuple[int, int]]
    most_values: dict[str, int]  # in one example, of each list of classes
    rows_read: int
    rows_kept: int
    rows_truncated: int
    notes: list[str]
    as_int16: list[str]  # the scaled arrays that lose nothing by that

    @property
    def examples(self) -> int:
        return sum(part.examples for part in self.parts)

    def columns(self, axes: Iterable[Axis]) -> list[int]:
        """Where EXAMPLE_TABLE has the lengths on these axes."""
        known = [axis for axis, _ in self.longest]
        return [LENGTHS + known.index(axis) for axis in axes]


class SplitStage(Stage):
    """A stage that reads what the `tokens` stage has stored."""

    reads_whole_graph = False

    @property
    def has_long_rows(self) -> bool:
        return any(field.names_files for field in self.workspace.fields.values())

    @property
    def pool_bytes(self) -> int:
        return LINKED_POOL_BYTES if self.has_long_rows else POOL_BYTES

    @property
    def pad_to(self) -> dict[str, int | None]:
        return {name: field.settings.pad_to for name, field in self.workspace.fields.sequences.items()}

    def mem_mb(self, task: Task) -> int:
        return min(1000, 400 + 20 * (task.bytes >> 20))

    def outline(self, task: Task) -> Outline:
        return self.artifacts.info(task.inputs("outlines")[0], Outline)

    def infos(self, folders: Iterable[str]) -> list[TokensInfo]:
        return [self.artifacts.info(folder, TokensInfo) for folder in folders]

    def example_chunks(self, outline: Outline, part: TokenPart) -> Iterator[tuple[int, np.ndarray]]:
        """A part's EXAMPLE_TABLE, a bounded number of whole rows at a time, each with its first example."""

        def table() -> np.ndarray:  # Pages of a mapping count as memory for as long as it lasts.
            path = self.artifacts.path(part.folder) / EXAMPLE_TABLE
            return mapped(path, np.int32).reshape(part.examples, LENGTHS + len(outline.longest))

        borders = [row_start(table()[:, OPENS_ROW], at) for at in range(0, part.examples, EXAMPLES_AT_ONCE)]
        for start, stop in pairwise(sorted({*borders, part.examples})):
            yield start, table()[start:stop]

    def rejects_of(self, part: TokenPart, place: Place) -> Iterator[Rejected]:
        with open(self.artifacts.path(part.folder) / REJECTS, "rb") as lines:
            for piece, column, line, reason, after in map(msgspec.json.decode, lines):
                yield Rejected(place.files[piece][column], place.lines_before + line, reason, place.rows_before + after)

    def refusal(self, split: str, file: int, line: int, problem: str) -> InputError:
        source, names = open_source(self.dataset, split, self.workspace.root), self.workspace.source_names(split)
        return InputError(f"{source.locate(Piece([names[file]]), line)}: {problem}")

    def nothing_kept(self, split: str, first: Rejected) -> InputError:
        return self.refusal(
            split, first.file, first.line, f"{first.reason}\nNo row of split {split!r} of {self.graph.name} is left."
        )

    def seal(self, task: Task, files: list[str], rejects: Iterable[Rejected], info: Any) -> None:
        with atomic_writer(self.artifacts.path(task.folder) / REJECTS) as file:
            file.writelines(msgspec.json.encode(rejected) + b"\n" for rejected in rejects)
        self.artifacts.seal(task.folder, [*files, REJECTS], info)


def row_start(opens_row: np.ndarray, example: int) -> int:
    """The first example from this one on that opens a row, or the end. A row's windows must stay together."""
    while example < len(opens_row) and not opens_row[example]:
        example += 1
    return example


def whole_rows(reasons: dict[int, str], opens_row: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """A row is left out with all its windows. Returns those examples, and the reason at each row's first."""
    if not reasons:
        return np.zeros(0, np.int64), {}
    rows = Ragged(np.arange(len(opens_row)), np.append(np.flatnonzero(opens_row), len(opens_row)))
    by_row = {int(rows.row_of(np.array(example))): reason for example, reason in sorted(reasons.items())}
    return rows.take(np.array(list(by_row))).values, {int(rows.offsets[row]): reason for row, reason in by_row.items()}
