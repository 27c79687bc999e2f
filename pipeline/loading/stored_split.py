"""One split's stored batches by number, as NumPy arrays, whichever strategy it was built with."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.config import LazyStrategy
from pipeline.config.model import is_training
from pipeline.errors import DatasetError, suggestion
from pipeline.files import StoredFile
from pipeline.loading.folders import LocalFolder, writing_to
from pipeline.ragged import Ragged, offsets_of, strings_of
from pipeline.storage.artifacts import Artifacts
from pipeline.storage.assembly import Assembler
from pipeline.storage.manifest import Manifest, Rejected
from pipeline.storage.shard import Arrays, Column, Shard, read_shard, shard_name
from pipeline.storage.stored_plan import StoredPlan
from pipeline.storage.token_store import TokenStore

_MAX_MAPPED = 16_000  # Linux allows a process 65,530 mappings.


def _table_path(folder: LocalFolder, tables: dict[str, StoredFile], name: str) -> Path:
    return folder.path(tables[name])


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
        self.plan = StoredPlan(partial(_table_path, folder, self.split.tables))
        self.shard_starts = offsets_of(np.array(self.split.shard_batches))
        self.shard_of = np.repeat(np.arange(len(self.split.shard_batches)), self.split.shard_batches)
        self.shards_at_once = folder.shards_at_once(self.split.shards)
        self._in_memory: list[Shard] = []
        self._mapped: dict[int, Shard] = {}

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
    def assembler(self) -> Assembler:
        return Assembler(self.split.layout, self.plan, TokenStore(self.folder.home, self.split.parts, keep_mapped=True))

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
                    start, stop = self.shard_starts[number : number + 2]
                    artifacts.seal(folder, [self.assembler.write(start, stop, path)])
        return path

    def shard(self, number: int) -> Shard:
        if self._in_memory:
            return self._in_memory[number]
        if not self._has_shards:
            return self.assembler.shard(*self.shard_starts[number : number + 2], masks=False)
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
        """Views that must not be written to. `slots` are places in the plan whose rows replace the batch's own."""
        if not self._has_shards:
            members = None if slots is None else self.plan.members.values[slots]
            return {
                key: column.values.reshape(column.shapes[0])
                for key, column in self.assembler.shard(number, number + 1, masks=False, members=members).items()
            }
        shard = int(self.shard_of[number])
        within = number - int(self.shard_starts[shard])
        arrays = {key: column[within] for key, column in self.shard(shard).items()}
        return arrays if slots is None else self._with_rows(arrays, slots)

    def _with_rows(self, own: Arrays, slots: np.ndarray) -> Arrays:
        starts = self.plan.members.offsets
        batches = self.plan.members.row_of(slots)
        rows, shards = slots - starts[batches], self.shard_of[batches]
        # Filler rows stay as they are.
        result = {key: array.copy() if len(array) > len(slots) else np.empty_like(array) for key, array in own.items()}
        for shard in range(shards[0], shards[-1] + 1):  # `slots` ascend.
            some = slice(*shards.searchsorted([shard, shard + 1]))
            within = batches[some] - self.shard_starts[shard]
            for key, column in self.shard(shard).items() if len(within) else ():
                target = result[key].reshape(len(result[key]), -1)
                size, step = target.shape[1], target.itemsize
                windows = np.ndarray(
                    (len(column.values) - size + 1, size), target.dtype, column.values, strides=(step, step)
                )
                target[some] = windows[column.offsets[within] + rows[some] * size]
        return result

    @property
    def is_training(self) -> bool:
        return is_training(self.name, self.manifest.config["splits"])

    @cached_property
    def _strings(self) -> dict[str, Ragged]:
        return {name: self.plan.strings(name) for name in self.split.layout.strings}

    def strings(self, rows: np.ndarray) -> dict[str, list[str]]:
        """Each string field of these examples. A filler has an empty string."""
        examples, found = np.maximum(rows, 0).astype(np.int64), {}
        for name, utf8 in self._strings.items():
            lengths = (utf8.offsets[examples + 1] - utf8.offsets[examples]) * (rows >= 0)
            found[name] = strings_of(utf8.slices(examples, 0, lengths)).to_pylist()
        return found

    def origins(self, rows: Any) -> list[tuple[str, int] | None]:
        """The file and line of each example; None for a filler."""
        table, sources = self.plan.table("origins"), self.split.sources
        return [(sources[table[row, 0]], int(table[row, 1])) if row >= 0 else None for row in rows]

    def rejects(self) -> Iterator[Rejected]:
        for name in ("rejects", "oversize"):
            with open(self.folder.path(self.split.tables[name]), "rb") as lines:
                yield from map(msgspec.json.Decoder(Rejected).decode, lines)
