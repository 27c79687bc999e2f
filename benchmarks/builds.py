"""Cold builds beside their peers."""

import os
import sys
from functools import partial
from itertools import product
from statistics import median
from timeit import timeit

from benchmarks import equality, inputs, models
from benchmarks.processes import cold_build, cold_python_build, engine_shares, fresh, peak_memory, run_peer
from pipeline import build
from pipeline.graph.housekeeping import disk_size

PEER_NAMES = {
    "tokenizers": "datasets + tokenizers",
    "tokenizers_1": "datasets + tokenizers 1.0",
    "gigatoken": "datasets + gigatoken",
    "word": "datasets + Counter",
    "char": "datasets + Counter",
    "trl": "TRL",
    "trl_pairs": "TRL",
    "lhotse": "Lhotse",
    "lhotse_speeds": "Lhotse",
    "whisper": "datasets + its extractor",
    "datatrove": "datatrove",
}
CHECKS = {"datatrove": equality.same_as_datatrove, "trl": equality.same_conversations, "lhotse": equality.same_features}
CHECKS |= {"trl_pairs": equality.same_pairs, "spans": equality.same_spans}
CHECKS |= {"whisper": equality.same_whisper_features, "lhotse_speeds": equality.same_lengths}
TOKENIZERS_1 = os.environ.get("PREPAD_TOKENIZERS_1_PYTHON")


def text_dataset(path, model="GPT-2", field=None, more=None, **settings):
    is_fitted = model in ("word", "char")
    tokenizer = {"kind": model} if is_fitted else {"kind": "pretrained", "name": models.tokenizer(model)}
    fields = {"text": {"type": "text", "tokenizer": tokenizer, "max_length": 512} | (field or {})} | (more or {})
    return {"splits": {"train": path}, "fields": fields, "batching": {"max_frames": 16384}} | settings


def compare(dataset, peers, build=cold_build):
    """prepad runs three times, around the peers, and its median counts. A peer that takes under 12 s does too."""
    path, text = dataset["splits"]["train"], next(iter(dataset["fields"].values()))
    env = os.environ | ({} if text.get("max_length") else {"NO_MAX_LENGTH": "1"})
    first, built = build(dataset)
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
        is_concatenated = dataset["batching"].get("pack", {}).get("mode") == "concat"
        CHECKS.get(peer, equality.same_stream if is_concatenated else equality.same_ids)(built, folder)
        times = [seconds, *(run_peer(*arguments, env=env)[0] for _ in range(2 * (seconds < 12)))]
        theirs[PEER_NAMES.get(peer, "datasets + tokenizers")] = median(times)
    seconds = median([first, *(build(dataset)[0] for _ in range(2))])
    return {
        "unit": "s",
        "prepad": seconds,
        "peers": theirs,
        "megabytes": path.stat().st_size / 1e6,
        "peak_mb": peak_memory(built),
        "engines": engine_shares(built),
        "disk_mb": disk_size(built.glob("shards/*")) / 1e6,
        "peer_disk_mb": disk_size(folder.glob("[!c]*")) / 1e6,
    }


