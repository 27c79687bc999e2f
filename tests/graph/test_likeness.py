"""`like`: one dataset with the vocabularies, classes and statistics of another."""

import shutil

import numpy as np
import pytest
import soundfile
import yaml

from pipeline import MixedLoader, PrepadError, ShardLoader, build
from tests.project import BERT, as_lists, pretrained, sentences

BATCHING = {"max_frames": 4096}


def records(seed, count=30):
    return [
        {"text": f"今天天气很好 {text.upper()}", "words": text.split(), "y": f"c{row % (seed + 2)}"}
        | {"tags": [f"B-{len(word)}" for word in text.split()]}
        for row, text in enumerate(sentences(count, seed))
    ]


def fields(tokenizer):
    return {
        "text": {"type": "text", "tokenizer": tokenizer, "lowercase": True, "eos": True},
        "words": {"type": "text", "tokenizer": {"kind": "shared", "field": "text"}},
        "tags": {"type": "tags", "of": "words", "align": "all"},
        "y": {"type": "label"},
    }


def model(project, tokenizer=None):
    splits = {"train": project.write("train.jsonl", records(3, 90)), "test": project.write("test.jsonl", records(0))}
    return {"splits": splits, "fields": fields(tokenizer or {"kind": "word"}), "batching": BATCHING}


def batches(name):
    return as_lists(ShardLoader(f"results/{name}", "test"))


@pytest.mark.parametrize("kind", ["word", "char", "jieba", "bpe", "unigram", "wordpiece", "pretrained"])
def test_a_new_test_set_gets_the_batches_that_it_would_have_had_as_a_split(project, hub, kind):
    tokenizer = pretrained(hub(BERT)) if kind == "pretrained" else {"kind": kind, "special_tokens": ["<x>"]}
    first = model(project, tokenizer | {"blank": True})
    first["fields"]["text"]["eos"] = kind != "pretrained"
    bare = {name: {"type": "text"} for name in ("text", "words")} | {key: first["fields"][key] for key in ("tags", "y")}
    new = {"splits": {"test": "test.jsonl"}, "like": "first"}
    build({"datasets": {"second": new, "first": first}}, quiet=True)
    shutil.copytree("results/first", "copy")
    build({"datasets": {"third": new | {"like": "copy", "fields": bare, "lazy": "all"}}}, quiet=True)
    assert batches("first") == batches("second") == batches("third")
    loaders = {name: ShardLoader(f"results/{name}", "test") for name in ("first", "second", "third")}
    assert len({loader.manifest.fields["text"].vocabulary.blank_id for loader in loaders.values()}) == 1
    assert len(MixedLoader(loaders, temperature=2)) == 3
    project.cli("verify", "results/second")


def test_what_is_taken_is_in_the_cache_key_under_the_workflow_too(project):
    first = model(project)
    chain = {"third": {"splits": {"test": "test.jsonl"}, "like": "second"}, "first": first}
    chain["second"] = {"splits": {"test": "test.jsonl"}, "like": "first", "transform": "hook.py:same"}
    project.write("hook.py", "def same(records):\n    return records")
    project.write("config.yaml", yaml.safe_dump({"datasets": chain}))
    assert (
        "first: ready" in project.snakemake("--dry-run") and not (project.root / "results/first/manifest.json").exists()
    )
    project.snakemake()
    before = batches("third")
    assert before == batches("first") and "Nothing to be done" in project.snakemake()
    project.write("train.jsonl", records(4, 90))
    project.prepad("build", "--only", "third")
    assert before != batches("third") == batches("first")
    project.write("train.jsonl", records(3, 90))
    project.snakemake()
    assert batches("third") == before
    project.write("train.jsonl", records(3, 90)[::-1])  # The same vocabulary and classes.
    assert project.build().count("tokens") == 2  # the two splits of the first alone


def test_audio_statistics_are_those_of_the_other_dataset(project):
    for name, step in (("a", 1), ("b", 0.1)):
        soundfile.write(f"{name}.wav", np.sin(np.arange(2000) * step), 16000)
        project.write(f"{name}.jsonl", [{"audio": f"{name}.wav"}])
    first = {
        "splits": {"train": "a.jsonl"},
        "fields": {"audio": {"type": "audio", "mel_bins": 8}},
        "batching": BATCHING,
    }
    second = {"splits": {"train": "b.jsonl"}, "fields": {"audio": {"type": "audio"}}, "like": "first"}
    folders = build({"datasets": {"first": first, "second": second}}, quiet=True)
    ours, theirs = (ShardLoader(folder).manifest.fields["audio"] for folder in folders.values())
    assert ours == theirs and len(ours.mean) == 8
    second["fields"]["audio"]["sample_rate"] = 8000
    with pytest.raises(PrepadError, match="sample_rate is 8000"):
        build({"datasets": {"first": first, "second": second}}, quiet=True)


def test_a_field_of_another_name_or_with_its_own_classes_is_fitted_afresh(project):
    own = {
        "text": {"type": "text"},
        "y": {"type": "label", "classes": ["c1", "c0"]},
        "z": {"type": "label", "column": "y"},
    }
    second = {"splits": {"train": "test.jsonl"}, "like": "first", "fields": own}
    folder = build({"datasets": {"first": model(project), "second": second}}, quiet=True)["second"]
    assert ShardLoader(folder).manifest.classes == {"text": [], "y": ["c1", "c0"], "z": ["c0", "c1"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"like": "frist"}, "give a dataset of this config, or a built folder"),
        ({"like": "second"}, "second is like second"),
        ({"fields": {"txt": {"type": "text", "column": "text"}}}, "matched by name"),
        ({"fields": {"text": {"type": "text", "tokenizer": {"kind": "char"}}}}, "not the tokenizer that first has"),
        ({"splits": {"test": "more.jsonl"}}, "more.jsonl, line 6: y has the class 'c5'"),
    ],
)
def test_mistakes_are_explained(project, change, message):
    project.write("more.jsonl", [record | {"words": ["w1"], "tags": ["B-2"]} for record in records(9)])
    second = {"splits": {"test": "test.jsonl"}, "like": "first"} | change
    with pytest.raises(PrepadError, match=message):
        build({"datasets": {"first": model(project), "second": second}}, quiet=True)


def test_a_hook_that_a_built_folder_names_is_not_run(project):
    project.write("hook.py", "def same(records):\n    return records")
    build({"datasets": {"first": model(project) | {"transform": "hook.py:same"}}}, quiet=True)
    with pytest.raises(PrepadError, match="which is not run"):
        build({"datasets": {"second": {"splits": {"test": "test.jsonl"}, "like": "results/first"}}}, quiet=True)
