"""Text options, labels, numbers and documents."""

import pytest
import torch

from pipeline import PrepadError
from tests.project import BERT, T5, as_lists, pretrained, sentences

TEXT = {"type": "text"}


def with_values(project, field, values, name="train.jsonl", **settings):
    project.write(name, [{"text": "a", "y": value} for value in values])
    project.build(name, {"text": TEXT, "y": field}, **settings)
    return project.column("y")


def test_numbers_and_their_spellings_are_one_class_and_sort_by_value(project):
    assert with_values(project, {"type": "label"}, [1, "1", 10, 9, 1.0, " 9 "]) == [0, 0, 2, 1, 0, 1]
    assert project.manifest["fields"]["y"]["classes"] == ["1", "9", "10"]


def test_listed_classes_keep_their_order_and_no_other_is_allowed(project):
    assert with_values(project, {"type": "label", "classes": ["yes", "no"]}, ["no", "yes"]) == [1, 0]
    with pytest.raises(PrepadError, match=r"line 2: y has the class 'ye'.*\nDid you mean 'yes'"):
        with_values(project, {"type": "label", "classes": ["yes", "no"]}, ["no", "ye"])


def test_a_class_that_train_lacks_is_named_or_skipped(project):
    splits = {
        "train": project.write("a.csv", "text,y\na,p\nb,q\n"),
        "test": project.write("b.csv", "text,y\na,q\nb,odd\nc,p\n"),
    }
    fields = {"text": TEXT, "y": {"type": "label"}}
    with pytest.raises(PrepadError, match=r"b\.csv, line 3: y has the class 'odd', which train lacks"):
        project.build(splits=splits, fields=fields)
    project.build(splits=splits, fields=fields, on_bad_row="skip")
    assert (project.column("y", "test"), project.column("row", "test")) == ([1, 0], [0, 2])
    assert project.cli("verify", "data", "--json")["ok"]


def test_an_optional_field_is_absent_from_a_split_that_lacks_it(project):
    splits = {"train": project.write("a.csv", "text,y\na,p\nb,\n"), "test": project.write("b.csv", "text\na\n")}
    project.build(splits=splits, fields={"text": TEXT, "y": {"type": "label", "optional": True}})
    assert project.column("y") == [0, -100]
    assert "y" not in next(iter(project.loader("test")))


def test_multilabel_takes_lists_and_delimited_cells(project):
    hot = with_values(project, {"type": "multilabel"}, [[4, 27], "27, 5", "", 4, "['5']"])
    assert hot == [[1, 0, 1], [0, 1, 1], [0, 0, 0], [1, 0, 0], [0, 1, 0]]
    assert next(iter(project.loader())).y.dtype == torch.float32


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([1, "2.5", " -1e2 ", 0.25], {}, [1, 2.5, -100, 0.25]),
        (["4,75", "2,5", "3"], {}, [4.75, 2.5, 3]),
        (["1,234.5", "1,000"], {"decimal": "."}, [1234.5, 1000]),
        (["1,250"], {"decimal": ","}, [1.25]),
        ([[1, 2], "[3, 4.5]"], {}, [[1, 2], [3, 4.5]]),
        ([2**53 + 1, "-100"], {"dtype": "int64"}, [2**53 + 1, -100]),
    ],
)
def test_numbers(project, values, options, expected):
    assert with_values(project, {"type": "number"} | options, values) == expected


@pytest.mark.parametrize(
    ("kind", "bad", "message"),
    [
        ("number", "1,250", "ambiguous"),
        ("number", "high", "not a float32 number"),
        ("number", 1e39, "not a float32 number"),
        ("number", [1, 2], "has the shape"),
        ("number", float("nan"), "has no value"),
        ("label", "", "has no value"),
        ("label", ["a"], "should hold text"),
        ("multilabel", {"a": 1}, "should hold text"),
        ("document", [{"a": 1}], "should hold text"),
    ],
)
def test_a_bad_value_is_an_error_or_is_skipped(project, kind, bad, message):
    with pytest.raises(PrepadError, match=f"line 2: .*{message}"):
        with_values(project, {"type": kind}, [1, bad, 2])
    project.build("train.jsonl", {"text": TEXT, "y": {"type": kind}}, on_bad_row="skip")
    assert [line for line, _ in project.rejects()] == [2] and project.column("row") == [0, 1]


