"""Whole runs of Snakemake."""

import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
import yaml

from pipeline import PrepadError, ShardLoader
from tests.project import GPT2, REPOSITORY, Project, as_lists, pretrained, sentences

SLOW = bool(os.environ.get("PREPAD_SLOW_TESTS"))


def rules_run(output):
    return re.findall(r"Finished jobid: \d+ \(Rule: (?!all)(\w+)\)", output)


def test_the_demo_builds_the_same_bytes_whatever_the_cores_folder_and_hash_seed(project):
    config = yaml.safe_load((REPOSITORY / "config.yaml").read_text())
    del config["datasets"]["notes"], config["datasets"]["questions"]
    fields = {
        kind: {"type": "text", "column": "text", "tokenizer": {"kind": kind, "vocab_size": 150}}
        for kind in ("unigram", "wordpiece")
    }
    config["datasets"]["kinds"] = project.settings("data/notes.jsonl", fields)
    built = []
    for name, cores in (("one", 1), ("a b'c $d é", 8)):
        other = Project(project.root / name)
        shutil.copytree(REPOSITORY / "data", other.root / "data")
        other.write("config.yaml", yaml.safe_dump(config))
        other.write("pipeline.py", "raise SystemExit('the user has a module of this name')")
        output = other.snakemake(cores=cores, env={"PYTHONHASHSEED": str(cores), "HF_HUB_OFFLINE": "1"})
        assert set(rules_run(output)) == {
            "counts",
            "vocabularies",
            "tokens",
            "outlines",
            "shapes",
            "plans",
            "shards",
            "overlaps",
            "published",
        }
        assert re.search(r"train +24 +24 +0 +0 +4 ", output)
        other.dataset = other.root / "results"
        built.append(other.stored_bytes("[!.]*/**/*"))
    assert built[0] == built[1] and {name.rsplit(".", 1)[1] for name in built[0]} > {"arrow", "pt"}
    shutil.rmtree(other.root / ".snakemake")
    assert "Nothing to be done" in other.snakemake(env={"PYTHONHASHSEED": "5"})
    other.snakemake("--report", "report.zip")
    assert (
        sum(
            name.endswith("/report.html") and "/data/" in name
            for name in zipfile.ZipFile(other.root / "report.zip").namelist()
        )
        == 3
    )


def test_snakemake_redoes_only_what_is_missing(project):
    project.build(project.write("train.txt", sentences(50)))
    before = project.stored_bytes()
    next(project.dataset.glob("shards/*/*.arrow")).unlink()
    next(project.root.glob("results/.prepad/counts/*/*.arrow")).unlink()
    assert sorted(rules_run(project.snakemake())) == ["counts", "published", "shards"]
    project.build(batching={"max_frames": 100})
    assert rules_run(project.configure().snakemake()) == ["published"]
    assert project.stored_bytes().items() >= before.items()


def test_a_configfile_replaces_config_yaml_and_prepad_build_runs_it(project):
    project.write("train.txt", ["a b"])
    project.write("config.yaml", "datasets: {broken: {}}")
    project.write(
        "mine.yaml", yaml.safe_dump({"datasets": {"mine": project.settings(lazy="all")}, "results": "out put"})
    )
    subprocess.run(
        [sys.executable, "-m", "pipeline.cli", "build", "mine.yaml", "--quiet"], check=True, capture_output=True
    )
    assert len(ShardLoader("out put/mine")) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "missing/*.csv"}, "missing/*.csv: no such file"),
        ({"batchng": {}}, "Did you mean 'batching'"),
        ({"train": "a.jsonl"}, "a.jsonl, line 2: not valid JSON"),
    ],
)
def test_bad_input_is_explained_on_the_terminal_and_publishes_nothing(project, settings, message):
    project.write("a.jsonl", ['{"text": "a"}', "{"])
    output = project.configure(**settings).snakemake(succeeds=False)
    assert output.count(message) == 1 and "CalledProcessError" not in output
    assert message in "\n".join(output.splitlines()[-3:]) and not (project.dataset / "manifest.json").exists()


def test_a_hub_tokenizer_rebuilds_offline_with_an_empty_hub_cache(project, hub):
    hub(GPT2)
    project.build(project.write("train.txt", ["one"]), {"text": {"type": "text", "tokenizer": pretrained(GPT2)}})
    project.write("train.txt", ["("])
    project.snakemake(env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(project.root / "empty")})
    assert project.column("text_ids") == [[7]]


