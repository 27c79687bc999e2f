"""The programs in examples/, run as their docstrings say."""

import json
import re
import runpy
import sys

import pytest
import sacrebleu
import torch
from seqeval.metrics import f1_score
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from examples import tagger
from pipeline import ShardLoader, build
from tests.loading.tiny import tiny
from tests.project import BERT, REPOSITORY, SMOL, T5, pretrained, sentences

EXAMPLES = REPOSITORY / "examples"
FIELDS = {"text": {"type": "text"}, "label": {"type": "label"}}
# Runs an example while noting each row that it is served. It is killed, as a lost node is, at step $KILL_AT.
WATCHED = f"""
import os, runpy, sys
from pipeline import ShardLoader
serve = ShardLoader.__iter__
def watched(self):
    for step, batch in enumerate(serve(self)):
        if str(step) == os.environ.get("KILL_AT"):
            import torch.distributed; torch.distributed.barrier()
            os.kill(os.getpid(), 9)
        with open("seen.txt", "a") as file:
            file.write("".join(f"{{row}}\\n" for row in batch.row.flatten().tolist() if row >= 0))
        yield batch
ShardLoader.__iter__ = watched
sys.path.insert(0, {str(EXAMPLES)!r})
runpy.run_path({str(EXAMPLES)!r} + "/" + sys.argv.pop(1), run_name="__main__")
"""


def launch(project, processes, *arguments, **env):
    """Returns the output, and the rows that were served."""
    project.write("watched.py", WATCHED)
    project.write("seen.txt", "")
    output = project.python("watched.py", *arguments, processes=processes, **env)
    return output, list(map(int, (project.root / "seen.txt").read_text().split()))


@pytest.fixture
def labelled(project):
    project.build(project.write("a.jsonl", [{"text": text, "label": len(text) % 3} for text in sentences(200)]), FIELDS)
    return project


def test_the_classifier_learns_banking77(project, corpora):
    splits = {split: corpora / "banking77" / f"{split}.csv" for split in ("train", "test")}
    fields = {
        "text": {"type": "text", "tokenizer": {"kind": "wordpiece", "lowercase": True}},
        "label": {"type": "label", "column": "category"},
    }
    project.build(splits=splits, fields=fields, batching={"max_frames": 1024})
    output, _ = launch(project, 1, "classifier.py", "results/data")
    assert float(output.split()[-1]) > 0.8


def test_a_killed_distributed_run_resumes_to_the_same_weights_or_on_more_processes(labelled):
    def train(processes, checkpoint, **env):
        return launch(labelled, processes, "distributed.py", "results/data", checkpoint, "--save-every=1", **env)[1]

    train(2, "unbroken.pt")
    before = train(2, "killed.pt", KILL_AT="3")
    labelled.write("wider.pt", (labelled.root / "killed.pt").read_bytes())
    train(2, "killed.pt")
    unbroken, resumed = (torch.load(name, weights_only=True)["model"] for name in ("unbroken.pt", "killed.pt"))
    assert all(torch.equal(unbroken[name], resumed[name]) for name in unbroken)
    assert 0 < len(before) < 200 and sorted(before + train(3, "wider.pt")) == sorted([*range(200)] * 2)


def test_lightning_serves_each_epoch_once_in_a_new_order(labelled):
    labelled.write("test.jsonl", [{"text": "w1", "label": 0}])
    labelled.build(splits={"train": "a.jsonl", "test": "test.jsonl"}, fields=FIELDS)
    _, seen = launch(labelled, 2, "with_lightning.py", "results/data", "--devices=2")
    seen = [row for row in seen if row]  # The test split has only row 0.
    assert sorted(seen[:199]) == sorted(seen[199:]) == list(range(1, 200)) and seen[:199] != seen[199:]


def save_tiny(model_type, head, name, **settings):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained("model")
    tiny(model_type, head, vocab_size=len(tokenizer), **settings).save_pretrained("model")


def losses_in(output):
    return list(map(float, re.findall(r"\bloss'?:? '?([\d.]+)", output)))


@pytest.fixture
def chats(project, hub):
    field = {"type": "chat", "column": "messages", "tokenizer": pretrained(hub(SMOL))}
    project.build(REPOSITORY / "data" / "chats.jsonl", {"chat": field}, batching={"pack": {"length": 128}})
    save_tiny("llama", AutoModelForCausalLM, SMOL)
    return project


def test_accelerate_does_not_shard_again_and_the_loss_falls(chats):
    output, seen = launch(chats, 2, "language_model.py", "results/data", "model", "--afresh")
    assert sorted(seen) == sorted([*range(6)] * 3) and losses_in(output)[2] < losses_in(output)[0]


def run(monkeypatch, capsys, example):
    monkeypatch.setattr(sys, "argv", [example, "results/data", "model"])
    runpy.run_path(str(EXAMPLES / example))
    output = capsys.readouterr().out
    assert losses_in(output)[2] < losses_in(output)[0]
    return output


def test_trl_fine_tunes(chats, monkeypatch, capsys):
    run(monkeypatch, capsys, "with_trl.py")


