"""`shapes`: for a stretch of consecutive parts, write the tables of each example's lengths, origin and strings."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from pipeline.errors import quoted
from pipeline.ragged import Ragged, narrowest_integer, offsets_of, run_offsets
from pipeline.stages.outlines import UNKNOWN_CLASS
from pipeline.stages.splits import Outline, Place, SplitStage, whole_rows
from pipeline.stages.task import Task
from pipeline.stages.tokens import LINE, OPENS_ROW, PIECE, SUPERVISED, TokensInfo
from pipeline.storage.manifest import Rejected, TokenPart
from pipeline.storage.shard import mapped
from pipeline.storage.stored_plan import table_writer

_BYTES_AT_ONCE = 32 << 20


class Stretch(Struct):
    """What this stage tells later ones, in its receipt."""

    first: int  # example
    examples: int
    rows_excluded: int


class _OwnPart(NamedTuple):
    part: TokenPart
    place: Place
    info: TokensInfo


class Shapes(SplitStage):
    name, version = "shapes", 4

    def tasks(self) -> Iterator[Task]:
        for split, parts in self.graph.parts.items():
            (outline,), tokens = self.graph.find("outlines", split), self.graph.folders("tokens", split)
            before = offsets_of(np.array([part.bytes for part in parts]))
            count = -(-outline.bytes // self.pool_bytes)
            borders = run_offsets((before[:-1] + before[1:]) / 2 * count // (outline.bytes + 1)).tolist()
            for number, (start, stop) in enumerate(pairwise(borders)):
                yield self.task(
                    (outline.key, start, stop),
                    [outline.folder, *tokens[start:stop]],
                    split=split,
                    number=number,
                    of=len(borders) - 1,
                    share=(start, stop),
                    bytes=int(before[stop] - before[start]),
                )

    def run(self, task: Task) -> None:
        outline, own = self.outline(task), slice(*task.share)
        infos = self.infos(part.folder for part in outline.parts[own])
        parts = list(map(_OwnPart, outline.parts[own], outline.places[own], infos))
        first, folder = sum(part.examples for part in outline.parts[: own.start]), self.artifacts.path(task.folder)
        unknown = self._write_tables(task, outline, parts, first)
        strings = [name for field in outline.layout.strings for name in self._join_strings(folder, field, parts)]
        self.seal(
            task,
            [f"{name}.npy" for name in ("shape_info", "origins", "details", "excluded", *strings)],
            chain(*(self.rejects_of(part, place) for part, place, _ in parts), unknown),
            Stretch(first, sum(info.examples for info in infos), len(unknown)),
        )

    def _write_tables(self, task: Task, outline: Outline, parts: list[_OwnPart], first: int) -> list[Rejected]:
        """Returns the rows that are left out for a class which the training split lacks."""
        folder, count = self.artifacts.path(task.folder), sum(info.examples for _, _, info in parts)
        planned = outline.columns(outline.layout.planned_axes)
        details = [SUPERVISED, OPENS_ROW, *outline.columns(axis for axis in outline.layout.axes if not axis.planned)]
        farthest = max(max(place.lines_before + info.largest[LINE], *chain(*place.files)) for _, place, info in parts)
        largest = max(info.largest[column] for _, _, info in parts for column in details)
        excluded, rejects = [np.zeros(0, np.int64)], list[Rejected]()
        with ExitStack() as files:
            add_shapes, add_origins, add_details = (
                files.enter_context(table_writer(folder / f"{name}.npy", dtype, (count, width)))
                for name, dtype, width in (
                    ("shape_info", "int32", len(planned)),
                    ("origins", narrowest_integer(0, farthest), 2),
                    ("details", narrowest_integer(0, largest), len(details)),
                )
            )
            for part, place, info in parts:
                numbers = np.array([own[0] for own in place.files])
                for start, table in self.example_chunks(outline, part):
                    origins = np.stack(
                        [numbers.take(table[:, PIECE]), table[:, LINE] + np.int64(place.lines_before)], 1
                    )
                    add_shapes(table.take(planned, 1))
                    add_origins(origins)
                    add_details(table.take(details, 1))
                    unknown = dict(self._unknown_classes(part, info, start, len(table)))
                    examples, reasons = whole_rows(unknown, table[:, OPENS_ROW])
                    excluded.append(first + start + examples)
                    rejects += [Rejected(int(origins[at, 0]), int(origins[at, 1]), why) for at, why in reasons.items()]
                    if rejects and self.dataset.on_bad_row == "error":
                        advice = "Correct it, give the field its `classes` or its `unlabelled` value"
                        problem = f"{rejects[0].reason}.\n{advice}, or set on_bad_row: skip."
                        raise self.refusal(task.split, rejects[0].file, rejects[0].line, problem)
                first += part.examples
        with table_writer(folder / "excluded.npy", "int64", (sum(map(len, excluded)),)) as add:
            add(np.concatenate(excluded))
        return rejects

    def _unknown_classes(self, part: TokenPart, info: TokensInfo, start: int, count: int) -> Iterator[tuple[int, str]]:
        """Of some examples, those with such a class, and the reason. An example's first class comes last."""
        folder, training = self.artifacts.path(part.folder), self.dataset.training_split
        for name, numbers in part.class_ids.items():
            if UNKNOWN_CLASS in numbers:
                offsets = mapped(folder / f"{name}.offsets", np.int64)[start : start + count + 1]
                values = mapped(folder / f"{name}.values", part.dtypes[name])[offsets[0] : offsets[-1]]
                places = np.flatnonzero(np.isin(values, np.flatnonzero(np.array(numbers) == UNKNOWN_CLASS)))[::-1]
                examples = Ragged(values, offsets - offsets[0]).row_of(places).tolist()
                for example, code in zip(examples, values[places], strict=True):
                    yield example, f"{name} has the class {quoted(info.classes[name][code])}, which {training} lacks"

    def _join_strings(self, folder: Path, field: str, parts: list[_OwnPart]) -> list[str]:
        """Write a string field's two tables, and return their names."""
        names, sources = [f"{field}.values", f"{field}.offsets"], [self.artifacts.path(p.folder) for p, _, _ in parts]
        firsts = offsets_of(np.array([(source / names[0]).stat().st_size for source in sources]))
        count = sum(part.examples for part, _, _ in parts)
        with (
            table_writer(folder / f"{names[0]}.npy", "uint8", (int(firsts[-1]),)) as add_text,
            table_writer(folder / f"{names[1]}.npy", "int64", (count + 1,)) as add_ends,
        ):
            add_ends(firsts[:1])
            for source, first in zip(sources, firsts, strict=False):
                with open(source / names[0], "rb") as text, open(source / names[1], "rb") as ends:
                    ends.seek(8)
                    while chunk := text.read(_BYTES_AT_ONCE):
                        add_text(np.frombuffer(chunk, np.uint8))
                    while chunk := ends.read(_BYTES_AT_ONCE):
                        add_ends(np.frombuffer(chunk, np.int64) + first)
        return names
