"""How many rows a batch of given widths may hold, and the greedy cut of an ordered list into such batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.config import Batching

_UNBOUNDED = 2**31 - 1
_LOOK_AHEAD = 1 << 16  # rows


@dataclass(frozen=True)
class Bounds:
    settings: Batching
    fields: Sequence[Sequence[int]]  # the columns of each field; a document's S and L multiply

    def areas(self, widths: np.ndarray) -> list[np.ndarray]:
        """[n, K] -> the padded size of one row, for each field."""
        return [
            widths[:, columns[0]].astype(np.int64) if len(columns) == 1 else widths[:, columns].prod(1, np.int64)
            for columns in self.fields
        ]

    def capacity(self, widths: np.ndarray) -> np.ndarray:
        """[n, K] -> [n]; 0 where even one row breaks a bound."""
        settings, areas = self.settings, self.areas(widths)
        rows = np.full(len(widths), min(settings.batch_size or _UNBOUNDED, settings.max_batch_size or _UNBOUNDED))
        for area in areas if settings.max_frames else ():
            np.minimum(rows, settings.max_frames // np.maximum(area, 1), out=rows)
        if settings.max_joint:
            lattice = areas[0] * (areas[1] + 1) if len(areas) > 1 else areas[0]  # A split may lack its targets.
            np.minimum(rows, settings.max_joint // np.maximum(lattice, 1), out=rows)
        return rows


def cut_greedily(shapes: np.ndarray, bounds: Bounds) -> np.ndarray:
    """The sizes of the batches that come of filling each as far as the bounds allow. A row is never left out."""
    sizes: list[int] = []
    repeats = []
    start, ahead = 0, 1
    while start < len(shapes):
        size = _first_batch(shapes[start:], bounds, sizes[-1] if sizes else 64)
        # Neighbouring batches tend to be of one size, so a run of them is tried at once.
        count = 1 + _batches_of_size(shapes[start + size :], bounds, size, ahead)
        ahead = min(2 * count, _LOOK_AHEAD // size + 1) if count > 1 or sizes[-1:] == [size] else 0
        sizes.append(size)
        repeats.append(count)
        start += size * count
    return np.repeat(np.array(sizes, np.int64), repeats)


def _first_batch(shapes: np.ndarray, bounds: Bounds, guess: int) -> int:
    while True:
        guess = 2 * guess + 1
        capacity = bounds.capacity(np.maximum.accumulate(shapes[:guess]))
        size = int(np.count_nonzero(capacity > np.arange(len(capacity))))
        if size < guess:
            return max(size, 1)


def _batches_of_size(shapes: np.ndarray, bounds: Bounds, size: int, most: int) -> int:
    """How many batches in a row the greedy cut would give exactly `size` rows."""
    count = min(most, (len(shapes) - 1) // size)
    if count <= 0:
        return 0
    widths = np.maximum.reduceat(shapes[: count * size], np.arange(0, count * size, size))
    with_next_row = np.maximum(widths, shapes[size : count * size + 1 : size])
    exact = (np.maximum(bounds.capacity(widths), 1) >= size) & (bounds.capacity(with_next_row) <= size)
    return count if exact.all() else int(exact.argmin())
