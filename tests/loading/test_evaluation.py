"""An evaluation split comes back whole, with its strings, and in the order of its files."""

import json
import random

import numpy as np
import pytest
import torch

from pipeline import PrepadError, ShardLoader
from tests.project import BERT, pretrained, sentences

ID = {"type": "string"}
TEXTS = ["a", "a b c d e f g h", "a b c"]


def ids_in_order(loader, key="id"):
    batches = list(loader)
    return loader.in_source_order([batch.row for batch in batches], [batch[key] for batch in batches])


def two_splits(project, field, **settings):
    splits = {name: project.write(f"{name}.txt", TEXTS) for name in ("train", "test")}
    project.build(splits=splits, fields={"text": {"type": "text"} | field}, **settings)
    return [list(map(len, project.column("text_ids", split))) for split in splits]


@pytest.mark.parametrize(
    ("field", "batching", "train", "test"),
    [
        ({"max_length": 4, "overflow": "drop"}, {"max_frames": 6}, [1, 3], [1, 8, 3]),
        ({"min_length": 2}, {"max_frames": 16}, [8, 3], [1, 8, 3]),
        ({}, {"max_frames": 6, "oversize": "drop"}, [1, 3], [1, 8, 3]),
        ({"max_length": 4, "overflow": "drop", "pad_to": 6}, {"max_frames": 6}, [1, 3], [1, 6, 3]),
        ({"max_length": 4, "overflow": "drop"}, {"max_frames": 8, "max_shapes": 1}, [1, 3], [1, 4, 3]),
    ],
)
def test_filters_act_on_train_alone_unless_a_setting_extends_them(project, field, batching, train, test):
    assert two_splits(project, field, batching=batching) == [train, test]
    assert project.manifest["splits"]["test"]["rows_truncated"] == (8 not in test)
    project.cli("verify", project.dataset)
    assert two_splits(project, field, batching=batching, filter_splits=["test"]) == [train, train]


def test_a_long_row_is_cut_only_to_what_the_model_takes(project, hub):
    project.write("test.txt", ["a " * 200, "a " * 600])
    text = {"type": "text", "tokenizer": pretrained(hub(BERT)), "max_length": 64, "overflow": "drop"}
    project.build(splits={"test": "test.txt"}, fields={"text": text})
    assert list(map(len, project.column("text_ids", "test"))) == [202, 512]
    assert ShardLoader(project.dataset).state_dict()["shuffle"] is False


def test_a_holdout_is_filtered_and_a_hook_is_told_its_split(project):
    project.write("hook.py", "def tag(records, split):\n    return [each | {'id': split} for each in records]")
    splits = {name: project.write(f"{name}.txt", sentences(100)) for name in ("train", "test")}
    fields = {"text": {"type": "text", "min_length": 10}, "id": ID}
    project.build(splits=splits, fields=fields, holdout={"valid": 0.3}, transform="hook.py:tag")
    found = {split: set(ids_in_order(project.loader(split))) for split in ("train", "valid", "test")}
    assert found == {"train": {"train", None}, "valid": {"train", None}, "test": {"test"}}


@pytest.mark.parametrize("lazy", ["none", "process", "all"])
@pytest.mark.parametrize("cache", ["none", "loaded", "processed"])
@pytest.mark.parametrize("shard_format", ["arrow", "pt"])
def test_strings_travel_with_their_examples(project, lazy, cache, shard_format):
    names = [f" é{row}\0\n😀" * (row % 4) for row in range(60)]
    project.write("a.jsonl", [{"text": text, "id": name} for text, name in zip(sentences(60), names, strict=True)])
    for batching in ({"max_frames": 128, "max_shapes": 2}, {"pack": {"length": 32}, "batch_size": 2}):
        settings = {"lazy": lazy, "cache": cache, "shards": {"format": shard_format}, "batching": batching}
        project.build("a.jsonl", {"text": {"type": "text"}, "id": ID}, rename={"id": "name"}, **settings)
        for options in ({}, {"regroup": True}, {"preload": True}):
            for batch in project.loader(**options):
                rows = batch.row[batch.row >= 0] if "pack" in batching else batch.row
                assert batch.to(torch.float16).name == [names[row] if row >= 0 else "" for row in rows]
            assert ids_in_order(project.loader(**options), "name") == names


def test_any_value_becomes_a_string_and_is_shown(project):
    values = [17, 2.5, True, ["é", "b"], {"a": 1}, None, "007"]
    project.write("a.jsonl", [{"text": "a", "id": value} for value in values])
    project.build("a.jsonl", {"text": {"type": "text"}, "id": ID | {"optional": True}})
    assert ids_in_order(project.loader()) == ["17", "2.5", "true", '["é", "b"]', '{"a": 1}', "", "007"]
    assert "id: 007" in project.cli("show", project.dataset, "--row", 6)
    assert "[B] strings" in project.cli("info", project.dataset) and "id=[7]" in repr(next(iter(project.loader())))
    project.cli("verify", project.dataset)


def messy_records(rng, count):
    """With the entry that each must have in source order. There is every way to be left out."""
    records, expected = [], []
    for number in range(count):
        record = {"text": "a " * rng.randint(2, 9), "id": str(number), "y": "x"}
        fault = rng.choice(
            [{"text": "a"}, {"text": ""}, {"text": "a " * 40}, {"id": "drop"}, {"y": None}, 5, *[{}] * 6]
        )
        records.append(record | fault if isinstance(fault, dict) else fault)
        expected.append(None if fault else str(number))
    return records, expected


