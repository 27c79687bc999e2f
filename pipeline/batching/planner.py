"""The sorted max-frames batcher."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.batching.bounds import Bounds, cut_greedily
from pipeline.batching.few_shapes import batch_layout, choose_buckets, fill_buckets
from pipeline.batching.ordering import ascending, banded_order, hashed_order
from pipeline.config import Batching
from pipeline.errors import ConfigError
from pipeline.ragged import Ragged, offsets_of, positions_within, run_offsets

# How wide the bands are, against the estimate. Small inputs can afford to try several, 0 being a plain sort.
_BAND_SCALES = (0.0, 1.0, 0.6, 0.8, 1.2, 1.5)
_TRY_ALL_SCALES_UP_TO = 300_000
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Plan:
    """Iterating gives each batch's row indices."""

    batches: Ragged
    heights: np.ndarray  # [batches]: the rows of each, with the filler that `max_shapes` adds
    widths: np.ndarray  # [batches, K]
    dropped: np.ndarray  # the rows that `oversize="drop"` left out

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, batch: int) -> np.ndarray:
        return self.batches[range(len(self))[batch]]

    def distinct_shapes(self) -> int:
        return len(np.unique(np.column_stack([self.heights, self.widths]), axis=0))

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.batches[batch] for batch in range(len(self)))


class OversizeError(ConfigError):
    def __init__(self, row: int, shape: Sequence[int]) -> None:
        super().__init__(f"row {row} {self.describe(shape)}.\nRaise the bound, or set oversize to 'alone' or 'drop'.")
        self.row, self.shape = row, shape

    @staticmethod
    def describe(shape: Sequence[int]) -> str:
        return f"has the padded shape {list(shape)}, which alone is over max_frames or max_joint"


def plan_batches(shapes: Any, max_frames: int | None = None, **options: Any) -> Plan:
    """Group rows into batches with little padding.

    `shapes` is an [N] or [N, K] integer array. `options` are the config's other `batching` keys, but for `pack`.
    """
    from pipeline.config.parsing import parse
    from pipeline.config.rules import batching_problems

    shapes = checked_shapes(shapes)
    given = {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in (options | {"max_frames": max_frames}).items()
    }
    settings: Batching = parse(given, Batching, "plan_batches")
    if settings.pack or settings.distinct:
        raise ConfigError("plan_batches groups whole rows by shape; pack and distinct are settings of a dataset.")
    for path, problem in batching_problems(settings, shapes.shape[1]):
        raise ConfigError(f"plan_batches{path}: {problem}")
    bounds = Bounds(settings, [[column] for column in range(shapes.shape[1])])
    return make_plan(rounded_up(shapes, settings.pad_to_multiple), bounds)


def checked_shapes(shapes: Any) -> np.ndarray:
    shapes = np.asarray(shapes)
    shapes = shapes[:, None] if shapes.ndim == 1 else shapes
    if shapes.ndim != 2 or not shapes.shape[1] or (shapes.size and shapes.dtype.kind not in "iu"):
        raise ConfigError(f"shapes must be an [N] or [N, K] integer array, not {shapes.dtype} {list(shapes.shape)}.")
    if shapes.size and not 0 <= shapes.min() <= shapes.max() < 2**30:
        raise ConfigError(f"shapes must lie between 0 and 2^30, but they run from {shapes.min()} to {shapes.max()}.")
    return np.asarray(shapes, np.int32)


