"""Jobs in worker processes, which outlive them."""

import os
import re
import subprocess
import time

import psutil
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline import PrepadError, ShardLoader
from pipeline.graph.build import Build, load_config
from pipeline.graph.jobs import Job
from pipeline.graph.planning import stages_of
from pipeline.graph.workers import Workers
from tests.project import as_lists, pretrained, sentences


def workers_of(process):
    return [child for child in process.children() if "popen_loky" in " ".join(child.cmdline())]


def dispatch():
    """Returns the workers that are alive after each job."""
    build, workers, alive = Build(load_config("config.yaml")), Workers(cores=1), []
    build.plan(build.config.datasets)
    build.prepare(build.config.datasets)
    try:
        for workspace, task in build.pending_tasks():
            workers.run(Job.of(stages_of(workspace)[task.stage], task, 1))
            alive.append([each.pid for each in workers_of(psutil.Process())])
    finally:
        workers.stop()
    return alive


def test_one_worker_serves_datasets_with_other_tokenizers_and_mixes_none_up(project):
    datasets = {}
    for name, words in (("one", "a b c"), ("two", "c b a")):
        tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words.split())}, unk_token="a"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(f"{name}.json")
        field = {"type": "text", "tokenizer": pretrained(f"{name}.json")}
        datasets[name] = project.settings(project.write("train.txt", ["a a c"]), {"text": field})
    datasets["fitted"] = project.settings()
    datasets["refitted"] = project.settings(project.write("more.txt", ["a c c"]))
    project.write("config.yaml", yaml.safe_dump({"datasets": datasets}))
    alive = dispatch()
    assert len(alive[0]) == 1 and alive == [alive[0]] * len(alive)
    ids = [next(iter(ShardLoader(f"results/{name}"))).text_ids.tolist() for name in datasets]
    assert ids == [[[0, 0, 2]], [[2, 2, 0]], [[4, 4, 5]], [[5, 4, 4]]]


def test_a_worker_that_has_grown_too_large_is_replaced(project):
    project.write("hook.py", "import sys\ndef f(rows):\n    sys.kept = b'x' * (700 << 20)\n    return rows")
    project.configure(project.write("train.txt", ["a b"]), transform="hook.py:f")
    alive = dispatch()
    assert list(map(len, alive)) == [0, 1, 0, 1, 1, 1, 1, 1] and project.texts() == ["a b"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("os.kill(os.getpid(), 9)", "lack of memory"),
        ("os._exit(0)", "ended with EXIT(0)"),
        ("os._exit(3)", "ended with EXIT(3)"),
    ],
)
def test_a_process_that_dies_fails_its_job_with_the_cause(project, ending, message):
    project.write("hook.py", f"import os\ndef f(rows):\n    {ending}")
    project.configure(project.write("train.txt", ["a b"]), transform="hook.py:f")
    with pytest.raises(PrepadError, match=re.escape(message)):
        dispatch()


@pytest.mark.parametrize("ending", ["success", "kill", "terminate"])
def test_no_worker_outlives_a_build(project, ending):
    waiting = "    open('begun', 'w')\n    while not os.path.exists('go'): time.sleep(0.05)\n"
    project.write("hook.py", f"import os, time\ndef f(rows):\n{waiting}    return rows")
    project.configure(project.write("train.txt", ["a b"]), transform="hook.py:f")
    build = subprocess.Popen(project.command(), stderr=subprocess.DEVNULL)
    while not os.path.exists("begun") and build.poll() is None:
        time.sleep(0.05)
    workers = workers_of(psutil.Process(build.pid))
    project.write("go", "") if ending == "success" else getattr(build, ending)()
    assert workers and (build.wait(60) == 0) == (ending == "success")
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, timeout=3)[1])


@pytest.mark.parametrize("writer_bytes", [300, 20_000])
def test_many_writers_write_each_shard_once(project, monkeypatch, writer_bytes):
    project.build(project.write("train.txt", sentences(1000)), shards={"size_mb": 0.002})
    expected = as_lists(project.loader())
    monkeypatch.setattr("pipeline.stages.shards.WRITER_BYTES", writer_bytes)
    assert project.build().count("shards") > 1 and as_lists(project.loader()) == expected
