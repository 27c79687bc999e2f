"""Files and folders that could lose, repeat, mispair or misread rows."""

import bz2
import gzip
import json
import lzma
import os
import random
import shutil

import numpy as np
import pandas as pd
import pytest

from pipeline import PrepadError
from tests.project import BERT, pretrained, sentences
from tests.sources.test_files import CHARACTERS, LABELLED, WRITERS, lines, read

TAGGED = {"words": {"type": "text"}, "tags": {"type": "tags", "of": "words"}}


def test_aligned_globs_are_paired_by_name_or_refused(project):
    for name in ("train", "train.extra"):
        project.write(f"{name}.en", f"{name} en")
        project.write(f"{name}.fr", f"{name} fr")
    fields = {"source": {"type": "text"}, "target": {"type": "text"}}
    project.build({"source": "*.en", "target": "*.fr"}, fields)
    assert [text.replace("en", "fr") for text in project.texts("source")] == project.texts("target")
    os.rename("train.extra.fr", "other.fr")
    with pytest.raises(PrepadError, match="names do not match"):
        project.build({"source": "*.en", "target": "*.fr"}, fields)


@pytest.mark.parametrize(("ending", "pack"), [("bz2", bz2.compress), ("xz", lzma.compress), ("gz", gzip.compress)])
def test_every_stream_of_an_archive_is_read_and_a_damaged_one_refused(project, ending, pack):
    first, second = pack(b"a\n"), pack(b"b\n")
    assert read(project, f"a.txt.{ending}", first + bytes(8 * (ending == "xz")) + second) == ["a", "b"]
    for damaged in (b"?" + second[1:], second[:-5]):
        with pytest.raises(PrepadError, match="cut off or damaged"):
            read(project, f"a.txt.{ending}", first + damaged)


def test_a_zstd_file_with_a_long_window_is_refused_for_that(project):
    frame = b"\x28\xb5\x2f\xfd\x00\xa8" + b"\x11\x00\x00" + b"a\n"  # a window of 2 GB, and one raw block
    with pytest.raises(PrepadError, match="zstd --long"):
        read(project, "a.txt.zst", frame)


def test_each_real_file_is_read_once_and_none_that_prepad_wrote(project):
    for name in ("c/v2/a.json", "other/deep/x", "other/a.json", "a.json"):
        project.write(name, [{"text": name}])
    os.symlink("v2", "c/latest")
    os.symlink("..", "c/v2/loop")
    os.symlink("other/deep", "link")
    for pattern, expected in (("c", "c/v2/a.json"), ("c/*/a.json", "c/v2/a.json"), ("link/../a.json", "other/a.json")):
        project.build(pattern)
        assert project.texts() == [expected]
    os.unlink("c/v2/loop")
    project.build("**/*.json")
    assert project.texts() == ["a.json", "c/v2/a.json", "other/a.json"]


def test_a_folder_that_takes_in_the_test_file_is_refused(project):
    project.write("y/a.txt", "a")
    with pytest.raises(PrepadError, match=r"y/test\.txt is the data of test, but train matches it too"):
        project.build(splits={"train": "y", "test": project.write("y/test.txt", "b")})


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("text,label\ra,x\rc,y\n", {}),
        ("\ufefftext,label\r\na,x\r\n\ufefftext,label\r\nc,y\r\n", {}),
        ("sep=;\ntext;label\na;x\nsep=;\ntext;label\nc;y\n", {}),
        ("text,label,,\na,x,,\nc,y,spilt,over\n", {}),
        ("'text';'label'\n'a';'x'\n'c';y\n", {"quote": "'"}),
    ],
)
def test_odd_tables_read_as_the_clean_one(project, content, settings):
    assert read(project, "a.csv", content, LABELLED, read=settings) == ["a", "c"]
    assert project.manifest["fields"]["label"]["classes"] == ["x", "y"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "'text';'n'\n'a;b';1\n", "read.quote"),
        ("a.csv", "text;n\n'a;b';1\nc;2\n", "read.quote"),
        ("a.jsonl", '{"text":"a"}{"text":"b"}\n\n{"text":"c"}\n', "line 1: not valid JSON"),
        ("a.json", '[["a", 1]]', "read.columns"),
    ],
)
def test_a_refusal_names_the_cause(project, name, content, message):
    with pytest.raises(PrepadError, match=message):
        read(project, name, content)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("fog O\r# O\r\r#tag B-X\n", None),
        ("# id 5f\tdomain=en\nfog _ _ O\n# _ _ O\n\n# id 77\tdomain=en\n#tag _ _ B-X\n", None),
        (
            "#\ta paper\t[2020]\n1\tfog\tO\tO\n2\t#\tO\tO\n\n#\tother\t[]\n1\t#tag\tB-X\tO\n",
            ["n", "words", "tags", "in"],
        ),
        (
            "#begin document (a)\nd fog O *\nd # O *\n\nd #tag B-X * (V*) *\n\n#end document\n",
            ["d", "words", "tags", "..."],
        ),
    ],
)
def test_conll_comments_are_passed_over_and_hashes_stay_words(project, content, columns):
    project.build(project.write("a.conll", content), TAGGED, read={"columns": columns})
    assert project.texts("words") == ["fog #", "#tag"] and project.column("tags", mask="words_mask") == [[1, 1], [0]]


