"""`shapes`: join a split's parts into tables of each example's lengths and origin, and number the classes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pipeline.errors import InputError, listed, quoted
from pipeline.fields.base import Learned
from pipeline.files import atomic_writer
from pipeline.ragged import Ragged, narrowed, offsets_of
from pipeline.sources.base import Piece
from pipeline.sources.reading import open_source
from pipeline.stages.base import Stage
from pipeline.stages.task import Task
from pipeline.stages.tokens import EXAMPLE_TABLE, REJECTS, TokensInfo, merge_tails
from pipeline.storage.layout import Layout
from pipeline.storage.manifest import FieldInfo, Rejected, TokenPart
from pipeline.storage.shard import mapped

_UNKNOWN = -1
_BYTES_AN_EXAMPLE = 64
Places = list[tuple[list[list[int]], int]]  # for each part, the file numbers of each piece, and the lines before it


class ShapesInfo(Struct):
    """What this stage tells later ones, in its receipt."""

    layout: Layout
    fields: dict[str, FieldInfo]
    parts: list[TokenPart]
    ranges: dict[str, tuple[int, int]]
    rows_read: int
    rows_kept: int
    rows_truncated: int
    notes: list[str]
    as_int16: list[str] = []  # the scaled arrays that lose nothing by that


class SplitStage(Stage):
    """A stage with one task a split, which holds a few numbers for each example in memory."""

    def infos(self, *splits: str) -> list[TokensInfo]:
        folders = [folder for split in splits for folder in self.graph.folders("tokens", split)]
        return [self.artifacts.info(folder, TokensInfo) for folder in folders]

    def mem_mb(self, task: Task) -> int:
        """Examples are counted once the split is tokenized, which is when Snakemake asks last."""
        examples = task.bytes // 100
        with suppress(OSError, msgspec.DecodeError):
            examples = sum(info.examples for info in self.infos(task.split))
        return 200 + (_BYTES_AN_EXAMPLE * examples >> 20)

    def refusal(self, task: Task, file: int, line: int, problem: str) -> InputError:
        source = open_source(self.dataset, task.split, self.workspace.root)
        return InputError(f"{source.locate(Piece([self.graph.source_names(task.split)[file]]), line)}: {problem}")

    def seal(
        self,
        task: Task,
        tables: Mapping[str, np.ndarray],
        rejects: Iterable[Rejected],
        info: Struct,
        written: Iterable[str] = (),
    ) -> None:
        """`written` names the tables that are in the folder already."""
        folder = self.artifacts.path(task.folder)
        for name, table in tables.items():
            with atomic_writer(folder / f"{name}.npy") as file:
                np.save(file, np.ascontiguousarray(table), allow_pickle=False)
        with atomic_writer(folder / REJECTS) as file:
            file.writelines(msgspec.json.encode(rejected) + b"\n" for rejected in rejects)
        self.artifacts.seal(task.folder, [*(f"{name}.npy" for name in (*tables, *written)), REJECTS], info)


def whole_rows(reasons: dict[int, str], opens_row: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """A row is left out with all its windows. Returns those examples, and the reason at each row's first."""
    if not reasons:
        return np.zeros(0, np.int64), {}
    rows = Ragged(np.arange(len(opens_row)), np.append(np.flatnonzero(opens_row), len(opens_row)))
    by_row = {int(rows.row_of(np.array(example))): reason for example, reason in sorted(reasons.items())}
    return rows.take(np.array(list(by_row))).values, {int(rows.offsets[row]): reason for row, reason in by_row.items()}


