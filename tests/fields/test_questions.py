"""Spans, choices and distinct batches, against transformers' usual preprocessing."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForMultipleChoice, AutoModelForQuestionAnswering, AutoTokenizer, TrainingArguments

from pipeline import PrepadError, ShardDataset
from pipeline.huggingface import ShardTrainer
from tests.huggingface.test_trainers import NO_DROPOUT, ONE_PLAIN_STEP, QUIET
from tests.loading.tiny import tiny
from tests.project import BERT, ROBERTA, pretrained, sentences
from tests.tokenization.families import SLOW, XLMR

READER = "distilbert/distilbert-base-cased-distilled-squad"


def xquad(corpora, language="en"):
    articles = json.loads((corpora / "xquad" / f"xquad.{language}.json").read_bytes())["data"]
    return [each | {"context": p["context"]} for a in articles for p in a["paragraphs"] for each in p["qas"]]


def build_spans(project, records, name, length, stride, **settings):
    text = {"type": "text", "column": ["question", "context"], "tokenizer": pretrained(name)}
    answer = {"type": "span", "of": "text", "start": "answers.answer_start", "text": "answers.text"}
    fields = {"text": text | {"max_length": length, "stride": stride}, "answer": answer}
    project.build(project.write("a.jsonl", records), fields, **{"batching": {"max_frames": 2048}} | settings)


def usual_windows(tokenizer, record, length, stride):
    """Each window's encoding, and its answer's first and last token."""
    options = {
        "max_length": length,
        "stride": stride,
        "return_overflowing_tokens": True,
        "return_offsets_mapping": True,
    }
    encoded = tokenizer(record["question"], record["context"], truncation="only_second", **options)
    for window in encoded.encodings:
        inside = [at for at, sequence in enumerate(window.sequence_ids) if sequence == 1]
        answer, offsets = next(iter(record["answers"]), {"answer_start": -1, "text": ""}), window.offsets
        start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
        if offsets[inside[0]][0] <= start and end <= offsets[inside[-1]][1]:
            first = max(at for at in inside if offsets[at][0] <= start)
            yield window, first, min(at for at in inside if offsets[at][1] >= end and at >= first)
        else:
            yield window, 0, 0


@pytest.mark.parametrize(
    ("name", "language"), [(READER, "en"), (ROBERTA, "en"), (XLMR, "hi"), (XLMR, "zh"), (BERT, "zh")]
)
def test_xquad_s_windows_and_spans_are_the_usual_ones(project, corpora, hub, name, language):
    tokenizer, records = AutoTokenizer.from_pretrained(name), xquad(corpora, language)
    records[3]["answers"] = []
    tokenizer.save_pretrained("tokenizer")
    build_spans(project, records, "tokenizer", 192, 48)
    expected = [
        (w.ids, start, end) for record in records for w, start, end in usual_windows(tokenizer, record, 192, 48)
    ]
    assert list(zip(*map(project.column, ("text_ids", "answer_start", "answer_end")), strict=True)) == expected
    assert len(expected) > 1.2 * len(records)


def best_span(starts, ends, first, last):
    scores = (starts[first : last + 1, None] + ends[None, first : last + 1] + 1e4).triu().tril(30)
    start, end = divmod(int(scores.argmax()), len(scores))
    return float(scores.max()), first + start, first + end


@torch.no_grad()
def test_a_reader_gets_the_same_exact_match_both_ways(project, corpora, hub):
    records, tokenizer = xquad(corpora)[:: 1 if SLOW else 40], AutoTokenizer.from_pretrained(READER)
    model = AutoModelForQuestionAnswering.from_pretrained(READER)
    build_spans(project, records, hub(READER), 384, 128)
    loader, rows, found = project.loader(), [], []
    for batch in loader:
        output = model(**batch.arguments_for(model))
        bounds = (
            output.start_logits,
            output.end_logits,
            batch.answer_passage_start.tolist(),
            batch.answer_passage_end.tolist(),
        )
        scores, starts, ends = zip(*map(best_span, *bounds), strict=True)
        rows, found = (
            rows + batch.row.tolist(),
            found + list(zip(scores, loader.answer_texts(batch, starts, ends), strict=True)),
        )
    ours, theirs = [max(windows)[1] for windows in loader.in_source_order(rows, found)], []
    for record in records:
        candidates = []
        for window, _, _ in usual_windows(tokenizer, record, 384, 128):
            output, first = model(torch.tensor([window.ids])), window.sequence_ids.index(1)
            score, start, end = best_span(output.start_logits[0], output.end_logits[0], first, len(window.ids) - 2)
            candidates.append((score, record["context"][window.offsets[start][0] : window.offsets[end][1]]))
        theirs.append(max(candidates)[1])
    exact_match = np.mean([text == record["answers"][0]["text"] for text, record in zip(ours, records, strict=True)])
    print(f"exact match: {exact_match:.4f}")
    assert ours == theirs and exact_match > 0.6


def test_a_wrong_offset_is_a_bad_row_and_the_trainer_takes_spans(project, hub):
    record = {
        "question": "Where?",
        "context": "The ferry goes to Oban. " * 5,
        "answers": [{"text": "Oban", "answer_start": 18}],
    }
    with pytest.raises(PrepadError, match="line 2: answer has the answer 'Oban', but its passage has ' Oba' at 17"):
        build_spans(project, [record, record | {"answers": [{"text": "Oban", "answer_start": 17}]}], hub(BERT), 24, 4)
    build_spans(project, [record], hub(BERT), 24, 4)
    assert "tokens 8 to 9: oban" in project.cli("show", "data") and project.cli("verify", "data", "--json")["ok"]
    model, tokenizer = (
        tiny("bert", AutoModelForQuestionAnswering, vocab_size=30522, **NO_DROPOUT),
        AutoTokenizer.from_pretrained(BERT),
    )
    losses = []
    for window, start, end in usual_windows(tokenizer, record, 24, 4):
        window.pad(24)  # This loss counts the padding among the positions.
        inputs = {
            "attention_mask": window.attention_mask,
            "input_ids": window.ids,
            "token_type_ids": window.type_ids,
            "start_positions": start,
            "end_positions": end,
        }
        losses.append(model(**{key: torch.tensor([value]) for key, value in inputs.items()}).loss.item())
    trainer = ShardTrainer(
        model, TrainingArguments(**ONE_PLAIN_STEP, **QUIET), train_dataset=ShardDataset(project.dataset)
    )
    assert trainer.train().training_loss == pytest.approx(np.mean(losses), rel=1e-4)


def test_choices_give_a_model_what_its_tokenizer_gives(project, hub):
    texts, tokenizer = iter(sentences(40, longest=9)), AutoTokenizer.from_pretrained(BERT)
    records = [{"q": next(texts), "options": [next(texts) for _ in range(3)], "label": row % 3} for row in range(10)]
    records = [each | {f"o{n}": text for n, text in enumerate(each["options"])} for each in records]
    model = tiny("bert", AutoModelForMultipleChoice, vocab_size=30522, **NO_DROPOUT)
    for column in ("options", ["o0", "o1", "o2"]):
        field = {
            "type": "choices",
            "context": "q",
            "column": column,
            "tokenizer": pretrained(hub(BERT)),
            "max_length": 20,
        }
        project.build(project.write("a.jsonl", records), {"c": field, "label": {"type": "label"}})
        for batch in project.loader():
            output = model(**batch.arguments_for(model))
            for row, logits in zip(batch.row.tolist(), output.logits, strict=True):
                options = {"padding": True, "truncation": True, "max_length": 20, "return_tensors": "pt"}
                alone = tokenizer([records[row]["q"]] * 3, records[row]["options"], **options)
                torch.testing.assert_close(logits, model(**{key: own[None] for key, own in alone.items()}).logits[0])
            assert output.loss > 0
    assert project.cli("verify", "data", "--json")["ok"] and "[SEP]" in project.cli("show", "data")
    records[0]["options"].pop()
    project.build(project.write("a.jsonl", records), {"c": field | {"column": "options"}}, batching={"batch_size": 10})
    with pytest.raises(PrepadError, match="differ in their number of choices"):
        next(iter(project.loader())).arguments_for(model)


def test_distinct_batches_repeat_no_passage_and_pad_less_than_half_as_much_as_random_ones(project, corpora, hub):
    records = [{key: record[key] for key in ("question", "context")} for record in xquad(corpora)]
    config = project.cli(
        "init", project.write("a.jsonl", records), "--name", "data", "--tokenizer", hub(BERT), "-o", "-"
    )
    assert "distinct: [question, context]" in config
    project.write("config.yaml", config.replace("max_frames: 8192", "batch_size: 32"))
    project.build()
    batches, lengths = list(project.loader()), np.transpose([project.column(f"{key}_lengths") for key in records[0]])
    assert all(len({records[row][key] for row in batch.row}) == len(batch) for batch in batches for key in records[0])

    def padding(groups):
        return 1 - lengths.sum() / sum(len(rows) * lengths[rows].max(0).sum() for rows in groups)

    random_ones = np.split(np.random.default_rng(0).permutation(len(records)), range(32, len(records), 32))
    ours, theirs = padding([batch.row.numpy() for batch in batches]), padding(random_ones)
    print(f"padding: {ours:.3f} against {theirs:.3f}, in {len(batches)} batches")
    assert ours < theirs / 2 and sum(map(len, batches)) == len(records)
    with pytest.raises(PrepadError, match="regroup"):
        project.loader(regroup=True)