def test_a_number_never_depends_on_other_rows(project):
    fields = CHARACTERS | {"n": {"type": "number"}}
    for other in ("2,5", "1,234.5"):
        files = [project.write(f"{name}.csv", f"text;n\na;{value}\n") for name, value in (("a", "1,250"), ("b", other))]
        with pytest.raises(PrepadError, match=r"a\.csv, line 2: .*the comma is ambiguous"):
            project.build(files, fields)
    with pytest.raises(PrepadError, match="the point is ambiguous"):
        project.build([project.write("a.csv", "text;n\na;1.250\n"), project.write("b.csv", "text;n\na;2,5\n")], fields)


@pytest.mark.parametrize("odd", [0, 7, 8])
def test_an_array_of_another_width_is_skipped_wherever_it_stands(project, odd):
    for row in range(9):
        np.save(f"{row}.npy", np.ones((3, 5 if row == odd else 4)))
    project.build(
        project.write("a.jsonl", [{"x": f"{row}.npy"} for row in range(9)]), {"x": {"type": "array"}}, on_bad_row="skip"
    )
    assert [line for line, _ in project.rejects()] == [odd + 1]


def test_text_in_brackets_is_words_and_integer_classes_keep_their_values(project):
    project.build(project.write("a.jsonl", [{"words": "[ 12 ]", "tags": [0, 5, 1]}]), TAGGED)
    assert project.texts("words") == ["[ 12 ]"] and project.column("tags", mask="words_mask") == [[0, 5, 1]]
    with pytest.raises(PrepadError, match="type: number"):
        read(project, "a.jsonl", [{"text": "a", "y": [1, 0, 1]}], CHARACTERS | {"y": {"type": "multilabel"}})


def test_pieces_of_a_word_get_the_tags_of_its_scheme(project, hub):
    words = {"type": "text", "tokenizer": pretrained(hub(BERT))}
    project.write("a.conll", "Wolvercote S-X\nin S-X\nWolvercote B-X\nWolvercote E-X\n")
    project.build("a.conll", {"words": words, "tags": TAGGED["tags"] | {"align": "all"}})
    classes, (tags,) = project.manifest["fields"]["tags"]["classes"], project.column("tags", mask="words_mask")
    inside = "I" * (len(project.tokenizer("words").encode("Wolvercote").ids) - 4)
    assert (
        inside and "".join(classes[tag][0] for tag in tags[1:-1]) == f"B{inside}E" + "S" + f"B{inside}I" + f"I{inside}E"
    )


FRAME = pd.DataFrame({"text": ["a", "b", "c"], "label": ["x", "y", "x"]})


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (FRAME.to_json(orient="index"), {"records": "*"}),
        (FRAME.to_json(), {"by_column": True}),
        (json.dumps(FRAME.to_dict("list")), {"by_column": True}),
        (FRAME.to_json(orient="values"), {"columns": ["text", "label"]}),
        (FRAME.to_json(orient="split"), {"records": "data", "columns": ["text", "label"]}),
        ('["a", "x"]\n["b", "y"]\n["c", "x"]\n', {"columns": ["text", "label"]}),
        ("__label__x a\nb __label__y\n__label__x c\n", {"format": "fasttext"}),
        ("x a\ny b\nx c\n", {"format": "text", "pattern": r"(?P<label>\S+) (?P<text>.*)"}),
    ],
)
def test_each_layout_gives_the_same_rows(project, content, settings):
    assert read(project, "a.json", content, LABELLED, read=settings) == ["a", "b", "c"]
    assert project.column("label") == [0, 1, 0]


