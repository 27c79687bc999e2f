"""`plans`: group a split's examples into batches, and choose the types that they are stored in."""

from collections.abc import Iterator

import numpy as np
import xxhash
from msgspec.structs import replace

from pipeline.batching.ordering import fingerprints, mixed
from pipeline.batching.packing import Packs
from pipeline.batching.planner import OversizeError
from pipeline.batching.splits import SplitPlan, document_tokens, plan_examples
from pipeline.errors import InputError
from pipeline.ragged import Ragged, narrowed, narrowest_integer
from pipeline.stages.shapes import ShapesInfo, SplitStage, whole_rows
from pipeline.stages.task import Task
from pipeline.storage.layout import FILLER_ROW, IGNORED, Layout
from pipeline.storage.manifest import Rejected, Split
from pipeline.storage.stored_plan import StoredPlan
from pipeline.storage.token_store import TokenStore

_SEGMENTS_AT_ONCE = 20_000


class Plans(SplitStage):
    name, version = "plans", 2

    def tasks(self) -> Iterator[Task]:
        sequences, batching = self.workspace.fields.sequences.values(), self.dataset.batching
        padding = [(field.settings.pad_to, field.settings.pad_value, field.settings.pad_side) for field in sequences]
        for split in self.graph.parts:
            (shapes,) = self.graph.find("shapes", split)
            # Cutting conversations anywhere changes a batch's supervised tokens, which only the tokens tell.
            needs_tokens = batching.distinct or (batching.pack and batching.pack.mode == "concat")
            tokens = self.graph.folders("tokens", split) if needs_tokens else []
            yield self.task(
                (shapes.key, self.dataset.batching_of(split), padding),
                [shapes.folder, *tokens],
                split=split,
                bytes=shapes.bytes,
            )

    def run(self, task: Task) -> None:
        info, shapes = (
            self.artifacts.info(task.needs[0], ShapesInfo),
            StoredPlan.in_folder(self.artifacts.path(task.needs[0])),
        )
        planned, left_out = self._plan(task, info.layout, shapes, self._distinct_values(task, info, shapes))
        plan, packs, pack, details = planned.plan, planned.packs, self.dataset.batching.pack, shapes.details
        if not len(plan):
            problem = "this row, like every other, is over max_frames or max_joint.\nRaise the bound."
            raise self._refusal_of(task, shapes, next(iter(left_out)), problem)
        members, tables = plan.batches, {}
        if packs:
            free, weights = np.diff(packs.offsets)[:, None], self._packed_weights(info, packs, details.supervised)
            tables = {"segments": narrowed(packs.segments), "pack_offsets": packs.offsets}
        else:
            free, weights = details.lengths, np.stack([np.ones_like(details.supervised), details.supervised], 1)
        weights = narrowed(weights).take(members.values, 0)
        layout = info.layout.with_rows(narrowest_integer(FILLER_ROW, len(details.supervised)), packed=packs is not None)
        widths = self._widths(layout, planned, members.with_values(free.take(members.values, 0)).row_maxima())
        totals = np.add.reduceat(weights, members.offsets[:-1], dtype=np.int64)
        tables |= {
            "index": np.column_stack([totals, members.lengths, plan.heights, widths]),
            "members": narrowed(members.values),
            "weights": weights,
        }
        rejects = [Rejected(*shapes.table("origins")[example].tolist(), reason) for example, reason in left_out.items()]  # type: ignore[call-arg]
        identity = xxhash.xxh3_128()  # of which examples each batch holds, and of the sizes by which ranks are matched
        for numbers in (
            members.values,
            members.lengths,
            plan.heights,
            np.sort(plan.widths, 1),
            *([packs.segments, packs.offsets] if packs else []),
        ):
            identity.update(np.ascontiguousarray(numbers, np.int64).data)
        split = Split(
            rows_read=info.rows_read,
            rows_kept=info.rows_kept - len(rejects),
            rows_left_out=info.rows_read - info.rows_kept + len(rejects),
            rows_truncated=info.rows_truncated,
            rows_cut=int((shapes.table("shape_info") > pack.length).sum()) if pack and pack.mode == "best_fit" else 0,
            examples=int(totals[:, 0].sum()),
            supervised=int(totals[:, 1].sum()) if layout.targets else None,
            batches=len(plan),
            shapes=plan.distinct_shapes(),
            statistics=planned.statistics,
            layout=self._as_stored(layout, info, int(widths.max())),
            identity=identity.hexdigest(),
            notes=info.notes,
            shard_batches=[],
        )
        self.seal(task, tables, rejects, split)

    def _refusal_of(self, task: Task, shapes: StoredPlan, example: int, problem: str) -> InputError:
        file, line = shapes.table("origins")[example].tolist()
        return self.refusal(task, file, line, problem)

    def _plan(
        self, task: Task, layout: Layout, stored: StoredPlan, distinct: np.ndarray | None
    ) -> tuple[SplitPlan, dict[int, str]]:
        """With the reason for each row that it leaves out."""
        shapes, excluded, batching = (
            stored.table("shape_info"),
            stored.table("excluded"),
            self.dataset.batching_of(task.split),
        )
        sequences, pack = self.workspace.fields.sequences, batching.pack
        stays_whole = any(field.stays_whole for field in sequences.values())
        if pack and pack.mode == "best_fit" and stays_whole and shapes.max() > pack.length:
            example = int(np.argmax(shapes[:, 0] > pack.length))
            problem = f"this row has {shapes[example, 0]} tokens, more than a packed row of {pack.length}."
            advice = "Set the field's overflow to truncate or drop, or raise pack.length."
            raise self._refusal_of(task, stored, example, f"{problem}\n{advice}")
        pad_to = {name: field.settings.pad_to for name, field in sequences.items()}
        tokens = document_tokens(layout, stored.details)
        try:
            planned = plan_examples(shapes, layout, batching, pad_to, excluded, tokens, distinct)
        except OversizeError as error:
            advice = "Raise the bound, give the field a max_length, or set batching.oversize to alone or drop."
            raise self._refusal_of(
                task, stored, error.row, f"this row {error.describe(error.shape)}.\n{advice}"
            ) from None
        reasons = {row: f"it {OversizeError.describe(shapes[row].tolist())}" for row in planned.plan.dropped.tolist()}
        dropped, left_out = whole_rows(reasons, stored.details.opens_row)
        if len(dropped) > len(reasons):
            planned = plan_examples(shapes, layout, batching, pad_to, np.union1d(excluded, dropped), tokens, distinct)
        return planned, left_out

    def _distinct_values(self, task: Task, info: ShapesInfo, shapes: StoredPlan) -> np.ndarray | None:
        names = [name for name in self.dataset.batching.distinct if any(o.field == name for o in info.layout.outputs)]
        if not names:
            return None
        store, count = TokenStore(self.artifacts.results, info.parts), len(shapes.table("origins"))

        def values(name: str, examples: np.ndarray) -> Ragged:
            specs = [spec for spec in (*info.layout.sequences, *info.layout.arrays) if spec.field == name]
            if not specs:
                return shapes.strings(name).take(examples)
            rows = store.gather(specs[0].key, examples).in_order("float64")
            return rows.with_values(mixed(rows.values.view(np.uint64)))

        pieces = np.array_split(np.arange(count), count // _SEGMENTS_AT_ONCE + 1)
        return np.stack([np.concatenate([fingerprints(values(n, some)) for some in pieces]) for n in names], 1)

    def _packed_weights(self, info: ShapesInfo, packs: Packs, by_example: np.ndarray) -> np.ndarray:
        """For each packed row, the examples that begin in it and its supervised tokens."""
        examples, starts, lengths = packs.segments.T
        flags, pack = info.layout.all_targets[0].supervised, self.dataset.batching.pack
        supervised = lengths - 1
        if flags and pack and pack.mode == "concat":
            store = TokenStore(self.artifacts.results, info.parts)
            for start in range(0, len(examples), _SEGMENTS_AT_ONCE):
                some = slice(start, start + _SEGMENTS_AT_ONCE)
                gathered = store.gather(flags, examples[some], starts[some] + 1, lengths[some] - 1)
                supervised[some] = gathered.in_order("uint8").row_sums()
        elif flags:
            supervised = by_example[examples]
        return np.stack([Ragged(counts, packs.offsets).row_sums() for counts in (starts == 0, supervised)], 1)

    def _widths(self, layout: Layout, planned: SplitPlan, free: np.ndarray) -> np.ndarray:
        plan = planned.plan
        if self.dataset.batching.max_shapes:
            _, shape = np.unique(np.column_stack([plan.heights, plan.widths]), axis=0, return_inverse=True)
            widest = np.zeros((shape.max() + 1, free.shape[1]), free.dtype)
            np.maximum.at(widest, shape.ravel(), free)
            free = widest[shape.ravel()]
        is_planned = np.array([axis.planned for axis in layout.axes])
        widths = np.empty((len(plan), len(is_planned)), np.int64)
        widths[:, is_planned], widths[:, ~is_planned] = plan.widths, free
        return widths

    def _as_stored(self, layout: Layout, info: ShapesInfo, widest: int) -> Layout:
        """Apply the fields' padding settings, and give each integer array its narrowest type."""
        arrays = []
        for spec in self.workspace.fields.with_padding(layout).arrays:
            low, high = info.ranges.get(spec.key, (0, widest))
            if spec.meaning == "class":
                high = len(info.fields[spec.field].classes or ())
            elif spec.meaning == "number":
                low = min(low, IGNORED)
            elif spec.meaning != "value":
                high = 1 if spec.meaning == "multi_hot" else widest
            if np.dtype(spec.dtype).kind in "iu" and spec.key != "row":
                spec = replace(spec, dtype=narrowest_integer(min(low, int(spec.pad)), max(high, int(spec.pad))))
            arrays.append(replace(spec, dtype="int16") if spec.key in info.as_int16 and not spec.pad else spec)
        return replace(layout, arrays=arrays)
