"""Real corpora against naive readers, and a tiny model for each task on the batches as they come."""

import bz2
import csv
import gzip
import json

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, ctc_loss, mse_loss

from pipeline import masks
from tests.project import BERT, GPT2, pretrained

BATCHING = {"max_frames": 2048}
WORDS = {"type": "text", "tokenizer": {"kind": "word"}}
SIZE = 32


def lines(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return data.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")


def table(path, **dialect):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


def assert_ids(project, field, texts, split="train"):
    assert project.column(f"{field}_ids", split) == [each.ids for each in project.tokenizer(field).encode_batch(texts)]


def classes(project, field):
    return project.manifest["fields"][field]["classes"]


def embedding(project, field):
    return nn.Embedding(project.manifest["fields"][field]["vocabulary"]["size"], SIZE)


def pooled(vectors, mask):
    return (vectors * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)


def assert_learns(project, modules, loss_of):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    batches = list(project.loader())[:4]
    optimizer, losses = torch.optim.Adam(nn.ModuleList(modules).parameters(), 0.02), []
    for batch in batches * 8:
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-len(batches) :]) < 0.8 * sum(losses[: len(batches)])


def test_prose(project, corpora, hub):
    packed = bz2.decompress((corpora / "prose" / "paragraphs.jsonl.bz2").read_bytes())
    field = {"type": "text", "tokenizer": pretrained(hub(GPT2))}
    project.build(
        project.write("prose.jsonl", packed), {"text": field | {"max_length": 512}}, batching={"max_frames": 16384}
    )
    split = project.manifest["splits"]["train"]
    statistics = split["statistics"]["text"]
    assert (split["rows_kept"], statistics["tokens"]) == (317_557, 21_745_439) and statistics["padding"] < 0.005
    assert sum(shard["bytes"] for shard in split["shards"]) <= 3.3 * statistics["tokens"]
    texts, reference = [json.loads(line)["text"] for line in packed.splitlines()], project.tokenizer()
    for batch in list(project.loader())[::20]:  # The benchmark compares every row.
        expected = reference.encode_batch_fast([texts[row] for row in batch.row.tolist()])
        assert batch.text_ids[batch.text_mask].tolist() == [token for each in expected for token in each.ids[:512]]
        assert batch.text_lengths.tolist() == [min(len(each), 512) for each in expected]
    project.build("prose.jsonl", {"text": field}, batching={"pack": {"length": 2048}, "max_frames": 16384})
    assert project.manifest["splits"]["train"]["statistics"]["text"]["padding"] <= 0.001


def test_banking77(project, corpora):
    splits = {split: corpora / "banking77" / f"{split}.csv" for split in ("train", "test")}
    project.build(splits=splits, fields={"text": WORDS, "category": {"type": "label"}}, batching=BATCHING)
    assert len(classes(project, "category")) == 77 and sum(project.column("text_lengths")) == 119_530
    for split, count in (("train", 10_003), ("test", 3080)):
        texts, names = zip(*table(splits[split])[1:], strict=True)
        assert_ids(project, "text", texts, split)
        assert [classes(project, "category")[n] for n in project.column("category", split)] == list(names) and len(
            names
        ) == count


@pytest.mark.parametrize("language", ["en", "zh", "hi"])
def test_xquad(project, corpora, hub, language):
    path = corpora / "xquad" / f"xquad.{language}.json"
    field = {
        "type": "text",
        "column": ["question", "context"],
        "tokenizer": pretrained(hub("FacebookAI/xlm-roberta-base" if language == "hi" else BERT)),
    }
    project.build(path, {"input": field}, read={"records": "data.paragraphs.qas"}, batching=BATCHING)
    pairs = [
        (q["question"], p["context"])
        for d in json.loads(path.read_bytes())["data"]
        for p in d["paragraphs"]
        for q in p["qas"]
    ]
    assert len(pairs) == 1190
    assert_ids(project, "input", pairs)


