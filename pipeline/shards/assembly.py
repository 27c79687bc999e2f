"""Tokens and a plan in, padded batches out. Shard writers and the lazy loader both come here."""

import math

import numpy as np

from pipeline.layout import ArraySpec, Layout
from pipeline.ragged import Ragged, narrowest_integer, positions_within
from pipeline.shards.padding import mask_of, pad
from pipeline.shards.shard import Column, Shard
from pipeline.shards.stored_plan import FILLED, HEIGHT, WIDTHS, StoredPlan
from pipeline.shards.token_store import TokenStore


class Assembler:
    def __init__(self, layout: Layout, plan: StoredPlan, tokens: TokenStore) -> None:
        self._layout, self._plan, self._tokens = layout, plan, tokens
        self._length_type = narrowest_integer(0, int(plan.index[:, WIDTHS:].max(initial=0)))

    def shard(self, start: int, stop: int, *, masks: bool = True, members: np.ndarray | None = None) -> Shard:
        """Batches `start` to `stop`, with the plan's own members or with others of the same shapes."""
        index, planned = self._plan.index[start:stop], self._plan.members
        if members is None:
            members = planned.values[planned.offsets[start] : planned.offsets[stop]]
        members = members.astype(np.int64)
        heights = index[:, HEIGHT]
        is_real = positions_within(heights) < np.repeat(index[:, FILLED], heights)
        shard: Shard = {}
        for spec in self._layout.arrays:
            ragged = self._gather(spec, members)
            lengths = np.zeros(len(is_real), np.int64)
            lengths[is_real] = ragged.lengths
            shapes = index[:, [HEIGHT, *(WIDTHS + axis for axis in self._layout.axis_numbers(spec))]]
            self._pad(spec, ragged.values, lengths, shapes, shard)
            if spec.mask and masks:
                sizes = shard[str(spec.lengths)]
                made = [
                    mask_of(sizes[batch], width, left=spec.left).ravel()
                    for batch, width in enumerate(shapes[:, -1].tolist())
                ]
                shard[spec.mask] = Column(np.concatenate(made), shapes)
        return shard

    def _gather(self, spec: ArraySpec, members: np.ndarray) -> Ragged:
        if not self._layout.packed:
            return Ragged.one_each(members) if spec.key == "row" else self._tokens.gather(spec.key, members)
        packs = self._plan.packs.take(members)
        examples, starts, lengths = packs.values.astype(np.int64).T
        if spec.key in ("row", "segment_lengths"):
            return packs.with_values(examples if spec.key == "row" else lengths)
        return self._tokens.gather(spec.key, examples, starts, lengths).merged(packs.offsets)

    def _pad(self, spec: ArraySpec, values: np.ndarray, lengths: np.ndarray, shapes: np.ndarray, shard: Shard) -> None:
        item = math.prod(spec.tail)
        full_shapes = np.concatenate([shapes, np.tile(np.array(spec.tail, np.int64), (len(shapes), 1))], 1)
        if spec.meaning == "multi_hot":
            hot = np.zeros((len(lengths), item), spec.dtype)
            hot[np.repeat(np.arange(len(lengths)), lengths), values] = 1
            shard[spec.key] = Column(hot.ravel(), full_shapes)
            return
        if spec.meaning == "position" and self._pads_left(spec.field):
            tokens = shard[f"{spec.field}_ids"]
            gaps = np.repeat(tokens.shapes[:, 1], tokens.shapes[:, 0]) - shard[f"{spec.field}_lengths"].values
            values = values + np.repeat(gaps, lengths)
        if len(spec.axes) == 2:
            lengths = shard[str(spec.lengths)].values.astype(np.int64)  # A document's sentences are padded as rows.
        elif spec.lengths:
            shard[spec.lengths] = Column((lengths // item).astype(self._length_type), shapes[:, :1])
        rows, widths = (
            (shapes[:, :-1].prod(1), shapes[:, -1]) if spec.axes else (shapes[:, 0], np.ones(len(shapes), np.int64))
        )
        padded = pad(
            values.astype(spec.dtype, copy=False), lengths, np.repeat(widths * item, rows), spec.pad, left=spec.left
        )
        shard[spec.key] = Column(padded, full_shapes)

    def _pads_left(self, field: str) -> bool:
        return any(spec.left for spec in self._layout.sequences if spec.field == field)
