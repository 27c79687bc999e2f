"""Guess splits and fields from a user's files."""

import os
import re
from dataclasses import dataclass
from statistics import mean
from typing import Any

from pipeline.config import Read
from pipeline.errors import InputError, listed
from pipeline.fields.label import sorted_classes
from pipeline.fields.values import is_missing, spelled_class, spelled_list
from pipeline.init.sampling import Columns, is_conversation, propose_read, sample_columns
from pipeline.sources.base import Piece
from pipeline.sources.files import COMPRESSIONS, Files

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<valid>(?:news)?dev(?:el|elopment)?|val(?:id|idation)?|eval(?:uation)?)"
    r"|(?P<test>(?:news|dev)?test(?:ing|[ab])?))(?:set|data)?"
)
_INSTRUCTIONS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
_AUDIO = re.compile(r".*\.(wav|flac|ogg|opus|mp3|aiff?|sph)", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(.*[\W_])?(id|idx|index|uuid|url|date|time|timestamp)|unnamed.*|", re.IGNORECASE)
_TARGET = re.compile(r"label|class|categor|target|intent|sentiment|tag|topic", re.IGNORECASE)
Settings = dict[str, Any]


@dataclass
class Proposal:
    splits: dict[str, Any]
    read: Read
    fields: dict[str, Settings]
    unused: list[str]


def propose(paths: list[str], read: Read, tokenizer: str | None) -> Proposal:
    splits = _splits(Files(paths, read).pieces())
    sources = {name: Files(files, read).pieces() for name, files in splits.items()}
    read = propose_read(sources["train"][0], read)
    samples = {name: _with_lists(sample_columns(own, read)) for name, own in sources.items()}
    pretrained = {"kind": "pretrained", "name": tokenizer} if tokenizer else None
    columns = samples["train"]
    if sources["train"][0].format == "conll":
        columns = {name: columns[name] for name in ("words", "tags") if name in columns}
    fields, used = _chat(columns, pretrained) or _plain(columns, pretrained)
    if not any(settings["type"] in ("text", "chat", "document", "audio", "array") for settings in fields.values()):
        raise InputError(f"{paths[0]}: no column looks like text or audio. Columns found: {listed(columns)}.")
    for name, settings in fields.items():
        _allow_for_other_splits(settings, settings.get("column", name), samples)
    return Proposal(splits, read, fields, [name for name in columns if name not in used])


def _with_lists(columns: Columns) -> Columns:
    """Read a column as lists if each of its cells spells one."""
    for name, values in columns.items():
        if all(isinstance(value, str) and value[:1] in ("", "[") for value in values) and any(values):
            lists = [spelled_list(value) if value else None for value in values]
            columns[name] = values if any(isinstance(each, str) for each in lists) else lists
    return columns


def _split_of(path: str) -> str:
    """By the last word of the file's name that names a split, or else by its folder's whole name."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", os.path.basename(path))
    for word in [*reversed(words), os.path.basename(os.path.dirname(path))]:
        if match := _SPLIT_WORD.fullmatch(word.lower()):
            return str(match.lastgroup)
    return "train"


def _splits(sources: list[Piece]) -> dict[str, Any]:
    groups: dict[str, list[Piece]] = {}
    for source in sources:
        groups.setdefault(_split_of(source.paths[0]), []).append(source)
    if "train" not in groups:
        groups["train"] = groups.pop("valid" if "valid" in groups else "test")
    return {name: _files(groups[name]) for name in ("train", "valid", "test") if name in groups}


def _files(sources: list[Piece]) -> Any:
    """Two text files such as train.en and train.de are line-aligned."""
    paths = [source.paths[0] for source in sources]
    bare = [os.path.splitext(path)[0] if os.path.splitext(path)[1].lower() in COMPRESSIONS else path for path in paths]
    stems, endings = zip(*map(os.path.splitext, bare), strict=True)
    if (
        len(paths) == len(set(endings)) == 2
        and len(set(stems)) == 1
        and {source.format for source in sources} == {"text"}
    ):
        return dict(zip(("source", "target"), paths, strict=True))
    return paths[0] if len(paths) == 1 else paths


def _chat(columns: Columns, tokenizer: Settings | None) -> tuple[dict[str, Settings], set[str]] | None:
    found: Settings = next(({"column": name} for name, values in columns.items() if is_conversation(values[0])), {})
    for prompt, completion in _INSTRUCTIONS:
        if prompt in columns and completion in columns and (not found or found.get("column") == prompt):
            found = {
                "prompt": [prompt, *(name for name in ("input", "context") if name in columns)],
                "completion": completion,
            }
    if not found:
        return None
    found |= {name: name for name in ("system", "tools") if name in columns}
    used = {name for value in found.values() for name in (value if isinstance(value, list) else [value])}
    return {
        "chat": {"type": "chat", "tokenizer": tokenizer or {"kind": "pretrained", "name": CHAT_TOKENIZER}} | found
    }, used


def _plain(columns: Columns, tokenizer: Settings | None) -> tuple[dict[str, Settings], set[str]]:
    kinds = {name: kind for name in columns if (kind := _kind(name, columns))}
    speech = "audio" in kinds.values()
    has_target = any(_TARGET.search(name) for name, kind in kinds.items() if kind in ("label", "multilabel", "number"))
    fields: dict[str, Settings] = {}
    names: dict[str, str] = {}
    owner = None
    for column, kind in sorted(
        kinds.items(),
        key=lambda item: ("audio", "array", "text").index(item[1]) if item[1] in ("audio", "array", "text") else 3,
    ):
        if (speech and column in ("duration", "offset")) or (
            has_target and kind in ("label", "number") and not _TARGET.search(column)
        ):
            continue
        name = "audio" if kind == "audio" else re.sub(r"\W+", "_", column.lower()).strip("_")[:60] or kind
        name = re.sub(r"^(\d+)_(.+)", r"\2\1", name)
        while name in fields or name in ("row", "labels"):
            name += "_"
        names[column], settings = name, dict[str, Any](type=kind) | ({} if name == column else {"column": column})
        if kind in ("text", "document"):
            spaced = any(" " in str(value) for value in columns[column][:200]) or str(columns[column][0]).isascii()
            own = tokenizer or {
                "kind": "word" if spaced and not speech and not _is_unspaced(columns[column]) else "char"
            }
            settings["tokenizer"] = (
                {"kind": "shared", "field": owner} if owner else own | ({"blank": True} if speech else {})
            )
            owner = owner or name
            settings |= (
                {"bos": not tokenizer, "eos": True, "labels": "teacher_forcing"}
                if column == "target" and "source" in columns
                else {}
            )
        if kind == "tags":
            settings["of"] = names[_words_for(column, columns) or ""]
        fields[name] = settings
    return fields, set(names)


def _is_unspaced(values: list[Any]) -> bool:
    """Chinese, Japanese and Thai."""
    text = "".join(map(str, values[:200]))
    return len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", text)) > len(text) / 3


def _words_for(name: str, columns: Columns) -> str | None:
    """The column of word lists that this one has an item for each word of."""
    for other, words in columns.items():
        if other != name and other in ("words", "tokens") and name not in ("words", "tokens"):
            pairs = zip(columns[name], words, strict=True)
            if all(isinstance(a, list) and isinstance(b, list) and len(a) == len(b) for a, b in pairs):
                return other
    return None


def _kind(name: str, columns: Columns) -> str | None:
    values = [value for value in columns[name] if not is_missing(value) and value != ""]
    if not values or _IDENTIFIER.fullmatch(name):
        return None
    if all(isinstance(value, list) for value in values):
        items = [item for value in values for item in value]
        if not items or not all(isinstance(item, str | int | float) for item in items):
            return None
        if name in ("words", "tokens"):
            return "text"
        if _words_for(name, columns):
            return "tags"
        if any(isinstance(item, float) for item in items):
            return "number" if len(set(map(len, values))) == 1 else None
        return "document" if mean(len(str(item)) for item in items) > 25 or _is_unspaced(items) else "multilabel"
    if not all(isinstance(value, str | int | float) for value in values):
        return None
    texts = list(map(spelled_class, values))
    distinct = len(set(texts))
    if all(map(_AUDIO.fullmatch, texts)):
        return "audio"
    if all(text.lower().endswith(".npy") for text in texts):
        return "array"
    if distinct == 1 and len(texts) > 20 and not _TARGET.search(name):
        return None
    few = distinct <= max(2, len(texts) // 4) and distinct <= 2000
    if (
        all(re.fullmatch(r"\d+(,\d+)*", text) for text in texts)
        and any("," in text for text in texts)
        and len({part for text in texts for part in text.split(",")}) < distinct / 2
    ):
        return "multilabel"
    parts = {part.strip() for text in texts for part in text.split(",")}
    if _TARGET.search(name) and len(parts) < distinct and not any(map(str.isdecimal, parts)):
        return "multilabel"
    if all(re.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?", text) for text in texts):
        whole = all(
            re.fullmatch(r"[-+]?\d+(\.0)?" if few and _TARGET.search(name) else r"[-+]?\d+", text) for text in texts
        )
        return "number" if not whole else "label" if few or _TARGET.search(name) else None
    words = mean(len(text.split()) for text in texts)
    if _TARGET.search(name) and words < 3 and "source" not in columns:
        return "label"
    if (
        words >= 4
        or len(columns) == 1
        or name in ("text", "source", "target")
        or (not few and (words >= 2 or _is_unspaced(texts)))
    ):
        return "text"
    return "label" if few and distinct > 1 else None


def _allow_for_other_splits(settings: Settings, column: str, samples: dict[str, Columns]) -> None:
    if settings["type"] == "chat":
        return
    by_split = {name: sample.get(column, [None]) for name, sample in samples.items()}
    blank = ("",) if settings["type"] in ("label", "number", "audio", "array") else ()
    if any(is_missing(value) or value in blank for values in by_split.values() for value in values):
        settings["optional"] = True
    if settings["type"] in ("label", "multilabel", "tags"):

        def items(value: Any) -> list[Any]:
            return (
                value
                if isinstance(value, list)
                else str(value).split(",")
                if settings["type"] == "multilabel"
                else [value]
            )

        classes = {
            name: {spelled_class(item) for value in values if not is_missing(value) for item in items(value)}
            - {"", "-100"}
            for name, values in by_split.items()
        }
        if {"-1"} in classes.values() and "-1" not in classes["train"]:  # as in GLUE's test splits
            settings["unlabelled"] = -1
            classes = {name: own - {"-1"} for name, own in classes.items()}
        if (union := set().union(*classes.values())) != classes["train"]:
            settings["classes"] = sorted_classes(union)