@pytest.mark.parametrize(
    ("options", "texts", "left_out"),
    [
        ({}, ["a b <eos>", "a <eos>"], 0),
        ({"overflow": "drop"}, ["a <eos>"], 1),
        ({"overflow": "window"}, ["a b <eos>", "c d <eos>", "e <eos>", "a <eos>"], 0),
        ({"min_length": 3}, ["a b <eos>"], 1),
    ],
)
def test_length_settings_keep_the_closing_token_and_count_every_row(project, options, texts, left_out):
    project.write("a.csv", "text,y\na b c d e,1\na,2\n ,3\n")
    project.build("a.csv", {"text": TEXT | {"eos": True, "max_length": 3} | options, "y": {"type": "number"}})
    assert project.texts() == texts
    assert project.column("y") == [2 if text == "a <eos>" else 1 for text in texts]
    split = project.manifest["splits"]["train"]
    assert (split["rows_read"], split["rows_kept"], split["rows_left_out"]) == (3, 2 - left_out, 1 + left_out)
    assert split["rows_truncated"] == ("overflow" not in options) and len(project.rejects()) == 1 + left_out


def test_overflow_error_and_oversize_name_the_line(project):
    project.write("train.txt", ["a", "a b c"])
    with pytest.raises(PrepadError, match="line 2: text has length 3, over max_length 2"):
        project.build(fields={"text": TEXT | {"max_length": 2, "overflow": "error"}})
    with pytest.raises(PrepadError, match=r"train\.txt, line 2: .*over max_frames"):
        project.build(batching={"max_frames": 2})
    project.build(batching={"max_frames": 2, "oversize": "drop"})
    assert project.texts() == ["a"] and [line for line, _ in project.rejects()] == [2]


def test_padding_settings(project):
    project.build(
        project.write("a.txt", ["a a b", "a"]), {"text": TEXT | {"pad_to": 4, "pad_side": "left", "pad_value": -1}}
    )
    (batch,) = project.loader()
    assert sorted(batch.text_ids.tolist()) == [[-1, -1, -1, 4], [-1, 4, 4, 5]]
    assert torch.equal(batch.text_mask, batch.text_ids >= 0)


def test_a_pair_in_windows_repeats_its_first_text(project):
    project.write("a.jsonl", [{"q": "q", "c": "a b c d e"}])
    project.build("a.jsonl", {"text": TEXT | {"column": ["q", "c"], "max_length": 4, "overflow": "window"}})
    assert project.texts() == ["q a b c", "q d e"]
    assert project.column("text_type_ids", mask="text_mask") == [[0, 1, 1, 1], [0, 1, 1]]


def test_lowercase_and_normalize(project):
    project.build(
        project.write("a.txt", ["ÉCOLE ﬁn", "e\u0301cole FIN"]),
        {"text": TEXT | {"lowercase": True, "normalize": "NFKC"}},
    )
    assert project.texts() == ["école fin"] * 2


@pytest.mark.parametrize("side", ["right", "left"])
def test_teacher_forcing_shifts_the_target(project, hub, side):
    project.write("train.txt", sentences(20, longest=5))
    for options, start in (({"bos": True, "eos": True}, []), ({"tokenizer": pretrained(hub(T5))}, [0])):
        project.build(fields={"text": TEXT | options | {"labels": "teacher_forcing", "pad_side": side}})
        targets = [start + ids for ids in project.column("text_ids")]
        assert project.column("decoder_input_ids", mask="decoder_mask") == [ids[:-1] for ids in targets]
        assert project.column("labels", mask="decoder_mask") == [ids[1:] for ids in targets]
        for batch in project.loader():
            assert batch.step_totals.tokens == (batch.labels != -100).sum() == batch.decoder_mask.sum()


