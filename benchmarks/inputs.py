"""Benchmark inputs, made once from the corpora and from seeds."""

import bz2
import csv
import gzip
import json
import os
import random
import re
import shutil
import sysconfig
from collections import Counter
from functools import cache, wraps
from itertools import cycle, islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from pipeline.ragged import Ragged, join_rows, offsets_of

WORK = Path(os.environ.get("PREPAD_BENCHMARKS", "build/benchmarks")).absolute()
COMMON_WORDS = 100_000


def corpus(name):
    if "PREPAD_CORPORA" not in os.environ:
        raise SystemExit("Skipping the benchmarks: PREPAD_CORPORA is not set.")
    return Path(os.environ["PREPAD_CORPORA"], name).absolute()


def made_once(name):
    """The function writes to the path that it is given; calling it returns that path."""

    def decorate(write):
        @wraps(write)
        def path_of(*arguments):
            path = WORK / "inputs" / name.format(*arguments)
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write(partial := path.with_name("partial-" + path.name), *arguments)
                partial.rename(path)
            return path

        return path_of

    return decorate


def write_records(path, records):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@made_once("prose.jsonl")
def prose(path):
    path.write_bytes(bz2.decompress(corpus("prose/paragraphs.jsonl.bz2").read_bytes()))


@cache
def paragraphs():
    return [json.loads(line)["text"] for line in prose().read_bytes().splitlines()]


