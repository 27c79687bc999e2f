"""Tokens and a plan in, padded batches out. Shard writers and the lazy loader both come here."""

import math

import numpy as np

from pipeline.layout import ArraySpec, Layout
from pipeline.ragged import Ragged, narrowest_integer, positions_within
from pipeline.shards.padding import Scattered, mask_of, pad
from pipeline.shards.shard import Column, Shard
from pipeline.shards.stored_plan import FILLED, HEIGHT, WIDTHS, StoredPlan
from pipeline.shards.token_store import TokenStore


class Assembler:
    def __init__(self, layout: Layout, plan: StoredPlan, tokens: TokenStore) -> None:
        self._layout, self._plan, self._tokens = layout, plan, tokens
        self._shape_columns = [[HEIGHT, *(WIDTHS + n for n in layout.axis_numbers(spec))] for spec in layout.arrays]
        self._length_type = narrowest_integer(0, int(plan.index[:, WIDTHS:].max(initial=0)))

    def shard(self, start: int, stop: int, *, masks: bool = True, members: np.ndarray | None = None) -> Shard:
        """Batches `start` to `stop`, with the plan's own members or with others of the same shapes."""
        index, planned = self._plan.index[start:stop], self._plan.members
        if members is None:
            members = planned.values[planned.offsets[start] : planned.offsets[stop]]
        members = members.astype(np.int64)
        heights, filled = index[:, HEIGHT], index[:, FILLED]
        is_real = None if len(members) == heights.sum() else positions_within(heights) < np.repeat(filled, heights)
        shard: Shard = {}
        for spec, columns in zip(self._layout.arrays, self._shape_columns, strict=True):
            rows, shapes = self._gather(spec, members), index[:, columns]
            if is_real is not None:
                starts, lengths = np.zeros((2, len(is_real)), np.int64)
                starts[is_real], lengths[is_real] = rows.starts, rows.lengths
                rows = Scattered(rows.blocks, starts, lengths)
            self._pad(spec, rows, shapes, shard)
            if spec.mask and masks:
                sizes, widths = shard[str(spec.lengths)], shapes[:, -1].tolist()
                made = [mask_of(sizes[batch], width, left=spec.left).ravel() for batch, width in enumerate(widths)]
                shard[spec.mask] = Column(np.concatenate(made), shapes)
        return shard

    def _gather(self, spec: ArraySpec, members: np.ndarray) -> Scattered:
        if not self._layout.packed and spec.key == "row":
            return Scattered([members], np.arange(len(members)), np.ones(len(members), np.int64))
        if not self._layout.packed:
            return self._tokens.gather(spec.key, members)
        packs = self._plan.packs.take(members)
        examples, starts, lengths = packs.values.astype(np.int64).T
        if spec.key in ("row", "segment_lengths"):
            return Scattered.of(packs.with_values(examples if spec.key == "row" else lengths))
        return Scattered.of(self._tokens.gather(spec.key, examples, starts, lengths).in_order().merged(packs.offsets))

    def _pad(self, spec: ArraySpec, rows: Scattered, shapes: np.ndarray, shard: Shard) -> None:
        item = math.prod(spec.tail)
        full_shapes = np.column_stack([shapes, np.tile(spec.tail, (len(shapes), 1))]) if spec.tail else shapes
        if spec.meaning == "multi_hot":
            hot = np.zeros((len(rows.lengths), item), spec.dtype)
            hot[np.repeat(np.arange(len(hot)), rows.lengths), rows.in_order().values] = 1
            shard[spec.key] = Column(hot.ravel(), full_shapes)
            return
        if spec.meaning == "position" and self._pads_left(spec.field):
            heights, widths = shard[f"{spec.field}_ids"].shapes.T
            gaps, positions = np.repeat(widths, heights) - shard[f"{spec.field}_lengths"].values, rows.in_order()
            rows = Scattered.of(positions.with_values(positions.values + np.repeat(gaps, rows.lengths)))
        if len(spec.axes) == 2:  # A document's sentences are padded as rows.
            rows = Scattered.of(Ragged.from_lengths(rows.in_order().values, shard[str(spec.lengths)].values))
        elif spec.lengths:
            shard[spec.lengths] = Column((rows.lengths // item).astype(self._length_type), shapes[:, :1])
        widths = (
            np.repeat(shapes[:, -1] * item, shapes[:, :-1].prod(1)) if spec.axes else np.full(len(rows.starts), item)
        )
        shard[spec.key] = Column(pad(rows, widths, spec.pad, spec.dtype, left=spec.left), full_shapes)

    def _pads_left(self, field: str) -> bool:
        return any(spec.left for spec in self._layout.sequences if spec.field == field)
