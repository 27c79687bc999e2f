"""`loader.encode` gives what the build gave."""

import random
import shutil

import numpy as np
import pytest
import soundfile
import torch

from examples.byte_field import Bytes
from pipeline import PrepadError, ShardLoader
from tests.project import BERT, REPOSITORY, SMOL, pretrained, sentences

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '[assistant]' if add_generation_prompt }}"
)


def every_field_type(rng, hub):
    padding = {"pad_side": rng.choice(["left", "right"]), "max_length": rng.choice([None, 9])}
    kind = rng.choice(["word", "char", "bpe", "unigram", "wordpiece", "jieba"])
    tokenizer = {"kind": kind, "blank": rng.random() < 0.5, "special_tokens": ["<2de>"]}
    return {
        "text": {"type": "text", "tokenizer": tokenizer, "bos": True, "lowercase": True} | padding,
        "target": {"type": "text", "tokenizer": {"kind": "shared", "field": "text"}, "labels": "teacher_forcing"},
        "pair": {"type": "text", "column": ["text", "target"], "tokenizer": pretrained(hub(BERT))} | padding,
        "words": {"type": "text", "tokenizer": {"kind": "bpe", "vocab_size": 30}} | padding,
        "tags": {"type": "tags", "of": "words", "align": rng.choice(["first", "all", "words"])},
        "document": {"type": "document", "max_sentences": 2} | padding,
        "chat": {
            "type": "chat",
            "prompt": "text",
            "completion": "target",
            "tokenizer": pretrained(hub(SMOL)),
            "template": "t.jinja",
        },
        "label": {"type": "label"},
        "topics": {"type": "multilabel", "optional": True},
        "score": {"type": "number", "optional": True},
        "id": {"type": "string"},
        "array": {"type": "array", "pad_value": -1.5} | padding,
        "audio": {"type": "audio", "mel_bins": 8},
    }


def random_record(rng, project, number):
    text, target, words, *document = sentences(rng.randint(4, 6), rng.random(), longest=12)
    np.save(array := project.root / f"{number}.npy", np.random.default_rng(number).random((rng.randint(1, 12), 3)))
    soundfile.write(audio := project.root / f"{number}.wav", np.sin(np.arange(rng.randint(500, 2000))), 16000)
    tags = [rng.choice(["O", "B-X", "B-Y"]) for _ in words.split()]
    record = {"text": f"<2de> 今天天气 {text.upper()}", "target": target, "words": words.split(), "tags": tags}
    record |= {
        "document": document,
        "label": rng.choice("abc"),
        "id": f"é{number}",
        "array": str(array),
        "audio": str(audio),
    }
    return record | ({"topics": rng.sample("pqr", 2), "score": rng.random()} if number % 3 else {})


@pytest.mark.parametrize("seed", range(8))
def test_encoding_a_stored_batch_s_records_gives_that_batch(project, hub, seed):
    rng = random.Random(seed)
    records = [random_record(rng, project, number) for number in range(24)]
    project.write("t.jinja", TEMPLATE)
    settings = {"batching": {"batch_size": 8, "pad_to_multiple": rng.choice([1, 4])}, "rename": {"text_ids": "ids"}}
    project.build(project.write("a.jsonl", records), every_field_type(rng, hub), **settings)
    shutil.move(project.dataset, "copy")
    shutil.rmtree("results")
    for name in ("a.jsonl", "t.jinja", "config.yaml"):
        (project.root / name).unlink()
    loader = ShardLoader("copy", time_major=seed % 2 == 1)
    for stored in loader:
        encoded = loader.encode([records[row] for row in stored.pop("row")])
        assert encoded.pop("row").tolist() == list(range(8)) and encoded.pop("id") == stored.pop("id")
        assert (len(encoded), encoded.step_totals) == (len(stored), stored.step_totals)
        torch.testing.assert_close(dict(encoded), dict(stored), equal_nan=True)


FIELDS = {"text": {"type": "text", "max_length": 3, "overflow": "drop", "min_length": 2}, "y": {"type": "label"}}


def test_labels_may_be_absent_and_no_record_is_lost_in_silence(project):
    project.build(project.write("a.jsonl", [{"text": "a b", "y": "p"}, {"text": "a a", "y": "q"}]), FIELDS)
    loader = project.loader()
    assert "y" not in (batch := loader.encode(["b", "a new a b"])) and batch.text_ids.tolist() == [
        [5, 0, 0, 0],
        [4, 1, 4, 5],
    ]
    assert loader.encode([{"text": "a"}, {"text": "b", "y": "q"}]).y.tolist() == [-100, 1]
    assert len(loader.encode("a")) == len(loader.encode({"text": "a"})) == 1
    mistakes = {
        "record 1: y has the class 'r'": ["a", {"text": "a", "y": "r"}],
        "record 1: text has no tokens": ["a", " "],
        "record 0: column 'text' has no value": [{"y": "p"}, "a"],
        "none of the columns text, y": [{"txt": "a"}],
        "one or more dicts": [],
    }
    for message, records in mistakes.items():
        with pytest.raises(PrepadError, match=message):
            loader.encode(records)


def test_a_source_is_encoded_without_its_target_and_windows_name_their_record(project):
    source = {"type": "text", "tokenizer": {"kind": "shared", "field": "target"}, "max_length": 2, "overflow": "window"}
    fields = {"source": source, "target": {"type": "text", "labels": "teacher_forcing"}}
    project.build(project.write("a.jsonl", [{"source": "a b", "target": "b"}]), fields)
    batch = project.loader().encode(["a", "b b a"])
    assert batch.keys() == {"source_ids", "source_mask", "source_lengths", "row"} and batch.row.tolist() == [0, 1, 1]


def test_a_packed_dataset_encodes_into_padded_rows(project):
    project.build(project.write("a.txt", ["a b", "a"]), batching={"pack": {"length": 4, "mode": "concat"}})
    assert project.loader().encode(["a b", "a"]).text_ids.tolist() == [[4, 5, 3], [4, 3, 0]]


def test_code_that_a_dataset_names_is_never_run(project):
    shutil.copy(REPOSITORY / "examples" / "byte_field.py", ".")
    project.write("hook.py", "def twice(records):\n    return [{'text': each['raw'] * 2} for each in records]")
    fields = {"text": {"type": "byte_field:Bytes"}}
    project.build(project.write("a.jsonl", [{"raw": "ab"}]), fields, transform="hook.py:twice")
    for name in ("hook.py", "byte_field.py"):
        project.write(name, "raise SystemExit")
    loader, types = project.loader(), {"text": Bytes}
    with pytest.raises(PrepadError, match="types="):
        loader.encode([{"raw": "ab"}])
    with pytest.raises(PrepadError, match="hook="):
        loader.encode([{"raw": "ab"}], types=types)
    batch = loader.encode([{"raw": "ab"}], types=types, hook=lambda records: [{"text": records[0]["raw"] * 2}])
    torch.testing.assert_close(dict(batch), dict(next(iter(loader))))
