"""From steps to `Batch`es on a device, for both `ShardLoader` and `ShardDataset`."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash

from pipeline.errors import ConfigError
from pipeline.loading.batch import Batch
from pipeline.loading.folders import RemoteFolder
from pipeline.loading.naming import Naming
from pipeline.loading.order import NO_BATCH
from pipeline.loading.steps import Step, Steps
from pipeline.loading.transfer import transfer_to

_SHARDS_AHEAD = 8
Transform = Callable[[Batch, torch.Generator], Any]


class Delivery:
    """Sends each step's arrays to the device ahead of time, and makes a `Batch` of them."""

    def __init__(
        self, steps: Steps, device: torch.device, *, time_major: bool, preload: bool, transform: Transform | None
    ) -> None:
        self._steps, self._transform, layout, manifest = (
            steps,
            transform,
            steps.stored.split.layout,
            steps.stored.manifest,
        )
        transposed = {output.key for output in layout.outputs if output.is_sequence and time_major}
        self._transfer = transfer_to(device, {output.key: output.dtype for output in layout.outputs}, transposed)
        vocabularies = {spec.field: own for spec in layout.sequences if (own := manifest.fields[spec.field].vocabulary)}
        self._naming = Naming(layout, vocabularies, manifest.rename, time_major)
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
        batch = Batch(tensors, step.examples, step.totals, step.is_filler, self._naming, step.ends_step)
        if self._transform is None:
            return batch
        seed = xxhash.xxh3_64_intdigest(f"{self._steps.seed} {step.epoch} {step.batch}".encode())
        changed = self._transform(batch, torch.Generator(next(iter(tensors.values())).device).manual_seed(seed))
        if not isinstance(changed, Batch | None):
            raise ConfigError(f"A transform changes its batch, and returns it or None, not a {type(changed).__name__}.")
        return batch if changed is None else changed

    def one(self, step: Step) -> Batch:
        return self._receive(*self._send(step))

    def stream(self, table: np.ndarray, start: int, epoch: int, rank: int) -> Iterator[Batch]:
        """One rank's batches, from one row of a table on."""
        indices = self._fetching_ahead(table, start, rank) if self._fetches else range(start, len(table))
        under_way: deque[tuple[Step, Any]] = deque()
        for index in indices:
            under_way.append(self._send(self._steps.step(table, index, epoch, rank)))
            if len(under_way) > self._transfer.lookahead:
                yield self._receive(*under_way.popleft())
        while under_way:
            yield self._receive(*under_way.popleft())

    def _fetching_ahead(self, table: np.ndarray, start: int, rank: int) -> Iterator[int]:
        """Row numbers, while threads download the shards that come next. A failure shows when its shard is due."""
        stored, own = self._steps.stored, table[start:, rank]
        shards = stored.shard_of[np.where(own == NO_BATCH, table[start:, 0], own)].tolist()
        upcoming = deque(dict.fromkeys(shards))
        ahead, asked = stored.shards_at_once or _SHARDS_AHEAD, set[int]()
        pool = ThreadPoolExecutor(2)
        try:
            for index, shard in enumerate(shards, start):
                asked.discard(shard)
                while upcoming and len(asked) < ahead:
                    pool.submit(stored.shard_path, upcoming[0])
                    asked |= {upcoming.popleft()} - {shard}
                yield index
        finally:
            pool.shutdown(cancel_futures=True)
