"""`buckets`: under `max_shapes`, choose the shapes that all the pools of a split share."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from pipeline.batching.splits import plan_examples
from pipeline.stages.splits import POOL_EXAMPLES, Outline, SplitStage
from pipeline.stages.task import Task

_SAMPLE = 300_000  # rows


class SharedShapes(Struct):
    """This stage's receipt. It is None for a split of one pool, which chooses for itself."""

    planned: list[list[int]]  # the widths of each shape
    free: list[int]  # the width on each axis that is not planned


class Buckets(SplitStage):
    name = "buckets"

    def tasks(self) -> Iterator[Task]:
        for split in self.graph.parts:
            if (batching := self.dataset.batching_of(split)).max_shapes:
                (outline,) = self.graph.find("outlines", split)
                needs = [outline.folder, *self.graph.folders("tokens", split)]
                key = outline.key, batching, list(self.pad_to.values()), outline.bytes > self.pool_bytes
                yield self.task(key, needs, split=split, bytes=outline.bytes)

    def run(self, task: Task) -> None:
        outline = self.outline(task)
        is_one_pool = task.bytes <= self.pool_bytes and outline.examples <= POOL_EXAMPLES
        self.artifacts.seal(task.folder, [], None if is_one_pool else self._choose(task.split, outline))

    def _choose(self, split: str, outline: Outline) -> SharedShapes:
        batching, (shapes, counts) = self.dataset.batching_of(split), self._histogram(outline)
        if batching.pack:
            length = batching.pack.length
            return SharedShapes([[length]], [min(length, length // max(int(shapes.min()), 1) + 2)])
        # Every shape that occurs is in the sample, so each example fits one of those chosen.
        sample = np.repeat(shapes, -(-counts * min(_SAMPLE, outline.examples) // outline.examples), 0)
        batching = batching if batching.oversize == "alone" else replace(batching, oversize="drop")
        plan = plan_examples(sample, outline.layout, batching, self.pad_to, counts[:0], {}).plan
        free = [length for axis, length in outline.longest if axis in outline.layout.axes and not axis.planned]
        return SharedShapes(np.unique(plan.widths, axis=0).tolist(), free)

    def _histogram(self, outline: Outline) -> tuple[np.ndarray, np.ndarray]:
        """The shapes that occur, and how often."""
        columns = outline.columns(outline.layout.planned_axes)
        shapes, counts = np.zeros((0, len(columns)), np.int32), np.zeros(0, np.int64)
        for part in outline.parts:
            for _, table in self.example_chunks(outline, part):
                shapes = np.concatenate([shapes, table.take(columns, 1)])
                numbers = np.zeros(len(shapes), np.int64)
                for column in shapes.T:  # Sorting whole rows would take ten times as long.
                    numbers = np.unique(numbers * (int(column.max()) + 1) + column, return_inverse=True)[1]
                counts = np.bincount(numbers, np.append(counts, np.ones(len(table)))).astype(np.int64)
                one_of_each = np.empty(len(counts), np.int64)
                one_of_each[numbers] = np.arange(len(numbers))
                shapes = shapes[one_of_each]
        return shapes, counts
