"""The batches of a trainer's step.

A step of one length trains a model worse than one of all lengths. So where a step has few batches, several steps pool
theirs, and each takes a share of the rows of every one. Neither the number of steps nor their size changes.
"""

from collections.abc import Iterator

import torch

from pipeline.loading.batch import Batch
from pipeline.loading.dataset import ShardDataset

_BATCHES_A_STEP = 4


def steps_to_pool(shards: ShardDataset) -> int:
    """1 where a batch must stay whole, or is not of one length. Ranks must take equally many backward passes."""
    batching, is_shuffled = shards.manifest.config["batching"], shards.settings()["shuffle"]
    stays_whole = shards.time_major or any(batching.get(setting) for setting in ("pack", "max_shapes", "distinct"))
    if stays_whole or shards.world_size > 1 or not (batching["sort"] and is_shuffled):
        return 1
    return max(1, _BATCHES_A_STEP // shards.accumulate)


def shares_of(shards: ShardDataset, accumulate: int, epoch: int, step: int) -> Iterator[Batch]:
    """The batches of one step of an epoch. `shards` accumulates those of all the pooled steps."""
    group, turn = divmod(step * accumulate, shards.accumulate)
    pooled = range(shards.batches_a_rank)[group * shards.accumulate :][: shards.accumulate]
    steps = -(-len(pooled) // accumulate)
    for at, index in enumerate(pooled):
        batch = shards.batch_at(epoch, index)
        # Each batch begins at another step, so every step gets rows even if the batches have only one.
        if len(rows := torch.arange(len(batch))[(turn // accumulate - at) % steps :: steps]):
            yield batch.take(rows)
