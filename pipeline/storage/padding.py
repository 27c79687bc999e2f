"""The padder. Ids, tags, features, documents and packed rows all go through `pad`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.ragged import Ragged, gather_spans


class Scattered(NamedTuple):
    """Rows that have not been copied into order yet, since padding will do that anyway."""

    blocks: Sequence[np.ndarray]  # flat; `starts` count through them as if they were one
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, ragged: Ragged) -> "Scattered":
        return cls([ragged.values], ragged.offsets[:-1], ragged.lengths)

    def in_order(self) -> Ragged:
        return Ragged.from_lengths(gather_spans(np.concatenate(self.blocks), self.starts, self.lengths), self.lengths)


def pad(rows: Scattered, widths: np.ndarray, filler: float, dtype: str | np.dtype, *, left: bool = False) -> np.ndarray:
    """Fill each row up to its own width. The result is flat."""
    gaps = widths - rows.lengths
    padding = np.full(int(gaps.max(initial=0)), filler, dtype)
    pool = np.concatenate([*rows.blocks, padding], dtype=dtype, casting="unsafe")
    if not len(padding) and widths.max(initial=0) == 1 == widths.min(initial=1):
        return np.asarray(pool[rows.starts])
    starts, counts = np.empty((2, len(gaps), 2), np.int64)
    data, gap = (1, 0) if left else (0, 1)
    starts[:, data], counts[:, data] = rows.starts, rows.lengths
    starts[:, gap], counts[:, gap] = len(pool) - len(padding), gaps
    return gather_spans(pool, starts.ravel(), counts.ravel())


@lru_cache(4096)
def _masks_by_gap(width: int) -> np.ndarray:
    """Row g has g False at its end. All rows are windows on one array, so this takes 2 x width bytes."""
    line = np.arange(2 * width) < width
    return np.ndarray((width + 1, width), bool, line, strides=(1, 1))


def mask_of(lengths: np.ndarray, width: int, *, left: bool = False) -> np.ndarray:
    """[...] -> [..., width], True on data."""
    masks = _masks_by_gap(width) if width <= 4096 else _masks_by_gap.__wrapped__(width)
    return ~masks[lengths] if left else masks[::-1][lengths]