def test_splits_may_share_a_file(project):
    document = project.write("a.json", json.dumps({"test": [{"text": "b"}], "train": [{"text": "a b"}]}))
    table = project.write("a.csv", "text,part\nb,test\na b,train\n")
    for name, settings in ((document, {"records": "{split}"}), (table, {"split_column": "part"})):
        project.build(splits={"train": name, "test": name}, read=settings)
        assert (project.texts(), project.texts(split="test")) == (["a b"], ["b"])
    with pytest.raises(PrepadError, match="line 2: its part is 'test', which is not under `splits`"):
        project.build(table, read={"split_column": "part"})


def test_a_row_s_folder_is_a_column_and_part_of_the_key(project):
    project.write("c/good/1.txt", "a\nb")
    project.write("c/poor/2.txt", "c")
    fields = CHARACTERS | {"label": {"type": "label", "column": "_folder"}}
    project.build("c", fields, read={"unit": "file"})
    assert project.manifest["fields"]["label"]["classes"] == ["good", "poor"]
    os.rename("c/good", "c/fine")
    project.build()
    assert project.manifest["fields"]["label"]["classes"] == ["fine", "poor"]


def test_a_hook_may_make_several_records_of_one(project):
    project.write(
        "hook.py",
        "def words(records):\n    return [r | {'text': w} for r in records for w in r['text'].split(',') if w != 'x']",
    )
    assert read(project, "a.txt", "a,,b\nx\nc,d\n", transform="hook.py:words") == list("abcd")
    assert lines(project) == [1, 1, 3, 3] and [line for line, _ in project.rejects()] == [1, 2]
    assert project.loader().in_source_order(range(4), "abcd") == ["a", None, "b", None, "c", "d"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*WRITERS, "txt", "conll"])
def test_other_blocks_and_parts_change_no_row(project, monkeypatch, kind, seed):
    rng = random.Random(seed)
    rows = [
        (text + rng.choice(["", ' "q"', " é"]), rng.choice(["1", "2,5", "3", "x", "4"]))
        for text in sentences(120, seed)
    ]
    fields, end = CHARACTERS | {"label": {"type": "number"}}, rng.choice([b"\n", b"\r\n", b"\r"])
    if kind == "txt":
        content, fields = "\n".join(text for text, _ in rows).encode(), CHARACTERS
    elif kind == "conll":
        words = ("# id 1\n" + "".join(f"{word}\tO\n" for word in text.split()) + "x\n" * (n == "x") for text, n in rows)
        content, fields = "\n".join(words).encode(), {"text": CHARACTERS["text"] | {"column": "words"}}
    else:
        content = WRITERS[kind](rows)
    project.write(f"a.{kind}", content if kind == "parquet" else content.replace(b"\r\n", b"\n").replace(b"\n", end))
    project.write("hook.py", "def same(records):\n    return records")
    results = []
    for size in (1 << 22, rng.randint(16, 64), rng.randint(100, 900)):
        for module in ("formats.streams", "formats.json_document", "formats.columnar", "reading"):
            monkeypatch.setattr(f"pipeline.sources.{module}.BLOCK_BYTES", size)
        monkeypatch.setattr("pipeline.sources.partition.CUT_FROM", size)
        monkeypatch.setattr("pipeline.sources.partition.RANGE_BYTES", 40 * size)
        shutil.rmtree("results", ignore_errors=True)
        project.build(f"a.{kind}", fields, on_bad_row="skip", transform="hook.py:same" if seed == 2 else None)
        results.append(
            (project.texts(), lines(project), project.rejects(), "label" in fields and project.column("label"))
        )
    assert results[0] == results[1] == results[2] and len(results[0][0]) > 60
