"""The programs in examples/, run as their docstrings say."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.project import REPOSITORY, SMOL, pretrained, sentences

EXAMPLES = REPOSITORY / "examples"
FIELDS = {"text": {"type": "text"}, "label": {"type": "label"}}
# Runs an example while noting each row that it is served. It is killed, as a lost node is, at step $KILL_AT.
WATCHED = f"""
import os, runpy, sys
from pipeline import ShardLoader
serve = ShardLoader.__iter__
def watched(self):
    for step, batch in enumerate(serve(self)):
        if str(step) == os.environ.get("KILL_AT"):
            import torch.distributed; torch.distributed.barrier()
            os.kill(os.getpid(), 9)
        with open("seen.txt", "a") as file:
            file.write("".join(f"{{row}}\\n" for row in batch.row.flatten().tolist() if row >= 0))
        yield batch
ShardLoader.__iter__ = watched
sys.path.insert(0, {str(EXAMPLES)!r})
runpy.run_path({str(EXAMPLES)!r} + "/" + sys.argv.pop(1), run_name="__main__")
"""


def launch(project, processes, *arguments, **env):
    """Returns the output, and the rows that were served."""
    project.write("watched.py", WATCHED)
    project.write("seen.txt", "")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "1"} | env
    done = subprocess.run(
        [sys.executable, *(torchrun if processes > 1 else ()), "watched.py", *arguments],
        env=env,
        capture_output=True,
        text=True,
    )
    assert (done.returncode == 0) == ("KILL_AT" not in env), done.stderr
    return done.stdout, list(map(int, (project.root / "seen.txt").read_text().split()))


@pytest.fixture
def labelled(project):
    project.build(project.write("a.jsonl", [{"text": text, "label": len(text) % 3} for text in sentences(200)]), FIELDS)
    return project


def test_the_classifier_learns_banking77(project, corpora):
    splits = {split: corpora / "banking77" / f"{split}.csv" for split in ("train", "test")}
    fields = {
        "text": {"type": "text", "tokenizer": {"kind": "wordpiece", "lowercase": True}},
        "label": {"type": "label", "column": "category"},
    }
    project.build(splits=splits, fields=fields, batching={"max_frames": 1024})
    output, _ = launch(project, 1, "classifier.py", "results/data", OMP_NUM_THREADS="1")
    assert float(output.split()[-1]) > 0.8


def test_a_killed_distributed_run_resumes_to_the_same_weights_or_on_more_processes(labelled):
    def train(processes, checkpoint, **env):
        return launch(labelled, processes, "distributed.py", "results/data", checkpoint, "--save-every=1", **env)[1]

    train(2, "unbroken.pt")
    before = train(2, "killed.pt", KILL_AT="3")
    labelled.write("wider.pt", (labelled.root / "killed.pt").read_bytes())
    train(2, "killed.pt")
    unbroken, resumed = (torch.load(name, weights_only=True)["model"] for name in ("unbroken.pt", "killed.pt"))
    assert all(torch.equal(unbroken[name], resumed[name]) for name in unbroken)
    assert 0 < len(before) < 200 and sorted(before + train(3, "wider.pt")) == sorted([*range(200)] * 2)


def test_lightning_serves_each_epoch_once_in_a_new_order(labelled):
    _, seen = launch(labelled, 2, "with_lightning.py", "results/data", "--devices=2")
    assert sorted(seen[:200]) == sorted(seen[200:]) == list(range(200)) and seen[:200] != seen[200:]


def test_accelerate_does_not_shard_again_and_the_loss_falls(project, hub):
    field = {"type": "chat", "column": "messages", "tokenizer": pretrained(hub(SMOL))}
    project.build(REPOSITORY / "data" / "chats.jsonl", {"chat": field}, batching={"pack": {"length": 128}})
    output, seen = launch(project, 2, "language_model.py", "results/data")
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert sorted(seen) == sorted([*range(6)] * 3) and losses[2] < losses[0]
