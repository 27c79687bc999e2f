"""`regroup=True`: deal rows afresh each epoch among the batches that have the same widths."""

import numpy as np

from pipeline.batching.ordering import hashed_order
from pipeline.ragged import Ragged, offsets_of, positions_within
from pipeline.storage.layout import Layout
from pipeline.storage.stored_plan import Tables


class Regrouping:
    """Of one pool."""

    def __init__(self, plan: Tables, layout: Layout) -> None:
        axes = sorted({axis for spec in layout.arrays for axis in layout.axis_numbers(spec)})
        self._members = plan.members
        self._kind = np.unique(plan.index.widths[:, axes], axis=0, return_inverse=True)[1].ravel()
        self._batches = Ragged.from_lengths(np.argsort(self._kind, kind="stable"), np.bincount(self._kind))
        before = offsets_of(self._members.lengths[self._batches.values])
        self._place = np.empty(len(self._kind), np.int64)  # of each batch's first row, among the rows of its kind
        self._place[self._batches.values] = before[:-1] - np.repeat(
            before[self._batches.offsets[:-1]], self._batches.lengths
        )
        self._drawn_for: tuple[int, int] | None = None
        self._drawn: dict[int, np.ndarray] = {}

    def slots(self, batch: int, seed: int, epoch: int) -> np.ndarray:
        """The places in the pool whose rows this batch holds in this epoch, ascending."""
        if self._drawn_for != (seed, epoch):
            self._drawn_for, self._drawn = (seed, epoch), {}
        kind = int(self._kind[batch])
        if kind not in self._drawn:
            batches = self._batches[kind]
            sizes = self._members.lengths[batches]
            slots = np.repeat(self._members.offsets[batches], sizes) + positions_within(sizes)
            self._drawn[kind] = slots[hashed_order(len(slots), seed, epoch, kind)].astype(np.int32)
        start = self._place[batch]
        return np.sort(self._drawn[kind][start : start + self._members.lengths[batch]])
