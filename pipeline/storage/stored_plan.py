"""A split's tables as they lie on disk. docs/format.md lists them.

Those with a row for each example come in stretches of consecutive examples, and those of the batches come in pools.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.errors import DatasetError
from pipeline.files import StoredFile, atomic_writer
from pipeline.ragged import Ragged, offsets_of
from pipeline.storage.manifest import REBUILD, Split
from pipeline.storage.shard import mapped
from pipeline.threads import in_order


class Details(NamedTuple):
    """The table `details`, which has a row for each example."""

    supervised: np.ndarray  # its tokens that carry loss
    opens_row: np.ndarray  # 0 for the later windows of a row
    lengths: np.ndarray  # [examples, axes that are not planned]

    @classmethod
    def of(cls, table: np.ndarray) -> "Details":
        return cls(table[:, 0], table[:, 1], table[:, 2:])


class Index(NamedTuple):
    """The table `index`, which has a row for each batch."""

    totals: np.ndarray  # [batches, 2]: its examples, and its supervised tokens
    filled: np.ndarray  # its rows that are no filler
    heights: np.ndarray
    widths: np.ndarray  # [batches, the layout's axes]


def read_table(path: Path) -> np.ndarray:
    """A .npy file, mapped. `np.load` would keep a descriptor open, and a split may have thousands of tables."""
    try:
        with open(path, "rb") as file:
            np.lib.format.read_magic(file)
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
            return mapped(path)[file.tell() :].view(dtype).reshape(shape, order="F" if by_column else "C")
    except Exception as error:  # A damaged header fails in NumPy's or in Python's own parser.
        raise DatasetError(f"{path} cannot be read ({error}).\n{REBUILD}") from None


@contextmanager
def table_writer(path: Path, dtype: np.dtype | str, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends rows to a .npy file of this final shape."""
    with atomic_writer(path) as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield lambda rows: file.write(np.ascontiguousarray(rows, dtype).data)


class Tables:
    """Those of one stretch, or of one pool."""

    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate = locate

    @classmethod
    def in_folder(cls, folder: Path, pool: int | None = None) -> "Tables":
        """Of an artifact. That of a `plans` task may hold several pools."""
        return cls(lambda name: folder / (f"{name}.npy" if pool is None else f"{name}.{pool}.npy"))

    def table(self, name: str) -> np.ndarray:
        return read_table(self._locate(name))

    @cached_property
    def index(self) -> Index:
        table = np.array(self.table("index"), np.int64)
        return Index(table[:, :2], table[:, 2], table[:, 3], table[:, 4:])

    @cached_property
    def details(self) -> Details:
        return Details.of(self.table("details"))

    @cached_property
    def members(self) -> Ragged:
        """For each batch its examples or, in a packed split, its packed rows."""
        return Ragged.from_lengths(self.table("members"), self.index.filled)

    @cached_property
    def weights(self) -> np.ndarray:
        """[members, 2]: the examples that begin in each, and its supervised tokens."""
        return self.table("weights")

    @cached_property
    def packs(self) -> Ragged:
        """For each packed row its segments, as (example, start, length)."""
        return Ragged(self.table("segments"), self.table("pack_offsets"))

    def strings(self, field: str) -> Ragged:
        """The UTF-8 bytes of a string field, by example."""
        return Ragged(self.table(f"{field}.values"), self.table(f"{field}.offsets"))


def named_pieces(name: str, pieces: list[StoredFile]) -> dict[str, StoredFile]:
    """A table's entries in the manifest."""
    return {name: pieces[0]} if len(pieces) == 1 else {f"{name}/{at}": piece for at, piece in enumerate(pieces)}


def pieces_of(tables: Mapping[str, StoredFile], name: str) -> list[StoredFile]:
    pieces = [tables[name]] if name in tables else []
    while f"{name}/{len(pieces)}" in tables:
        pieces.append(tables[f"{name}/{len(pieces)}"])
    return pieces


class StoredPlan(Tables):
    """The tables of a whole split. Serving batches goes through `stretches` and `pools`; `table` joins them all."""

    def __init__(self, split: Split, path_of: Callable[[StoredFile], Path]) -> None:
        def locate(piece: int, name: str) -> Path:
            return path_of(split.tables.get(name) or split.tables[f"{name}/{piece}"])

        self._split, self._path_of = split, path_of
        self.stretch_starts = offsets_of(np.array(split.stretch_examples[:-1], np.int64))
        self.pool_starts = offsets_of(np.array(split.pool_batches or [split.batches]))
        self.stretches = [Tables(partial(locate, number)) for number in range(len(self.stretch_starts))]
        self.pools = [Tables(partial(locate, number)) for number in range(len(self.pool_starts) - 1)]

    def table(self, name: str) -> np.ndarray:
        paths = [partial(self._path_of, piece) for piece in pieces_of(self._split.tables, name)]
        if len(paths) == 1:
            return read_table(paths[0]())
        return np.concatenate(list(map(read_table, in_order(paths, 8))))  # Each may have to be downloaded.

    @cached_property
    def members(self) -> Ragged:
        if not self._split.layout.packed:
            return Ragged.from_lengths(self.table("members"), self.index.filled)
        firsts = offsets_of(np.array([len(pool.packs) for pool in self.pools]))  # Each pool numbers its rows from 0.
        own = [pool.members.values + first for pool, first in zip(self.pools, firsts, strict=False)]
        return Ragged.from_lengths(np.concatenate(own), self.index.filled)

    @cached_property
    def packs(self) -> Ragged:
        return Ragged.concat([pool.packs for pool in self.pools])

    def by_stretch(self, examples: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each stretch that holds some of these examples, their places in the list, and their rows in the stretch."""
        numbers = self.stretch_starts.searchsorted(examples, "right") - 1  # -1 for a filler
        for number in np.unique(numbers[numbers >= 0]).tolist():
            places = np.flatnonzero(numbers == number)
            yield number, places, examples[places] - self.stretch_starts[number]
