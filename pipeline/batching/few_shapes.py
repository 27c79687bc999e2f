"""`max_shapes`: choose the few batch shapes that waste least, filler rows included."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from pipeline.batching.bounds import Bounds
from pipeline.batching.ordering import descending
from pipeline.errors import ConfigError
from pipeline.ragged import narrowed, run_offsets

_MAX_BORDERS = 1024


def batch_layout(counts: np.ndarray, widths: np.ndarray, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
    """The number of batches for `counts` rows of these widths, and their common height."""
    batches = -(-counts // np.maximum(bounds.capacity(widths), 1))
    fixed = bounds.settings.batch_size and not bounds.settings.max_joint
    return batches, bounds.capacity(widths) if fixed else -(-counts // np.maximum(batches, 1))


def choose_buckets(shapes: np.ndarray, bounds: Bounds, limit: int) -> list[np.ndarray]:
    """Groups of rows that will each share one shape, widest first."""
    chooser = _Chooser(shapes, bounds)
    everything = narrowed(np.arange(len(shapes)))
    ways: list[Callable[..., list[np.ndarray]]] = [partial(chooser.along, axis=axis) for axis in range(shapes.shape[1])]
    ways += [chooser.by_halving] * (shapes.shape[1] > 1)
    best = min((way(everything, limit=limit) for way in ways), key=chooser.total_cost)
    if not np.isfinite(chooser.total_cost(best)):
        raise ConfigError(f"batching.max_shapes: no {limit} shapes hold all rows within the bounds. Raise it, or them.")
    return sorted(best, key=lambda rows: -shapes[rows, 0].max())


def fill_buckets(shapes: np.ndarray, widths: np.ndarray, bounds: Bounds) -> list[np.ndarray]:
    """For each of the given widths, the rows that fit none smaller. Widths that break a bound are the last resort."""
    chosen = np.zeros(len(shapes), np.int64)
    for bucket in np.lexsort((np.sum(bounds.areas(widths), 0), bounds.capacity(widths) == 0))[::-1]:
        chosen[(shapes <= widths[bucket]).all(1)] = bucket
    return [np.flatnonzero(chosen == bucket) for bucket in range(len(widths))]


class _Chooser:
    def __init__(self, shapes: np.ndarray, bounds: Bounds) -> None:
        self._shapes, self._bounds = shapes, bounds
        self._weights = [1 / max(area.sum(), 1) for area in bounds.areas(shapes)]  # Each field counts alike.

    def _cost(self, counts: np.ndarray, widths: np.ndarray) -> np.ndarray:
        batches, height = batch_layout(counts, widths, self._bounds)
        area = sum(weight * area for weight, area in zip(self._weights, self._bounds.areas(widths), strict=True))
        return np.where(self._bounds.capacity(widths) > 0, batches * height * area, np.inf)

    def total_cost(self, buckets: list[np.ndarray]) -> float:
        widths = np.array([self._shapes[rows].max(0) for rows in buckets])
        return float(self._cost(np.array(list(map(len, buckets))), widths).sum())

    def _runs(self, rows: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows by falling length, the places where a bucket may end, and the widths between those."""
        rows = rows[descending(self._shapes[rows, axis])]
        borders = run_offsets(self._shapes[rows, axis])
        if len(borders) > _MAX_BORDERS:
            # Half spread evenly over the lengths, and half over the rows.
            by_length = np.linspace(0, len(borders) - 1, _MAX_BORDERS // 2).astype(np.int64)
            by_rows = np.searchsorted(borders, np.linspace(0, len(rows), _MAX_BORDERS // 2))
            borders = borders[np.union1d(by_length, by_rows)]
        return rows, borders, np.maximum.reduceat(self._shapes[rows], borders[:-1])

    def along(self, rows: np.ndarray, axis: int, limit: int) -> list[np.ndarray]:
        """The best cut into ranges of one axis, by dynamic programming."""
        rows, borders, widths = self._runs(rows, axis)
        costs = np.full((len(borders), len(borders)), np.inf)
        for start in range(len(widths)):
            counts = borders[start + 1 :] - borders[start]
            costs[start, start + 1 :] = self._cost(counts, np.maximum.accumulate(widths[start:]))
        np.fill_diagonal(costs, 0)  # A bucket may stay unused.
        best, choices = costs[0], []
        for _ in range(limit - 1):
            totals = best[:, None] + costs
            choices.append(totals.argmin(0))
            best = totals.min(0)
        ends = [len(widths)]
        for choice in reversed(choices):
            ends.append(choice[ends[-1]])
        return [rows[start:stop] for start, stop in pairwise(np.unique(borders[[0, *ends]]))]

    def by_halving(self, rows: np.ndarray, limit: int) -> list[np.ndarray]:
        """Keep making the one cut, of any bucket on any axis, that saves most."""
        buckets = [(rows, *self._best_cut(rows))]
        while len(buckets) < limit:
            best = max(range(len(buckets)), key=lambda number: buckets[number][1])
            if buckets[best][1] <= 0:
                break
            buckets += [(half, *self._best_cut(half)) for half in buckets.pop(best)[2]]
        return [bucket for bucket, _, _ in buckets]

    def _best_cut(self, rows: np.ndarray) -> tuple[float, list[np.ndarray]]:
        whole = self.total_cost([rows])
        best: tuple[float, list[np.ndarray]] = (0.0, [])
        for axis in range(self._shapes.shape[1]):
            ordered, borders, widths = self._runs(rows, axis)
            if len(widths) < 2:
                continue
            inner = borders[1:-1]
            costs = self._cost(inner, np.maximum.accumulate(widths)[:-1])
            costs += self._cost(len(rows) - inner, np.maximum.accumulate(widths[::-1])[::-1][1:])
            # A bucket that breaks a bound must be cut, even if no single cut mends it.
            place = int(costs.argmin()) if np.isfinite(costs.min()) else len(inner) // 2
            saving = whole - costs[place] if np.isfinite(whole) else np.inf
            if saving > best[0]:
                best = (float(saving), np.split(ordered, [inner[place]]))
        return best