class Shapes(SplitStage):
    name, version = "shapes", 3

    def tasks(self) -> Iterator[Task]:
        graph, learns = self.graph, any(map(self._learns, self.workspace.fields))
        training = [each for split in self._training_splits for each in graph.folders("tokens", split) if learns]
        learning = [field.finishing_settings() for field in self.workspace.fields.values()]
        for split, parts in graph.parts.items():
            tokens, size = graph.folders("tokens", split), sum(part.bytes for part in parts)
            yield self.task((split, tokens, training, graph.like, learning), tokens + training, split=split, bytes=size)

    def _learns(self, name: str) -> bool:
        return self.workspace.fields[name].learns and name not in self.graph.like

    @property
    def _training_splits(self) -> list[str]:
        return [self.dataset.training_split, *self.dataset.holdout]

    def run(self, task: Task) -> None:
        folders, infos = self.graph.folders("tokens", task.split), self.infos(task.split)
        fields, tails = self._describe_fields(infos)
        present, classes = (
            {name for info in infos for name in info.present},
            {n: f.classes or [] for n, f in fields.items()},
        )
        layout, places = infos[0].layout.narrowed_to(present, classes, tails), self._places(task.split, infos)
        exact = [spec.key for spec in layout.arrays if spec.scale and not any(spec.key in i.inexact for i in infos)]
        layout = self.workspace.fields.with_learned(layout, fields)
        parts = [_token_part(folder, info, fields) for folder, info in zip(folders, infos, strict=True)]

        table = np.empty((4 + len(infos[0].layout.axes), sum(info.examples for info in infos)), np.int32)
        (file, line, supervised, opens_row), lengths = table[:4], table[4:]
        unknown: dict[int, str] = {}
        start = 0
        for part, info, (files, lines_before) in zip(parts, infos, places, strict=True):
            own, folder = slice(start, start + info.examples), self.artifacts.path(part.folder)
            table[:, own] = np.fromfile(folder / EXAMPLE_TABLE, np.int32).reshape(-1, len(table)).T
            file[own] = np.array([numbers[0] for numbers in files], np.int32).take(file[own])
            line[own] += lines_before
            for example, name, value in _unknown_classes(folder, part, info):
                unknown[start + example] = (
                    f"{name} has the class {quoted(value)}, which {self._training_splits[0]} lacks"
                )
            start += info.examples
        excluded, reasons = whole_rows(unknown, opens_row)
        rejects = [Rejected(int(file[example]), int(line[example]), reason) for example, reason in reasons.items()]
        if rejects and self.dataset.on_bad_row == "error":
            advice = "Correct it, give the field its `classes` or its `unlabelled` value, or set on_bad_row: skip."
            raise self.refusal(task, rejects[0].file, rejects[0].line, f"{rejects[0].reason}.\n{advice}")

        rows_kept, all_rejects = (
            sum(info.rows_kept for info in infos) - len(rejects),
            chain(self._rejects(folders, places, infos), rejects),
        )
        if not rows_kept:
            raise self._nothing_kept(task, next(all_rejects, None))
        by_axis = dict(zip(infos[0].layout.axes, lengths, strict=True))
        tables = {
            "shape_info": np.stack([by_axis[axis] for axis in layout.planned_axes], 1),
            "origins": narrowed(table[:2]).T,
            "details": narrowed(
                np.stack([supervised, opens_row, *(by_axis[a] for a in layout.axes if not a.planned)], 1)
            ),
            "excluded": excluded,
        }
        ranges: dict[str, tuple[int, int]] = {}
        for key, own_range in chain.from_iterable(info.ranges.items() for info in infos):
            ends = (*own_range, *ranges.get(key, ()))
            ranges[key] = min(ends), max(ends)
        summary = ShapesInfo(
            layout,
            fields,
            parts,
            ranges,
            rows_read=sum(info.rows_read for info in infos),
            rows_kept=rows_kept,
            rows_truncated=sum(info.rows_truncated for info in infos),
            notes=[*sorted({note for info in infos for note in info.notes}), *self._counted(task, infos)],
            as_int16=exact,
        )
        strings = [name for field in layout.strings for name in self._join_strings(task, field, folders)]
        self.seal(task, tables, all_rejects, summary, strings)

    def _counted(self, task: Task, infos: list[TokensInfo]) -> Iterator[str]:
        totals = sorted(sum((Counter(info.counts) for info in infos), Counter()).items())
        for name, field in self.workspace.fields.items():
            own = {what.removeprefix(f"{name}: "): count for what, count in totals if what.startswith(f"{name}: ")}
            try:
                yield from (f"{task.split}, {name}: {note}" for note in field.notes(own))
            except InputError as error:
                raise InputError(f"{listed(self.graph.source_names(task.split), 3)}: {error}") from None

    def _join_strings(self, task: Task, field: str, folders: list[str]) -> list[str]:
        """Write a string field's two tables, a part at a time, and return their names."""
        names, home = [f"{field}.values", f"{field}.offsets"], self.artifacts.path(task.folder)
        values, offsets = ([self.artifacts.path(folder) / name for folder in folders] for name in names)
        firsts = offsets_of(np.array([path.stat().st_size for path in values]))
        count = sum(path.stat().st_size // 8 - 1 for path in offsets)
        with atomic_writer(home / f"{names[0]}.npy") as text, atomic_writer(home / f"{names[1]}.npy") as ends:
            for file, dtype, size in ((text, "|u1", int(firsts[-1])), (ends, "<i8", count + 1)):
                np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": (size,)})
            ends.write(bytes(8))
            for own_values, own_offsets, first in zip(values, offsets, firsts, strict=False):
                text.write(mapped(own_values).data)
                ends.write((mapped(own_offsets, np.int64)[1:] + first).data)
        return names

    def _nothing_kept(self, task: Task, first: Rejected | None) -> InputError:
        what = f"split {task.split!r} of {self.graph.name}"
        if first:
            return self.refusal(task, first.file, first.line, f"{first.reason}\nNo row of {what} is left.")
        advice = "Change its share under `holdout`." if self.graph.parts[task.split][0].share else "Check the file."
        return InputError(f"{self.graph.source_names(task.split)[0]}: {what} has no rows.\n{advice}")

    def _places(self, split: str, infos: list[TokensInfo]) -> Places:
        numbers = {path: number for number, path in enumerate(self.graph.source_names(split))}
        places, lines, previous = [], 0, None
        for part, info in zip(self.graph.parts[split], infos, strict=True):
            if previous is None or previous[0].pieces != part.pieces:
                lines = lines + previous[1].newlines if previous and part.pieces[0].start else 0
            places.append(([[numbers[path] for path in piece.paths] for piece in part.pieces], lines))
            previous = part, info
        return places

    def _rejects(self, folders: list[str], places: Places, infos: list[TokensInfo]) -> Iterator[Rejected]:
        rows_before = accumulate((info.rows_kept for info in infos), initial=0)
        for folder, (files, lines_before), first in zip(folders, places, rows_before, strict=False):
            with open(self.artifacts.path(folder) / REJECTS, "rb") as lines:
                for piece, column, line, reason, after in map(msgspec.json.decode, lines):
                    yield Rejected(files[piece][column], lines_before + line, reason, first + after)

    def _describe_fields(self, own: list[TokensInfo]) -> tuple[dict[str, FieldInfo], dict[str, tuple[int, ...]]]:
        fields, tails = {}, dict[str, tuple[int, ...]]()
        for info in own:
            merge_tails(tails, info.tails)
        for name, field in self.workspace.fields.items():
            fields[name] = FieldInfo(self.dataset.fields[name]["type"], own[0].vocabularies.get(name))
            if taken := self.graph.like.get(name):
                fields[name] = replace(taken, type=fields[name].type, vocabulary=fields[name].vocabulary)
                merge_tails(tails, {name: (len(taken.mean),)} if taken.mean else {})
                continue
            with_holdouts = self.infos(*self._training_splits) if field.learns else []
            summed = [
                info for info in with_holdouts[: len(self.graph.parts[self._training_splits[0]])] if name in info.sums
            ]
            for info in summed:
                merge_tails(tails, {name: info.tails[name]} if name in info.tails else {})
            classes = {each for info in with_holdouts for each in info.classes.get(name, ())}
            declared = dict.fromkeys(each for info in with_holdouts for each in info.declared.get(name, ()))
            sums = np.sum([info.sums[name] for info in summed], 0) if summed else None
            try:
                field.finish(fields[name], Learned(classes, sums, list(declared)))
            except InputError as error:
                raise InputError(f"{self.graph.name}: {error}") from None
        return fields, tails


def _token_part(folder: str, info: TokensInfo, fields: dict[str, FieldInfo]) -> TokenPart:
    class_ids = {}
    for name, own in info.classes.items():
        numbers = {each: number for number, each in enumerate(fields[name].classes or ())}
        class_ids[name] = [numbers.get(each, _UNKNOWN) for each in own]
    return TokenPart(folder, info.examples, {spec.key: spec.dtype for spec in info.layout.arrays}, class_ids)


def _unknown_classes(folder: Path, part: TokenPart, info: TokensInfo) -> Iterator[tuple[int, str, str]]:
    """The example, the field and the class; an example's first comes last."""
    for name, numbers in part.class_ids.items():
        if _UNKNOWN in numbers:
            codes = Ragged(
                np.fromfile(folder / f"{name}.values", part.dtypes[name]),
                np.fromfile(folder / f"{name}.offsets", np.int64),
            )
            places = np.flatnonzero(np.isin(codes.values, np.flatnonzero(np.array(numbers) == _UNKNOWN)))[::-1]
            for example, place in zip(codes.row_of(places).tolist(), places, strict=True):
                yield example, name, info.classes[name][codes.values[place]]
