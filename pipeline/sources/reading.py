"""The rows of one part: read, transformed, and narrowed to the part's share, a block at a time on several threads."""

import copy
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash

from pipeline.config import Dataset
from pipeline.config.model import Paths
from pipeline.config.parsing import parse
from pipeline.errors import InputError, quoted
from pipeline.sources.base import ALL_ROWS, Part, Source
from pipeline.sources.files import Files
from pipeline.sources.formats.streams import BLOCK_BYTES
from pipeline.sources.hook import Hook
from pipeline.sources.matching import matches
from pipeline.sources.rows import Block, Rejection, Rows, Wanted, as_list
from pipeline.threads import in_order
from pipeline.user_code import UserCode

LINKED_ROWS = 8  # in a block. A row with an audio file is worth megabytes of text.
T = TypeVar("T")
Taken = tuple[Rows, list[Rejection]]  # with the rows that the hook dropped


def own_source(dataset: Dataset, split: str) -> str | None:
    """The `module:Class` of a split that has a source of the user's own."""
    given = dataset.splits.get(split) or dataset.splits[dataset.training_split]
    reference = given.get("type") if isinstance(given, dict) else None
    return reference if isinstance(reference, str) and re.fullmatch(r".+:\w+", reference) else None


def code_files(dataset: Dataset, split: str, root: Path) -> list[str]:
    """The user's own files that decide a split's rows: those of its source and of the hook, and the hook's data."""
    references = filter(None, [own_source(dataset, split), dataset.transform])
    files = [path for reference in references for path in UserCode(reference, root).files()]
    for pattern in dataset.transform_files:
        found = matches(os.path.join(glob.escape(str(root)), os.path.expanduser(pattern))) or [str(root / pattern)]
        files += [os.path.relpath(path, root) for path in found]
    return files


def open_source(dataset: Dataset, split: str, root: Path, local_path: Callable[[str], str] = str) -> Source:
    """The source of a split. That of a holdout is the training split's."""
    given: Any = dataset.splits.get(split) or dataset.splits[dataset.training_split]
    kind, annotation = Files, Paths | dict[str, Paths]
    if reference := own_source(dataset, split):
        kind = UserCode(reference, root).load(Source)
        given, annotation = {key: value for key, value in given.items() if key != "type"}, kind.Settings
    return kind(
        parse(given, annotation, f"splits.{split}"),
        dataset.reading_of(split),
        lambda path: str(root / local_path(path)),
    )