def test_the_trainer_fine_tunes_and_evaluates(project, hub, monkeypatch, capsys):
    splits = {split: REPOSITORY / "data" / "intents" / f"{split}.csv" for split in ("train", "test")}
    text, label = {"type": "text", "tokenizer": pretrained(hub(BERT))}, {"type": "label", "column": "category"}
    project.build(splits=splits, fields={"text": text, "label": label})
    save_tiny("bert", AutoModel, BERT, is_decoder=False, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    assert run(monkeypatch, capsys, "with_trainer.py").count("eval_accuracy") == 3


def test_the_seq2seq_trainer_fine_tunes_and_generates(project, hub, monkeypatch, capsys):
    phrases = {"source": REPOSITORY / "data/phrases/train.en", "target": REPOSITORY / "data/phrases/train.de"}
    source = {"type": "text", "tokenizer": pretrained(hub(T5))}
    target = {"type": "text", "tokenizer": {"kind": "shared", "field": "source"}, "labels": "teacher_forcing"}
    project.build(phrases, {"source": source, "target": target}, holdout={"test": 0.3})
    save_tiny("t5", AutoModelForSeq2SeqLM, T5, is_decoder=False, dropout_rate=0, decoder_start_token_id=0)
    output = run(monkeypatch, capsys, "with_seq2seq_trainer.py")
    assert output.count("generated:") == project.manifest["splits"]["test"]["examples"] > 0


@pytest.mark.parametrize("path", [*sorted(EXAMPLES.glob("with_*.py")), EXAMPLES / "language_model.py"], ids=str)
def test_prepad_takes_five_lines_of_a_trainer_s_example(path):
    code = path.read_text().split('"""')[2]
    assert len(re.findall(r"^(?!from).*(Shard|arguments_for|step_totals|ends_step|manifest)", code, re.MULTILINE)) <= 5


def test_the_translator_scores_in_source_order_and_the_references_score_100(project, corpora):
    for path in (*(corpora / "multi30k").iterdir(), EXAMPLES / "translator.yaml"):
        (project.root / path.name).symlink_to(path)
    folder = build("translator.yaml", quiet=True)["multi30k"]
    references = (project.root / "val.de").read_text().split("\n")[:-1]
    *translations, score = project.python(EXAMPLES / "translator.py", folder, "--epochs=1").split("\n")[:-1]
    assert score == f"BLEU {sacrebleu.corpus_bleu(translations, [references]).score:.1f}" and float(score[5:]) > 3

    valid, rows, decoded = ShardLoader(folder, "valid"), [], []
    tokenizer = Tokenizer.from_file(str(folder / valid.manifest.fields["target"].vocabulary.files[0].path))
    for batch in valid:
        rows += batch.row.tolist()
        decoded += tokenizer.decode_batch(batch.target_ids.tolist())
    assert (
        valid.manifest.splits["train"].rows_left_out
        and valid.manifest.splits["valid"].statistics["target"].longest > 48
    )
    assert sacrebleu.corpus_bleu(valid.in_source_order(rows, decoded), [references]).score == pytest.approx(100)


def test_the_tagger_scores_as_one_sentence_at_a_time_does(project, corpora):
    train, valid = sorted((corpora / "wnut17").glob("*.conll"), key=lambda path: "train" not in path.name)
    fields = {
        "words": {"type": "text", "tokenizer": {"kind": "bpe", "vocab_size": 2000}},
        "tags": {"type": "tags", "of": "words"},
    }
    project.build(splits={"train": train, "valid": valid}, fields=fields, batching={"max_frames": 1024})
    model, loader = tagger.trained(project.loader(), 4), project.loader("valid")
    lines = [
        [line.split("\t") for line in block.split("\n")] for block in re.split(r"\n\s*\n", valid.read_text().strip())
    ]
    true, alone, classes = (
        [[tag for _, tag in sentence] for sentence in lines],
        [],
        loader.manifest.fields["tags"].classes,
    )
    for sentence in lines:
        batch = loader.encode([{"words": [word for word, _ in sentence]}])
        alone += tagger.by_word(model(batch.words_ids, batch.words_mask).argmax(2), batch, classes)
    in_batches = tagger.tag_split(model, loader)
    assert in_batches == (true, alone) and f1_score(*in_batches) == f1_score(true, alone) > 0.01
    assert "F1 " in project.python(EXAMPLES / "tagger.py", project.dataset, "--epochs=1")


def test_the_speech_recognizer_learns_from_a_kaldi_folder(project, corpora):
    folder = corpora / "librispeech_samples"
    records = list(enumerate(map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())))
    project.write("data/train/wav.scp", [f"u{n} {folder / each['audio_filepath']}" for n, each in records])
    project.write("data/train/text", [f"u{n} {each['text']}" for n, each in records])
    assert "make 90 examples" in project.prepad("build", REPOSITORY / "examples/speech_recognizer.yaml")
    output = project.python(REPOSITORY / "examples/speech_recognizer.py", "results/speech", 4)
    first, *_, last = (float(line.split()[-1]) for line in output.splitlines())
    assert last < 0.9 * first
