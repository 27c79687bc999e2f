"""Decide a split's batches, its shards, and the types they are stored in."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from pipeline.batching.packing import Packs
from pipeline.batching.planner import OversizeError
from pipeline.build.recipe import Task
from pipeline.build.split_planning import SplitPlan, batch_bytes, document_tokens, plan_examples
from pipeline.build.stage_info import ShapesInfo
from pipeline.build.stages.tables import rejection, whole_rows, write_tables
from pipeline.build.workspace import Workspace
from pipeline.config import Dataset
from pipeline.config.fields import Chat, SequenceSettings
from pipeline.errors import InputError
from pipeline.layout import FILLER_ROW, SEGMENT_AXIS, ArraySpec, Axis, Layout
from pipeline.ragged import Ragged, narrowed, narrowest_integer, run_offsets
from pipeline.shards.manifest import Split
from pipeline.shards.stored_plan import DETAIL_LENGTHS, DETAIL_OPENS_ROW, DETAIL_SUPERVISED, StoredPlan

_SEGMENTS_AT_ONCE = 20_000


def plan_split(workspace: Workspace, task: Task) -> None:
    artifacts, dataset = workspace.artifacts, workspace.recipe.dataset
    info = artifacts.info(task.needs[0], ShapesInfo)

    table = StoredPlan(lambda name: artifacts.path(task.needs[0]) / f"{name}.npy").table

    def refuse(example: int, problem: str) -> InputError:
        file, line = table("origins")[example]
        return InputError(f"{workspace.source_names(task.split)[file]}, line {line}: {problem}")

    details = table("details")
    planned, left_out = _plan(dataset, info.layout, table, refuse)
    plan, packs, pack = planned.plan, planned.packs, dataset.batching.pack
    if not len(plan):
        raise refuse(
            next(iter(left_out)), "this row, like every other, is over max_frames or max_joint.\nRaise the bound."
        )
    members, tables = plan.batches, {}
    if packs:
        free = np.diff(packs.offsets)[:, None]
        weights = _packed_weights(workspace, info, packs, details)
        tables = {"segments": narrowed(packs.segments), "pack_offsets": packs.offsets}
    else:
        free, weights = (
            details[:, DETAIL_LENGTHS:],
            np.stack([np.ones(len(details), details.dtype), details[:, DETAIL_SUPERVISED]], 1),
        )
    weights = narrowed(weights).take(members.values, 0)
    layout = _with_rows(info.layout, len(details), packed=packs is not None)
    widths = _widths(layout, planned, members.with_values(free.take(members.values, 0)).row_maxima(), dataset)
    layout = _as_stored(layout, info, dataset, int(widths.max()))
    totals = np.add.reduceat(weights, members.offsets[:-1], dtype=np.int64)
    index = np.column_stack([totals, members.lengths, plan.heights, widths])
    tables |= {"index": index, "members": narrowed(members.values), "weights": weights}
    rejects = [rejection(table("origins")[example], reason) for example, reason in left_out.items()]
    split = Split(
        rows_read=info.rows_read,
        rows_kept=info.rows_kept - len(rejects),
        rows_left_out=info.rows_read - info.rows_kept + len(rejects),
        rows_truncated=info.rows_truncated,
        rows_cut=int((table("shape_info") > pack.length).sum()) if pack and pack.mode == "best_fit" else 0,
        examples=int(totals[:, 0].sum()),
        batches=len(plan),
        shapes=plan.distinct_shapes(),
        statistics=planned.statistics,
        layout=layout,
        notes=info.notes,
        # With masks as bits for pt too, so that one plan serves both formats.
        shard_batches=_shard_batches(batch_bytes(layout, plan.heights, widths, 1 / 8), dataset.shards.size_mb),
    )
    artifacts.seal(task.folder, write_tables(artifacts.path(task.folder), tables, rejects), split)


def _plan(
    dataset: Dataset, layout: Layout, table: Callable[[str], np.ndarray], refuse: Callable[[int, str], InputError]
) -> tuple[SplitPlan, dict[int, str]]:
    """With the reason for each row that it leaves out."""
    shapes, details, excluded, pack = table("shape_info"), table("details"), table("excluded"), dataset.batching.pack
    is_chat = any(isinstance(field, Chat) for field in dataset.fields.values())
    if pack and pack.mode == "best_fit" and is_chat and shapes.max() > pack.length:
        example = int(np.argmax(shapes[:, 0] > pack.length))
        problem = f"this conversation has {shapes[example, 0]} tokens, more than a packed row of {pack.length}."
        raise refuse(example, f"{problem}\nSet the field's overflow to truncate or drop, or raise pack.length.")
    pad_to = {name: field.pad_to for name, field in dataset.fields.items() if isinstance(field, SequenceSettings)}
    tokens = document_tokens(layout, details)
    try:
        planned = plan_examples(shapes, layout, dataset.batching, pad_to, excluded, tokens)
    except OversizeError as error:
        advice = "Raise the bound, give the field a max_length, or set batching.oversize to alone or drop."
        raise refuse(error.row, f"this row {error.describe(error.shape)}.\n{advice}") from None
    reasons = {row: f"it {OversizeError.describe(shapes[row].tolist())}" for row in planned.plan.dropped.tolist()}
    dropped, left_out = whole_rows(reasons, details[:, DETAIL_OPENS_ROW])
    if len(dropped) > len(reasons):
        planned = plan_examples(shapes, layout, dataset.batching, pad_to, np.union1d(excluded, dropped), tokens)
    return planned, left_out


def _packed_weights(workspace: Workspace, info: ShapesInfo, packs: Packs, details: np.ndarray) -> np.ndarray:
    """For each packed row, the examples that begin in it and its supervised tokens."""
    examples, starts, lengths = packs.segments.T
    flags, pack = info.layout.targets and info.layout.targets.supervised, workspace.recipe.dataset.batching.pack
    supervised = lengths - 1
    if flags and pack and pack.mode == "concat":
        from pipeline.shards.token_store import TokenStore

        store = TokenStore(workspace.artifacts.results, info.parts)
        for start in range(0, len(examples), _SEGMENTS_AT_ONCE):
            some = slice(start, start + _SEGMENTS_AT_ONCE)
            supervised[some] = (
                store.gather(flags, examples[some], starts[some] + 1, lengths[some] - 1).in_order().row_sums()
            )
    elif flags:
        supervised = details[examples, DETAIL_SUPERVISED]
    return np.stack([Ragged(counts, packs.offsets).row_sums() for counts in (starts == 0, supervised)], 1)


def _with_rows(layout: Layout, examples: int, *, packed: bool) -> Layout:
    row = ArraySpec("row", "", narrowest_integer(FILLER_ROW, examples), pad=FILLER_ROW)
    if not packed:
        return replace(layout, arrays=[*layout.arrays, row])
    by_segment = [replace(row, axes=(SEGMENT_AXIS,)), ArraySpec("segment_lengths", "", "int32", axes=(SEGMENT_AXIS,))]
    return Layout(
        [*layout.arrays, *by_segment], [*layout.axes, Axis(SEGMENT_AXIS, "", planned=False)], layout.targets, True
    )


def _widths(layout: Layout, planned: SplitPlan, free: np.ndarray, dataset: Dataset) -> np.ndarray:
    plan = planned.plan
    if dataset.batching.max_shapes:
        _, shape = np.unique(np.column_stack([plan.heights, plan.widths]), axis=0, return_inverse=True)
        widest = np.zeros((shape.max() + 1, free.shape[1]), free.dtype)
        np.maximum.at(widest, shape.ravel(), free)
        free = widest[shape.ravel()]
    is_planned = np.array([axis.planned for axis in layout.axes])
    widths = np.empty((len(plan), len(is_planned)), np.int64)
    widths[:, is_planned], widths[:, ~is_planned] = plan.widths, free
    return widths


def _as_stored(layout: Layout, info: ShapesInfo, dataset: Dataset, widest: int) -> Layout:
    """Apply the fields' padding settings, and give each integer array its narrowest type."""
    arrays = []
    for spec in layout.arrays:
        along = dataset.fields.get(spec.axes[-1]) if spec.axes else None
        if isinstance(along, SequenceSettings):
            pad = along.pad_value if spec.mask and along.pad_value is not None else spec.pad
            spec = replace(spec, left=along.pad_side == "left", pad=pad)
        low, high = info.ranges.get(spec.key, (0, widest))
        if spec.meaning == "class":
            high = len(info.fields[spec.field].classes or ())
        elif spec.meaning != "value":
            high = 1 if spec.meaning == "multi_hot" else widest
        if np.dtype(spec.dtype).kind in "iu" and spec.key != "row":
            spec = replace(spec, dtype=narrowest_integer(min(low, int(spec.pad)), max(high, int(spec.pad))))
        arrays.append(spec)
    return replace(layout, arrays=arrays)


def _shard_batches(sizes: np.ndarray, size_mb: float) -> list[int]:
    """Shards of about equal size."""
    count = np.ceil(sizes.sum() / (size_mb * 2**20))
    middles = np.cumsum(sizes) - sizes / 2
    return [int(batches) for batches in np.diff(run_offsets(middles * count // max(sizes.sum(), 1)))]
