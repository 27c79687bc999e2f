"""`prepad verify` tokenizes source rows again, and so finds an engine's mistake that the check has missed."""

import pytest

from pipeline.tokenization.engines import WordTable
from tests.project import sentences

SETTINGS = {
    "padded": {"fields": {"text": {"type": "text", "eos": True, "pad_side": "left"}}, "holdout": {"valid": 0.2}},
    "windows": {"fields": {"text": {"type": "text", "max_length": 5, "overflow": "window"}}, "lazy": "process"},
    "documents": {"fields": {"text": {"type": "document"}}, "batching": {"max_frames": 256, "max_shapes": 2}},
    "concatenated": {"batching": {"pack": {"length": 16, "mode": "concat"}, "max_frames": 64}},
    "best fit": {"batching": {"pack": {"length": 16}}, "shards": {"format": "pt"}},
    "oversize": {"batching": {"max_frames": 20, "oversize": "drop"}, "cache": "none"},
}


def with_a_wrong_id(monkeypatch):
    encode = WordTable.encode

    def wrong(self, texts):
        ids, declined = encode(self, texts)
        for row, text in enumerate(texts.to_pylist()):
            if text == "w1 odd w2":
                ids.values[ids.offsets[row]] += 1
        return ids, declined

    monkeypatch.setattr(WordTable, "encode", wrong)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_sound_dataset_passes_and_one_wrong_id_is_found_with_its_line(project, monkeypatch, name):
    project.build(project.write("train.txt", sentences(200)), **SETTINGS[name])
    assert "have the reference's ids" in project.cli("verify", "data")
    with_a_wrong_id(monkeypatch)
    project.build(project.write("train.txt", [*sentences(100), "w1 odd w2", *sentences(9)]), **SETTINGS[name])
    assert "lack the reference's ids; the first: train.txt:101" in project.cli("verify", "data", status=1)


def test_a_sample_is_spread_over_a_file_that_was_cut_into_parts_and_all_rows_means_all(project, monkeypatch):
    monkeypatch.setattr("pipeline.inspection.retokenizing._SAMPLED_BYTES", 5000)
    monkeypatch.setattr("pipeline.sources.partition.CUT_FROM", 1000)
    with_a_wrong_id(monkeypatch)
    assert project.build(project.write("train.txt", [*sentences(1500), "w0", "w1 odd w2"])).count("tokens") == 2
    assert 50 < int(project.cli("verify", "data").split("train: ")[1].split()[0]) < 200
    assert "1 of 1,502 examples lack" in project.cli("verify", "data", "--all-rows", status=1)


def test_it_says_when_it_could_not_compare_and_runs_a_hook_only_on_request(project):
    project.write(
        "hook.py", "def f(rows):\n    open('ran', 'w')\n    return [{'text': r['text'].upper()} for r in rows]"
    )
    project.build(project.write("train.txt", ["a b"]), transform="hook.py:f")
    (project.root / "ran").unlink()
    assert "only --all-rows does" in project.cli("verify", "data") and not (project.root / "ran").exists()
    assert "1 examples were tokenized again" in project.cli("verify", "data", "--all-rows")
    project.write("train.txt", ["c"])
    assert "train.txt is not at hand as it was" in project.cli("verify", "data", "--all-rows")
