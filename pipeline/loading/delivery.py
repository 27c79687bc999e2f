"""From steps to `Batch`es on a device, for both `ShardLoader` and `ShardDataset`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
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
from pipeline.storage.derived_keys import DerivedKeys
from pipeline.storage.layout import Layout
from pipeline.storage.manifest import Manifest

_SHARDS_AHEAD = 8
Transform = Callable[[Batch, torch.Generator], Any]


class Packaging:
    """Makes `Batch`es of the arrays of one layout, on a device."""

    def __init__(self, layout: Layout, manifest: Manifest, device: torch.device, *, time_major: bool) -> None:
        transposed = {output.key for output in layout.outputs if output.is_sequence and time_major}
        self.transfer = transfer_to(device, {output.key: output.dtype for output in layout.outputs}, transposed)
        vocabularies = {spec.field: own for spec in layout.sequences if (own := manifest.fields[spec.field].vocabulary)}
        self._naming = Naming(layout, vocabularies, manifest.rename, time_major)

    def batch(self, sent: Any, strings: Mapping[str, list[str]], step: Step) -> Batch:
        """`sent` is what the transfer has returned for the arrays."""
        values: dict[str, Any] = self.transfer.receive(sent)
        values |= {name: list(own) for name, own in strings.items()}
        if rename := self._naming.rename:
            values = {rename.get(key, key): value for key, value in values.items()}
        return Batch(values, step.examples, step.totals, step.is_filler, self._naming, step.ends_step)


class Delivery:
    """Sends each step's arrays to the device ahead of time, and makes a `Batch` of them."""

    def __init__(
        self, steps: Steps, device: torch.device, *, time_major: bool, preload: bool, transform: Transform | None
    ) -> None:
        self._steps, self._transform, stored = steps, transform, steps.stored
        self._packaging = Packaging(stored.split.layout, stored.manifest, device, time_major=time_major)
        self._transfer = self._packaging.transfer
        self._derived_keys = DerivedKeys(stored.split.layout, "int64" if device.type == "cpu" else "int32")
        self._fetches = isinstance(stored.folder, RemoteFolder) and not preload
        self._resident: list[Any] = []
        if preload and self._transfer.lookahead and not steps.regroup:
            self._resident = [self._send(steps.alone(batch))[1] for batch in range(len(stored))]
        elif preload:
            stored.preload()

    def _send(self, step: Step) -> tuple[Step, Any]:
        if self._resident and not step.is_filler and step.slots is None:
            return step, self._resident[step.batch]
        stored, strings = self._steps.stored, {}
        arrays = self._derived_keys.complete(stored.batch(step.batch, step.slots))
        if step.is_filler:
            arrays = self._derived_keys.as_filler(arrays)
        if (layout := stored.split.layout).strings:
            strings = stored.strings(arrays["row"][arrays["segment_lengths"] > 0] if layout.packed else arrays["row"])
        return step, (self._transfer.send(arrays), strings)

    def _receive(self, step: Step, sent: Any) -> Batch:
        batch = self._packaging.batch(sent[0], sent[1], step)
        if self._transform is None:
            return batch
        seed = xxhash.xxh3_64_intdigest(f"{self._steps.seed} {step.epoch} {step.batch}".encode())
        changed = self._transform(batch, torch.Generator(self._transfer.device).manual_seed(seed))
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
