"""What `ShardLoader` and `ShardDataset` share: their arguments, and serving any batch of any epoch."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from pipeline.errors import ConfigError
from pipeline.loading.batch import Batch
from pipeline.loading.delivery import Delivery, Packaging, Transform
from pipeline.loading.folders import DEFAULT_CACHE_GB, open_folder
from pipeline.loading.source_order import in_source_order
from pipeline.loading.steps import Step, Steps, StepTotals
from pipeline.loading.stored_split import StoredSplit
from pipeline.loading.transfer import usable_device


class SplitReader:
    """One split of a built dataset, as one of several ranks sees it. docs/loading.md explains the arguments."""

    def __init__(
        self,
        path: str | Path,
        split: str | None = None,
        *,
        shuffle: bool | None = None,
        seed: int = 0,
        device: torch.device | str | int = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        process_group: Any = None,
        accumulate: int = 1,
        regroup: bool = False,
        transform: Transform | None = None,
        preload: bool = False,
        time_major: bool = False,
        cache_dir: str | Path | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
    ) -> None:
        if process_group is not None:
            if rank is not None or world_size is not None:
                raise ConfigError("Give process_group, or rank and world_size, but not both.")
            rank, world_size = dist.get_rank(process_group), dist.get_world_size(process_group)
        if rank is None and (world_size or 1) > 1 and not _has_group():
            raise ConfigError("With world_size, give rank too, or initialise torch.distributed first.")
        self._stored = StoredSplit(open_folder(path, cache_dir, cache_gb), split)
        self.manifest, self.split, self.device = self._stored.manifest, self._stored.name, usable_device(device)
        self._given, self._ranks = (rank, world_size), (rank or 0, 1 if world_size is None else world_size)
        self._steps = Steps(self._stored, shuffle, seed, regroup, accumulate)
        self._options = {"time_major": time_major, "preload": preload, "transform": transform}
        if not 0 <= self.rank < self.world_size:
            raise ConfigError(f"rank must be from 0 to world_size - 1, but is {self.rank} of {self.world_size}.")
        self._open()
        self._reset()

    def _open(self) -> None:
        self._delivery = Delivery(self._steps, self.device, **self._options)  # type: ignore[arg-type]
        self._table: tuple[Any, np.ndarray] | None = None
        self._encoders: dict[frozenset[Any], Any] = {}

    def _reset(self) -> None:
        """Go to the start of epoch 0."""

    def __getstate__(self) -> dict[str, Any]:
        self._follow_group()  # A spawned worker has none to ask.
        return vars(self) | {"_delivery": None, "_table": None, "_encoders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _follow_group(self) -> tuple[int, int]:
        """Asked at each use, as a trainer may make the process group after its loaders."""
        rank, world_size = self._given
        if _has_group():
            world_size = dist.get_world_size() if world_size is None else world_size
            self._ranks = (dist.get_rank() if world_size > 1 else 0) if rank is None else rank, world_size
        return self._ranks

    @property
    def rank(self) -> int:
        return self._follow_group()[0]

    @property
    def world_size(self) -> int:
        return self._follow_group()[1]

    @property
    def time_major(self) -> bool:
        return bool(self._options["time_major"])

    @property
    def accumulate(self) -> int:
        return self._steps.accumulate

    @property
    def batches_a_rank(self) -> int:
        return -(-len(self._stored) // self.world_size)

    @property
    def steps_an_epoch(self) -> int:
        """Optimizer steps, of `accumulate` batches each. The last may have fewer."""
        return -(-self.batches_a_rank // self.accumulate)

    @property
    def tokens_an_epoch(self) -> int:
        """On all ranks, as `step_totals.tokens` counts them."""
        return int(self._stored.plan.index.totals[:, 1].sum())

    def settings(self) -> dict[str, Any]:
        """Whatever decides the order of an epoch, beside the number of ranks."""
        stored, steps = self._stored, self._steps
        # A remote split that does not fit its cache is shuffled in groups of shards.
        shards = {"shards_at_once": stored.shards_at_once, "shards": stored.shards_at_once and len(stored.split.shards)}
        return {
            "dataset": stored.identity,
            "seed": steps.seed,
            "shuffle": steps.shuffle,
            "regroup": steps.regroup,
        } | shards

    def for_trainer(self, rank: int, world_size: int, device: torch.device, **changes: Any) -> Self:
        """A copy with a trainer's ranks and device, and its `shuffle`, `seed`, `regroup` or `accumulate`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _given=(rank, world_size), _ranks=(rank, world_size), device=device)
        twin._steps = copy.copy(self._steps).changed(**changes)
        twin._open()
        return twin

    def batch_at(self, epoch: int, index: int, rank: int | None = None, *, blank_filler: bool = True) -> Batch:
        """One batch of an epoch. Without `blank_filler`, a filler keeps its labels and rows, so that no loss is NaN."""
        if self._table is None or self._table[0] != (epoch, self.world_size):
            self._table = (epoch, self.world_size), self._steps.table(epoch, self.world_size)
        step = self._steps.step(self._table[1], index, epoch, self.rank if rank is None else rank)
        batch = self._delivery.one(step if blank_filler else step._replace(is_filler=False))
        batch.is_filler = step.is_filler
        return batch

    def origins(self, rows: Any) -> list[tuple[str, int] | None]:
        """The file and line of each of `batch.row`; None for filler."""
        return self._stored.origins(torch.as_tensor(rows).flatten().tolist())

    def in_source_order(self, rows: Any, outputs: Any) -> list[Any]:
        """An entry for each record that was read, in the files' order: its output, or None if it was left out.

        `rows` is `batch.row` of a whole epoch, joined or as a list by batch, and `outputs` is laid out alike. Under
        `overflow: window` or `train_on: each`, an entry is the list of the outputs of the record's windows.
        """
        return in_source_order(self._stored, rows, outputs)

    def answer_texts(self, batch: Batch, starts: Any, ends: Any, *, field: str | None = None) -> list[str]:
        """The passage's text between each row's two token positions, inclusive. Empty where they lie outside it."""
        from pipeline.loading.answers import answer_texts, span_field
        from pipeline.tokenization.reference import open_reference

        field = span_field(self.manifest.config, field)
        if (key := frozenset([field])) not in self._encoders:
            vocabulary = batch.naming.vocabularies[self.manifest.config["fields"][field]["of"]]
            self._encoders[key] = open_reference(self._stored.folder.path(vocabulary.bare_file))
        return answer_texts(batch, field, starts, ends, self._encoders[key])

    def encode(
        self, records: Any, *, hook: Callable[..., Any] | None = None, types: Mapping[str, type] | None = None
    ) -> Batch:
        """New records as one padded batch, as the build would have made them. `row` is each one's place in the list.

        No code that the dataset names is run: `hook` is its `transform`, and `types` the class of each own field type.
        """
        from pipeline.loading.encoding import RecordEncoder  # It brings the tokenizers.

        if (key := frozenset((types or {}).items())) not in self._encoders:
            self._encoders[key] = RecordEncoder(self._stored, types or {})
        layout, arrays, strings, supervised = self._encoders[key].encode(records, hook)
        packaging, count = (
            Packaging(layout, self.manifest, self.device, time_major=self.time_major),
            len(arrays["row"]),
        )
        step = Step(0, None, False, count, StepTotals(count, supervised))
        return packaging.batch(packaging.transfer.send(arrays), strings, step)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