class PartReader:
    """Reads one part of a split. `sides` gives what decides on which side of a holdout each row falls."""

    def __init__(
        self,
        source: Source,
        part: Part,
        dataset: Dataset,
        split: str,
        root: Path,
        wanted: Wanted,
        sides: Callable[[Rows], Iterable[Any]],
    ) -> None:
        self._source, self._part, self._dataset, self._wanted, self._sides = source, part, dataset, wanted, sides
        self._hook = Hook.named(dataset.transform, dataset.read_as(split), root) if dataset.transform else None
        self._hook_lock, self._split = Lock(), dataset.read_as(split)
        self.newlines = 0
        self.progress = 0.0

    def map(self, function: Callable[[Rows, list[Rejection]], T], threads: int, block_bytes: int = 0) -> Iterator[T]:
        """`block_bytes` asks for larger blocks than the readers give."""

        def job(take: Callable[[], Taken]) -> T:
            return function(*self._own_share(*take()))

        return in_order(
            (partial(job, take) for take in (self._ranged() if self._part.rows else self._grouped(block_bytes))),
            threads,
        )

    def all_rows(self) -> Iterator[Taken]:
        return (take() for take in self._grouped())

    def every(self, step: int) -> Iterator[Rows]:
        """This part's own rows of the first block, and of every `step`-th after it. The others are not parsed."""
        return (self._own_share(*take())[0] for take in islice(self._grouped(), 0, None, step))

    def opening_rows(self, count: int) -> Rows | None:
        """The first rows of the file that this part starts in, whichever share of it the part has."""
        piece, whole = self._part.pieces[0], copy.copy(self)
        whole._part = Part([msgspec.structs.replace(piece, start=0, stop=None) if piece.format else piece], 0)
        rows = next((rows for rows, _ in whole.all_rows() if len(rows)), None)
        return rows and rows.take(np.arange(min(count, len(rows))))

    def refuse(self, bad: list[Rejection]) -> None:
        """Stop at the first bad row, unless the dataset skips them."""
        if bad and self._dataset.on_bad_row == "error":
            first = min(bad)
            advice = "\nOr set on_bad_row: skip, which leaves such rows out and records them."
            place = self._source.locate(self._part.pieces[first.source], first.line, first.column)
            raise InputError(f"{place}: {first.reason}{advice}")

    def _grouped(self, block_bytes: int = 0) -> Iterator[Callable[[], Taken]]:
        """Small files share a block, so that they cost no more than one large file."""
        wanted = self._wanted._replace(everything=bool(self._hook))
        group: list[tuple[int, Block]] = []
        size = done = 0
        start, stop = self._part.blocks or (0, float("inf"))
        for number, piece in enumerate(self._part.pieces):
            if group and piece.format in ("parquet", "arrow"):  # It may name its classes in its own way.
                yield partial(self._parse, group)
                group, size = [], 0
            for block in self._source.read(piece, wanted):
                if done >= stop:
                    break
                if done >= start:
                    group.append((number, block))
                    size, self.newlines = size + block.size, self.newlines + block.lines
                done += block.size
                if size >= max(BLOCK_BYTES, min(block_bytes, self._part.bytes // 8)) * 0.9:
                    self.progress = (done - start) / max(self._part.bytes, 1)
                    yield partial(self._parse, group)
                    group, size = [], 0
        if group:
            yield partial(self._parse, group)

    def _parse(self, group: list[tuple[int, Block]]) -> Taken:
        rows = Rows.concat([block.parse().from_source(number) for number, block in group])
        rows = self._of_this_split(rows, column) if (column := self._dataset.read.split_column) else rows
        if not self._hook:
            return rows, []
        with self._hook_lock:  # Users do not write hooks for threads.
            return self._hook(rows, self._wanted)

    def _of_this_split(self, rows: Rows, column: str) -> Rows:
        names = list(map(str, as_list(rows.columns.get(column, [None] * len(rows)))))
        strays = {
            row: f"its {column} is {quoted(name)}, which is not under `splits`.\nAdd that split."
            for row, name in enumerate(names)
            if name not in self._dataset.splits and self._split == self._dataset.training_split
        }
        own = rows.take(np.flatnonzero([name == self._split for name in names]))
        return replace(own, bad=rows.bad + rows.rejections(strays))

    def _ranged(self) -> Iterator[Callable[[], Taken]]:
        """A few rows at a time. A row that could not be read goes with the one before it."""
        assert self._part.rows is not None
        (start, stop), base = self._part.rows, 0
        for rows, dropped in self.all_rows():
            ends = [*range(max(start - base, 0), min(stop - base, len(rows)), LINKED_ROWS), min(stop - base, len(rows))]
            ranges = [(0, 0)] if start < base <= stop or start == base == 0 else []
            bad, gone = (list(zip(rows.count_before(each), each, strict=True)) for each in (rows.bad, dropped))
            for first, end in (*ranges, *pairwise(ends)):
                own_bad, own_dropped = (
                    [each for at, each in some if at == end or first < at < end] for some in (bad, gone)
                )
                self.progress = (
                    self.progress if self._part.rows == ALL_ROWS else (base + first - start) / max(stop - start, 1)
                )
                yield partial(_just, replace(rows.take(np.arange(first, end)), bad=own_bad), own_dropped)
            base += len(rows)

    def _own_share(self, rows: Rows, dropped: list[Rejection]) -> Taken:
        """Rows with the same inputs hash alike whatever their labels, so a duplicate cannot leak across a holdout."""
        if self._part.share is None:
            return rows, dropped
        (low, high), dataset = self._part.share, self._dataset
        hashes = [
            xxhash.xxh3_64_intdigest(_spelled(content), dataset.holdout_seed) >> 11 for content in self._sides(rows)
        ]
        places = np.array(hashes, np.float64) / 2**53
        own = rows.take(np.flatnonzero((low <= places) & (places < high)))
        return (own, dropped) if high == 1 else (replace(own, bad=[]), [])


def _just(rows: Rows, dropped: list[Rejection]) -> Taken:
    return rows, dropped


def _spelled(content: object) -> bytes:
    try:
        return msgspec.json.encode(content, enc_hook=repr)
    except (UnicodeError, RecursionError, TypeError):  # Such a row is bad, in whichever split it lands.
        return b""
