import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml

from pipeline.files import checksum
from pipeline.storage.shard import Column, read_shard, write_shard
from tests.project import REPOSITORY, pretrained, sentences

FIELDS = {"text": {"type": "text"}, "y": {"type": "label"}}
HOSTILE = "<script>document.title='run'</script><img src=x> \x1b[31m\x9b\x07\u202e"


@pytest.fixture
def built(project):
    rows = [{"text": text, "y": row % 2} for row, text in enumerate(["", *sentences(200)])]
    project.build(project.write("in/a.jsonl", rows), FIELDS)
    return project


def test_info(built):
    split = built.cli("info", "data", "--json")["splits"]["train"]
    assert (split["rows_read"], split["rows_kept"], split["batches"]) == (201, 200, len(built.loader()))
    assert split["bytes"] == sum(path.stat().st_size for path in built.dataset.glob("shards/*/*.arrow"))
    assert "y (label), 2 classes: 0, 1" in built.cli("info", "results/data/")
    assert "Datasets nearby: " in built.cli("info", "results/dta", status=1)


def test_show_finds_an_example_by_row_by_line_and_by_step(built):
    (by_row,), (by_line,) = (
        built.cli("show", "data", *how, "--json")[0]["examples"] for how in (["--row", 4], ["--at", "a.jsonl:6"])
    )
    assert (
        by_row == by_line
        and by_row["fields"]["text"]["text"] == json.loads(by_row["source"])["text"] == sentences(5)[4]
    )
    loader = built.loader(seed=3, rank=1, world_size=2, regroup=True)
    loader.set_epoch(5)
    step = built.cli(
        "show",
        "data",
        *[
            "--epoch",
            "5",
            "--step",
            "2",
            "--rank",
            "1",
            "--world-size",
            "2",
            "--seed",
            "3",
            "--regroup",
            "-n",
            "0",
            "--json",
        ],
    )
    assert [example["row"] for example in step[0]["examples"]] == list(loader)[2].row.tolist()
    assert "was left out: text has no tokens" in built.cli("show", "data", "--at", "a.jsonl:1", status=1)
    assert "run from 0 to" in built.cli("show", "data", "--batch", 999, status=1)
    assert built.cli("rejects", "data") == "in/a.jsonl:1: text has no tokens (train)\n"


def test_data_cannot_drive_the_terminal(project):
    name = project.write("a\x1b]0;x.jsonl", [{"text": HOSTILE, "y": HOSTILE}, {HOSTILE: 1}])
    project.build(name, FIELDS, on_bad_row="skip")
    commands = [("show", "data", "--row", 0), ("info", "data"), ("rejects", "data"), ("init", name, "-o", "-")]
    for arguments in commands:
        done = subprocess.run(
            [sys.executable, "-m", "pipeline.cli", *map(str, arguments)], capture_output=True, text=True
        )
        assert done.returncode == 0 and not re.search("[\x1b\x9b\x07\u202e]", done.stdout), arguments


