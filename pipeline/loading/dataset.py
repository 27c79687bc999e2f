"""`ShardDataset`: the loader's batches by index."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torch.utils.data._utils.collate import default_collate_fn_map

from pipeline.errors import ConfigError
from pipeline.loading.batch import Batch
from pipeline.loading.reader import SplitReader


class ShardDataset(SplitReader, Dataset[Batch]):
    """The batches of a `ShardLoader` with the same arguments, for a `DataLoader` or a Hugging Face trainer.

    Frameworks shard a dataset themselves, by dealing its items in turn. So unless it is given its rank, it holds the
    batches of all ranks in that order.
    """

    def _reset(self) -> None:
        # In shared memory, so that persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    @property
    def ranks_held(self) -> int:
        return self.world_size if self._given == (None, None) else 1

    def __len__(self) -> int:
        return self.batches_a_rank * self.ranks_held

    def __getitem__(self, index: int) -> Batch:
        place, rank = divmod(range(len(self))[index], self.ranks_held)
        return self.batch_at(int(self._epoch), place, rank if self.ranks_held > 1 else None)

    def dataloader(self, **options: Any) -> DataLoader[Batch]:
        """A `DataLoader` of this rank's batches, in a new order for each epoch. `options` are such as `num_workers`."""
        loader = DataLoader(self, batch_size=None, sampler=_OwnBatches(self), **options)
        loader._is_accelerate_prepared = True  # It must not be sharded again.
        return loader


class _OwnBatches(DistributedSampler[int]):
    """Lightning leaves a `DistributedSampler` in place, and tells it the epoch."""

    def __init__(self, dataset: ShardDataset) -> None:
        self._shards, self._next_epoch = dataset, int(dataset._epoch)

    def set_epoch(self, epoch: int) -> None:
        self._next_epoch = epoch
        self._shards.set_epoch(epoch)

    def __len__(self) -> int:
        return self._shards.batches_a_rank

    def __iter__(self) -> Iterator[int]:
        shards = self._shards
        shards.set_epoch(self._next_epoch)
        yield from range(shards.rank % shards.ranks_held, len(shards), shards.ranks_held)
        self._next_epoch = int(shards._epoch) + 1


def _the_only_batch(batches: list[Batch], **_: Any) -> Batch:
    if len(batches) > 1:
        raise ConfigError("The items of a ShardDataset are whole batches.\nLeave the DataLoader's batch_size out.")
    return batches[0]


default_collate_fn_map[Batch] = _the_only_batch  # Accelerate cannot shard a DataLoader with batch_size=None.
