"""Which batch each rank takes at each step. Pure arithmetic: no rank needs to hear from another."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.batching.ordering import ascending, hashed_order
from pipeline.ragged import positions_within, run_offsets

NO_BATCH = -1
_STEPS_DEALT_TOGETHER = 32
_ALIKE_IN_COST = 1.08  # Batches whose costs lie within this factor may run side by side in any combination.


class Sizes(NamedTuple):
    """Of each stored batch."""

    costs: np.ndarray
    lengths: np.ndarray


def shuffled(count: int, seed: int, epoch: int, shard_of: np.ndarray, shards_at_once: int | None) -> np.ndarray:
    """All batches in random order or, where few shards can be at hand, random within random groups of shards."""
    order = hashed_order(count, seed, epoch)
    if shards_at_once is None:
        return order
    groups = hashed_order(int(shard_of[-1]) + 1, seed, epoch, 1) // shards_at_once
    return order[ascending(groups[shard_of[order]])]


def _spread(groups: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """An order, by group, in which each `size` neighbours take one from each of `size` bands of their group's lengths.

    Within a band the given order stays, which is random.
    """
    by_length = np.lexsort((lengths, groups))
    counts = np.diff(run_offsets(groups[by_length]))
    bands = np.empty(len(groups), np.int64)
    bands[by_length] = positions_within(counts) * size // np.repeat(counts, counts)
    by_band = np.lexsort((bands, groups))
    turns = positions_within(np.diff(run_offsets((groups * size + bands)[by_band])))
    return by_band[np.lexsort((turns, groups[by_band]))]


def deal(order: np.ndarray, world_size: int, accumulate: int, sizes: Sizes | None) -> np.ndarray:
    """[batches of one rank, world_size]. Each `accumulate` rows are one step.

    With `sizes`, batches that are near each other in `order` change places, so that those of a row cost about the same
    and those of a step are of all lengths.
    """
    whole = len(order) // world_size * world_size
    rows = order[:whole].reshape(-1, world_size)
    if sizes is not None and whole and world_size > 1:
        stretch = np.arange(whole) // (world_size * accumulate * _STEPS_DEALT_TOGETHER)
        classes = (np.log(np.maximum(sizes.costs[order[:whole]], 1)) / np.log(_ALIKE_IN_COST)).astype(np.int64)
        places = _spread(stretch * (classes.max() + 1) + classes, sizes.lengths[order[:whole]], world_size)
        places = places.reshape(-1, world_size)
        # Rows come in an order that has nothing to do with their cost: that of a hash of their places.
        rows = order[places[np.lexsort((hashed_order(len(places), int(order[0])), stretch[places[:, 0]]))]]
    if sizes is not None and whole and accumulate > 1:
        stretch = np.arange(len(rows)) // (accumulate * _STEPS_DEALT_TOGETHER)
        rows = rows[_spread(stretch, sizes.lengths[rows].sum(1), accumulate)]
    if whole == len(order):
        return rows
    return np.vstack([rows, np.pad(order[whole:], (0, whole + world_size - len(order)), constant_values=NO_BATCH)])


def remaining(order: np.ndarray, taken: Sequence[Sequence[int]], sizes: Sizes | None) -> np.ndarray:
    """What is left of an epoch, in its own order, after stretches of (world size, batches a rank, accumulate)."""
    for world_size, count, accumulate in taken:
        order = order[~np.isin(order, deal(order, world_size, accumulate, sizes)[:count])]
    return order