def test_multi30k_and_an_encoder_decoder(project, corpora):
    files = {"source": corpora / "multi30k" / "train.en.gz", "target": corpora / "multi30k" / "train.de.gz"}
    target = {
        "type": "text",
        "tokenizer": {"kind": "shared", "field": "source"},
        "bos": True,
        "eos": True,
        "labels": "teacher_forcing",
    }
    project.build(
        files,
        {"source": {"type": "text", "tokenizer": {"kind": "bpe", "vocab_size": 1000}}, "target": target},
        batching={"max_frames": 512},
    )
    assert_ids(project, "source", lines(files["source"]))
    expected = [[2, *each.ids, 3] for each in project.tokenizer("source").encode_batch(lines(files["target"]))]
    assert project.column("target_ids") == expected and len(expected) == 29_000
    embed, core, output = (
        embedding(project, "source"),
        nn.Transformer(SIZE, 2, 1, 1, 64, batch_first=True),
        nn.Linear(SIZE, 1000),
    )

    def loss(batch):
        hidden = core(
            embed(batch.source_ids) + masks.sinusoidal_positions(batch.source_mask, SIZE),
            embed(batch.decoder_input_ids) + masks.sinusoidal_positions(batch.decoder_mask, SIZE),
            tgt_mask=~masks.causal_mask(batch.labels.shape[1]),
            src_key_padding_mask=~batch.source_mask,
            memory_key_padding_mask=~batch.source_mask,
        )
        return cross_entropy(output(hidden).transpose(1, 2), batch.labels)

    assert_learns(project, [embed, core, output], loss)


def test_mrpc_and_a_pair_classifier(project, corpora, hub):
    path = corpora / "mrpc" / "msr-para-test.tsv"
    pair = {"type": "text", "column": ["#1 String", "#2 String"], "tokenizer": pretrained(hub(BERT))}
    project.build(path, {"pair": pair, "quality": {"type": "label"}}, batching=BATCHING)
    rows = [line.split("\t") for line in lines(path)[1:]]
    assert_ids(project, "pair", [(row[3], row[4]) for row in rows])
    assert project.column("quality") == [int(row[0]) for row in rows] and len(rows) == 1725
    embed, types, output = embedding(project, "pair"), nn.Embedding(2, SIZE), nn.Linear(SIZE, 2)
    assert_learns(
        project,
        [embed, types, output],
        lambda b: cross_entropy(output(pooled(embed(b.pair_ids) + types(b.pair_type_ids), b.pair_mask)), b.quality),
    )


def test_stsb(project, corpora):
    path = corpora / "stsb" / "stsb-en-dev.csv"
    fields = {
        "a": WORDS,
        "b": {"type": "text", "tokenizer": {"kind": "shared", "field": "a"}},
        "score": {"type": "number", "dtype": "float64"},
    }
    project.build(path, fields, read={"columns": ["a", "b", "score"]}, batching=BATCHING)
    a, b, scores = zip(*table(path), strict=True)
    assert_ids(project, "a", a)
    assert_ids(project, "b", b)
    assert project.column("score") == list(map(float, scores)) and len(scores) == 1500
    embed = embedding(project, "a")
    assert_learns(
        project,
        [embed],
        lambda b: mse_loss(
            (pooled(embed(b.a_ids), b.a_mask) * pooled(embed(b.b_ids), b.b_mask)).sum(1).double(), b.score
        ),
    )


def test_goemotions(project, corpora):
    path = corpora / "goemotions" / "dev.tsv"
    project.build(
        path, {"text": WORDS, "y": {"type": "multilabel"}}, read={"columns": ["text", "y", "id"]}, batching=BATCHING
    )
    texts, labels, _ = zip(*table(path, delimiter="\t"), strict=True)
    assert_ids(project, "text", texts)
    assert (
        project.column("y") == [[str(n) in cell.split(",") for n in range(28)] for cell in labels]
        and len(labels) == 5426
    )
    embed, output = embedding(project, "text"), nn.Linear(SIZE, 28)
    assert_learns(
        project,
        [embed, output],
        lambda b: binary_cross_entropy_with_logits(output(pooled(embed(b.text_ids), b.text_mask)), b.y),
    )


