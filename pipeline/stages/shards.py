"""`shards`: pad a range of a split's batches, and write them with their masks."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pipeline.batching.splits import batch_bytes
from pipeline.config import LazyStrategy
from pipeline.files import StoredFile
from pipeline.ragged import offsets_of, run_offsets
from pipeline.stages.base import Stage
from pipeline.stages.reading import BYTES_A_THREAD
from pipeline.stages.shapes import ShapesInfo
from pipeline.stages.task import Task
from pipeline.storage.assembly import Assembler
from pipeline.storage.layout import Layout
from pipeline.storage.manifest import Split
from pipeline.storage.shard import shard_name
from pipeline.storage.stored_plan import Index, StoredPlan
from pipeline.storage.token_store import TokenStore
from pipeline.threads import in_order

WRITER_BYTES = 512 << 20  # of raw input, for one task
_ROW_COST = 100  # Fetching a row takes as long as copying this many bytes.


def shard_borders(layout: Layout, index: Index, size_mb: float) -> np.ndarray:
    """The batch that each shard starts at, and the end. Masks count as bits, so that both formats have the same."""
    sizes = batch_bytes(layout, index.heights, index.widths, 1 / 8)
    count, middles = np.ceil(sizes.sum() / (size_mb * 2**20)), np.cumsum(sizes) - sizes / 2
    return run_offsets(middles * count // max(sizes.sum(), 1))


class Shards(Stage):
    name, version = "shards", 2

    def tasks(self) -> Iterator[Task]:
        if self.dataset.lazy != LazyStrategy.NONE:
            return
        for split in self.graph.parts:
            (plan,) = self.graph.find("plans", split)
            needs = [plan.folder, plan.needs[0], *self.graph.folders("tokens", split)]
            writers = -(-max(plan.bytes, 1) // WRITER_BYTES)
            for number in range(writers):
                key = plan.key, self.dataset.shards, number, writers
                yield self.task(key, needs, split=split, number=number, of=writers, bytes=plan.bytes // writers)

    def run(self, task: Task) -> None:
        artifacts, settings, (plan_folder, shapes_folder) = self.artifacts, self.dataset.shards, task.needs[:2]
        layout, plan = artifacts.info(plan_folder, Split).layout, StoredPlan.in_folder(artifacts.path(plan_folder))
        assembler = Assembler(
            layout, plan, TokenStore(artifacts.results, artifacts.info(shapes_folder, ShapesInfo).parts)
        )
        borders, index = shard_borders(layout, plan.index, settings.size_mb), plan.index
        # Writers get equal work. Shards are of one size, but those of short rows take longer.
        work = batch_bytes(layout, index.heights, index.widths, 0).astype(np.int64) + _ROW_COST * index.heights
        before = offsets_of(work)[borders]
        writers = (before[:-1] + before[1:]) // 2 * task.of // (before[-1] + 1)
        jobs = [
            partial(
                assembler.write,
                borders[n],
                borders[n + 1],
                artifacts.path(task.folder) / shard_name(task.split, n, settings.format),
            )
            for n in np.flatnonzero(writers == task.number).tolist()
        ]
        files: list[StoredFile] = []
        for file in in_order(jobs, min(self.workspace.threads, 3)):
            files.append(file)
            self.workspace.report(len(files) / len(jobs))
        artifacts.seal(task.folder, files)

    def threads(self, task: Task, cores: int) -> int:
        """Few: writers load nothing, and are faster as processes."""
        return max(1, min(task.bytes // BYTES_A_THREAD, cores // task.of, 3))

    def mem_mb(self, task: Task) -> int:
        return 400 + round(18 * min(self.dataset.shards.size_mb, 4 * (task.bytes >> 20) + 1))
