import os
import shutil
import subprocess
import sys
import tempfile
from itertools import product

import pytest

from pipeline import CacheStrategy, LazyStrategy, PrepadError
from tests.project import as_lists, sentences

FIELDS = {"text": {"type": "text"}, "y": {"type": "label"}}
T, S, BOTH, NOTHING = {"tokens"}, {"shards"}, {"tokens", "shards"}, set()
# What is on disk after the build, after opening a loader, and after an epoch.
EXPECTED = {
    ("none", "none"): (S, S, S),
    ("none", "loaded"): (BOTH, BOTH, BOTH),
    ("none", "processed"): (BOTH, BOTH, BOTH),
    ("process", "none"): (T, T, T),
    ("process", "loaded"): (T, T, T),
    ("process", "processed"): (T, T, BOTH),
    ("all", "none"): (NOTHING, NOTHING, NOTHING),
    ("all", "loaded"): (NOTHING, T, T),
    ("all", "processed"): (NOTHING, T, BOTH),
}


def build(project, **settings):
    project.write("a.jsonl", [{"text": text, "y": len(text) % 3} for text in sentences(400)])
    return project.build("a.jsonl", FIELDS, shards={"size_mb": 0.003}, **settings)


def on_disk(project):
    patterns = {"tokens": "results/**/*.values", "shards": "results/**/train-*.arrow"}
    return {kind for kind, pattern in patterns.items() if any(project.root.glob(pattern))}


def test_all_nine_pairs_serve_the_same_batches_and_keep_what_they_say(project, monkeypatch):
    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(project.root / "scratch"))
    served, states = [], []
    for lazy, cache in product(LazyStrategy, CacheStrategy):
        shutil.rmtree("results", ignore_errors=True)
        stages = build(project, lazy=lazy, cache=cache)
        assert ("tokens" in stages, "shards" in stages) == (lazy != "all", lazy == "none")
        assert ("acts as" in project.summary) == ((lazy, cache) in (("none", "loaded"), ("process", "none")))
        found = [on_disk(project)]
        loader = project.loader()
        found.append(on_disk(project))
        served.append(
            [
                as_lists(loader),
                as_lists(loader),
                as_lists(project.loader(regroup=True, preload=True)),
                as_lists(project.loader(regroup=True)),
            ]
        )
        states.append(loader.state_dict())
        assert (*found, on_disk(project)) == EXPECTED[lazy, cache]
        del loader
        project.cli("prune")
        assert on_disk(project) == EXPECTED[lazy, cache][2] and project.build() == []
        assert project.cli("verify", "data", "--json")["ok"]
    assert all(each == served[0] for each in served) and served[0][0] != served[0][1]
    assert all(state == states[0] for state in states)


def test_work_on_first_use_is_done_once_by_many_processes(project):
    build(project, lazy="all")
    script = (
        "from pipeline.storage.artifacts import Artifacts; from pipeline.loading.stored_split import StoredSplit\n"
        "from pipeline.loading.folders import open_folder\n"
        "seal = Artifacts.seal\n"
        "Artifacts.seal = lambda self, folder, *rest: (print(folder), seal(self, folder, *rest))\n"
        "stored = StoredSplit(open_folder('results/data'), 'train')\n"
        "assert sum(len(stored.batch(n)['row']) for n in range(len(stored))) == 400"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(4)]
    made = [line for process in processes for line in process.communicate()[0].split()]
    assert [process.returncode for process in processes] == [0] * 4
    assert len(made) == len(set(made)) > 7


def test_with_cache_none_the_temporary_tokens_go_with_the_process(project):
    build(project, lazy="all", cache="none")
    os.mkdir("scratch")
    command = [sys.executable, "-m", "pipeline.cli", "show", "data"]
    subprocess.run(command, env=os.environ | {"TMPDIR": "scratch"}, check=True, capture_output=True)
    assert os.listdir("scratch") == []


@pytest.mark.parametrize("cache", ["none", "loaded"])
def test_raw_files_that_changed_since_the_manifest_are_refused(project, cache):
    build(project, lazy="all", cache=cache)
    project.loader()
    project.write("a.jsonl", [{"text": "other", "y": 1}])
    with pytest.raises(PrepadError, match=r"a\.jsonl has changed since the manifest was written"):
        project.loader()


@pytest.mark.parametrize("lazy", ["process", "all"])
def test_a_read_only_folder_gives_a_clear_error(project, monkeypatch, lazy):
    build(project, lazy=lazy)

    def refuse(path, *_, **__):  # Permission bits do not stop root.
        raise OSError(30, "Read-only file system", str(path))

    monkeypatch.setattr("pathlib.Path.mkdir", refuse)
    with pytest.raises(PrepadError, match=r"(?s)has work to store in .*Read-only.*lazy: none"):
        list(project.loader())
