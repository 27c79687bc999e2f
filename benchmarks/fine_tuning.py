"""A small BERT on banking77: `ShardTrainer` beside `Trainer`."""

import time

import datasets
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from benchmarks import inputs
from benchmarks.processes import fresh
from pipeline import ShardDataset, build
from pipeline.huggingface import ShardTrainer

MODEL, BATCH_SIZE = "google/bert_uncased_L-4_H-256_A-4", 32
SPLITS = "train", "test"


def banking77(max_frames):
    fields = {
        "text": {"type": "text", "tokenizer": {"kind": "pretrained", "name": MODEL}},
        "label": {"type": "label", "column": "category"},
    }
    splits = {split: inputs.corpus(f"banking77/{split}.csv") for split in SPLITS}
    dataset = {"splits": splits, "fields": fields, "batching": {"max_frames": max_frames}}
    return build({"datasets": {"data": dataset}, "results": fresh("prepad")}, quiet=True)["data"]


def tokenized(tokenizer, classes):
    files = {split: str(inputs.corpus(f"banking77/{split}.csv")) for split in SPLITS}
    rows = datasets.load_dataset("csv", data_files=files, cache_dir=str(fresh("peer")))
    return rows.map(lambda row: dict(tokenizer(row["text"]), label=classes.index(row["category"])))


def new_model():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=77)


def fine_tune(kind, train, test, tokenizer=None, **options):
    settings = {"learning_rate": 5e-4, "warmup_steps": 0.1, "per_device_train_batch_size": BATCH_SIZE}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(str(fresh("run")), **settings, **quiet, **options)
    trainer = kind(new_model(), arguments, train_dataset=train, processing_class=tokenizer)
    start = time.perf_counter()
    steps = trainer.train().global_step
    seconds = time.perf_counter() - start
    logits, labels, _ = trainer.predict(test)
    return {"steps": steps, "s": seconds, "accuracy": float((logits.argmax(1) == labels).mean())}


def trainers():
    folder, tokenizer = banking77(528), AutoTokenizer.from_pretrained(MODEL)  # as many steps as batches of 32 take
    ours = [ShardDataset(folder, split) for split in SPLITS]
    theirs = tokenized(tokenizer, ours[0].manifest.fields["label"].classes).values()
    runs = {
        "ShardTrainer": fine_tune(ShardTrainer, *ours),
        "Trainer": fine_tune(Trainer, *theirs, tokenizer),
        "Trainer, grouped by length": fine_tune(Trainer, *theirs, tokenizer, train_sampling_strategy="group_by_length"),
    }
    seconds = {name: run["s"] for name, run in runs.items()}
    return {"unit": "s", "prepad": seconds.pop("ShardTrainer"), "peers": seconds, "runs": runs}


def measurements():
    return {"train: banking77": trainers}
