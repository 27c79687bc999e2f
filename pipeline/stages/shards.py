"""`shards`: pad the batches of a pool, or a share of them, and write them with their masks."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from pipeline.batching.splits import batch_bytes
from pipeline.config import LazyStrategy
from pipeline.files import StoredFile
from pipeline.ragged import offsets_of, run_offsets
from pipeline.stages.plans import PlansInfo
from pipeline.stages.reading import BYTES_A_THREAD
from pipeline.stages.splits import SplitStage
from pipeline.stages.task import Task
from pipeline.storage.assembly import Assembler
from pipeline.storage.layout import Layout
from pipeline.storage.shard import shard_name
from pipeline.storage.stored_plan import Index, Tables
from pipeline.storage.token_store import TokenStore
from pipeline.threads import in_order

WRITER_BYTES = 512 << 20  # of raw input, for one task
_MOST_WRITERS, _MOST_THREADS = 32, 3  # of one pool; of one writer
_LEAST_EXAMPLE_BYTES = 24  # Writing takes memory by the example too, so a shard of very short ones is smaller.
_ROW_COST = 100  # Fetching a row takes as long as copying this many bytes.


def shard_borders(layout: Layout, index: Index, size_mb: float) -> np.ndarray:
    """The batch of a pool that each shard starts at, and the end. Masks count as bits in both formats."""
    sizes = batch_bytes(layout, index.heights, index.widths, 1 / 8)
    sizes = np.maximum(sizes, _LEAST_EXAMPLE_BYTES * index.totals[:, 0])
    count, middles = np.ceil(sizes.sum() / (size_mb * 2**20)), np.cumsum(sizes) - sizes / 2
    return run_offsets(middles * count // max(sizes.sum(), 1))


class Shards(SplitStage):
    name, version = "shards", 3

    def tasks(self) -> Iterator[Task]:
        if self.dataset.lazy != LazyStrategy.NONE:
            return
        for split in self.graph.parts:
            tokens = {stretch.folder: stretch.inputs("tokens") for stretch in self.graph.find("shapes", split)}
            plans = self.graph.find("plans", split)
            counts = [min(-(-max(plan.bytes, 1) // WRITER_BYTES), _MOST_WRITERS) for plan in plans]
            number, total = 0, sum(counts)
            for plan, count in zip(plans, counts, strict=True):
                needs = [plan.folder, *plan.inputs("outlines"), *chain(*map(tokens.__getitem__, plan.inputs("shapes")))]
                for writer in range(count):
                    key, place = (plan.key, self.dataset.shards, writer, count), {"number": number, "of": total}
                    yield self.task(key, needs, split=split, share=(writer, count), bytes=plan.bytes // count, **place)
                    number += 1

    def run(self, task: Task) -> None:
        artifacts, settings, (writer, count) = self.artifacts, self.dataset.shards, task.share
        planned = artifacts.info(task.needs[0], PlansInfo)
        layout, store = planned.layout, TokenStore(artifacts.results, self.outline(task).parts)
        files: list[StoredFile] = []
        first = 0
        for number in range(len(planned.pools)):
            pool = Tables.in_folder(artifacts.path(task.needs[0]), number)
            borders, index = shard_borders(layout, pool.index, settings.size_mb), pool.index
            # Writers get equal work. Shards are of one size, but those of short rows take longer.
            work = batch_bytes(layout, index.heights, index.widths, 0).astype(np.int64) + _ROW_COST * index.heights
            before = offsets_of(work)[borders]
            own = np.flatnonzero((before[:-1] + before[1:]) // 2 * count // (before[-1] + 1) == writer).tolist()
            write, folder = Assembler(layout, pool, store).write, artifacts.path(task.folder)
            paths = [folder / shard_name(task.split, first + shard, settings.format) for shard in own]
            jobs = [partial(write, borders[at], borders[at + 1], path) for at, path in zip(own, paths, strict=True)]
            for done, file in enumerate(in_order(jobs, min(self.workspace.threads, _MOST_THREADS)), 1):
                files.append(file)
                self.workspace.report((number + done / len(jobs)) / len(planned.pools))
            first += len(borders) - 1
        artifacts.seal(task.folder, files)

    def threads(self, task: Task, cores: int) -> int:
        """Few: writers load nothing, and are faster as processes."""
        return max(1, min(task.bytes // BYTES_A_THREAD, cores // task.of, _MOST_THREADS))

    def mem_mb(self, task: Task) -> int:
        return 400 + round(18 * min(self.dataset.shards.size_mb, 4 * (task.bytes >> 20) + 1))
