"""The content of each step of each epoch for one rank, still as NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.errors import ConfigError
from pipeline.loading import order
from pipeline.loading.regroup import Regrouping
from pipeline.loading.stored_split import StoredSplit
from pipeline.storage.derived_keys import DerivedKeys
from pipeline.storage.shard import Arrays

_ATTENTION_SPAN = 2048  # About the length at which a Transformer's attention costs as much as the rest of it.


class StepTotals(NamedTuple):
    """Of one step, over all ranks."""

    examples: int
    tokens: int  # supervised ones


class Step(NamedTuple):
    batch: int  # the stored batch
    slots: np.ndarray | None  # its rows, under `regroup`
    is_filler: bool
    examples: int
    totals: StepTotals


@dataclass
class Steps:
    """Which stored batch one rank takes at each step of each epoch."""

    stored: StoredSplit
    shuffle: bool | None  # None: for `train` alone
    seed: int
    rank: int
    world_size: int
    regroup: bool

    def __post_init__(self) -> None:
        self.shuffle = self.stored.name == "train" if self.shuffle is None else self.shuffle
        try:
            self.seed = int(self.seed)
        except (TypeError, ValueError):
            raise ConfigError(f"seed must be an integer, not {self.seed!r}.") from None
        if not 0 <= self.rank < self.world_size:
            raise ConfigError(
                f"rank must be from 0 to world_size - 1, but rank is {self.rank} and world_size {self.world_size}."
            )
        if self.regroup and self.stored.shards_at_once:
            raise ConfigError(
                "regroup reads from many shards at once. Raise cache_gb to hold the split, or leave it off."
            )

    def __len__(self) -> int:
        return -(-len(self.stored) // self.world_size)

    def restore(self, shuffle: bool, seed: int, regroup: bool) -> None:
        replace(self, seed=seed, regroup=regroup)  # It raises before anything has changed.
        self.shuffle, self.seed, self.regroup = shuffle, seed, regroup

    @cached_property
    def _derived_keys(self) -> DerivedKeys:
        return DerivedKeys(self.stored.split.layout)

    @cached_property
    def _regrouping(self) -> Regrouping:
        return Regrouping(self.stored.plan, self.stored.split.layout)

    @cached_property
    def _weights(self) -> list[list[int]]:
        return list(self.stored.plan.index.totals.tolist())

    @cached_property
    def _areas(self) -> np.ndarray:
        """[sequence fields, batches]: the padded size of one row."""
        index, layout = self.stored.plan.index, self.stored.split.layout
        return np.array([index.widths[:, layout.axis_numbers(spec)].prod(1) for spec in layout.sequences])

    @cached_property
    def _costs(self) -> np.ndarray:
        return np.asarray(self.stored.plan.index.heights * (self._areas * (_ATTENTION_SPAN + self._areas)).sum(0))

    def table(self, epoch: int, taken: Sequence[Sequence[int]] = ()) -> np.ndarray:
        """[steps, world_size]: the stored batches that are left of an epoch."""
        stored, costs = self.stored, self._costs if self.shuffle else None
        batches = np.arange(len(stored))
        if self.shuffle:
            batches = order.shuffled(len(stored), self.seed, epoch, stored.shard_of, stored.shards_at_once)
        return order.deal(order.remaining(batches, taken, costs), self.world_size, costs)

    def step(self, batches: Sequence[int], epoch: int) -> Step:
        """This rank's part in one row of `table`."""
        real = [batch for batch in batches if batch != order.NO_BATCH]
        slots: Sequence[np.ndarray | None] = [None] * len(real)
        if self.regroup:
            slots = [self._regrouping.slots(batch, self.seed, epoch) for batch in real]
            weights = [self.stored.plan.weights[some].sum(0, np.int64).tolist() for some in slots]
        else:
            weights = [self._weights[batch] for batch in real]
        totals = StepTotals(*map(sum, zip(*weights, strict=True)))
        if self.rank >= len(real):
            return Step(real[0], None, True, 0, totals)
        return Step(real[self.rank], slots[self.rank], False, weights[self.rank][0], totals)

    def alone(self, batch: int) -> Step:
        """A stored batch outside any epoch."""
        return Step(batch, None, False, self._weights[batch][0], StepTotals(*self._weights[batch]))

    def arrays(self, step: Step) -> Arrays:
        arrays = self._derived_keys.complete(self.stored.batch(step.batch, step.slots))
        return self._derived_keys.as_filler(arrays) if step.is_filler else arrays

    def largest(self) -> list[int]:
        """The batches that lead by any measure that memory may follow."""
        heights, areas = self.stored.plan.index.heights, self._areas.astype(np.float64)
        measures = [
            heights * areas.sum(0),
            *(heights * areas),
            *(heights * areas**2),
            heights * (areas + 1).prod(0),
            *areas,
            heights,
        ]
        return list(dict.fromkeys(int(measure.argmax()) for measure in measures))