def cases():
    """Name: a function that gives the dataset, and its peers."""
    found, fastest = {}, ["gigatoken", "tokenizers_1"]
    whole = {"field": {"max_length": None}, "batching": {"max_frames": 16384, "oversize": "alone"}}
    concatenated = {
        "field": {"max_length": None},
        "batching": {"pack": {"length": 4096, "mode": "concat"}, "max_frames": 16384},
    }

    def add(name, source, model, peers, **settings):
        found[name] = lambda: text_dataset(source(), model, **settings), peers

    large = partial(inputs.generated, 1000)
    for model in models.CURRENT:
        add(f"{model}, prose", inputs.prose, model, fastest + ["tokenizers"] * (model == "Llama 3"))
        add(f"{model}, 1 GB", large, model, fastest)
    add("GPT-2, prose", inputs.prose, "GPT-2", ["datatrove", *fastest])
    for model in ("BERT", "T5", "XLM-R"):
        add(f"{model}, prose", inputs.prose, model, ["tokenizers_1"])
    for kind in ("word", "char"):
        add(f"{kind}, prose", inputs.prose, kind, [kind])
    add("word, 1 GB", large, "word", ["word"])
    for model in models.CURRENT:
        add(
            f"{model}, 1 GB of Parquet, packed", partial(inputs.parquet_documents, 1000), model, fastest, **concatenated
        )
    for model in ("Qwen", "Llama 4"):
        add(f"{model}, 500 MB of code", partial(inputs.source_code, 500), model, fastest, **whole)
        add(f"{model}, 500 MB of Chinese", partial(inputs.language, "zh", 500), model, fastest)
        add(f"{model}, 500 MB of Hindi", partial(inputs.language, "hi", 500), model, fastest)
    tags = {"tags": {"type": "tags", "of": "text"}}
    chat = {"type": "chat", "column": "messages", "max_length": 2048}
    packed = {"pack": {"length": 2048}, "max_frames": 16384}

    def conversations(task, model):
        tokenizer = {"kind": "pretrained", "name": models.with_template(model)}
        dataset = {"splits": {"train": inputs.conversations(task)}, "batching": packed}
        if task != "preference pairs":
            return dataset | {"fields": {"text": chat | {"tokenizer": tokenizer}}}
        pair = {"type": "chat", "prompt": "prompt", "tokenizer": tokenizer}
        fields = {"chosen": pair | {"completion": "chosen"}}
        fields["rejected"] = pair | {"completion": "rejected", "tokenizer": {"kind": "shared", "field": "chosen"}}
        return dataset | {"fields": fields, "batching": whole["batching"]}

    for task, model in product(("packed chat", "tool conversations", "preference pairs"), models.TEMPLATES):
        found[f"{task}, {model}"] = partial(conversations, task, model), ["trl_pairs" if "pairs" in task else "trl"]
    windows = {"column": ["question", "context"], "max_length": 384, "stride": 128}
    answer = {"answer": {"type": "span", "of": "text", "start": "start", "text": "answer"}}

    def speech(folder=inputs.speech, **settings):
        fields = {"audio": {"type": "audio", "column": "audio_filepath"} | settings}
        return {"splits": {"train": folder() / "manifest.jsonl"}, "fields": fields, "batching": {"max_frames": 20000}}

    plain = ["tokenizers"]
    return found | {
        "Chinese, BERT": (lambda: text_dataset(inputs.language("zh", 60), "BERT"), plain),
        "Chinese, XLM-R": (lambda: text_dataset(inputs.language("zh", 60), "XLM-R"), [*plain, "tokenizers_1"]),
        "Hindi, XLM-R": (lambda: text_dataset(inputs.language("hi", 60), "XLM-R"), plain),
        "rows of 4 words, BERT": (lambda: text_dataset(inputs.rows_of(4), "BERT"), plain),
        "rows of 100,000 words, GPT-2": (lambda: text_dataset(inputs.rows_of(100_000), **whole), plain),
        "Llama 3, 1 GB of CSV": (lambda: text_dataset(inputs.generated_csv(1000), "Llama 3"), fastest[:1]),
        "Llama 3, 1 GB in gzip": (lambda: text_dataset(inputs.generated_gzip(1000), "Llama 3"), fastest[:1]),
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
        "100,000 spans, BERT": (lambda: text_dataset(inputs.questions(), "BERT", windows, answer), ["spans"]),
        "log-mel features, 5 hours": (speech, ["lhotse"]),
        "log-mel features, 5 hours at three speeds": (partial(speech, speeds=[0.9, 1, 1.1]), ["lhotse_speeds"]),
        "log-mel features, segments of 5 hour-long files": (partial(speech, inputs.long_recordings), ["lhotse"]),
        "Whisper features, 5 hours": (partial(speech, features="pretrained", name="openai/whisper-tiny"), ["whisper"]),
    }


def sources():
    """The seconds of `pipeline.build` on the prose in each form, in a process that has its libraries loaded."""
    import datasets
    import pandas

    frame = pandas.read_json(inputs.prose(), lines=True, dtype=False)
    datasets.Dataset.from_pandas(frame).save_to_disk(saved := fresh("saved"))
    forms, times = {"JSON Lines": inputs.prose(), "save_to_disk folder": saved, "pandas frame": frame}, {}
    for name in [*forms] * 8:
        config = {"datasets": {"data": text_dataset(forms[name], "Llama 3")}, "results": fresh("prepad")}
        times.setdefault(name, []).append(timeit(partial(build, config, quiet=True), number=1))
    return {name: median(own[1:]) for name, own in times.items()}


def measurements():
    def measure(name, **options):
        make, peers = cases()[name]
        return compare(make(), peers[:2] if options else peers, **options)

    in_python = {
        f"build: {name}, pipeline.build": partial(measure, name, build=cold_python_build)
        for name in ("Llama 3, prose", "Llama 3, 1 GB")
    }
    return {f"build: {name}": partial(measure, name) for name in cases()} | in_python | {"cost: sources": sources}