@made_once("generated-{}.jsonl")
def generated(path, megabytes):
    """Words drawn as often as in the prose. The rare ones give way to a power-law tail of new words without end,
    so that the vocabulary grows with the text, at about the rate of the prose's own."""

    def table(words):
        return Ragged.from_arrays(
            [np.frombuffer(json.dumps(w, ensure_ascii=False)[1:-1].encode(), np.uint8) for w in words]
        )

    words, counts = zip(*Counter(" ".join(paragraphs()).split()).most_common(), strict=True)
    stems = [word for word in words if word.isalpha()][:40_000]
    endings = [stem[-3:].lower() + mark for stem in stems[200:2200] for mark in ("", ",", "", ".")]
    heads, tails = table(" " + word for word in (*words[:COMMON_WORDS], *stems)), table(["", *endings])
    lottery = np.repeat(np.minimum(np.arange(len(words)), COMMON_WORDS), counts).astype(np.int32)
    sizes, rng = np.array([len(text.split()) for text in paragraphs()]), np.random.default_rng(0)
    with open(path, "wb") as file:
        while file.tell() < megabytes * 1e6:
            groups = offsets_of(rng.choice(sizes[sizes > 0], 20_000))
            head = lottery[rng.integers(len(lottery), size=groups[-1])].astype(np.int64)
            tail, rare = np.zeros_like(head), np.flatnonzero(head == COMMON_WORDS)
            rank = np.minimum(COMMON_WORDS * rng.pareto(0.7, len(rare)), 1e15).astype(np.int64)
            head[rare], tail[rare] = (
                COMMON_WORDS + rank % len(stems),
                1 + (rank // len(stems) + 7 * rank) % len(endings),
            )
            texts = join_rows(heads.take(head), tails.take(tail)).merged(groups)
            texts = texts.slices(np.arange(len(texts)), 1, texts.lengths - 1)
            file.write(join_rows(list(b'{"text": "'), texts, list(b'"}\n')).values)


def _chain(units, joint, megabytes, per_row):
    """New text from a little real text: each unit follows one that it follows there."""
    following, rng = {}, random.Random(0)
    for first, second in zip(units, [*units[1:], units[0]], strict=True):
        following.setdefault(first, []).append(second)
    unit = units[0]
    for _ in range(int(megabytes * 1e6 * len(units) / len(joint.join(units).encode()) / per_row)):
        yield {
            "text": joint.join(
                [unit := rng.choice(following[unit]) for _ in range(rng.randint(per_row // 2, per_row * 3 // 2))]
            )
        }


@made_once("{}-{}.jsonl")
def language(path, code, megabytes):
    articles = json.loads(corpus(f"xquad/xquad.{code}.json").read_bytes())["data"]
    text = " ".join(paragraph["context"] for article in articles for paragraph in article["paragraphs"])
    units, joint, per_row = (list(text), "", 150) if code == "zh" else (text.split(), " ", 60)
    write_records(path, _chain(units, joint, megabytes, per_row))


@made_once("code-{}.jsonl")
def source_code(path, megabytes):
    """The Python, C and C++ files of the installed packages, from the first again if they are too few."""
    files = sorted(file for file in Path(sysconfig.get_path("purelib")).rglob("*") if file.suffix in (".py", ".h"))
    files = [file for file in files if file.stat().st_size < 250_000]  # datasets fails on much longer JSON lines.
    texts = (text for file in cycle(files) if (text := file.read_text(encoding="utf-8", errors="replace")).strip())
    with open(path, "w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            file.write(json.dumps({"text": next(texts)}, ensure_ascii=False) + "\n")


@made_once("documents-{}.parquet")
def parquet_documents(path, megabytes):
    """The generated text in documents of 20 paragraphs, as crawls are published: zstd, 10,000 rows to a group."""
    schema = pa.schema([("text", pa.string())])
    with open(generated(megabytes), "rb") as lines, parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        while texts := [json.loads(line)["text"] for line in islice(lines, 200_000)]:
            writer.write_table(
                pa.table({"text": ["\n\n".join(texts[at : at + 20]) for at in range(0, len(texts), 20)]})
            )


@made_once("words-{}.jsonl")
def rows_of(path, count):
    words = " ".join(paragraphs()[: 150_000 if count < 10 else None]).split()
    write_records(path, ({"text": " ".join(words[at : at + count])} for at in range(0, len(words), count)))


@made_once("lines-{}.txt")
def short_lines(path, millions):
    """One to four words a line."""
    words, rng = " ".join(paragraphs()).split(), np.random.default_rng(0)
    ends = np.cumsum(rng.integers(1, 5, 10**6)).tolist()
    with open(path, "wb") as file:
        blocks = [
            "".join(" ".join(words[first + a : first + b]) + "\n" for a, b in pairwise([0, *ends])).encode()
            for first in range(0, 5 * ends[-1], ends[-1])
        ]
        file.writelines(islice(cycle(blocks), millions))


@made_once("generated-{}.csv")
def generated_csv(path, megabytes):
    with open(generated(megabytes), "rb") as lines, open(path, "w", newline="", encoding="utf-8") as file:
        (writer := csv.writer(file)).writerow(("id", "text"))
        writer.writerows(enumerate(json.loads(line)["text"] for line in lines))


@made_once("generated-{}.jsonl.gz")
def generated_gzip(path, megabytes):
    with open(generated(megabytes), "rb") as plain, gzip.open(path, "wb", 1) as packed:
        shutil.copyfileobj(plain, packed)


@made_once("small.jsonl")
def small(path):
    write_records(path, ({"text": text} for text in paragraphs()[:1000]))


@made_once("pieces-{1}-{0.stem}")
def in_pieces(path, source, count):
    """The same rows in `count` files."""
    path.mkdir()
    size = source.stat().st_size
    with open(source, "rb") as file:
        for number in range(count):
            wanted = size * (number + 1) // count - file.tell()
            (path / f"{number:05}.jsonl").write_bytes(file.read(wanted) + file.readline() if wanted > 0 else b"")


@made_once("{}.jsonl")
def shaped(path, task):
    texts = paragraphs()
    rows = {
        "pairs": ({"a": a, "b": b} for a, b in zip(texts[::2], texts[1::2], strict=False)),
        "documents": ({"text": texts[at : at + 3 + at % 5]} for at in range(0, len(texts), 5)),
        "tagging": (
            {"words": words, "tags": ["B-NAME" if word[0].isupper() else "O" for word in words]}
            for words in map(str.split, texts[:200_000])
        ),
    }
    write_records(path, rows[task])


@made_once("{}.jsonl")
def conversations(path, task):
    """100,000 of them, with the prose's paragraphs for texts. Those with tools draw on 2,000 different ones."""
    texts, rng = cycle(paragraphs()), random.Random(0)
    names = [word for word, _ in Counter(re.findall("[a-z]{5,}", " ".join(paragraphs()[:20_000]))).most_common(2000)]

    def turn(role):
        return {"role": role, "content": next(texts)}

    def tool(name):
        properties = {key: {"type": "string", "description": f"The {key} to use"} for key in rng.sample(names, 2)}
        parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        function = {"name": f"find_{name}", "description": next(texts)[:80], "parameters": parameters}
        return {"type": "function", "function": function}

    def record(number):
        if task == "preference pairs":
            return {"prompt": [turn("user")], "chosen": [turn("assistant")], "rejected": [turn("assistant")]}
        if task == "packed chat":
            return {"messages": [turn(role) for role in ("user", "assistant") * (1 + number % 2)]}
        own = rng.sample(tools, 1 + number % 3)
        arguments = {key: rng.choice(names) for key in own[0]["function"]["parameters"]["properties"]}
        call = {"type": "function", "function": {"name": own[0]["function"]["name"], "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"messages": [turn("user"), calling, turn("tool"), turn("assistant")], "tools": json.dumps(own)}

    tools = list(map(tool, names))
    write_records(path, map(record, range(100_000)))


@made_once("speech")
def speech(path):
    """Copies of the samples, five hours in all. Neither system knows one file from another."""
    manifest = corpus("librispeech_samples/manifest.jsonl")
    samples, records = list(map(json.loads, manifest.read_bytes().splitlines())), []
    path.mkdir()
    while sum(record["duration"] for record in records) < 5.1 * 3600:
        record = samples[len(records) % len(samples)]
        shutil.copy(manifest.parent / record["audio_filepath"], path / f"{len(records)}.flac")
        records.append(record | {"audio_filepath": f"{len(records)}.flac"})
    write_records(path / "manifest.jsonl", records)


@made_once("long-recordings")
def long_recordings(path):
    """The same sounds, joined into files of an hour."""
    import soundfile

    path.mkdir()
    records, files, hour = [], {}, 3600 * 16000
    for number, line in enumerate((speech() / "manifest.jsonl").read_bytes().splitlines()):
        samples, name = soundfile.read(speech() / f"{number}.flac", dtype="int16")[0], f"{len(files) - 1}.flac"
        if not files or (files[name].frames > hour and len(files) < 5):
            files[name := f"{len(files)}.flac"] = soundfile.SoundFile(path / f"{len(files)}.flac", "w", 16000, 1)
        place = {"audio_filepath": name, "offset": files[name].frames / 16000, "duration": len(samples) / 16000}
        records.append(json.loads(line) | place)
        files[name].write(samples)
    for file in files.values():
        file.close()
    write_records(path / "manifest.jsonl", records)


@made_once("questions.jsonl")
def questions(path):
    """100,000 passages of three paragraphs, all different. An answer is a word of letters."""
    texts, rng = paragraphs(), random.Random(0)

    def record(at):
        context = " ".join(texts[at : at + 3]) + " The end."
        word = rng.choice(list(re.finditer(r"(?<![^ ])[A-Za-z]+(?= )", context)))
        return {
            "question": " ".join(texts[at + 3].split()[:8])[:60] + "?",
            "context": context,
            "start": word.start(),
            "answer": word[0],
        }

    write_records(path, map(record, range(0, 300_000, 3)))
