"""Tokens and a plan in, padded batches out. Shard writers and the lazy loader both come here."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pipeline.files import DigestingWriter, StoredFile, atomic_writer
from pipeline.ragged import Ragged, narrowest_integer, offsets_of, positions_within
from pipeline.storage.layout import IGNORED, ArraySpec, Layout
from pipeline.storage.padding import Scattered, mask_of, pad
from pipeline.storage.shard import Arrays, Column, Shard, write_shard
from pipeline.storage.stored_plan import Tables
from pipeline.storage.token_store import TokenStore


class Assembler:
    """Pads any range of a pool's batches."""

    def __init__(self, layout: Layout, plan: Tables, tokens: TokenStore) -> None:
        self._layout, self._plan, self._tokens = layout, plan, tokens
        index = plan.index
        self._shapes = [
            np.column_stack([index.heights, index.widths[:, layout.axis_numbers(s)]]) for s in layout.arrays
        ]
        self._length_type = narrowest_integer(0, int(index.widths.max(initial=0)))

    def shard(self, start: int, stop: int, *, masks: bool = True, members: np.ndarray | None = None) -> Shard:
        """Batches `start` to `stop`, with the plan's own members or with others of the same shapes."""
        index, planned = self._plan.index, self._plan.members
        if members is None:
            members = planned.values[planned.offsets[start] : planned.offsets[stop]]
        members = members.astype(np.int64)
        heights, filled = index.heights[start:stop], index.filled[start:stop]
        is_real = None if len(members) == heights.sum() else positions_within(heights) < np.repeat(filled, heights)
        shard: Shard = {}
        for spec, all_shapes in zip(self._layout.arrays, self._shapes, strict=True):
            shapes = all_shapes[start:stop]
            if spec.key == "row" and not self._layout.packed and is_real is None:  # There is nothing to pad.
                shard[spec.key] = Column(members.astype(spec.dtype), shapes)
                continue
            rows = self._gather(spec, members)
            if is_real is not None:
                rows = rows._replace(groups=rows.groups[offsets_of(is_real)])
            _pad(self._layout, spec, rows, shapes, shard, self._length_type)
            if spec.mask and masks:
                sizes, widths = shard[str(spec.lengths)], shapes[:, -1].tolist()
                made = [mask_of(sizes[batch], width, left=spec.left).ravel() for batch, width in enumerate(widths)]
                shard[spec.mask] = Column(np.concatenate(made), shapes)
        return shard

    def write(self, start: int, stop: int, path: Path) -> StoredFile:
        """Those batches as a shard file, in the format of its ending."""
        with atomic_writer(path) as file:
            write_shard(self.shard(start, stop), writer := DigestingWriter(file), path.suffix[1:])
        return writer.described(path.name)

    def _gather(self, spec: ArraySpec, members: np.ndarray) -> Scattered:
        if not self._layout.packed and spec.key == "row":
            return Scattered.of(Ragged.one_each(members))
        if not self._layout.packed:
            return self._tokens.gather(spec.key, members)
        packs = self._plan.packs.take(members)
        examples, starts, lengths = packs.values.astype(np.int64).T
        if spec.key in ("row", "segment_lengths"):
            return Scattered.of(packs.with_values(examples if spec.key == "row" else lengths))
        return self._tokens.gather(spec.key, examples, starts, lengths)._replace(groups=packs.offsets)


def pad_examples(layout: Layout, examples: Mapping[str, Ragged], widths: list[int]) -> Arrays:
    """Examples that are in memory as one batch, with a width for each of the layout's axes."""
    shard: Shard = {}
    for spec in layout.arrays:
        shape = [len(examples[spec.key]), *(widths[axis] for axis in layout.axis_numbers(spec))]
        _pad(layout, spec, Scattered.of(examples[spec.key]), np.array([shape]), shard, "int64")
    return {key: column.values.reshape(column.shapes[0]) for key, column in shard.items()}


def _pad(layout: Layout, spec: ArraySpec, rows: Scattered, shapes: np.ndarray, shard: Shard, length_type: str) -> None:
    """Add one array of some batches to a shard, with its lengths."""
    item, lengths = math.prod(spec.tail), rows.row_lengths
    full_shapes = np.column_stack([shapes, np.tile(spec.tail, (len(shapes), 1))]) if spec.tail else shapes
    if spec.meaning == "multi_hot":
        hot, classes = np.zeros((len(lengths), item), spec.dtype), rows.in_order("int32").values
        owners, is_missing = np.repeat(np.arange(len(hot)), lengths), classes == IGNORED
        hot[owners[~is_missing], classes[~is_missing]] = 1
        if is_missing.any():
            hot[owners[is_missing]] = IGNORED
        shard[spec.key] = Column(hot.ravel(), full_shapes)
        return
    if spec.meaning == "position" and any(each.left for each in layout.sequences if each.field == spec.field):
        heights, widths = shard[f"{spec.field}_ids"].shapes.T
        gaps, positions = np.repeat(widths, heights) - shard[f"{spec.field}_lengths"].values, rows.in_order("int32")
        rows = Scattered.of(positions.with_values(positions.values + np.repeat(gaps, lengths)))
    if len(spec.axes) == 2:  # A document's sentences are padded as rows.
        rows = Scattered.of(Ragged.from_lengths(rows.in_order(spec.dtype).values, shard[str(spec.lengths)].values))
    elif spec.lengths:
        shard[spec.lengths] = Column((lengths // item).astype(length_type), shapes[:, :1])
    widths = np.repeat(shapes[:, -1] * item, shapes[:, :-1].prod(1)) if spec.axes else np.full(len(lengths), item)
    values = pad(rows, widths, spec.pad, spec.dtype, left=spec.left)
    if spec.meaning == "number":  # A missing value has an empty span, where a filler row has none.
        values.reshape(-1, item)[(lengths == 0) & (np.diff(rows.groups) > 0)] = (
            np.nan if values.dtype.kind == "f" else IGNORED
        )
    shard[spec.key] = Column(values, full_shapes)
