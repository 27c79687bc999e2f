"""The batches of a trainer's step.

A step of one length trains a model worse than one of all lengths. So where a step has few batches, several steps pool
theirs, and each takes a share of the rows of every one. Neither the number of steps nor their size changes. The steps
of one pool lie far apart, or the optimizer's momentum would add their shares up again.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.loading.batch import Batch
from pipeline.loading.dataset import ShardDataset

_BATCHES_A_STEP = 4
_POOLS_IN_TURN = 32


def steps_to_pool(shards: ShardDataset) -> int:
    """1 where a batch must stay whole, or is not of one length. Ranks must take equally many backward passes."""
    batching, is_shuffled = shards.manifest.config["batching"], shards.settings()["shuffle"]
    stays_whole = shards.time_major or any(batching.get(setting) for setting in ("pack", "max_shapes", "distinct"))
    if stays_whole or shards.world_size > 1 or not (batching["sort"] and is_shuffled):
        return 1
    return max(1, _BATCHES_A_STEP // shards.accumulate)


def _pool_and_turn(step: int, whole_pools: int, steps_a_pool: int) -> tuple[int, int]:
    """A stretch of pools takes turns. A last pool that lacks some batches comes by itself."""
    first = step // (_POOLS_IN_TURN * steps_a_pool) * _POOLS_IN_TURN
    if step >= whole_pools * steps_a_pool:
        return divmod(step, steps_a_pool)
    turn, pool = divmod(step - first * steps_a_pool, min(_POOLS_IN_TURN, whole_pools - first))
    return first + pool, turn


def shares_of(shards: ShardDataset, accumulate: int, epoch: int, step: int) -> Iterator[Batch]:
    """The batches of one step of an epoch. `shards` accumulates those of all the pooled steps."""
    pool, turn = _pool_and_turn(step, shards.batches_a_rank // shards.accumulate, shards.accumulate // accumulate)
    pooled = range(shards.batches_a_rank)[pool * shards.accumulate :][: shards.accumulate]
    steps = -(-len(pooled) // accumulate)
    for at, index in enumerate(pooled):
        batch = shards.batch_at(epoch, index)
        # Each batch begins at another step, so every step gets rows even if the batches have only one.
        if len(rows := torch.arange(len(batch))[(turn - at) % steps :: steps]):
            yield batch.take(rows)


def _is_compiled(module: torch.nn.Module) -> bool:
    return bool(module._compiled_call_impl) or hasattr(module.forward, "_torchdynamo_orig_callable")


@contextmanager
def adding_only_used_rows(model: torch.nn.Module) -> Iterator[None]:
    """A backward pass adds to the embeddings' gradients in place, where it would fill a second table with zeros.

    On a CPU that table can take longer than the rest of a small batch. The gradients stay dense.
    """
    tables = [
        module
        for module in model.modules()
        if type(module) is torch.nn.Embedding
        and not (module.sparse or module.scale_grad_by_freq)
        and type(module.weight) is torch.nn.Parameter
        and module.weight.grad is not None
        and module.weight.is_cpu
    ]
    if tables and any(map(_is_compiled, model.modules())):  # The compiler has no sparse tensors.
        tables = []
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table in tables:
            table.sparse = False
