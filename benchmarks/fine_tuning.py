"""A small BERT on banking77: `ShardTrainer` beside `Trainer`."""

import csv
import time
from functools import partial
from statistics import mean, median
from timeit import repeat

import datasets
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from benchmarks import inputs
from benchmarks.processes import fresh
from pipeline import ShardDataset, ShardLoader, build
from pipeline.huggingface import ShardTrainer

MODEL, BATCH_SIZE = "sentence-transformers/all-MiniLM-L6-v2", 32
SPLITS = "train", "test"
SEEDS = 42, 43, 44  # of the order and the dropout. The first is the trainers' default.


def banking77(max_frames, splits=SPLITS):
    fields = {
        "text": {"type": "text", "tokenizer": {"kind": "pretrained", "name": MODEL}},
        "label": {"type": "label", "column": "category"},
    }
    splits = {split: inputs.corpus(f"banking77/{split}.csv") for split in splits}
    dataset = {"splits": splits, "fields": fields, "batching": {"max_frames": max_frames}}
    return build({"datasets": {"data": dataset}, "results": fresh("prepad")}, quiet=True)["data"]


def tokenized(tokenizer, classes):
    files = {split: str(inputs.corpus(f"banking77/{split}.csv")) for split in SPLITS}
    rows = datasets.load_dataset("csv", data_files=files, cache_dir=str(fresh("peer")))
    return rows.map(lambda row: dict(tokenizer(row["text"]), label=classes.index(row["category"])))


def new_model():
    """Its first three layers."""
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=77, num_hidden_layers=3)


def fine_tune(kind, train, test, tokenizer=None, **options):
    settings = {"learning_rate": 5e-4, "warmup_steps": 0.1, "num_train_epochs": 2}
    settings |= {"per_device_train_batch_size": BATCH_SIZE}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(str(fresh("run")), **settings, **quiet, **options)
    trainer = kind(new_model(), arguments, train_dataset=train, processing_class=tokenizer)
    start = time.perf_counter()
    steps = trainer.train().global_step
    seconds = time.perf_counter() - start
    logits, labels, _ = trainer.predict(test)
    return {"steps": steps, "s": seconds, "accuracy": float((logits.argmax(1) == labels).mean())}


def over_seeds(*runs):
    seconds, accuracies = mean(run["s"] for run in runs), [run["accuracy"] for run in runs]
    return {"steps": runs[0]["steps"], "s": seconds, "accuracies": accuracies}


def trainers():
    folder, tokenizer = banking77(528), AutoTokenizer.from_pretrained(MODEL)  # as many steps as batches of 32 take
    ours = [ShardDataset(folder, split) for split in SPLITS]
    theirs = tokenized(tokenizer, ours[0].manifest.fields["label"].classes).values()
    pairs = [
        (fine_tune(ShardTrainer, *ours, seed=seed), fine_tune(Trainer, *theirs, tokenizer, seed=seed)) for seed in SEEDS
    ]
    whole = fine_tune(partial(ShardTrainer, mix_lengths=False), *ours)
    grouped = fine_tune(Trainer, *theirs, tokenizer, train_sampling_strategy="group_by_length")
    runs = {
        "ShardTrainer": over_seeds(*(own for own, _ in pairs)),
        "ShardTrainer(mix_lengths=False)": over_seeds(whole),
        "Trainer": over_seeds(*(peer for _, peer in pairs)),
        "Trainer, grouped by length": over_seeds(grouped),
    }
    seconds = {name: run["s"] for name, run in runs.items()}
    peers = {name: own for name, own in seconds.items() if name.startswith("Trainer")}
    return {"unit": "s", "prepad": seconds["ShardTrainer"], "peers": peers, "runs": runs}


@torch.inference_mode()
def inference():
    """From the raw file to classes in source order, with the same number of batches. prepad's build is timed too."""
    model, tokenizer = new_model().eval(), AutoTokenizer.from_pretrained(MODEL)

    def ours():
        loader, rows, classes = ShardLoader(banking77(528, ["test"])), [], []
        for batch in loader:
            rows += batch.row.tolist()
            classes += model(**batch.arguments_for(model)).logits.argmax(1).tolist()
        return loader.in_source_order(rows, classes)

    def theirs():
        with open(inputs.corpus("banking77/test.csv"), newline="", encoding="utf-8") as file:
            texts = [row["text"] for row in csv.DictReader(file)]
        batches = (texts[at : at + BATCH_SIZE] for at in range(0, len(texts), BATCH_SIZE))
        outputs = (model(**tokenizer(batch, padding=True, return_tensors="pt")) for batch in batches)
        return [number for output in outputs for number in output.logits.argmax(1).tolist()]

    assert ours() == theirs()
    own, peer = (median(repeat(way, number=1, repeat=3)) for way in (ours, theirs))
    loader = ShardLoader(banking77(528))
    encode_ms = 1000 * median(
        repeat(lambda: loader.encode("Why was my card declined at the shop?"), number=1, repeat=500)
    )
    return {"unit": "s", "prepad": own, "peers": {"batches in source order": peer}, "encode_ms": encode_ms}


def measurements():
    return {"train: banking77": trainers, "predict: banking77": inference}