@pytest.mark.parametrize(
    ("name", "count"),
    [("wnut17/wnut17train.conll", 3394), ("wnut17/emerging.dev.conll", 1009), ("ud_ewt/en_ewt-ud-dev.conllu", 2001)],
)
def test_conll_and_a_tagger(project, corpora, hub, name, count):
    sentences = [[]]
    for line in lines(corpora / name):
        cells = line.split("\t")
        if not line.strip():
            sentences.append([])
        elif "wnut" in name or cells[0].isdigit():
            sentences[-1].append(cells if "wnut" in name else [cells[1], cells[3]])
    sentences = list(filter(None, sentences))
    fields = {"words": {"type": "text", "tokenizer": pretrained(hub(BERT))}, "tags": {"type": "tags", "of": "words"}}
    project.build(corpora / name, fields, batching=BATCHING)
    reference, names = project.tokenizer("words"), classes(project, "tags")
    assert len(sentences) == count
    for sentence, ids, tags in zip(
        sentences, project.column("words_ids"), project.column("tags", mask="words_mask"), strict=True
    ):
        pieces = [reference.encode(word, add_special_tokens=False).ids or [100] for word, _ in sentence]
        assert ids == [101, *(token for word in pieces for token in word), 102]
        expected = [
            [names.index(tag)] + [-100] * (len(word) - 1) for word, (_, tag) in zip(pieces, sentence, strict=True)
        ]
        assert tags == [-100, *(tag for word in expected for tag in word), -100]
    embed, output = embedding(project, "words"), nn.Linear(SIZE, len(names))
    assert_learns(project, [embed, output], lambda b: cross_entropy(output(embed(b.words_ids)).transpose(1, 2), b.tags))


def test_kdconv_and_a_hierarchical_classifier(project, corpora):
    import jieba

    path = corpora / "kdconv" / "film" / "dev.json"
    fields = {
        "d": {"type": "document", "column": "messages.message", "tokenizer": {"kind": "jieba"}},
        "name": {"type": "label"},
    }
    project.build(path, fields, batching={"max_frames": 8192})
    dialogues, reference = json.loads(path.read_bytes()), project.tokenizer("d")
    expected = [
        [reference.encode(" ".join(jieba.cut(turn["message"]))).ids for turn in each["messages"]] for each in dialogues
    ]
    assert project.column("d_ids") == [[token for turn in each for token in turn] for each in expected]
    assert project.column("d_counts") == list(map(len, expected))
    embed, output = embedding(project, "d"), nn.Linear(SIZE, len(classes(project, "name")))
    assert_learns(
        project,
        [embed, output],
        lambda b: cross_entropy(output(pooled(pooled(embed(b.d_ids), b.d_mask), b.d_lengths > 0)), b.name),
    )


def test_librispeech_and_ctc(project, corpora):
    text = {"type": "text", "tokenizer": {"kind": "char", "blank": True}, "ctc": {"input": "audio", "subsampling": 4}}
    fields = {"audio": {"type": "audio", "column": "audio_filepath"}, "text": text}
    project.build(corpora / "librispeech_samples" / "manifest.jsonl", fields, batching={"max_frames": 4000})
    audio, vocabulary = project.manifest["fields"]["audio"], project.manifest["fields"]["text"]["vocabulary"]
    model = nn.Sequential(nn.Conv1d(80, SIZE, 4, 4), nn.ReLU(), nn.Conv1d(SIZE, vocabulary["size"], 1))

    def loss(batch):
        features = (batch.audio_features - torch.tensor(audio["mean"])) / torch.tensor(audio["variance"]).sqrt()
        scores = model(features.transpose(1, 2)).permute(2, 0, 1).log_softmax(2)
        return ctc_loss(
            scores,
            batch.text_ids,
            masks.lengths_after(batch.audio_lengths, model),
            batch.text_lengths,
            vocabulary["blank_id"],
        )

    assert_learns(project, [model], loss)
