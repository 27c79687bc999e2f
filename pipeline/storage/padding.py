"""The padder. Ids, tags, features, documents and packed rows all go through `pad`."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.ragged import Ragged, copy_spans, lengths_of, offsets_of


class Scattered(NamedTuple):
    """Rows that still lie where they are stored, so that padding is the only copy. A row is one span or several."""

    lengths: np.ndarray  # of the spans
    groups: np.ndarray  # the offsets that group the spans into rows
    blocks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]  # flat values, the spans in them, and where they start

    @classmethod
    def of(cls, ragged: Ragged) -> "Scattered":
        numbers = np.arange(len(ragged) + 1)
        return cls(ragged.lengths, numbers, [(ragged.values, numbers[:-1], ragged.offsets[:-1])])

    @property
    def row_lengths(self) -> np.ndarray:
        return lengths_of(offsets_of(self.lengths)[self.groups])

    def in_order(self, dtype: str) -> Ragged:
        return Ragged.from_lengths(pad(self, self.row_lengths, 0, dtype), self.row_lengths)


def pad(rows: Scattered, widths: np.ndarray, filler: float, dtype: str | np.dtype, *, left: bool = False) -> np.ndarray:
    """Fill each row up to its own width. The result is flat."""
    offsets = offsets_of(rows.lengths)
    gaps = widths - lengths_of(offsets[rows.groups])
    padded = np.full(widths.sum(), filler, dtype) if gaps.any() else np.empty(widths.sum(), dtype)
    places = offsets[:-1] + (gaps.cumsum() - (0 if left else gaps)).repeat(lengths_of(rows.groups))
    for values, spans, starts in rows.blocks:
        copy_spans(values, starts, rows.lengths[spans], padded, places[spans])
    return padded


@lru_cache(4096)
def _masks_by_gap(width: int) -> np.ndarray:
    """Row g has g False at its end. All rows are windows on one array, so this takes 2 x width bytes."""
    line = np.arange(2 * width) < width
    return np.ndarray((width + 1, width), bool, line, strides=(1, 1))


def mask_of(lengths: np.ndarray, width: int, *, left: bool = False) -> np.ndarray:
    """[...] -> [..., width], True on data."""
    masks = _masks_by_gap(width) if width <= 4096 else _masks_by_gap.__wrapped__(width)
    return ~masks[lengths] if left else masks[::-1][lengths]
