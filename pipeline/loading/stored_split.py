"""One split's stored batches by number, as NumPy arrays, whichever strategy it was built with."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.config import LazyStrategy
from pipeline.config.model import is_training
from pipeline.errors import DatasetError, suggestion
from pipeline.loading.folders import LocalFolder, writing_to
from pipeline.ragged import Ragged, offsets_of, spans_of, strings_of
from pipeline.storage.artifacts import Artifacts
from pipeline.storage.assembly import Assembler
from pipeline.storage.manifest import Manifest, Rejected
from pipeline.storage.shard import Arrays, Column, Shard, read_shard, shard_name
from pipeline.storage.stored_plan import StoredPlan, pieces_of
from pipeline.storage.token_store import TokenStore

_MAX_MAPPED = 16_000  # Linux allows a process 65,530 mappings.


class StoredSplit:
    """One split of a built dataset."""

    def __init__(self, folder: LocalFolder, name: str | None = None, manifest: Manifest | None = None) -> None:
        manifest = manifest or folder.manifest()
        name = name or manifest.training_split
        if name not in manifest.split_names:
            raise DatasetError(
                f"{manifest.name} has no split {name!r}. {suggestion(name, manifest.split_names, 'Splits')}"
            )
        self._published = folder  # It holds the claim against `prune`.
        if manifest.lazy == LazyStrategy.ALL and name not in manifest.splits:
            from pipeline.loading.lazy import load_split  # It brings the tokenizers.

            folder, manifest = load_split(folder, manifest, name)
        self.folder, self.name, self.manifest, self.split = folder, name, manifest, manifest.splits[name]
        folder.check([*self.split.shards, *(file for part in self.split.parts for file in part.files)])
        self.plan = StoredPlan(self.split, folder.path)
        self.pool_of = np.repeat(np.arange(len(self.plan.pools)), np.diff(self.plan.pool_starts))
        self.shard_starts = offsets_of(np.array(self.split.shard_batches))
        self.shard_of = np.repeat(np.arange(len(self.split.shard_batches)), self.split.shard_batches)
        self.shards_at_once = folder.shards_at_once(self.split.shards)
        self._in_memory: list[Shard] = []
        self._mapped: dict[int, Shard] = {}
        self._assemblers: dict[int, Assembler] = {}
        self._strings: dict[tuple[int, str], Ragged] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets this very manifest, even if the dataset has been rebuilt since."""
        return StoredSplit, (self.folder, self.name, self.manifest)

    def __len__(self) -> int:
        return self.split.batches

    @property
    def identity(self) -> str:
        """The same for the same batches. A manifest without one has its plan's key for that."""
        return self.split.identity or Path(self.split.tables["index"].path).parent.name

    @cached_property
    def _tokens(self) -> TokenStore:
        return TokenStore(self.folder.home, self.split.parts, keep_mapped=True)

    def in_pool(self, batch: int) -> tuple[int, int]:
        """A batch's pool, and its number there."""
        pool = int(self.pool_of[batch])
        return pool, batch - int(self.plan.pool_starts[pool])

    def _assembler(self, pool: int) -> Assembler:
        if pool not in self._assemblers:
            self._assemblers[pool] = Assembler(self.split.layout, self.plan.pools[pool], self._tokens)
        return self._assemblers[pool]

    def _batches_of(self, shard: int) -> tuple[Assembler, int, int]:
        pool, start = self.in_pool(int(self.shard_starts[shard]))
        return self._assembler(pool), start, start + self.split.shard_batches[shard]

    def assembled(self, shard: int, *, masks: bool = True) -> Shard:
        """A shard of a lazy dataset, padded now."""
        assembler, start, stop = self._batches_of(shard)
        return assembler.shard(start, stop, masks=masks)

    @property
    def _has_shards(self) -> bool:
        return bool(self._in_memory or self.split.shards or self.split.first_use)

    def shard_path(self, number: int) -> Path:
        if self.split.shards:
            return self.folder.path(self.split.shards[number])
        artifacts, folder = Artifacts(self.folder.home), f"{self.split.first_use}-{number}"
        path = artifacts.path(folder) / shard_name(self.name, number, self.manifest.format)
        if artifacts.problem(folder):
            with writing_to(self.folder.home), artifacts.making(folder) as is_needed:
                if is_needed:
                    assembler, start, stop = self._batches_of(number)
                    artifacts.seal(folder, [assembler.write(start, stop, path)])
        return path

    def shard(self, number: int) -> Shard:
        if self._in_memory:
            return self._in_memory[number]
        if not self._has_shards:
            return self.assembled(number, masks=False)
        if number not in self._mapped:
            # A mapping keeps an evicted file's disk space, so few are kept of a remote dataset.
            if len(self._mapped) >= (2 * self.shards_at_once if self.shards_at_once else _MAX_MAPPED):
                del self._mapped[next(iter(self._mapped))]
            self._mapped[number] = read_shard(self.shard_path(number))
        return self._mapped[number]

    def preload(self) -> None:
        shards = map(self.shard, range(len(self.split.shard_batches)))
        self._in_memory = [
            {key: Column(np.array(c.values), np.array(c.shapes)) for key, c in shard.items()} for shard in shards
        ]
        self._mapped.clear()

    def batch(self, number: int, slots: np.ndarray | None = None) -> Arrays:
        """Views that must not be written to. `slots` are places in its pool whose rows replace the batch's own."""
        if not self._has_shards:
            pool, own = self.in_pool(number)
            members = None if slots is None else self.plan.pools[pool].members.values[slots]
            padded = self._assembler(pool).shard(own, own + 1, masks=False, members=members)
            return {key: column.values.reshape(column.shapes[0]) for key, column in padded.items()}
        shard = int(self.shard_of[number])
        within = number - int(self.shard_starts[shard])
        arrays = {key: column[within] for key, column in self.shard(shard).items()}
        return arrays if slots is None else self._with_rows(arrays, int(self.pool_of[number]), slots)

    def _with_rows(self, own: Arrays, pool: int, slots: np.ndarray) -> Arrays:
        members = self.plan.pools[pool].members
        batches = members.row_of(slots)
        rows = slots - members.offsets[batches]
        batches += self.plan.pool_starts[pool]
        shards = self.shard_of[batches]
        # Filler rows stay as they are.
        result = {key: array.copy() if len(array) > len(slots) else np.empty_like(array) for key, array in own.items()}
        first, last = int(shards[0]), int(shards[-1])  # `slots` ascend.
        borders = shards.searchsorted(range(first, last + 2)).tolist() if first < last else (0, len(slots))
        for shard, (start, stop) in enumerate(pairwise(borders), first):
            within, places = batches[start:stop] - self.shard_starts[shard], rows[start:stop]
            for key, column in self.shard(shard).items() if start < stop else ():
                if size := result[key][0].size:
                    taken = spans_of(column.values, size)[column.offsets.take(within) + places * size]
                    spans_of(result[key], size, size)[start:stop] = taken
        return result

    @property
    def is_training(self) -> bool:
        return is_training(self.name, self.manifest.config["splits"])

    def strings(self, rows: np.ndarray) -> dict[str, list[str]]:
        """Each string field of these examples. A filler has an empty string."""
        found = {name: np.full(len(rows), "", object) for name in self.split.layout.strings}
        for stretch, places, own in self.plan.by_stretch(rows):
            for name, texts in found.items():
                if (stretch, name) not in self._strings:
                    self._strings[stretch, name] = self.plan.stretches[stretch].strings(name)
                texts[places] = strings_of(self._strings[stretch, name].take(own)).to_pylist()
        return {name: texts.tolist() for name, texts in found.items()}

    def origins(self, rows: Any) -> list[tuple[str, int] | None]:
        """The file and line of each example; None for a filler."""
        found: list[tuple[str, int] | None] = [None] * len(rows)
        for stretch, places, own in self.plan.by_stretch(np.asarray(rows, np.int64)):
            origins = self.plan.stretches[stretch].table("origins")[own].tolist()
            for place, (file, line) in zip(places.tolist(), origins, strict=True):
                found[place] = self.split.sources[file], line
        return found

    def rejects(self) -> Iterator[Rejected]:
        for file in (*pieces_of(self.split.tables, "rejects"), *pieces_of(self.split.tables, "oversize")):
            with open(self.folder.path(file), "rb") as lines:
                yield from map(msgspec.json.Decoder(Rejected).decode, lines)
