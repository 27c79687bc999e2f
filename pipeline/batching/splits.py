"""Plan examples under any batching settings. The `plans` stage stores this, and `prepad plan` compares it."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from pipeline.batching.bounds import Bounds
from pipeline.batching.distinct import distinct_groups
from pipeline.batching.ordering import ascending, hashed_order
from pipeline.batching.packing import Packs, best_fit, concatenate
from pipeline.batching.planner import Plan, make_plan, rounded_up
from pipeline.config import Batching
from pipeline.storage.layout import ArraySpec, Layout
from pipeline.storage.manifest import SequenceStatistics
from pipeline.storage.stored_plan import Details


@dataclasses.dataclass(frozen=True)
class SplitPlan:
    plan: Plan  # of examples, or of packed rows
    packs: Packs | None
    statistics: dict[str, SequenceStatistics]


def field_columns(layout: Layout) -> dict[str, list[int]]:
    """The columns of `shape_info` that belong to each sequence field."""
    columns: dict[str, list[int]] = {}
    for column, axis in enumerate(layout.planned_axes):
        columns.setdefault(axis.field, []).append(column)
    return columns


def document_tokens(layout: Layout, details: Details) -> dict[str, np.ndarray]:
    free = [axis.name for axis in layout.axes if not axis.planned]
    return {
        name.removesuffix(".tokens"): details.lengths[:, at] for at, name in enumerate(free) if name.endswith(".tokens")
    }


def row_bytes(spec: ArraySpec) -> int:
    """For one step along all its axes."""
    return np.dtype(spec.dtype).itemsize * math.prod(spec.tail)


def plan_examples(
    shapes: np.ndarray,
    layout: Layout,
    batching: Batching,
    pad_to: Mapping[str, int | None],
    excluded: np.ndarray,
    tokens: Mapping[str, np.ndarray],
    distinct: np.ndarray | None = None,
    widths: np.ndarray | None = None,
) -> SplitPlan:
    """`tokens` has each example's number of tokens for the fields where its shape does not tell, as for documents.

    `distinct` has its fingerprint in each of the fields of that setting. `widths` are the shapes of `max_shapes`, if
    they have been chosen already.
    """
    columns = field_columns(layout)
    packs = groups = None
    if batching.pack:
        packs = _pack(shapes[:, 0], batching, excluded)
        padded, excluded = np.full((len(packs), 1), batching.pack.length, np.int32), excluded[:0]
        batching = batching if batching.max_frames else replace(batching, batch_size=batching.batch_size or 1)
    else:
        padded = shapes
        if batching.pad_to_multiple > 1 or any(pad_to.values()):
            padded = shapes.copy()
            for column, axis in enumerate(layout.planned_axes):
                if axis.rounded:
                    padded[:, column] = pad_to.get(axis.field) or rounded_up(
                        shapes[:, column], batching.pad_to_multiple
                    )
    bounds = Bounds(batching, list(columns.values()))
    if distinct is not None:  # Shortest first, so that the batches which stay small are those of the longest rows.
        rows = hashed_order(len(padded), batching.seed)
        rows = rows[ascending(padded.sum(1)[rows])] if batching.sort else np.arange(len(padded))
        groups = distinct_groups(distinct, rows, bounds.capacity(padded))
    # The order of the fields in the config must not change the batches. Only max_joint is defined by it.
    ordered = [columns[name] for name in (columns if batching.max_joint else sorted(columns))]
    order = [column for own in ordered for column in own]
    own_bounds = Bounds(batching, [list(map(order.index, own)) for own in ordered])
    widths = None if widths is None else widths.reshape(-1, len(order))[:, order]
    plan = make_plan(padded if order == sorted(order) else padded[:, order], own_bounds, groups, excluded, widths)
    plan = dataclasses.replace(plan, widths=plan.widths[:, np.argsort(order)])
    statistics = {}
    for (name, own), areas in zip(columns.items(), bounds.areas(plan.widths), strict=True):
        lengths = tokens[name] if name in tokens else shapes[:, own[-1]]
        count = int(packs.segments[:, 2].sum() if packs else lengths[plan.batches.values].sum(dtype=np.int64))
        places = plan.heights * areas
        total, longest = int(places.sum()), int(shapes[:, own[-1]].max(initial=0))
        statistics[name] = SequenceStatistics(
            count, total, 1 - count / total if total else 0.0, longest, int(places.max(initial=0))
        )
    return SplitPlan(plan, packs, statistics)


def _pack(lengths: np.ndarray, batching: Batching, excluded: np.ndarray) -> Packs:
    assert batching.pack is not None
    lengths = lengths.copy()
    lengths[excluded] = 0
    if batching.pack.mode == "concat":
        return concatenate(lengths, batching.pack.length)
    return best_fit(lengths, batching.pack.length, batching.seed)


def batch_bytes(layout: Layout, heights: np.ndarray, widths: np.ndarray, mask_bytes: float) -> np.ndarray:
    """About what each batch takes in a shard. `widths` has a column for each of the layout's axes."""
    sizes = np.zeros(len(heights))
    for spec in layout.arrays:
        places = heights * widths[:, layout.axis_numbers(spec)].prod(1, np.int64)
        sizes += places * (row_bytes(spec) + mask_bytes * bool(spec.mask)) + 2 * heights * bool(spec.lengths)
    return sizes
