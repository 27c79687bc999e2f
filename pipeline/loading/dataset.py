"""`ShardDataset`: the loader's batches by index."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.loading.batch import Batch
from pipeline.loading.delivery import Delivery
from pipeline.loading.folders import DEFAULT_CACHE_GB, open_folder
from pipeline.loading.steps import Steps
from pipeline.loading.stored_split import StoredSplit


class ShardDataset(torch.utils.data.Dataset[Batch]):
    """For `DataLoader(dataset, batch_size=None)`. Item i is step i of a `ShardLoader` with the same arguments.

    It ignores `torch.distributed`, since frameworks shard a map-style dataset themselves.
    """

    def __init__(
        self,
        path: str | Path,
        split: str = "train",
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        regroup: bool = False,
        preload: bool = False,
        time_major: bool = False,
        cache_dir: str | Path | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
    ) -> None:
        stored = StoredSplit(open_folder(path, cache_dir, cache_gb), split)
        self.manifest = stored.manifest
        self._arguments = (stored, shuffle, seed, rank, world_size, regroup)
        self._options = {"time_major": time_major, "preload": preload}
        # In shared memory, so that persistent workers see it change.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        self._open()

    def _open(self) -> None:
        self._steps = Steps(*self._arguments)
        self._delivery = Delivery(self._steps, torch.device("cpu"), **self._options)
        self._table: tuple[int, np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("manifest", "_arguments", "_options", "_epoch")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Batch:
        epoch = int(self._epoch)
        if self._table is None or self._table[0] != epoch:
            self._table = epoch, self._steps.table(epoch)
        return self._delivery.one(self._steps.step(self._table[1][index].tolist(), epoch))