def test_a_holdout_goes_by_content_and_is_not_fitted_on(project):
    texts = [f"only{number}" for number in range(1000)]

    def held_out(rows, **settings):
        project.build(project.write("train.txt", rows), holdout={"valid": 0.1, "test": 0.2}, **settings)
        return {rows[line - 1] for _, line in project.loader("valid").origins(project.column("row", "valid"))}

    first = held_out(texts)
    sizes = {name: split["rows_read"] for name, split in project.manifest["splits"].items()}
    assert sum(sizes.values()) == 1000 and 70 < sizes["valid"] < 130 and 160 < sizes["test"] < 240
    assert set(project.texts(split="valid")) == {"<unk>"} and not first & set(project.texts())
    assert held_out(texts[::-1] * 2) == first != held_out(texts, holdout_seed=1)


def test_documents_are_padded_twice_and_budgeted_whole(project, hub):
    documents = [sentences(1 + number % 7, number, 6) for number in range(60)]
    field = {"type": "document", "tokenizer": pretrained(hub(BERT)), "max_length": 12, "max_sentences": 5}
    project.build(
        project.write("a.jsonl", [{"d": each} for each in documents]), {"d": field}, batching={"max_frames": 200}
    )
    reference = project.tokenizer("d")
    reference.enable_truncation(12)
    for batch in project.loader(regroup=True):
        assert batch.d_ids.numel() <= 200 and torch.equal(batch.d_mask.sum(2), batch.d_lengths)
        for row, ids, mask, count in zip(batch.row, batch.d_ids, batch.d_mask, batch.d_counts, strict=True):
            assert [ids[n][mask[n]].tolist() for n in range(count)] == [
                reference.encode(text).ids for text in documents[row][:5]
            ]
            assert not mask[count:].any()
    assert project.cli("verify", "data", "--json")["ok"]


def test_a_string_is_split_into_sentences_and_windows_lose_nothing(project):
    project.write("a.jsonl", [{"d": 'One 2.5 x. "Two!" Three\n四。五'}])
    project.build("a.jsonl", {"d": {"type": "document", "max_length": 2, "max_sentences": 4, "overflow": "window"}})
    assert project.texts("d") == ['One 2.5 x. "Two!" Three', "四。 五"]
    assert [[n for n in row if n] for row in project.column("d_lengths")] == [[2, 1, 1, 1], [1, 1]]


def test_max_shapes_fills_last_batches_with_rows_that_carry_no_loss(project):
    project.write("a.jsonl", [{"text": text, "y": 1} for text in sentences(203)])
    project.build(
        "a.jsonl",
        {"text": TEXT | {"labels": "causal"}, "y": {"type": "label"}},
        batching={"max_frames": 256, "max_shapes": 3},
    )
    batches = list(project.loader(regroup=True))
    assert len({batch.text_ids.shape for batch in batches}) == 3 and sum(map(len, batches)) == 203
    fillers = [(batch, batch.row == -1) for batch in batches if (batch.row == -1).any()]
    assert fillers and all(
        (b.y[f] == -100).all() and (b.labels[f] == -100).all() and not b.text_mask[f].any() for b, f in fillers
    )
    compiled = []
    step = torch.compile(lambda ids: ids.sum(), backend=lambda graph, _: compiled.append(graph) or graph, dynamic=False)
    assert sum(step(batch.text_ids) for batch in batches) > 0 and len(compiled) == 3


def test_max_joint_allows_for_a_split_without_targets(project):
    splits = {"train": project.write("a.csv", "text,y\na,b\n"), "test": project.write("b.csv", "text\na\n")}
    project.build(splits=splits, fields={"text": TEXT, "y": TEXT | {"optional": True}}, batching={"max_joint": 9})
    assert project.texts(split="test") == ["a"] and project.cli("plan", "data", "--split", "test", "--json")


