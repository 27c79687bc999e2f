"""Time whole, cold processes."""

import json
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.inputs import WORK

REPOSITORY = Path(__file__).parents[1]
SNAKEMAKE = [sys.executable, "-m", "snakemake", "-s", REPOSITORY / "Snakefile", "--cores", "all"]
PREPAD = [sys.executable, "-m", "pipeline.cli"]


def timed(command, folder, **options):
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - start


def fresh(name):
    shutil.rmtree(WORK / name, ignore_errors=True)
    (WORK / name).mkdir(parents=True)
    return WORK / name


def snakemake(folder, dataset=None, prefix=()):
    if dataset:
        (folder / "config.yaml").write_text(json.dumps({"datasets": {"data": dataset}}, default=str))
    return timed([*prefix, *SNAKEMAKE], folder)


def cold_python_build(dataset):
    """The same through `pipeline.build`, in a Python process of its own."""
    folder = fresh("prepad")
    (folder / "config.yaml").write_text(json.dumps({"datasets": {"data": dataset}}, default=str))
    return timed(
        [sys.executable, "-c", "import pipeline; pipeline.build('config.yaml')"], folder
    ), folder / "results" / "data"


def cold_build(dataset, name="prepad", prefix=()):
    """The seconds, and the dataset's folder."""
    folder = fresh(name)
    return snakemake(folder, dataset, prefix), folder / "results" / "data"


def peak_memory(dataset):
    """MB by stage, from the jobs' logs."""
    peaks = {}
    for log in sorted(dataset.parent.glob(".prepad/logs/*.log")):
        stage = log.name.split("-")[0]
        for peak in re.findall(r"was (\d+) MB", log.read_text()):
            peaks[stage] = max(peaks.get(stage, 0), int(peak))
    return peaks


def engine_shares(dataset):
    """The percentage of the text that each engine took, as a mean over the jobs' logs."""
    logs, shares = [log.read_text() for log in dataset.parent.glob(".prepad/logs/tokens-*.log")], Counter()
    for engine, share in re.findall(r", ([\w ]+) took ([\d.]+)%", "".join(logs)):
        shares[engine] += float(share) / len(logs)
    return shares


def run_peer(name, path, tokenizer, python=sys.executable, **options):
    folder = fresh(name)
    return timed(
        [python, "-P", Path(__file__).with_name("peers.py"), name, path, tokenizer, folder], folder, **options
    ), folder
