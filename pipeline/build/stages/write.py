"""Pad a range of a split's batches and write them as shards."""

from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from pipeline.build.recipe import Task
from pipeline.build.split_planning import batch_bytes
from pipeline.build.stage_info import ShapesInfo
from pipeline.build.threads import in_order
from pipeline.build.workspace import Workspace
from pipeline.files import DigestingWriter, StoredFile, atomic_writer
from pipeline.ragged import offsets_of
from pipeline.shards.assembly import Assembler
from pipeline.shards.manifest import Split
from pipeline.shards.shard import write_shard
from pipeline.shards.stored_plan import HEIGHT, WIDTHS, StoredPlan
from pipeline.shards.token_store import TokenStore

_ROW_COST = 100  # Fetching a row takes as long as copying this many bytes.


def write_one(
    assembler: Assembler, split: Split, number: int, folder: Path, name: str, shard_format: str
) -> StoredFile:
    start, stop = list(accumulate(split.shard_batches, initial=0))[number : number + 2]
    path = f"{name}-{number:05}.{shard_format}"
    with atomic_writer(folder / path) as file:
        write_shard(assembler.shard(start, stop), writer := DigestingWriter(file), shard_format)
    return writer.described(path)


def _own_shards(split: Split, plan: StoredPlan, task: Task) -> list[int]:
    """Writers get equal work. Shards are of one size, but those of short rows take longer."""
    heights = plan.index[:, HEIGHT]
    work = batch_bytes(split.layout, heights, plan.index[:, WIDTHS:], 0).astype(np.int64) + _ROW_COST * heights
    work = np.add.reduceat(work, offsets_of(np.array(split.shard_batches))[:-1])
    writers = (np.cumsum(work) - work // 2) * task.of // (work.sum() + 1)
    return list(np.flatnonzero(writers == task.number).tolist())


def write_shards(workspace: Workspace, task: Task) -> None:
    artifacts = workspace.artifacts
    plan_folder, shapes_folder = task.needs[:2]
    split = artifacts.info(plan_folder, Split)
    plan = StoredPlan(lambda name: artifacts.path(plan_folder) / f"{name}.npy")
    assembler = Assembler(
        split.layout, plan, TokenStore(artifacts.results, artifacts.info(shapes_folder, ShapesInfo).parts)
    )
    numbers, shard_format = _own_shards(split, plan, task), workspace.recipe.dataset.shards.format
    jobs = (
        partial(write_one, assembler, split, number, artifacts.path(task.folder), task.split, shard_format)
        for number in numbers
    )
    files: list[StoredFile] = []
    for file in in_order(jobs, workspace.threads):
        files.append(file)
        workspace.report(len(files) / len(numbers))
    artifacts.seal(task.folder, files)
