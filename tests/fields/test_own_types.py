"""A field type from outside the package, and what fields may do side by side."""

import csv
import shutil
import sys

import pytest
import torch
from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

from pipeline import PrepadError, ShardLoader
from tests.project import REPOSITORY, as_lists, sentences

BYTES = {"text": {"type": "my_module:Bytes"}}
SOURCE = (REPOSITORY / "examples" / "byte_field.py").read_text()


def test_the_example_builds_pads_loads_and_shows_the_ids_of_byt5(project):
    for folder in ("data", "examples"):
        shutil.copytree(REPOSITORY / folder, folder)
    project.prepad("build", "examples/byte_field.yaml")
    with open("data/intents/train.csv", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    loader = ShardLoader("results/bytes")
    for batch in loader:
        own = [texts[row] for row in batch.row]
        theirs = ByT5Tokenizer()(own, add_special_tokens=False, padding=True, truncation=True, max_length=64)
        assert (batch.text_ids.tolist(), batch.text_mask.tolist()) == (theirs.input_ids, theirs.attention_mask)
    assert loader.manifest.fields["text"].learned == {
        "distinct_bytes": len({b for t in texts for b in t.encode()[:64]})
    }
    assert f"): {texts[3]}" in project.cli("show", "bytes", "--row", 3)
    assert all(project.cli(command, "bytes") for command in ("info", "verify", "plan", "report"))


@pytest.mark.parametrize("settings", [{}, {"lazy": "all"}, {"lazy": "process", "shards": {"format": "pt"}}])
def test_its_source_is_in_the_key_and_it_gets_windows_and_left_padding(project, settings):
    project.write("my_module.py", SOURCE)
    field = BYTES["text"] | {"max_length": 2, "overflow": "window", "pad_side": "left", "pad_to": 2}
    project.build(project.write("train.txt", ["abc"]), {"text": field}, **settings)
    assert sorted(next(iter(project.loader())).text_ids.tolist()) == [[0, 102], [100, 101]] and project.build() == []
    project.write("my_module.py", SOURCE.replace("np.int32) + ", "np.int32) + 1 + "))
    assert "my_module.py changed" in project.cli("why")
    project.build()
    assert project.column("text_ids") == [[101, 102], [103]]


def test_an_installed_package_s_files_are_in_the_key(project, monkeypatch):
    project.write("site/tools/__init__.py", "from .fields import Bytes")
    project.write("site/tools/fields.py", "from tools import base\n" + SOURCE.replace("int = 3", "int = base.FIRST"))
    project.write("site/tools/base.py", "FIRST = 1")
    monkeypatch.syspath_prepend("site")
    project.build(project.write("train.txt", ["a"]), {"text": {"type": "tools:Bytes"}})
    project.write("site/tools/base.py", "FIRST = 2")
    assert "tokens" in project.build() and project.column("text_ids") == [[99]] and "tools" not in sys.modules


def test_a_copy_loads_and_shows_without_running_the_code_that_it_names(project):
    project.write("my_module.py", "open('ran', 'w').close()\n" + SOURCE)
    project.build(project.write("train.txt", ["ab"]), BYTES)
    shutil.copytree(project.root, "copy", ignore=shutil.ignore_patterns("copy"))
    (project.root / "ran").unlink()
    assert "text: 100, 101" in project.cli("show", "copy/results/data")
    assert all(project.cli(command, "copy/results/data") for command in ("info", "verify", "report"))
    assert len(ShardLoader("copy/results/data")) == 1 and project.cli("prune", "copy/results")
    assert not (project.root / "ran").exists()


@pytest.mark.parametrize(
    ("field", "source", "message"),
    [
        ({"type": "missing:Bytes"}, SOURCE, r"fields\.text\.type: there is no module missing"),
        ({"type": "my_module:Byte"}, SOURCE, "Did you mean 'Bytes'"),
        ({"type": "my_module:utf8"}, SOURCE, "must be a subclass of Field"),
        ({"reserve": 1}, SOURCE, r"fields\.text\.reserve: unknown key. Did you mean 'reserved'"),
        ({"reserved": 0}, SOURCE, r"fields\.text\.reserved: id 0 is the padding"),
        ({}, "\nimport nothing", r"my_module\.py, line 2: this raised ModuleNotFoundError"),
        ({}, SOURCE.replace("content = ", "content = 1 / 0 + "), r"my_module\.py, line \d+: this raised ZeroDivision"),
        ({}, SOURCE, r"a\.jsonl, line 2: column 'text' should hold text"),
    ],
    ids=range(8),
)
def test_a_mistake_in_it_is_named(project, field, source, message):
    project.write("my_module.py", source)
    with pytest.raises(PrepadError, match=message):
        project.build(project.write("a.jsonl", [{"text": "a"}, {"text": 1}]), {"text": BYTES["text"] | field})


def test_several_fields_define_labels_and_each_gives_the_loss_of_its_examples_alone(project):
    pairs = list(zip(sentences(20, 1, 8), sentences(20, 2, 8), strict=True))
    project.write("a.jsonl", [{"chosen": a, "rejected": b} for a, b in pairs])
    text = {"type": "text", "labels": "causal", "bos": True}
    shared = text | {"tokenizer": {"kind": "shared", "field": "chosen"}}
    forced = shared | {"column": "chosen", "labels": "teacher_forcing"}
    project.build("a.jsonl", {"chosen": text, "rejected": shared, "again": forced})
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=99, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    )
    (batch,) = project.loader()
    for name in ("chosen", "rejected"):
        ids, mask, labels = (batch[f"{name}_{key}"] for key in ("ids", "mask", "labels"))
        alone = [row[kept][None] for row, kept in zip(ids, mask, strict=True)]
        total = sum(model(row, labels=row).loss * (row.numel() - 1) for row in alone)
        assert torch.allclose(model(ids, mask, labels=labels).loss, total / (labels != -100).sum(), atol=1e-5)
    assert "labels" not in batch and batch.again_labels.tolist() == batch.chosen_labels[:, 1:].tolist()
    assert batch.step_totals.tokens == sum((batch[key] != -100).sum() for key in batch if key.endswith("_labels"))
    (filler,) = project.loader(rank=1, world_size=2, time_major=True)
    assert (filler.rejected_labels == -100).all() and filler.again_decoder_mask.shape == batch.again_labels.T.shape
    assert project.cli("show", "data", "--row", 0).count("⟦") == 2 and "rejected_labels" in project.cli("info", "data")


