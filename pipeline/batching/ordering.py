"""Orders in which neighbouring rows have similar shapes."""

from itertools import pairwise

import numpy as np

from pipeline.batching.bounds import Bounds
from pipeline.ragged import Ragged, narrowed, positions_within, run_offsets

_SAMPLE = 200_000
_WORTH_BANDS = 4  # rows


def hashed_order(count: int, *seed: int) -> np.ndarray:
    """A permutation, from SplitMix64: NumPy's generators may change between releases, and this must not."""
    keys = np.arange(count, dtype=np.uint64)
    state = np.zeros(1, np.uint64)
    for part in seed:
        state = mixed(state + np.uint64(int(part) % 2**64))
    keys = mixed(keys + state)
    # With the index in the low bits, a plain sort does the work of the much slower argsort.
    bits = np.uint64(max(count - 1, 1).bit_length())
    keys >>= bits
    keys <<= bits
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort()
    keys &= (np.uint64(1) << bits) - np.uint64(1)
    return keys.view(np.int64)


def mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64, in place."""
    keys += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


def fingerprints(rows: Ragged, starts: np.ndarray | None = None) -> np.ndarray:
    """A hash of each row's integers and their positions. Given their `starts`, a row's pieces add up to the whole."""
    positions = positions_within(rows.lengths) + (0 if starts is None else np.repeat(starts, rows.lengths))
    placed = mixed(rows.values.astype(np.uint64) + (positions << 40).view(np.uint64))
    return rows.with_values(placed.view(np.int64)).row_sums().view(np.uint64)


def ascending(keys: np.ndarray) -> np.ndarray:
    """A stable argsort; on narrow integers NumPy makes it a radix sort."""
    return np.argsort(narrowed(keys), kind="stable")


def descending(keys: np.ndarray) -> np.ndarray:
    return ascending(keys.max(initial=0) - keys)


def banded_order(shapes: np.ndarray, bounds: Bounds, band_scale: float) -> np.ndarray:
    """Longest first on the first axis, in bands, with each band ordered by the axes after it.

    A plain sort by (T, U) leaves too few rows of each T to match them on U. A band trades a little padding on T for
    much less on U. Bands run up and down in turn, so that a batch across two of them still holds like shapes.
    """
    varying = [axis for axis in range(shapes.shape[1]) if len(shapes) and np.ptp(shapes[:, axis])]
    return _ordered(shapes, varying, bounds, band_scale)


def _ordered(shapes: np.ndarray, axes: list[int], bounds: Bounds, band_scale: float) -> np.ndarray:
    if not axes or len(shapes) < 2:
        return np.arange(len(shapes))
    order = descending(shapes[:, axes[0]])
    if len(axes) == 1 or len(shapes) < _WORTH_BANDS:
        return order
    borders = _band_borders(shapes, order, axes, bounds, band_scale)
    for band, (start, stop) in enumerate(pairwise(borders)):
        rows = order[start:stop]
        inner = _ordered(shapes.take(rows, 0), axes[1:], bounds, band_scale)
        order[start:stop] = rows[inner[::-1] if band % 2 else inner]
    return order


def _band_borders(shapes: np.ndarray, order: np.ndarray, axes: list[int], bounds: Bounds, scale: float) -> np.ndarray:
    """Make each batch a cube in log-lengths, which wastes the same share on every axis.

    With `density` rows to a unit of log T and the other axes spread over `volume`, a cube of side d holds
    density * d^K / volume rows. Setting that to the batch size gives the width d of a band.
    """
    count = len(order)
    step = -(-count // _SAMPLE)
    sample = shapes.take(order[::step], 0)
    logs = np.log(np.maximum(sample[:, axes], 1))
    knots = np.unique(np.linspace(0, len(sample) - 1, min(len(sample) // 50, 200) + 2).astype(np.int64))
    rows = np.diff(knots)
    spans = -np.diff(logs[knots, 0])
    means = np.add.reduceat(logs[:-1, 1:], knots[:-1]) / rows[:, None]
    variances = np.add.reduceat(logs[:-1, 1:] ** 2, knots[:-1]) / rows[:, None] - means**2
    volumes = (6 * np.sqrt(np.maximum(variances, 1e-6))).prod(1)  # three deviations to either side
    batch_rows = np.maximum(bounds.capacity(sample[knots[:-1] + rows // 2]), 1)
    bands = spans / np.maximum((batch_rows * volumes * spans / (rows * step)) ** (1 / len(axes)) * scale, 1e-12)
    bands = np.minimum(bands, count * rows / rows.sum() / batch_rows)  # No band is smaller than a batch.
    progress = np.concatenate([[0], np.cumsum(bands + 1e-9)])
    wanted = np.interp(np.linspace(0, progress[-1], max(1, round(progress[-1])) + 1), progress, knots * step)
    # Rows of one length stay in one band: parting them would gain nothing.
    changes = run_offsets(shapes[:, axes[0]][order])
    nearest = changes[np.rint(np.interp(wanted[1:-1], changes, np.arange(len(changes)))).astype(np.int64)]
    borders = np.unique(np.concatenate([[0], nearest, [count]]))
    # A band that reaches just past a length at which one more row fits would lose that row in every batch.
    alone = np.zeros((len(changes) - 1, shapes.shape[1]), shapes.dtype)
    alone[:, axes[0]] = shapes[order[changes[:-1]], axes[0]]
    steps = changes[run_offsets(bounds.capacity(alone))]
    closest = steps[np.rint(np.interp(borders, steps, np.arange(len(steps)))).astype(np.int64)]
    reach = np.gradient(borders) / 2
    return np.unique(np.where(np.abs(closest - borders) <= reach, closest, borders))
