"""`prepad init`, from files to a config that builds."""

import pytest
import yaml

from pipeline import PrepadError
from tests.project import SMOL, sentences


def initialised(project, *arguments):
    project.cli("init", *arguments, "--name", "data")
    project.build()
    assert project.cli("verify", "data", "--json")["ok"]
    fields = yaml.safe_load((project.root / "config.yaml").read_text())["datasets"]["data"]["fields"]
    return [each["type"] for each in fields.values()], {
        name: split["rows_kept"] for name, split in project.manifest["splits"].items()
    }


@pytest.mark.parametrize(
    ("files", "types", "rows"),
    [
        ("banking77/*.csv", ["text", "label"], {"train": 10_003, "test": 3080}),
        ("mrpc", ["text", "label"], {"test": 1725}),
        ("wnut17/*.conll", ["text", "tags"], {"train": 3394, "valid": 1009}),
        ("ud_ewt", ["text", "tags"], {"valid": 2001}),
        ("chat_llamafactory/alpaca*", ["chat"], {"train": 999}),
        ("chat_llamafactory/glaive*", ["chat"], {"train": 300}),
        ("librispeech_samples/*.jsonl", ["audio", "text"], {"train": 30}),
        ("multi30k", ["text", "text"], {"train": 29_000, "valid": 1014}),
        ("stsb", ["text", "number"], {"valid": 1500}),
        ("goemotions", ["text", "multilabel"], {"valid": 5426}),
        ("gsm8k", ["chat"], {"test": 1319}),
        ("xquad/*.en.json", ["text", "span", "string"], {"train": 1190}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_init_writes_a_config_that_builds_real_corpora(project, corpora, hub, files, types, rows):
    hub(SMOL)
    assert initialised(project, *sorted(corpora.glob(files))) == (types, rows)


def test_init_allows_for_odd_names_and_for_what_other_splits_lack(project):
    header = 'id;No: "text" #1;Label\n'
    project.write(
        "my train #1.csv", header + "".join(f"{n};{text} x y z;{'ab'[n % 2]}\n" for n, text in enumerate(sentences(20)))
    )
    project.write("dev.csv", header + "1;one two;c\n")
    project.write("test.csv", 'id;No: "text" #1\n1;one two\n')
    assert initialised(project, "my train #1.csv", "dev.csv", "test.csv") == (
        ["text", "label"],
        {"train": 20, "valid": 1, "test": 1},
    )
    assert "config.yaml exists" in project.cli("init", "dev.csv", status=1)


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "train_latest.csv", "test": "test.csv"},
        {"train": "contest_train.csv", "valid": "dev.csv"},
        {"train": "invalid-claims.csv", "valid": "ReviewsValidation.csv", "test": "newstest2014.csv"},
        {"train": "pretrain.csv", "valid": "valid/part-0.csv", "test": "pretrain_testset.csv"},
    ],
)
def test_init_finds_a_split_by_a_whole_word_of_its_name(project, splits):
    files = [project.write(name, "text\nthe ferry leaves at noon\n") for name in splits.values()]
    assert yaml.safe_load(project.cli("init", *files, "--name", "d", "-o", "-"))["datasets"]["d"]["splits"] == splits


@pytest.mark.parametrize(
    ("lines", "types"),
    [
        (["tokens,ner_tags", *["\"['Ana', 'left']\",\"['B-PER', 'O']\""] * 3], ["text", "tags"]),
        (["text,labels", *(f'a b c d,"{each}"' for each in ("x", "y", "x,y"))], ["text", "multilabel"]),
        (["text,label", *(f'a b c d,"{each}"' for each in ("x", "Sci, Tech"))], ["text", "label"]),
        (["text,label", "a b c d,0.0", "a b c e,1.0"], ["text", "label"]),
    ],
)
def test_init_sees_lists_and_classes_as_pandas_writes_them(project, lines, types):
    assert initialised(project, project.write("a.csv", lines))[0] == types


def test_init_takes_a_test_split_of_minus_ones_for_unlabelled(project):
    project.write("train.csv", "text,label\na b c d,0\na b c e,1\n")
    initialised(project, "train.csv", project.write("test.csv", "text,label\na b c,-1\n"))
    assert (project.column("label"), project.column("label", "test")) == ([0, 1], [-100])


def test_scores_with_a_stray_word_are_not_taken_for_classes(project):
    rows = [f"this is sentence number {n},{'n/a' if n == 3 else n / 4}" for n in range(12)]
    project.cli("init", project.write("train.csv", ["text,score", *rows]))
    with pytest.raises(PrepadError, match=r"train.csv, line 5: .*n/a"):
        project.build()
