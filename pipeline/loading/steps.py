"""The content of each step of each epoch for one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import ConfigError
from pipeline.loading import order
from pipeline.loading.regroup import Regrouping
from pipeline.loading.stored_split import StoredSplit

_ATTENTION_SPAN = 2048  # About the length at which a Transformer's attention costs as much as the rest of it.


class StepTotals(NamedTuple):
    """Of one step, over all its batches on all ranks."""

    examples: int
    tokens: int  # supervised ones


class Step(NamedTuple):
    """What one rank is served at one time."""

    batch: int  # the stored batch
    slots: np.ndarray | None  # its rows, under `regroup`
    is_filler: bool
    examples: int
    totals: StepTotals
    ends_step: bool = True
    epoch: int = 0


@dataclass
class Steps:
    """Which stored batch one rank takes at each step of each epoch."""

    stored: StoredSplit
    shuffle: bool | None  # None: for the training split alone
    seed: int
    regroup: bool
    accumulate: int = 1

    def __post_init__(self) -> None:
        self.shuffle = self.stored.is_training if self.shuffle is None else self.shuffle
        try:
            self.seed = int(self.seed)
        except (TypeError, ValueError):
            raise ConfigError(f"seed must be an integer, not {self.seed!r}.") from None
        if not isinstance(self.accumulate, int) or self.accumulate < 1:
            raise ConfigError(f"accumulate must be a whole number from 1 up, not {self.accumulate!r}.")
        if self.regroup and self.stored.shards_at_once:
            raise ConfigError(
                "regroup reads from many shards at once. Raise cache_gb to hold the split, or leave it off."
            )
        if self.regroup and self.stored.manifest.config["batching"].get("distinct"):
            raise ConfigError("regroup would put equal values into one batch, which batching.distinct forbids.")
        self._regroupings: dict[int, Regrouping] = {}
        self._last_totals: tuple[Any, StepTotals] = None, StepTotals(0, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (self.stored, self.shuffle, self.seed, self.regroup, self.accumulate)

    def changed(self, **settings: Any) -> "Steps":
        vars(self).update(vars(replace(self, **settings)))  # That raises before anything has changed.
        return self

    @cached_property
    def _areas(self) -> np.ndarray:
        """[sequence fields, batches]: the padded size of one row."""
        index, layout = self.stored.plan.index, self.stored.split.layout
        return np.array([index.widths[:, layout.axis_numbers(spec)].prod(1) for spec in layout.sequences])

    @cached_property
    def _sizes(self) -> order.Sizes:
        areas = self._areas
        return order.Sizes(self.stored.plan.index.heights * (areas * (_ATTENTION_SPAN + areas)).sum(0), areas.sum(0))

    def table(self, epoch: int, world_size: int, taken: Sequence[Sequence[int]] = ()) -> np.ndarray:
        """[batches of one rank, world_size]: the stored batches that are left of an epoch."""
        stored, sizes = self.stored, self._sizes if self.shuffle else None
        batches = np.arange(len(stored))
        if self.shuffle:
            batches = order.shuffled(len(stored), self.seed, epoch, stored.shard_of, stored.shards_at_once)
        return order.deal(order.remaining(batches, taken, sizes), world_size, self.accumulate, sizes)

    def _weight(self, batch: int, epoch: int) -> tuple[list[int], np.ndarray | None]:
        """Its examples and supervised tokens, and under `regroup` its rows."""
        if not self.regroup:
            return self.stored.plan.index.totals[batch].tolist(), None
        number, own = self.stored.in_pool(batch)
        pool = self.stored.plan.pools[number]
        if number not in self._regroupings:
            self._regroupings[number] = Regrouping(pool, self.stored.split.layout)
        slots = self._regroupings[number].slots(own, self.seed, epoch)
        return np.ascontiguousarray(pool.weights.take(slots, 0).T).sum(1, np.int64).tolist(), slots

    def step(self, table: np.ndarray, index: int, epoch: int, rank: int) -> Step:
        """One rank's part in one row of a table."""
        first, row = index - index % self.accumulate, table[index].tolist()
        is_filler, ends_step = row[rank] == order.NO_BATCH, index + 1 in (first + self.accumulate, len(table))
        batch = row[0 if is_filler else rank]
        weight, slots = self._weight(batch, epoch)
        members = table[first : first + self.accumulate].ravel().tolist()
        known, totals = self._last_totals
        if known != (epoch, members):
            weights = [
                weight if each == batch else self._weight(each, epoch)[0] for each in members if each != order.NO_BATCH
            ]
            totals = StepTotals(*map(sum, zip(*weights, strict=True)))
            self._last_totals = (epoch, members), totals
        return Step(
            batch, None if is_filler else slots, is_filler, 0 if is_filler else weight[0], totals, ends_step, epoch
        )

    def alone(self, batch: int) -> Step:
        """A stored batch outside any epoch."""
        totals = StepTotals(*self.stored.plan.index.totals[batch].tolist())
        return Step(batch, None, False, totals.examples, totals)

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
