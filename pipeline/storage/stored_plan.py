"""A split's plan as it lies on disk."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.errors import DatasetError
from pipeline.ragged import Ragged
from pipeline.storage.manifest import REBUILD


class Details(NamedTuple):
    """The table `details`, which has a row for each example."""

    supervised: np.ndarray  # its tokens that carry loss
    opens_row: np.ndarray  # 0 for the later windows of a row
    lengths: np.ndarray  # [examples, axes that are not planned]


class Index(NamedTuple):
    """The table `index`, which has a row for each batch."""

    totals: np.ndarray  # [batches, 2]: its examples, and its supervised tokens
    filled: np.ndarray  # its rows that are no filler
    heights: np.ndarray
    widths: np.ndarray  # [batches, the layout's axes]


class StoredPlan:
    """The tables of the `shapes` and `plans` stages. docs/format.md lists them."""

    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate = locate

    @classmethod
    def in_folder(cls, folder: Path) -> "StoredPlan":
        return cls(lambda name: folder / f"{name}.npy")

    def table(self, name: str) -> np.ndarray:
        path = self._locate(name)
        try:
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        except Exception as error:  # A damaged header fails in NumPy's or in Python's own parser.
            raise DatasetError(f"{path} cannot be read ({error}).\n{REBUILD}") from None

    @cached_property
    def index(self) -> Index:
        table = np.array(self.table("index"), np.int64)
        return Index(table[:, :2], table[:, 2], table[:, 3], table[:, 4:])

    @cached_property
    def details(self) -> Details:
        table = self.table("details")
        return Details(table[:, 0], table[:, 1], table[:, 2:])

    @cached_property
    def members(self) -> Ragged:
        """For each batch its examples or, in a packed split, its packed rows."""
        return Ragged.from_lengths(self.table("members"), self.index.filled)

    @cached_property
    def weights(self) -> np.ndarray:
        """[members, 2]: the examples that begin in each, and its supervised tokens."""
        return self.table("weights")

    def strings(self, field: str) -> Ragged:
        """The UTF-8 bytes of a string field, by example."""
        return Ragged(self.table(f"{field}.values"), self.table(f"{field}.offsets"))

    @cached_property
    def packs(self) -> Ragged:
        """For each packed row its segments, as (example, start, length)."""
        return Ragged(self.table("segments"), self.table("pack_offsets"))