def test_the_order_of_the_fields_changes_nothing(project):
    rows = [{"s": s, "t": t} for s, t in zip(sentences(300, 1), sentences(300, 2), strict=True)]
    project.write("a.jsonl", [{"s": "a", "t": ""}, {"s": " ", "t": "b"}, *rows])
    served = []
    for order in ("st", "ts"):
        project.build("a.jsonl", {name: {"type": "text"} for name in order}, holdout={"valid": 0.2})
        served.append((as_lists(project.loader()), as_lists(project.loader("valid")), sorted(project.rejects())))
    assert served[0] == served[1] and served[0][2] == [(1, "t has no tokens"), (2, "s has no tokens")]


@pytest.mark.parametrize("setting", [{"labels": "teacher_forcing", "eos": True}, {"optional": True}])
def test_a_target_or_an_optional_field_may_be_empty(project, setting):
    project.write("a.jsonl", [{"s": "a", "t": ""}, {"s": "", "t": ""}, {"s": "a", "t": "b"}])
    project.build("a.jsonl", {"t": {"type": "text"} | setting, "s": {"type": "text"}})
    assert [line for line, _ in project.rejects()] == [2]


def test_advice_on_unlisted_classes_is_looked_for_once_a_block(project, monkeypatch):
    asked = []
    monkeypatch.setattr("pipeline.fields.label.suggestion", lambda *arguments: asked.append(arguments) or "")
    project.write("a.jsonl", [{"text": "a", "y": f"class {n}"} for n in range(2000)])
    listed = {"type": "label", "classes": [f"class {n}" for n in range(1000)]}
    project.build("a.jsonl", {"text": {"type": "text"}, "y": listed}, on_bad_row="skip")
    assert len(asked) == 1 and len(project.rejects()) == 1000
