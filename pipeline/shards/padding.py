"""The padder. Ids, tags, features, documents and packed rows all go through `pad`."""

from functools import lru_cache

import numpy as np

from pipeline.ragged import gather_spans, offsets_of


def pad(
    values: np.ndarray, lengths: np.ndarray, widths: np.ndarray, filler: float, *, left: bool = False
) -> np.ndarray:
    """Flat rows of `lengths` items, each filled up to its own width. The result is flat too."""
    gaps = widths - lengths
    pool = np.concatenate([values, np.full(int(gaps.max(initial=0)), filler, values.dtype)])
    starts, counts = np.empty((2, len(lengths), 2), np.int64)
    data, gap = (1, 0) if left else (0, 1)
    starts[:, data], counts[:, data] = offsets_of(lengths)[:-1], lengths
    starts[:, gap], counts[:, gap] = len(values), gaps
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
