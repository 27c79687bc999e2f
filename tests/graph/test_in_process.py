"""`pipeline.build`, and the seams for a source, a stage and an engine of one's own."""

import gc
import os
import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from jupyter_client.manager import run_kernel

import pipeline
from pipeline import PrepadError, ShardLoader
from pipeline.files import Lock
from tests.project import GPT2, REPOSITORY, as_lists, pretrained, sentences


def blocks_of_the_manual():
    page = (REPOSITORY / "docs" / "architecture.md").read_text()
    return {text.split("\n")[0].removeprefix("# "): text for text in page.split("```py\n")[1:]}


def test_the_workflow_build_and_the_lazy_loader_give_the_same_bytes(project, hub):
    for number in range(40):
        soundfile.write(f"{number}.wav", np.random.default_rng(number).uniform(-1, 1, 4000 + 999 * number), 16000)
    project.write("m.jsonl", [{"audio": f"{n}.wav", "text": text} for n, text in enumerate(sentences(40))])
    project.write("train.txt", sentences(60_000))
    large = {"batching": {"max_frames": 16384}, "shards": {"size_mb": 1}}
    datasets = {
        "fitted": project.settings(fields={"text": {"type": "text", "tokenizer": {"kind": "bpe"}}}, **large),
        "given": project.settings(fields={"text": {"type": "text", "tokenizer": pretrained(hub(GPT2))}}, **large),
        "sound": project.settings("m.jsonl", {"audio": {"type": "audio"}, "text": {"type": "text"}}, **large),
    }
    project.write("config.yaml", yaml.safe_dump({"datasets": datasets}))
    project.dataset = Path("results")
    project.snakemake()
    expected = project.stored_bytes("[!.]*/**/*")
    assert project.build() == []
    shutil.rmtree("results")
    project.build(threads=3)
    assert project.stored_bytes("[!.]*/**/*") == expected and "Nothing to be done" in project.snakemake()
    shutil.rmtree("results")
    for folder in pipeline.build(
        {"datasets": {name: own | {"lazy": "all"} for name, own in datasets.items()}}
    ).values():
        list(ShardLoader(folder))
    shards = [
        sorted(
            (path.split("/")[0], Path(path).name, content) for path, content in files.items() if path.endswith(".arrow")
        )
        for files in (expected, project.stored_bytes("[!.]*/**/*"))
    ]
    assert shards[0] == shards[1] and len(shards[0]) > 3


def test_it_takes_a_dict_with_paths_and_leaves_the_process_as_it_found_it(project, monkeypatch, capfd):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM")
    project.write("hook.py", "import helper\ndef f(rows):\n    return rows")
    project.write("helper.py", "")
    dataset = project.settings(transform="hook.py:f") | {"splits": {"train": (Path(project.write("a.txt", ["a"])),)}}

    def state():
        return (
            dict(os.environ),
            os.getcwd(),
            list(sys.path),
            gc.get_threshold(),
            gc.get_freeze_count(),
            threading.enumerate(),
        )

    before = state()
    assert pipeline.build({"datasets": {"x": dataset}, "results": Path("out")}, quiet=True) == {"x": Path("out/x")}
    project.write("a.txt", b"\xff")
    with pytest.raises(PrepadError, match=r"a\.txt, line 1"):
        pipeline.build({"datasets": {"x": dataset}, "results": "out"})
    assert state() == before and not {"hook", "helper"} & sys.modules.keys() and capfd.readouterr() == ("", "")
    assert Lock(Path("out/.prepad/lock")).try_acquire() and not Path("__pycache__").exists()


@pytest.mark.parametrize("config", ["missing.yaml", 3, {"datasets": {"x": object()}}, {"datasets": {}}], ids=range(4))
def test_a_bad_config_raises_a_prepad_error(project, config):
    with pytest.raises(PrepadError):
        pipeline.build(config)


def test_it_works_in_a_notebook_and_sees_an_edit_there(project):
    project.write(
        "hook.py", "from helper import change\ndef f(rows):\n    return [{'text': change(r['text'])} for r in rows]"
    )
    project.configure(project.write("train.txt", ["Ab"]), transform="hook.py:f")
    with run_kernel() as kernel:
        for change, expected in (("str.lower", "ab"), ("str.upper", "AB")):
            project.write("helper.py", f"change = {change}")
            printed = []
            reply = kernel.execute_interactive(
                "import pipeline; pipeline.build('config.yaml')", output_hook=printed.append, timeout=60
            )
            assert reply["content"]["status"] == "ok" and "left out" in str(printed) and project.texts() == [expected]


def test_the_manual_s_source_reads_a_database(project):
    project.write("my_source.py", blocks_of_the_manual()["my_source.py"].split("```")[0])
    with closing(sqlite3.connect("notes.db")) as database, database:
        database.execute("create table notes (text)")
        database.executemany("insert into notes values (?)", [[text] for text in sentences(50)])
    project.configure({"type": "my_source:Sqlite", "path": "notes.db", "table": "notes"}).snakemake()
    assert project.texts() == sentences(50) and project.loader().origins([49]) == [("notes.db", 50)]
    assert project.build() == [] and sentences(50)[4] in project.cli("show", "data", "--at", "notes.db:5")
    assert "50 examples were tokenized again" in project.cli("verify", "data", "--all-rows")
    with closing(sqlite3.connect("notes.db")) as database, database:
        database.execute("insert into notes values (null)")
    with pytest.raises(PrepadError, match=r"notes\.db, rowid 51: column 'text' has no value"):
        project.build()
    with pytest.raises(PrepadError, match=r"datasets\.data\.splits\.train\.table: this key is required"):
        project.build({"type": "my_source:Sqlite", "path": "notes.db"})


def test_the_manual_s_stage_and_engine_run_in_the_workflow_and_are_cached(project):
    for name in ("my_stage.py", "my_engine.py"):
        project.write(name, blocks_of_the_manual()[name].split("```")[0])
    project.build(project.write("train.txt", ["a b", "c", "a b c"]))
    expected = as_lists(project.loader())
    output = project.configure(extensions=["my_stage:Longest", "my_engine:SingleWords"]).snakemake()
    assert "data: longest of train" in output and as_lists(project.loader()) == expected
    assert any("single words took 11.11%" in log.read_text() for log in Path("results/.prepad/logs").glob("tokens-*"))
    assert project.build() == [] and [path.read_text() for path in project.dataset.glob("longest/*/row.txt")] == ["2"]
    project.write("my_stage.py", Path("my_stage.py").read_text().replace("argmax", "argmin"))
    assert project.build() == ["published"] and project.cli("prune")
    assert [path.read_text() for path in project.dataset.glob("longest/*/row.txt")] == ["1"]
