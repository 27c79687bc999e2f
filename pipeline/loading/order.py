"""Which batch each rank takes at each step. Pure arithmetic: no rank needs to hear from another."""

from collections.abc import Sequence

import numpy as np

from pipeline.batching.ordering import ascending, hashed_order

NO_BATCH = -1
_STEPS_SORTED_TOGETHER = 32


def shuffled(count: int, seed: int, epoch: int, shard_of: np.ndarray, shards_at_once: int | None) -> np.ndarray:
    """All batches in random order or, where few shards can be at hand, random within random groups of shards."""
    order = hashed_order(count, seed, epoch)
    if shards_at_once is None:
        return order
    groups = hashed_order(int(shard_of[-1]) + 1, seed, epoch, 1) // shards_at_once
    return order[ascending(groups[shard_of[order]])]


def deal(order: np.ndarray, world_size: int, costs: np.ndarray | None) -> np.ndarray:
    """[steps, world_size]. With `costs`, batches that are near each other in `order` are matched by cost."""
    whole = len(order) // world_size * world_size
    steps = order[:whole].reshape(-1, world_size)
    if costs is not None and world_size > 1 and whole:
        stretch = np.arange(whole) // (world_size * _STEPS_SORTED_TOGETHER)
        places = np.lexsort((costs[order[:whole]], stretch)).reshape(-1, world_size)
        # A step comes when its cheapest batch would have come, which is at random, whatever its cost.
        steps = order[places[np.argsort(places[:, 0])]]
    if whole == len(order):
        return steps
    return np.vstack([steps, np.pad(order[whole:], (0, whole + world_size - len(order)), constant_values=NO_BATCH)])


def remaining(order: np.ndarray, taken: Sequence[Sequence[int]], costs: np.ndarray | None) -> np.ndarray:
    """What is left of an epoch after stretches of (world size, steps), in the epoch's own order."""
    for world_size, steps in taken:
        order = order[~np.isin(order, deal(order, world_size, costs)[:steps])]
    return order