def test_plan_predicts_a_build_and_takes_bare_shapes(built):
    current, smaller, _, unsorted = built.cli("plan", "data", "--max-frames", "100,512", "--json")
    assert current["batches"] == len(built.loader()) and unsorted["padding"]["text"] > current["padding"]["text"]
    built.build("in/a.jsonl", FIELDS, batching={"max_frames": 100})
    split = built.manifest["splits"]["train"]
    assert (smaller["batches"], smaller["padding"]["text"], smaller["shapes"]) == (
        split["batches"],
        split["statistics"]["text"]["padding"],
        split["shapes"],
    )
    np.save("s.npy", [[9, 1], [2, 7]])
    torch.save(torch.tensor([[9, 1], [2, 7]]), "s.pt")
    assert built.cli("plan", "s.npy", "--max-frames", 18) == built.cli("plan", "s.pt", "--max-frames", 18)
    assert built.cli("plan", "s.npy", "--max-frames", 18, "--json")[0]["padding"] == {"T": 1 - 11 / 18, "U": 1 - 8 / 14}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("text_ids", 250, "outside the vocabulary"),
        ("text_mask", False, "disagrees"),
        ("row", 0, "once"),
        ("y", 5, "no class"),
    ],
)
def test_verify_finds_wrong_contents_behind_right_checksums(built, key, value, message):
    manifest = built.manifest
    entry = manifest["splits"]["train"]["shards"][0]
    shard = {
        name: Column(np.array(each.values), np.array(each.shapes))
        for name, each in read_shard(built.dataset / entry["path"], masks=True).items()
    }
    shard[key].values[:2] = value
    with open(built.dataset / entry["path"], "wb") as file:
        write_shard(shard, file, "arrow")
    entry["checksum"] = checksum(built.dataset / entry["path"])
    built.write("results/data/manifest.json", json.dumps(manifest))
    assert "manifest.json is truncated or overwritten" in built.cli("verify", "data", status=1)
    shutil.rmtree(built.dataset / "published")
    assert message in built.cli("verify", "data", status=1)


def test_verify_warns_of_leaks_unks_and_truncation(project):
    splits = {
        "train": project.write("a.txt", ["a b", "b a b a"]),
        "test": project.write("b.txt", ["b a", "a b", "new"]),
    }
    project.build(splits=splits, fields={"text": {"type": "text", "max_length": 3}})
    warnings = "\n".join(project.cli("verify", "data", "--json")["warnings"])
    assert re.search(
        r"(?s)train: 50.0% of the rows are truncated.*test: 20.0% .* unk.*test: 1 examples .* b\.txt:2", warnings
    )


def test_commands_import_no_torch(built):
    built.write("blocked/torch.py", "raise ImportError('torch was imported')")
    for command in ("info", "show", "rejects", "verify", "plan", "report"):
        subprocess.run(
            [sys.executable, "-m", "pipeline.cli", command, "data"],
            env=os.environ | {"PYTHONPATH": "blocked"},
            check=True,
            capture_output=True,
        )
    assert (built.root / "data-report.html").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_report_keeps_data_as_text_in_a_browser(project):
    rows = [{"text": HOSTILE, "b": text, "y": HOSTILE} for text in sentences(30)] + [{HOSTILE: 1}]
    project.build(project.write("<b>.jsonl", rows), FIELDS | {"b": {"type": "text"}}, on_bad_row="skip")
    project.cli("report", "data", "-o", "page.html")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update"
    command = [
        "chromium",
        *flags.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={project.root}/profile",
    ]
    page = subprocess.run(
        [*command, "--dump-dom", (project.root / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>data: prepad report</title>" in page and "&lt;script&gt;" in page
    assert not re.search("<script|<img|<b>|https?:", page) and page.count("<svg") == 7


def test_every_recipe_builds_and_every_command_reads_it(project, hub):
    shutil.copytree(REPOSITORY / "data", "data")
    page = (REPOSITORY / "docs" / "recipes.md").read_text()
    datasets = {
        name: each
        for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
        for name, each in yaml.safe_load(block)["datasets"].items()
    }
    for field in (field for dataset in datasets.values() for field in dataset["fields"].values()):
        if field.get("tokenizer", {}).get("kind") == "pretrained":
            field["tokenizer"] = pretrained(hub(field["tokenizer"]["name"]))
    project.write("config.yaml", yaml.safe_dump({"datasets": datasets}, sort_keys=False))
    project.build()
    assert len(datasets) >= 10
    for name in datasets:
        assert all(project.cli(command, name) for command in ("info", "show", "verify", "plan", "report"))


def test_plan_and_prune_refuse_what_makes_no_sense(built):
    assert "exactly one field" in built.cli("plan", "data", "--pack", 64, status=1)
    over = sum(len(text.split()) > 4 for text in sentences(200))
    assert f"max_frames=4: {over} rows alone break the bound" in built.cli("plan", "data", "--max-frames", 4)
    assert "is one dataset" in built.cli("prune", "results/data", status=1)