def rounded_up(lengths: np.ndarray, multiple: int) -> np.ndarray:
    return lengths if multiple == 1 else -(-lengths // multiple) * multiple


def make_plan(
    shapes: np.ndarray,
    bounds: Bounds,
    groups: np.ndarray | None = None,
    excluded: np.ndarray | None = None,
    widths: np.ndarray | None = None,
) -> Plan:
    """`shapes` are padded already. If `groups` gives each row's group, a batch draws on one group only.

    `widths` are the shapes of `max_shapes`, if they have been chosen already.
    """
    settings = bounds.settings
    over = np.zeros(len(shapes), bool)
    for start in range(0, len(shapes), _CHUNK):
        over[start : start + _CHUNK] = bounds.capacity(shapes[start : start + _CHUNK]) == 0
    usable = ~over
    if excluded is not None:
        usable[excluded] = over[excluded] = False
    oversize = np.flatnonzero(over)
    if len(oversize) and settings.oversize == "error":
        raise OversizeError(int(oversize[0]), shapes[oversize[0]].tolist())
    alone, dropped = (oversize, oversize[:0]) if settings.oversize == "alone" else (oversize[:0], oversize)
    if not settings.max_shapes:
        usable[alone] = True  # The greedy cut leaves them by themselves.
    order = hashed_order(len(shapes), settings.seed) if settings.sort else np.arange(len(shapes))
    order = order if usable.all() else order[usable[order]]
    if groups is not None:
        order = order[ascending(groups[order])]
    if settings.max_shapes:
        return _plan_few_shapes(shapes, order, alone, dropped, bounds, widths)
    borders = [0, len(order)] if groups is None else run_offsets(groups[order])
    sizes, found = [np.zeros(0, np.int64)], [shapes[:0]]
    for start, stop in pairwise(borders):
        if start < stop:
            order[start:stop], group_sizes, group_widths = _plan_group(shapes, order[start:stop], bounds)
            sizes.append(group_sizes)
            found.append(group_widths)
    heights = np.concatenate(sizes)
    return Plan(Ragged.from_lengths(order, heights), heights, np.concatenate(found), dropped)


def _plan_group(shapes: np.ndarray, rows: np.ndarray, bounds: Bounds) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    own = shapes.take(rows, 0)
    if bounds.settings.distinct and bounds.capacity(widths := own.max(0, keepdims=True))[0] >= len(rows):
        return rows, np.array([len(rows)]), widths

    def attempt(scale: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        order = banded_order(own, bounds, scale) if bounds.settings.sort else np.arange(len(own))
        ordered = own.take(order, 0)
        sizes = cut_greedily(ordered, bounds)
        return rows[order], sizes, np.maximum.reduceat(ordered, offsets_of(sizes)[:-1])

    if not bounds.settings.sort or own.shape[1] == 1 or len(own) > _TRY_ALL_SCALES_UP_TO:
        return attempt(1.0)
    totals = [max(int(area.sum()), 1) for area in bounds.areas(own)]

    def waste(result: tuple[np.ndarray, np.ndarray, np.ndarray]) -> float:
        _, sizes, widths = result
        return float(sum(np.dot(sizes, area) / total for area, total in zip(bounds.areas(widths), totals, strict=True)))

    return min(map(attempt, _BAND_SCALES), key=waste)


def _plan_few_shapes(
    shapes: np.ndarray,
    order: np.ndarray,
    alone: np.ndarray,
    dropped: np.ndarray,
    bounds: Bounds,
    given: np.ndarray | None,
) -> Plan:
    if given is None:
        limit = (bounds.settings.max_shapes or 0) - bool(len(alone))  # Oversize rows share one shape, of one row.
        if len(order) and not limit:
            raise ConfigError(
                "batching.max_shapes: oversize rows need a shape of their own, so this must be 2 or more."
            )
        buckets = [order[np.sort(rows)] for rows in choose_buckets(shapes[order], bounds, limit)] if len(order) else []
        buckets = [alone, *buckets] if len(alone) else buckets
        widths = np.array([shapes[rows].max(0) for rows in buckets], shapes.dtype).reshape(-1, shapes.shape[1])
        heights = batch_layout(np.array(list(map(len, buckets)), np.int64), widths, bounds)[1]
    else:
        rows = np.concatenate([alone, order])
        buckets = [rows[own] for own in fill_buckets(shapes[rows], given, bounds)]
        widths, heights = given, bounds.capacity(given)
    heights, counts = np.maximum(heights, 1), np.array(list(map(len, buckets)), np.int64)
    batches = -(-counts // heights)
    heights = np.repeat(heights, batches)
    sizes = np.minimum(heights, np.repeat(counts, batches) - heights * positions_within(batches))
    planned = Ragged.from_lengths(np.concatenate([order[:0], *buckets]), sizes)
    return Plan(planned, heights, np.repeat(widths, batches, 0), dropped)