@pytest.mark.parametrize("seed", range(6))
def test_every_record_has_its_place_whatever_left_others_out(project, seed):
    rng = random.Random(seed)
    (first, a), (second, b) = messy_records(rng, 40), messy_records(rng, 40)
    project.write("hook.py", "def keep(records):\n    return [each for each in records if each['id'] != 'drop']")
    files = [project.write("z.json", json.dumps(first)), project.write("a.jsonl", list(map(json.dumps, second)))]
    fields = {"text": {"type": "text", "min_length": 2}, "id": ID, "y": {"type": "label"}}
    batching = {"max_frames": 32, "oversize": "drop", "max_shapes": 2}
    project.build(files, fields, transform="hook.py:keep", on_bad_row="skip", batching=batching)
    ranks = [project.loader(rank=rank, world_size=3, regroup=True) for rank in range(3)]
    batches = [batch for loader in ranks for batch in loader]
    batches += batches[:2]  # as a gather that pads its last step gives them
    rows, outputs = torch.cat([batch.row for batch in batches]), [each for batch in batches for each in batch.id]
    assert ranks[0].in_source_order(rows, outputs) == a + b
    with pytest.raises(PrepadError, match="gathered from all ranks"):
        ids_in_order(ranks[0])


def test_records_that_name_files_keep_their_places_too(project):
    np.save("x.npy", np.ones((3, 2)))
    records = [{"id": str(row)} | ({"x": "x.npy"} if row % 7 > 1 else {}) for row in range(45)]
    project.build(project.write("a.json", json.dumps(records)), {"x": {"type": "array"}, "id": ID}, on_bad_row="skip")
    assert ids_in_order(project.loader()) == [each["id"] if "x" in each else None for each in records]


def test_a_record_s_windows_come_as_a_list(project):
    project.build(project.write("a.txt", TEXTS), {"text": {"type": "text", "max_length": 3, "overflow": "window"}})
    loader = project.loader()
    (batch,) = loader
    assert loader.in_source_order(batch.row, batch.text_lengths) == [[1], [3, 3, 2], [3]]
    with pytest.raises(PrepadError, match="2 outputs for 5 rows"):
        loader.in_source_order(batch.row, [1, 2])


def test_the_build_reports_examples_that_train_has_too_as_verify_does(project):
    texts = sentences(400, longest=6)
    splits = {"train": project.write("train.txt", texts[:300]), "test": project.write("test.txt", texts[300:])}
    project.build(splits=splits)
    known = set(map(tuple, project.column("text_ids")))
    shared = [line for line, ids in enumerate(project.column("text_ids", "test"), 1) if tuple(ids) in known]
    note = f"test: {len(shared)} examples are in train too, token for token; the first: test.txt:{shared[0]}."
    assert note in project.summary and note in project.cli("verify", project.dataset)


def sides(project):
    return [set(ids_in_order(project.loader(split))) for split in ("train", "valid")]


@pytest.mark.parametrize(
    "fields",
    [
        {"source": {"type": "text"}, "target": {"type": "text"}},
        {
            "en": {"type": "text", "column": "source"},
            "de": {"type": "text", "column": "target", "labels": "teacher_forcing"},
        },
    ],
)
def test_the_inputs_decide_the_side_of_a_holdout(project, fields):
    project.write("a.jsonl", [{"source": f"s {row // 2}", "target": f"t {row}"} for row in range(200)])
    project.build("a.jsonl", fields | {"id": ID | {"column": "source"}}, holdout={"valid": 0.2})
    train, valid = sides(project)
    assert len(valid) > 10 and not train & valid


def test_holdout_by_keeps_a_speaker_on_one_side(project):
    records = [{"text": f"t {row}", "speaker": row % 20 if row % 3 else str(row % 20)} for row in range(200)]
    splits = {"train": project.write("a.jsonl", records), "test": project.write("b.jsonl", [{"text": "t"}])}
    fields = {"text": {"type": "text"}, "id": ID | {"column": "speaker", "optional": True}}
    project.build(splits=splits, fields=fields, holdout={"valid": 0.3}, holdout_by="speaker")
    train, valid = sides(project)
    assert len(train) + len(valid) == 20
    with pytest.raises(PrepadError, match="no column 'speakr'"):
        project.build(splits=splits, fields=fields, holdout={"valid": 0.3}, holdout_by="speakr")


def test_a_missing_number_or_set_of_labels_is_no_zero(project):
    records = [{"text": "a", "x": 0, "v": [0, 1], "n": 0, "m": []}, {"text": "a"}, {"text": "a b", "m": ["p", "q"]}]
    optional = {"type": "number", "optional": True}
    fields = {"x": optional, "v": optional, "n": optional | {"dtype": "int64"}, "m": optional | {"type": "multilabel"}}
    project.build(project.write("a.jsonl", records), fields | {"text": {"type": "text"}})
    nan = float("nan")
    expected = {
        "x": [0, nan, nan],
        "v": [[0, 1], [nan] * 2, [nan] * 2],
        "n": [0, -100, -100],
        "m": [[0, 0], [nan] * 2, [1, 1]],
    }
    np.testing.assert_equal({key: project.column(key) for key in fields}, expected)
    assert "x: None" in (shown := project.cli("show", project.dataset, "--row", 1)) and "m: None" in shown
    project.cli("verify", project.dataset)
