"""`plans`: group the examples of a pool into batches, and choose the types that they are stored in.

Sorting by length scatters a shard's rows over its pool, so a pool is small enough for the page cache. It takes a slice
of each of several stretches from all over the split, so that a corpus sorted by topic still gives mixed batches.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from pipeline.batching.ordering import fingerprints, mixed
from pipeline.batching.packing import Packs
from pipeline.batching.planner import OversizeError, rounded_up
from pipeline.batching.splits import SplitPlan, document_tokens, plan_examples
from pipeline.errors import InputError
from pipeline.ragged import Ragged, narrowed, narrowest_integer
from pipeline.stages.buckets import SharedShapes
from pipeline.stages.shapes import Stretch
from pipeline.stages.splits import POOL_EXAMPLES, Outline, SplitStage, row_start, whole_rows
from pipeline.stages.task import Task
from pipeline.storage.layout import FILLER_ROW, IGNORED, ArraySpec, Layout
from pipeline.storage.manifest import Rejected, SequenceStatistics
from pipeline.storage.stored_plan import Details, Tables, table_writer
from pipeline.storage.token_store import TokenStore

_STRETCHES_A_POOL = 16
_SEGMENTS_AT_ONCE = 20_000
_SPARSE_FROM = 256  # classes of a multilabel field


class PoolInfo(Struct):
    batches: int
    examples: int
    supervised: int
    rows_cut: int
    statistics: dict[str, SequenceStatistics]
    identity: str  # of which examples each batch holds, and of the sizes by which ranks are matched


class PlansInfo(Struct):
    """What this stage tells later ones, in its receipt."""

    layout: Layout
    pools: list[PoolInfo]  # several where the rows are very short
    rows_oversize: int


class _Slice(NamedTuple):
    tables: Tables
    first: int  # the stretch's first example
    rows: slice


class _Pool:
    """The examples that are planned together. They are numbered from 0 here."""

    def __init__(self, slices: list[_Slice]) -> None:
        self.slices = slices
        self.examples = np.concatenate([np.arange(first + rows.start, first + rows.stop) for _, first, rows in slices])
        self.shapes, self.details = self.table("shape_info"), Details.of(self.table("details"))
        excluded = np.concatenate([tables.table("excluded") for tables, _, _ in slices])
        self.excluded = np.flatnonzero(np.isin(self.examples, excluded)) if len(excluded) else excluded

    def table(self, name: str) -> np.ndarray:
        return np.concatenate([tables.table(name)[rows] for tables, _, rows in self.slices])


class Plans(SplitStage):
    name, version = "plans", 3

    def tasks(self) -> Iterator[Task]:
        graph, sequences = self.graph, self.workspace.fields.sequences.values()
        padding = [(field.settings.pad_to, field.settings.pad_value, field.settings.pad_side) for field in sequences]
        for split in graph.parts:
            batching, stretches = self.dataset.batching_of(split), graph.find("shapes", split)
            whole = [*graph.folders("outlines", split), *graph.folders("buckets", split)]
            # Cutting conversations anywhere changes a batch's supervised tokens, which only the tokens tell.
            needs_tokens = batching.distinct or (batching.pack and batching.pack.mode == "concat")
            step = -(-len(stretches) // (_STRETCHES_A_POOL if batching.sort and not self.has_long_rows else 1))
            groups = [stretches[at::step] for at in range(step)]
            sizes = [sum(stretch.bytes for stretch in group) for group in groups]
            counts = [max(1, -(-size // self.pool_bytes)) for size in sizes]
            number, total = 0, sum(counts)
            for group, size, count in zip(groups, sizes, counts, strict=True):
                needs = [*whole, *(stretch.folder for stretch in group)]
                tokens = [folder for stretch in group for folder in stretch.inputs("tokens")]
                for pool in range(count):
                    yield self.task(
                        (needs, pool, count, batching, padding),
                        [*needs, *(tokens if needs_tokens else ())],
                        split=split,
                        number=number,
                        of=total,
                        share=(pool, count),
                        bytes=size // count,
                    )
                    number += 1

    def run(self, task: Task) -> None:
        outline, shared = self.outline(task), None
        for folder in task.inputs("buckets"):
            shared = self.artifacts.info(folder, SharedShapes | None)  # type: ignore[arg-type]
        layout = self._as_stored(task.split, outline)
        pools, files, rejects = list[PoolInfo](), list[str](), list[Rejected]()
        for pool in self._pools(task):
            planned, left_out = self._plan(task, outline, pool, shared)
            if left_out:
                origins = pool.table("origins")
                rejects += [Rejected(int(origins[at, 0]), int(origins[at, 1]), why) for at, why in left_out.items()]
            if not len(planned.plan):
                continue
            info, tables = self._described(outline, layout, pool, planned, shared)
            for name, table in tables.items():
                files.append(f"{name}.{len(pools)}.npy")
                with table_writer(self.artifacts.path(task.folder) / files[-1], table.dtype, table.shape) as add:
                    add(table)
            pools.append(info)
        self.seal(task, files, rejects, PlansInfo(layout, pools, len(rejects)))

    def _pools(self, task: Task) -> Iterator[_Pool]:
        """Its share of each stretch, in as many pools as the number of examples calls for."""
        stretches = {self.artifacts.path(f): self.artifacts.info(f, Stretch) for f in task.inputs("shapes")}
        number, count = task.share
        rounds = -(-sum(stretch.examples for stretch in stretches.values()) // (count * POOL_EXAMPLES))
        for ends in pairwise(range(number * rounds, (number + 1) * rounds + 1)):
            slices = []
            for folder, stretch in stretches.items():
                tables = Tables.in_folder(folder)
                rows = (row_start(tables.details.opens_row, stretch.examples * end // (count * rounds)) for end in ends)
                slices.append(_Slice(tables, stretch.first, slice(*rows)))
            if any(rows.stop > rows.start for _, _, rows in slices):
                yield _Pool(slices)

    def _refusal_of(self, task: Task, pool: _Pool, example: int, problem: str) -> InputError:
        file, line = pool.table("origins")[example].tolist()
        return self.refusal(task.split, file, line, problem)

    def _plan(
        self, task: Task, outline: Outline, pool: _Pool, shared: SharedShapes | None
    ) -> tuple[SplitPlan, dict[int, str]]:
        """With the reason for each row that it leaves out."""
        batching, sequences, shapes = self.dataset.batching_of(task.split), self.workspace.fields.sequences, pool.shapes
        pack, stays_whole = batching.pack, any(field.stays_whole for field in sequences.values())
        if pack and pack.mode == "best_fit" and stays_whole and shapes.max() > pack.length:
            example = int(np.argmax(shapes[:, 0] > pack.length))
            problem = f"this row has {shapes[example, 0]} tokens, more than a packed row of {pack.length}."
            advice = "Set the field's overflow to truncate or drop, or raise pack.length."
            raise self._refusal_of(task, pool, example, f"{problem}\n{advice}")
        tokens, distinct = document_tokens(outline.layout, pool.details), self._distinct_values(outline, pool)
        widths = np.array(shared.planned, np.int32) if shared else None

        def without(excluded: np.ndarray) -> SplitPlan:
            return plan_examples(shapes, outline.layout, batching, self.pad_to, excluded, tokens, distinct, widths)

        try:
            planned = without(pool.excluded)
        except OversizeError as error:
            advice = "Raise the bound, give the field a max_length, or set batching.oversize to alone or drop."
            problem = f"this row {error.describe(error.shape)}.\n{advice}"
            raise self._refusal_of(task, pool, error.row, problem) from None
        reasons = {row: f"it {OversizeError.describe(shapes[row].tolist())}" for row in planned.plan.dropped.tolist()}
        dropped, left_out = whole_rows(reasons, pool.details.opens_row)
        return without(np.union1d(pool.excluded, dropped)) if len(dropped) > len(reasons) else planned, left_out

    def _described(
        self, outline: Outline, layout: Layout, pool: _Pool, planned: SplitPlan, shared: SharedShapes | None
    ) -> tuple[PoolInfo, dict[str, np.ndarray]]:
        """A pool's tables, in which examples have their numbers in the split."""
        plan, packs, pack, details = planned.plan, planned.packs, self.dataset.batching.pack, pool.details
        members, tables = plan.batches, {}
        if packs:
            free, weights = np.diff(packs.offsets)[:, None], self._packed_weights(outline, packs, pool)
            segments = np.column_stack([narrowed(pool.examples)[packs.segments[:, 0]], packs.segments[:, 1:]])
            tables = {"segments": narrowed(segments), "pack_offsets": packs.offsets}
        else:
            free, weights = details.lengths, np.stack([np.ones_like(details.supervised), details.supervised], 1)
        weights = narrowed(weights).take(members.values, 0)
        widths = self._widths(layout, planned, members.with_values(free.take(members.values, 0)).row_maxima(), shared)
        totals = np.add.reduceat(weights, members.offsets[:-1], dtype=np.int64)
        numbered = members.values if packs else pool.examples.take(members.values)
        identity = xxhash.xxh3_128()
        for numbers in (numbered, members.lengths, plan.heights, np.sort(plan.widths, 1), *tables.values()):
            identity.update(np.ascontiguousarray(numbers, np.int64).data)
        info = PoolInfo(
            batches=len(plan),
            examples=int(totals[:, 0].sum()),
            supervised=int(totals[:, 1].sum()),
            rows_cut=int((pool.shapes > pack.length).sum()) if pack and pack.mode == "best_fit" else 0,
            statistics=planned.statistics,
            identity=identity.hexdigest(),
        )
        index = np.column_stack([totals, members.lengths, plan.heights, widths])
        return info, tables | {"index": index, "members": narrowed(numbered), "weights": weights}

    def _distinct_values(self, outline: Outline, pool: _Pool) -> np.ndarray | None:
        layout, store = outline.layout, TokenStore(self.artifacts.results, outline.parts)
        names = [name for name in self.dataset.batching.distinct if any(o.field == name for o in layout.outputs)]

        def values(name: str) -> Iterator[Ragged]:
            specs = [spec for spec in (*layout.sequences, *layout.arrays) if spec.field == name]
            for tables, first, rows in pool.slices:
                for start in range(rows.start, rows.stop, _SEGMENTS_AT_ONCE):
                    some = np.arange(start, min(start + _SEGMENTS_AT_ONCE, rows.stop))
                    if specs:
                        found = store.gather(specs[0].key, first + some).in_order("float64")
                        yield found.with_values(mixed(found.values.view(np.uint64)))
                    else:
                        yield tables.strings(name).take(some)

        return np.stack([np.concatenate(list(map(fingerprints, values(n)))) for n in names], 1) if names else None

    def _packed_weights(self, outline: Outline, packs: Packs, pool: _Pool) -> np.ndarray:
        """For each packed row, the examples that begin in it and its supervised tokens."""
        examples, starts, lengths = packs.segments.T
        flags, pack = outline.layout.all_targets[0].supervised, self.dataset.batching.pack
        supervised = lengths - 1
        if flags and pack and pack.mode == "concat":
            store = TokenStore(self.artifacts.results, outline.parts)
            for start in range(0, len(examples), _SEGMENTS_AT_ONCE):
                some = slice(start, start + _SEGMENTS_AT_ONCE)
                gathered = store.gather(flags, pool.examples[examples[some]], starts[some] + 1, lengths[some] - 1)
                supervised[some] = gathered.in_order("uint8").row_sums()
        elif flags:
            supervised = pool.details.supervised[examples]
        return np.stack([Ragged(counts, packs.offsets).row_sums() for counts in (starts == 0, supervised)], 1)

    def _widths(self, layout: Layout, planned: SplitPlan, free: np.ndarray, shared: SharedShapes | None) -> np.ndarray:
        plan = planned.plan
        if shared:
            free = np.array(shared.free)
        elif self.dataset.batching.max_shapes:
            _, shape = np.unique(np.column_stack([plan.heights, plan.widths]), axis=0, return_inverse=True)
            widest = np.zeros((shape.max() + 1, free.shape[1]), free.dtype)
            np.maximum.at(widest, shape.ravel(), free)
            free = widest[shape.ravel()]
        is_planned = np.array([axis.planned for axis in layout.axes])
        widths = np.empty((len(plan), len(is_planned)), np.int64)
        widths[:, is_planned], widths[:, ~is_planned] = plan.widths, free
        return widths

    def _as_stored(self, split: str, outline: Outline) -> Layout:
        """Apply the fields' padding settings, and give each integer array its narrowest type."""
        batching = self.dataset.batching_of(split)
        longest = np.array([*(length for _, length in outline.longest), *filter(None, self.pad_to.values())])
        widest = batching.pack.length if batching.pack else int(rounded_up(longest, batching.pad_to_multiple).max())
        layout = outline.layout.with_rows(narrowest_integer(FILLER_ROW, outline.examples), packed=bool(batching.pack))
        arrays = [_narrowest(spec, outline, widest) for spec in self.workspace.fields.with_padding(layout).arrays]
        return replace(layout, arrays=arrays)


def _narrowest(spec: ArraySpec, outline: Outline, widest: int) -> ArraySpec:
    low, high = outline.ranges.get(spec.key, (0, widest))
    if spec.meaning == "multi_hot" and spec.tail[0] >= max(_SPARSE_FROM, 8 * outline.most_values[spec.key]):
        tail, dtype = (max(outline.most_values[spec.key], 1),), narrowest_integer(IGNORED, spec.tail[0])
        return replace(spec, meaning="class_list", classes=spec.tail[0], tail=tail, pad=-1, dtype=dtype)
    if spec.meaning == "class":
        high = len(outline.fields[spec.field].classes or ())
    elif spec.meaning == "number":
        low = min(low, IGNORED)
    elif spec.meaning != "value":
        high = 1 if spec.meaning == "multi_hot" else widest
    if np.dtype(spec.dtype).kind in "iu" and spec.key != "row":
        spec = replace(spec, dtype=narrowest_integer(min(low, int(spec.pad)), max(high, int(spec.pad))))
    return replace(spec, dtype="int16") if spec.key in outline.as_int16 and not spec.pad else spec
