"""Cold builds beside their peers."""

import os
import sys
from statistics import median

from benchmarks import equality, inputs
from benchmarks.processes import cold_build, peak_memory, run_peer

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
PEER_NAMES = {
    "tokenizers": "datasets + tokenizers",
    "tokenizers_1": "datasets + tokenizers 1.0",
    "gigatoken": "datasets + gigatoken",
    "word": "datasets + Counter",
    "char": "datasets + Counter",
    "trl": "TRL",
    "lhotse": "Lhotse",
    "datatrove": "datatrove",
}
CHECKS = {"datatrove": equality.same_as_datatrove, "trl": equality.same_conversations, "lhotse": equality.same_features}
TOKENIZERS_1 = os.environ.get("PREPAD_TOKENIZERS_1_PYTHON")


def text_dataset(path, model="GPT-2", field=None, more=None, **settings):
    tokenizer = {"kind": "pretrained", "name": inputs.tokenizer(MODELS[model])} if model in MODELS else {"kind": model}
    fields = {"text": {"type": "text", "tokenizer": tokenizer, "max_length": 512} | (field or {})} | (more or {})
    return {"splits": {"train": path}, "fields": fields, "batching": {"max_frames": 16384}} | settings


def compare(dataset, peers):
    """prepad runs three times, around the peers, and its median counts. A peer that takes under 12 s does too."""
    path, text = dataset["splits"]["train"], dataset["fields"].get("text", {})
    env = os.environ | ({} if text.get("max_length") else {"NO_MAX_LENGTH": "1"})
    first, built = cold_build(dataset)
    theirs = {}
    for peer in peers:
        if peer == "tokenizers_1" and not TOKENIZERS_1:
            continue
        own = inputs.in_pieces(path, os.cpu_count()) if peer == "datatrove" else path
        arguments = (
            peer,
            own,
            text.get("tokenizer", {}).get("name", "-"),
            TOKENIZERS_1 if peer == "tokenizers_1" else sys.executable,
        )
        seconds, folder = run_peer(*arguments, env=env)
        CHECKS.get(peer, equality.same_ids)(built, folder)
        times = [seconds, *(run_peer(*arguments, env=env)[0] for _ in range(2 * (seconds < 12)))]
        theirs[PEER_NAMES.get(peer, "datasets + tokenizers")] = median(times)
    seconds = median([first, *(cold_build(dataset)[0] for _ in range(2))])
    return {
        "unit": "s",
        "prepad": seconds,
        "peers": theirs,
        "megabytes": path.stat().st_size / 1e6,
        "peak_mb": peak_memory(built),
    }


def cases():
    """Name: a function that gives the dataset, and its peers."""
    found = {}
    for size, source in (("prose", inputs.prose), ("1 GB", lambda: inputs.generated(1000))):
        for model in MODELS:
            peers = ["tokenizers", *(["datatrove", "gigatoken"] if model == "GPT-2" else []), "tokenizers_1"]
            found[f"{model}, {size}"] = lambda source=source, model=model: text_dataset(source(), model), peers
        for kind in ("word", "char"):
            found[f"{kind}, {size}"] = lambda source=source, kind=kind: text_dataset(source(), kind), [kind]
    whole = {"field": {"max_length": None}, "batching": {"max_frames": 16384, "oversize": "alone"}}
    tags = {"tags": {"type": "tags", "of": "text"}}
    chat = {"type": "chat", "column": "messages", "max_length": 2048}
    packed = {"pack": {"length": 2048}, "max_frames": 16384}
    audio = {"fields": {"audio": {"type": "audio", "column": "audio_filepath"}}, "batching": {"max_frames": 20000}}
    plain = ["tokenizers"]
    return found | {
        "Chinese, BERT": (lambda: text_dataset(inputs.language("zh"), "BERT"), plain),
        "Chinese, GPT-2": (lambda: text_dataset(inputs.language("zh")), plain),
        "Chinese, XLM-R": (lambda: text_dataset(inputs.language("zh"), "XLM-R"), [*plain, "tokenizers_1"]),
        "Hindi, XLM-R": (lambda: text_dataset(inputs.language("hi"), "XLM-R"), plain),
        "source code, SmolLM2": (lambda: text_dataset(inputs.source_code(), "SmolLM2", **whole), plain),
        "rows of 4 words, BERT": (lambda: text_dataset(inputs.rows_of(4), "BERT"), plain),
        "rows of 100,000 words, GPT-2": (lambda: text_dataset(inputs.rows_of(100_000), **whole), plain),
        "CSV, GPT-2": (lambda: text_dataset(inputs.prose_csv()), plain),
        "gzip, GPT-2": (lambda: text_dataset(inputs.prose_gzip()), plain),
        "1,000 rows, GPT-2": (lambda: text_dataset(inputs.small()), plain),
        "tagging, BERT": (
            lambda: text_dataset(inputs.shaped("tagging"), "BERT", {"column": "words"}, tags),
            ["tagging"],
        ),
        "pairs, BERT": (lambda: text_dataset(inputs.shaped("pairs"), "BERT", {"column": ["a", "b"]}), ["pairs"]),
        "documents, BERT": (
            lambda: text_dataset(inputs.shaped("documents"), "BERT", {"type": "document"}),
            ["documents"],
        ),
        "chat with packing, SmolLM2": (
            lambda: text_dataset(inputs.shaped("chat"), "SmolLM2", chat, batching=packed),
            ["trl"],
        ),
        "log-mel features, 5 hours": (
            lambda: {"splits": {"train": inputs.speech() / "manifest.jsonl"}} | audio,
            ["lhotse"],
        ),
    }


def measurements():
    return {
        f"build: {name}": lambda make=make, peers=peers: compare(make(), peers)
        for name, (make, peers) in cases().items()
    }
