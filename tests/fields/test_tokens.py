"""`type: tokens`."""

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from pipeline import PrepadError
from tests.loading.tiny import tiny
from tests.project import GPT2, pretrained

IDS = [[5, 6, 7, 8], [9, 10], [11, 12, 13]]
LABELS = [[-100, -100, 7, 8], [-100, 10], [-100, 12, -100]]
RECORDS = [
    {"ids": ids, "labels": labels, "mask": [int(label >= 0) for label in labels]}
    for ids, labels in zip(IDS, LABELS, strict=True)
]


def tokens(**settings):
    return {"x": {"type": "tokens", "column": "ids"} | settings}


@pytest.mark.parametrize("settings", [{"labels": "labels"}, {"loss_mask": "mask"}])
def test_every_format_gives_the_ids_and_labels(project, settings):
    parquet.write_table(pa.Table.from_pylist(RECORDS), "a.parquet")
    cells = [f'{" ".join(map(str, each["ids"]))},"{each["labels"]}","{each["mask"]}"' for each in RECORDS]
    padded = [
        {key: [0, *own] for key, own in each.items()} | {"attention_mask": [0] + [1] * len(each["ids"])}
        for each in RECORDS
    ]
    files = {"a.jsonl": RECORDS, "a.csv": ["ids,labels,mask", *cells], "b.jsonl": padded}
    for name in ("a.parquet", *(project.write(*file) for file in files.items())):
        project.build(name, tokens(**settings))
        assert (project.column("x_ids"), project.column("labels", mask="x_mask")) == (IDS, LABELS)
    assert "⟦7 8 ⟧" in project.cli("show", "data") and project.cli("verify", "data", "--json")["ok"]
    assert project.loader().encode(RECORDS[:1]).labels.tolist() == LABELS[:1]


def test_packed_ids_give_the_loss_of_each_example_alone(project):
    project.build(project.write("a.jsonl", RECORDS), tokens(labels="labels"), batching={"pack": {"length": 12}})
    (batch,), model = project.loader(), tiny("llama")
    alone = [
        model(torch.tensor([i]), labels=torch.tensor([t])).loss * n
        for i, t, n in zip(IDS, LABELS, (2, 1, 1), strict=True)
    ]
    torch.testing.assert_close(model(**batch.arguments_for(model)).loss * batch.step_totals.tokens, sum(alone))


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"ids": [1, 20]}, {"vocab_size": 20}, "has the id 20, outside the vocabulary"),
        ({"ids": [-1]}, {}, "has the id -1"),
        ({"ids": [50257]}, {"tokenizer": pretrained(GPT2)}, "has the id 50257"),
        ({"ids": "some text"}, {}, "should hold a list of integers"),
        ({"ids": [1, 2], "labels": [2, -100]}, {"labels": "labels"}, "has the label 2"),
        ({"ids": [1, 2], "mask": [1]}, {"loss_mask": "mask"}, "1 values for 2 tokens"),
    ],
)
def test_a_bad_row_is_an_error_or_is_skipped(project, hub, record, settings, message):
    hub(GPT2)
    with pytest.raises(PrepadError, match=f"line 4: .*{message}"):
        project.build(project.write("a.jsonl", [*RECORDS, record]), tokens(**settings))
    project.build("a.jsonl", tokens(**settings), on_bad_row="skip")
    assert project.column("x_ids") == IDS


def test_ids_are_not_taken_for_text(project):
    with pytest.raises(PrepadError, match="type: tokens"):
        project.build(project.write("a.jsonl", RECORDS), {"ids": {"type": "text"}})


def test_packed_documents_end_with_eos_unless_that_is_turned_off(project, hub):
    for settings, count in (({}, 2), ({"eos": False}, 0)):
        field = {"type": "text", "tokenizer": pretrained(hub(GPT2))} | settings
        project.build(project.write("a.txt", ["a b", "c d"]), {"text": field}, batching={"pack": {"length": 8}})
        (batch,) = project.loader()
        assert (batch.text_ids[batch.text_mask] == 50256).sum() == count