def test_a_row_that_is_left_out_adds_no_class(project):
    project.build(project.write("a.csv", "text,y\na,10\n ,n/a\nb,9\n"), {"text": TEXT, "y": {"type": "label"}})
    assert project.manifest["fields"]["y"]["classes"] == ["9", "10"] and project.column("y") == [1, 0]


def test_a_missing_optional_text_has_no_tokens_and_no_loss(project):
    target = TEXT | {"optional": True, "bos": True, "eos": True, "labels": "teacher_forcing"}
    project.build(project.write("a.jsonl", [{"text": "a", "y": "b"}, {"text": "a"}]), {"text": TEXT, "y": target})
    assert project.column("y_ids") == [[2, 4, 3], []] and project.column("labels") == [[4, 3], [-100, -100]]


def test_a_hook_sees_a_column_under_one_name_and_may_return_numpy_values(project):
    project.write("hook.py", "import numpy\ndef f(rs): return [{'text': ' '.join(r), 'y': numpy.ones(2)} for r in rs]")
    project.build(project.write("a.csv", "Text\na\n"), {"text": TEXT, "y": {"type": "number"}}, transform="hook.py:f")
    assert project.texts() == ["text _row"] and project.column("y") == [[1, 1]]


def test_an_empty_cell_of_an_optional_field_is_as_missing_as_null(project):
    fields = {
        "text": {"type": "text"},
        "target": {"type": "text", "optional": True, "bos": True, "eos": True, "labels": "teacher_forcing"},
        "topics": {"type": "multilabel", "optional": True},
    }
    rows = [{"text": "a", "target": "b", "topics": "x"}, {"text": "c", "target": None, "topics": None}]
    project.write("a.csv", "text,target,topics\na,b,x\nc,,\n")
    project.write("b.csv", "text,target,topics\nc,,\n")
    project.write("a.jsonl", rows)
    project.write("b.jsonl", rows[1:])
    served = []
    for ending in ("csv", "jsonl"):
        project.build(fields=fields, splits={"train": f"a.{ending}", "test": f"b.{ending}"})
        served.append([as_lists(project.loader(split)) for split in ("train", "test")])
    assert str(served[0]) == str(served[1]) and "labels" not in served[0][1][0]  # As text, NaN equals NaN.


def test_a_class_in_two_spellings_is_refused_unless_both_are_listed(project):
    project.write("a.csv", "text,y\na,1\nb,1.0\n")
    with pytest.raises(PrepadError, match=r"both the classes 1 and 1\.0"):
        project.build("a.csv", {"text": {"type": "text"}, "y": {"type": "label"}})
    project.build("a.csv", {"text": {"type": "text"}, "y": {"type": "label", "classes": ["1", "1.0"]}})
    assert project.column("y") == [0, 1]


def test_a_point_among_decimal_commas_is_never_guessed_at(project):
    project.write("a.csv", "text;y\na;2,5\nb;1.250\n")
    with pytest.raises(PrepadError, match=r"the point is ambiguous"):
        project.build("a.csv", {"text": {"type": "text"}, "y": {"type": "number"}})
    project.build("a.csv", {"text": {"type": "text"}, "y": {"type": "number", "decimal": ","}})
    assert project.column("y") == [2.5, 1250]


def test_a_template_with_a_format_is_refused(project):
    with pytest.raises(PrepadError, match="columns go in as they are"):
        project.build(project.write("train.txt", ["a"]), {"text": {"type": "text", "template": "{text:.5}"}})


def test_one_class_in_two_unicode_forms_is_not_taken_for_two(project):
    with pytest.raises(PrepadError, match="in two Unicode forms"):
        with_values(project, {"type": "label"}, ["caf\u00e9", "cafe\u0301", "tea"])
