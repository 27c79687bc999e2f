"""Large builds: the memory of each job, the share of the work that is serial, and the size of the task graph."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks import inputs
from benchmarks.builds import text_dataset
from benchmarks.processes import PREPAD, SNAKEMAKE, fresh, peak_memory, timed
from pipeline.sources.inputs import Digests
from pipeline.storage.manifest import read_manifest

SERIAL_STAGES = "vocabularies", "outlines", "published"
FIRST_BATCH = """
import sys, time
from pipeline import ShardLoader
start = time.perf_counter()
next(iter(ShardLoader(sys.argv[1])))
print(time.perf_counter() - start)
"""
PLAN = """
import re, time
start = time.perf_counter()
from pipeline.graph.build import Build, load_config
build = Build(load_config("config.yaml"))
build.plan(["data"])
build.prepare(["data"])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - start, int(peak) >> 10, len(build.pending["data"]))
"""


def printed_by(script, *arguments, folder=None):
    output = subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, capture_output=True, check=True)
    return list(map(json.loads, output.stdout.split()))


def _memory_cap(megabytes):
    """A command prefix that counts the page cache too. It needs root and cgroups."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent, limit = (
        ("memory" + own["memory"], "memory.limit_in_bytes") if "memory" in own else (own[""][1:], "memory.max")
    )
    group = Path("/sys/fs/cgroup", parent, "prepad-benchmark")  # inside this process's own, whose limits still hold
    group.mkdir(exist_ok=True)
    (group / limit).write_text(str(megabytes * 10**6))
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"], group


def _drop_from_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _hash(path, folder):
    """What a build does first, here by itself so that its CPU time is known. Returns the seconds of both kinds."""
    start, cpu = time.perf_counter(), time.process_time()
    (digests := Digests(Path(), folder / "results")).of(str(path))
    digests.save()
    return time.perf_counter() - start, time.process_time() - cpu


def _build(folder, settings, prefix):
    """The seconds, and the CPU seconds of Snakemake's own process."""
    start = time.perf_counter()
    (folder / "config.yaml").write_text(json.dumps({"datasets": {"data": settings}}, default=str))
    with subprocess.Popen(
        [*prefix, *SNAKEMAKE], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as run:
        os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOWAIT)  # Its times can be read until it is reaped.
        ticks = sum(map(int, Path(f"/proc/{run.pid}/stat").read_text().rsplit(")")[-1].split()[11:13]))
    return time.perf_counter() - start, ticks / os.sysconf("SC_CLK_TCK")


def _serial_share(path, dataset, hashing, serial):
    """Serial are Snakemake's own process, and the stages that have one job."""
    cpu, jobs = Counter(hashing=hashing), Counter(hashing=path.stat().st_size >> 28)
    for log in dataset.parent.glob(".prepad/logs/*.log"):
        stage, seconds = log.name.split("-")[0], float(re.search(r"([\d.]+) s of CPU", log.read_text())[1])
        if stage in SERIAL_STAGES:
            serial += seconds
        else:
            cpu[stage], jobs[stage] = cpu[stage] + seconds, jobs[stage] + 1
    total = serial + cpu.total()

    def speed_up(cores):
        """No job is counted as using more than the two threads that it had here."""
        threads = {stage: jobs[stage] * (2 if stage in ("counts", "tokens") else 1) for stage in cpu}
        return total / (serial + sum(cpu[stage] / min(cores, max(threads[stage], 1)) for stage in cpu))

    return {"CPU s": total, "serial": serial / total, "8 cores": speed_up(8), "64 cores": speed_up(64)}


def large_build(path, cap=None):
    """Under a cap, the input is dropped from the page cache after hashing too, so that it counts against the cap."""
    _drop_from_cache(path)
    dataset = (folder := fresh("prepad")) / "results" / "data"
    hashing_seconds, hashing_cpu = _hash(path, folder)
    if cap:
        _drop_from_cache(path)
    prefix, group = _memory_cap(cap) if cap else ((), None)
    settings = text_dataset(path, field={"max_length": None}, batching={"max_frames": 16384, "oversize": "alone"})
    seconds, own = _build(folder, settings, prefix)
    split = read_manifest(dataset).splits["train"]
    if group:
        time.sleep(2)  # The workers' helper process ends a moment after them.
        group.rmdir()
    result = {
        "s": hashing_seconds + seconds,
        "rows": split.rows_kept,
        "padding": split.statistics["text"].padding,
        "peak_mb": peak_memory(dataset),
        "first batch s": printed_by(FIRST_BATCH, dataset)[0],
    } | _serial_share(path, dataset, hashing_cpu, own)
    shutil.rmtree(dataset.parent)
    return result


def terabyte_graph():
    """The file is sparse, and its digest is made up beforehand, so that hashing is left out."""
    folder = fresh("terabyte")
    with open(path := folder / "train.jsonl", "wb") as file:
        file.truncate(10**12)
    status = path.stat()
    known = {str(path): [[status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino], "0" * 32 + "+"]}
    (folder / "results/.prepad").mkdir(parents=True)
    (folder / "results/.prepad/digests.json").write_text(json.dumps(known))
    (folder / "config.yaml").write_text(json.dumps({"datasets": {"data": text_dataset(path)}}, default=str))
    seconds, megabytes, tasks = printed_by(PLAN, folder=folder)
    (recipe,) = folder.glob("results/data/recipes/*.json")
    result = {"tasks": tasks, "planning, s": seconds, "its peak memory, MB": megabytes}
    result |= {"the stored graph, MB": recipe.stat().st_size / 1e6}
    result |= {"Snakemake's dry run, s": timed([*PREPAD, "build", "--dry-run"], folder)}
    shutil.rmtree(folder)
    return result


def measurements():
    return {
        "scale: 1 TB graph": terabyte_graph,
        "scale: 200 million short rows": lambda: large_build(inputs.short_lines(200)),
        "scale: 5 GB": lambda: large_build(inputs.generated(5000)),
        "scale: 5 GB under a 3 GB cap": lambda: large_build(inputs.generated(5000), cap=3000),
    }
