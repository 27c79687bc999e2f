"""A split's plan as it lies on disk."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from pipeline.errors import DatasetError
from pipeline.ragged import Ragged
from pipeline.shards.manifest import REBUILD

# The columns of `index`, one row a batch. The width on each of the layout's axes follows them.
EXAMPLES, SUPERVISED, FILLED, HEIGHT, WIDTHS = range(5)
# The columns of `details`, one row an example. Its length on each axis that is not planned follows the first two.
DETAIL_SUPERVISED, DETAIL_OPENS_ROW, DETAIL_LENGTHS = range(3)


class StoredPlan:
    def __init__(self, locate: Callable[[str], Path]) -> None:
        self._locate = locate

    def table(self, name: str) -> np.ndarray:
        path = self._locate(name)
        try:
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        except Exception as error:  # A damaged header fails in NumPy's or in Python's own parser.
            raise DatasetError(f"{path} cannot be read ({error}).\n{REBUILD}") from None

    @cached_property
    def index(self) -> np.ndarray:
        return np.array(self.table("index"), np.int64)

    @cached_property
    def members(self) -> Ragged:
        """For each batch its examples or, in a packed split, its packed rows."""
        return Ragged.from_lengths(self.table("members"), self.index[:, FILLED])

    @cached_property
    def weights(self) -> np.ndarray:
        """[members, 2]: the examples that begin in each, and its supervised tokens."""
        return self.table("weights")

    @cached_property
    def packs(self) -> Ragged:
        """For each packed row its segments, as (example, start, length)."""
        return Ragged(self.table("segments"), self.table("pack_offsets"))
