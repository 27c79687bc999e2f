"""Jobs in worker processes, which outlive them."""

import os
import subprocess

import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeline import ShardLoader
from pipeline.build import outcome
from pipeline.build.dispatch import Dispatcher
from pipeline.build.schedule import Schedule
from pipeline.config.yaml_files import load_config
from tests.project import as_lists, pretrained, sentences


@pytest.fixture
def processes(monkeypatch):
    """Every worker that is started. No job is light, so all but publishing run in one."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    monkeypatch.setattr("pipeline.build.dispatch.is_light", lambda recipe, task: task.stage == "published")
    return started


def dispatch(before_job=lambda task: None):
    schedule, dispatcher = Schedule(load_config("config.yaml")).survey(), Dispatcher(is_guest=False)
    schedule.prepare()
    for task in schedule.pending_tasks():
        before_job(task)
        schedule.log(task).parent.mkdir(exist_ok=True)
        if not schedule.job(task.folder).run(dispatcher, 1, str(schedule.log(task)), []):
            return outcome.failures(schedule)
    return None


def test_one_worker_serves_datasets_with_other_tokenizers_and_mixes_none_up(project, processes):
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
    assert dispatch() is None
    ids = [next(iter(ShardLoader(f"results/{name}"))).text_ids.tolist() for name in datasets]
    assert ids == [[[0, 0, 2]], [[2, 2, 0]], [[4, 4, 5]], [[5, 4, 4]]]
    assert len(processes) < 3  # A busy machine may leave one waiting for too long.


def test_an_idle_worker_exits_and_another_takes_the_next_job(project, processes):
    project.configure(project.write("train.txt", ["a b"]))
    assert dispatch(lambda task: task.stage == "plans" and processes[-1].wait(30)) is None
    assert len(processes) > 1 and project.texts() == ["a b"]


def test_a_worker_that_has_read_its_share_is_replaced(project, processes, monkeypatch):
    monkeypatch.setattr("pipeline.build.dispatch._WORKER_READS", 1)
    project.configure(project.write("train.txt", ["a b"]))
    ended = {}
    assert dispatch(lambda task: ended.update({task.stage: processes and processes[-1].returncode == 0})) is None
    assert ended["shapes"] and project.texts() == ["a b"]


def test_a_hook_never_shares_its_process(project, processes):
    project.write("hook.py", "import os\ndef f(rows):\n    print(os.getpid(), file=open('pids', 'a'))\n    return rows")
    project.configure(project.write("train.txt", ["a b"]), transform="hook.py:f")
    assert dispatch() is None
    hosts = [each for each in processes if str(each.pid) in (project.root / "pids").read_text().split()]
    assert [each.returncode for each in hosts] == [0, 0]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("os.kill(os.getpid(), 9)", "lack of memory"),
        ("os._exit(0)", "ended with status 0"),
        ("os.fork() and os._exit(3); open('release').read(); os._exit(0)", "ended with status 3"),
    ],
)
def test_a_process_that_dies_fails_its_job_with_the_cause(project, processes, ending, message):
    project.write("hook.py", f"import os\ndef f(rows):\n    {ending}")
    project.configure(project.write("train.txt", ["a b"]), transform="hook.py:f")
    os.mkfifo("release")  # A forked child waits on it, with the connection open.
    assert message in dispatch() and len(processes) == 1
    if "fork" in ending:
        open("release", "w").close()


def test_no_worker_outlives_a_build(project):
    project.configure(project.write("train.txt", sentences(60_000)), batching={"max_frames": 16384})
    build = subprocess.Popen(project.command(), stderr=subprocess.PIPE, start_new_session=True)
    build.communicate(timeout=120)  # It returns once nothing holds the pipe.
    assert build.returncode == 0 and project.manifest["splits"]["train"]["rows_kept"] == 60_000


@pytest.mark.parametrize("writer_bytes", [300, 20_000])
def test_many_writers_write_each_shard_once(project, monkeypatch, writer_bytes):
    project.build(project.write("train.txt", sentences(1000)), shards={"size_mb": 0.002})
    expected = as_lists(project.loader())
    monkeypatch.setattr("pipeline.build.survey.WRITER_BYTES", writer_bytes)
    assert project.build().count("shards") > 1 and as_lists(project.loader()) == expected
