"""From steps to `Batch`es on a device, for both `ShardLoader` and `ShardDataset`."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from pipeline.loading.batch import Batch
from pipeline.loading.folders import RemoteFolder
from pipeline.loading.model_inputs import Naming
from pipeline.loading.order import NO_BATCH
from pipeline.loading.steps import Step, Steps
from pipeline.loading.transfer import transfer_to

_SHARDS_AHEAD = 8


class Delivery:
    """Sends each step's arrays to the device ahead of time, and makes a `Batch` of them."""

    def __init__(self, steps: Steps, device: torch.device, *, time_major: bool, preload: bool) -> None:
        self._steps, layout = steps, steps.stored.split.layout
        transposed = {output.key for output in layout.outputs if output.is_sequence and time_major}
        self._transfer = transfer_to(device, {output.key: output.dtype for output in layout.outputs}, transposed)
        target = layout.all_targets[0].field if len(layout.all_targets) == 1 else None
        self._naming = Naming(steps.stored.manifest.rename, target, layout.packed, time_major)
        self._fetches = isinstance(steps.stored.folder, RemoteFolder) and not preload
        self._resident: list[Any] = []
        if preload and self._transfer.lookahead and not steps.regroup:
            self._resident = [
                self._transfer.send(steps.arrays(steps.alone(batch))) for batch in range(len(steps.stored))
            ]
        elif preload:
            steps.stored.preload()

    def _send(self, step: Step) -> tuple[Step, Any]:
        if self._resident and not step.is_filler and step.slots is None:
            return step, self._resident[step.batch]
        return step, self._transfer.send(self._steps.arrays(step))

    def _receive(self, step: Step, sent: Any) -> Batch:
        tensors = self._transfer.receive(sent)
        if rename := self._naming.rename:
            tensors = {rename.get(key, key): tensor for key, tensor in tensors.items()}
        return Batch(tensors, step.examples, step.totals, step.is_filler, self._naming)

    def one(self, step: Step) -> Batch:
        return self._receive(*self._send(step))

    def stream(self, table: np.ndarray, epoch: int) -> Iterator[Batch]:
        rows: Iterable[list[int]] = table.tolist()
        if self._fetches:
            rows = self._fetching_ahead(table)
        under_way: deque[tuple[Step, Any]] = deque()
        for batches in rows:
            under_way.append(self._send(self._steps.step(batches, epoch)))
            if len(under_way) > self._transfer.lookahead:
                yield self._receive(*under_way.popleft())
        while under_way:
            yield self._receive(*under_way.popleft())

    def _fetching_ahead(self, table: np.ndarray) -> Iterator[list[int]]:
        """The table's rows, while threads download the shards that come next. A failure shows when its shard is due."""
        stored, own = self._steps.stored, table[:, self._steps.rank]
        shards = stored.shard_of[np.where(own == NO_BATCH, table[:, 0], own)].tolist()
        upcoming = deque(dict.fromkeys(shards))
        ahead, asked = stored.shards_at_once or _SHARDS_AHEAD, set[int]()
        pool = ThreadPoolExecutor(2)
        try:
            for batches, shard in zip(table.tolist(), shards, strict=True):
                asked.discard(shard)
                while upcoming and len(asked) < ahead:
                    pool.submit(stored.shard_path, upcoming[0])
                    asked |= {upcoming.popleft()} - {shard}
                yield batches
        finally:
            pool.shutdown(cancel_futures=True)
