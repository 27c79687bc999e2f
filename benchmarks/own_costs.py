"""What has no peer: rebuilds, strategies, commands and the planner."""

import shutil
import sys
import time
from itertools import product
from statistics import median

import numpy as np
import torch

from benchmarks import inputs
from benchmarks.builds import text_dataset
from benchmarks.processes import PREPAD, cold_build, fresh, snakemake, timed
from pipeline import CacheStrategy, LazyStrategy, ShardLoader, plan_batches
from pipeline.batching.packing import best_fit
from pipeline.graph.housekeeping import disk_size

SIZES = {"small": inputs.small, "prose": inputs.prose}


def seconds_of(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def rebuilds():
    """The empty workflow has nothing to do either, and so starts no job."""
    empty = fresh("empty")
    (empty / "Snakefile").write_text("rule all:\n    input: 'Snakefile'\n")
    folder = cold_build(text_dataset(inputs.prose()))[1].parents[1]
    changed = (text_dataset(inputs.prose(), batching={"max_frames": 8192 + n}) for n in range(5))
    return {
        "empty workflow": median(timed([sys.executable, "-m", "snakemake", "--cores", "all"], empty) for _ in range(5)),
        "no-op": median(snakemake(folder) for _ in range(5)),
        "new max_frames": median(snakemake(folder, dataset) for dataset in changed),
    }


def strategies(size):
    results = {}
    for lazy, cache in product(LazyStrategy, CacheStrategy):
        build, dataset = cold_build(text_dataset(SIZES[size](), lazy=lazy, cache=cache))
        start = time.perf_counter()
        loader = ShardLoader(dataset)
        opening = time.perf_counter() - start
        tokens = loader.manifest.splits["train"].statistics["text"].tokens / 1e6
        first, later = (seconds_of(lambda own=loader: [batch.text_ids.sum() for batch in own]) for _ in range(2))
        megabytes = disk_size([dataset.parent]) / 1e6
        results[f"{lazy}, {cache}"] = {
            "build s": build,
            "open s": opening,
            "first M/s": tokens / first,
            "later M/s": tokens / later,
            "MB": megabytes,
        }
    return results


def commands(size):
    folder = cold_build(text_dataset(SIZES[size]()))[1].parents[1]
    lines = [
        "--help",
        "info data",
        "show data",
        "show data --row 999",
        "rejects data",
        "plan data",
        "verify data",
        "report data",
        "why",
        "prune",
    ]
    arguments = {line: line.split() for line in lines} | {"init": ["init", SIZES[size](), "-o", "-"]}
    times = {name: median(timed([*PREPAD, *each], folder) for _ in range(3)) for name, each in arguments.items()}

    def cold():
        shutil.rmtree(folder / "results")
        return timed([*PREPAD, "build"], folder)

    return times | {"build": median(cold() for _ in range(3))}


def planner():
    shapes = torch.load(inputs.corpus("librispeech_shapes/shape_info.pt"), weights_only=True).numpy().astype(np.int64)
    plan, rng = plan_batches(shapes, 10_000), np.random.default_rng(0)
    lattice = (plan.heights * plan.widths[:, 0] * (plan.widths[:, 1] + 1)).sum()
    many = shapes[rng.integers(len(shapes), size=10**7)] + rng.integers(5, size=(10**7, 2))
    lengths = np.minimum(rng.lognormal(5, 1.2, 10**7).astype(np.int64) + 1, 2048)
    field = {"max_length": None}
    packed = ShardLoader(cold_build(text_dataset(inputs.prose(), field=field, batching={"pack": {"length": 2048}}))[1])
    return {
        "librispeech batches": len(plan),
        "librispeech joint padding": 1 - (shapes[:, 0] * (shapes[:, 1] + 1)).sum() / lattice,
        "plan 10 million rows, s": seconds_of(lambda: plan_batches(many, 10_000)),
        "pack 10 million rows, s": seconds_of(lambda: best_fit(lengths, 2048)),
        "prose packed at 2048, fill": 1 - packed.manifest.splits["train"].statistics["text"].padding,
    }


def many_files():
    paths = {"one file": inputs.prose(), "20,000 files": inputs.in_pieces(inputs.prose(), 20_000)}
    return {name: median(cold_build(text_dataset(path))[0] for _ in range(3)) for name, path in paths.items()}


def measurements():
    by_size = {
        f"cost: {each.__name__}, {size}": lambda each=each, size=size: each(size)
        for each in (strategies, commands)
        for size in SIZES
    }
    return by_size | {
        "cost: rebuilds": rebuilds,
        "cost: planner": planner,
        "cost: many files": many_files,
    }