@pytest.mark.parametrize("seed", range(50 if SLOW else 3))
def test_a_build_killed_at_any_moment_is_finished_by_a_plain_rerun(project, seed):
    settings = {"shards": {"size_mb": 0.05}, "cache": ("processed", "none")[seed % 5 == 4]}
    project.build(project.write("train.txt", ["old"]))
    old = as_lists(project.loader())
    project.write("train.txt", sentences(30_000))
    shutil.copytree("results", "start")
    project.build(**settings)
    expected = project.stored_bytes()
    shutil.rmtree("results")
    os.rename("start", "results")

    rng = random.Random(seed)
    build = subprocess.Popen(
        project.command(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    for _ in range(rng.randrange(8)):  # into some job, and then some way through it
        next(line for line in build.stdout if line.startswith("Job "))
    time.sleep(rng.uniform(0, 0.4))
    (os.kill if seed % 3 == 2 else os.killpg)(
        build.pid, signal.SIGKILL
    )  # Killing only Snakemake leaves its job running.
    build.wait()
    assert as_lists(project.loader()) == old or project.stored_bytes()["manifest.json"] == expected["manifest.json"]
    finished = {
        path: path.stat().st_ino
        for path in project.root.glob("results/**/receipt.json")
        if "published" not in path.parts
    }
    project.snakemake()
    assert project.stored_bytes() == expected
    assert all(path.stat().st_ino == inode for path, inode in finished.items() if path.exists())


def test_a_second_build_waits_for_the_first(project):
    project.configure(project.write("train.txt", sentences(50)))
    builds = [
        subprocess.Popen(project.command(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for _ in range(2)
    ]
    outputs = [build.communicate()[0] for build in builds]
    assert [build.returncode for build in builds] == [0, 0]
    assert sorted(len(rules_run(output)) for output in outputs) == [0, 8]


def test_a_full_disk_leaves_the_last_dataset_and_a_running_loader_alone(project):
    project.build(project.write("train.txt", sentences(50)))
    running, old = project.loader(), as_lists(project.loader())
    project.write("train.txt", sentences(20_000))
    output = project.snakemake(
        succeeds=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    )
    assert "Free some space" in output and as_lists(project.loader()) == old
    assert "counts" not in rules_run(project.snakemake())
    assert as_lists(running) == old != as_lists(project.loader())


def test_a_raw_file_that_changes_during_the_build_is_not_stored_under_the_old_key(project):
    project.write(
        "hook.py",
        "import os\ndef f(rows):\n    if os.path.exists('now'): open('train.txt', 'a').write('b')\n    return rows",
    )
    project.write("now", "")
    with pytest.raises(PrepadError, match=r"train.txt changed while it was being read"):
        project.build(project.write("train.txt", ["a"]), transform="hook.py:f")
    os.unlink("now")
    project.write("train.txt", ["a"])
    project.build()
    assert project.texts() == ["a"]


@pytest.mark.parametrize("pattern", ["shards/*/*.arrow", "recipes/*.json", "../.prepad/tokens/*/*.values"])
def test_verify_repair_mends_a_flipped_byte(project, pattern):
    project.build(project.write("train.txt", sentences(50)))
    path = next(project.dataset.glob(pattern))
    sound = path.read_bytes()
    path.write_bytes(sound[:500] + bytes([sound[500] ^ 1]) + sound[501:])
    if not pattern.startswith(".."):
        assert path.name in project.cli("verify", "data", status=1)
    assert "Repaired" in project.cli("verify", "data", "--repair")
    assert path.read_bytes() == sound and project.build() == []


def test_building_arrow_needs_no_torch_and_loading_no_build_tools(project):
    project.configure(project.write("train.txt", sentences(50)))
    project.write("blocked/torch.py", "raise ImportError('torch was imported')")
    project.snakemake(env={"PYTHONPATH": str(project.root / "blocked")})
    script = "import sys; from pipeline import ShardLoader; list(ShardLoader('results/data')); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert not {"snakemake", "click", "tokenizers", "gigatoken", "sentencepiece"} & set(modules)


def test_another_workflow_can_train_on_a_dataset(project):
    shutil.copytree(REPOSITORY / "data", "data")
    arguments = ("-s", REPOSITORY / "examples/module/Snakefile", "--force-use-threads", "--rerun-triggers", "mtime")
    assert rules_run(project.snakemake(*arguments))[-1] == "train"
    assert "test accuracy" in (project.root / "results/accuracy.txt").read_text()
    assert "Nothing to be done" in project.snakemake(*arguments)
    project.write("data/intents/test.csv", "text,category\nA ticket?,tickets\n")
    assert rules_run(project.snakemake(*arguments))[-1] == "train"
