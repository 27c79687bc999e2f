"""Guess from the names of a user's files which are data, which split each is, and which belong side by side."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pipeline.config import Read
from pipeline.errors import InputError, listed
from pipeline.object_store import ObjectStore, is_remote
from pipeline.sources.files import COMPRESSIONS, UNREADABLE, speech_pieces
from pipeline.sources.matching import matches
from pipeline.sources.rows import FILE, FOLDER

SPLITS = "train", "valid", "test"
_SPLIT_WORD = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<valid>(?:news)?dev(?:el|elopment)?|val(?:id|idation)?|eval(?:uation)?|testa)"
    r"|(?P<test>(?:news|dev)?test(?:ing|b)?))(?:set|data)?"
)
_NOTES = re.compile(
    r"(?i)(readme|licen[cs]e|source|notice|citation|copying|changelog|cc-by)[^/]*|[^/]*\.(md|html?|py|sh|ya?ml|jinja|log)"
)
_LANGUAGE = re.compile(r"[a-z]{2}([_-][A-Za-z]{2})?|[a-z]{3}_[A-Z][a-z]{3}|eng|deu|fra|spa|ita|por|nld|rus|zho|jpn|ara")
# The last word of a name that says which column a file holds.
_ROLES = {
    **dict.fromkeys(["src", "source", "article", "input", "inputs"], "source"),
    **dict.fromkeys(["tgt", "trg", "target", "title", "summary", "output", "outputs"], "target"),
    **dict.fromkeys(["text", "texts", "sentences", "sents"], "text"),
    **dict.fromkeys(["label", "labels"], "label"),
    **dict.fromkeys(["in", "words", "tokens"], "words"),
    **dict.fromkeys(["out", "tags"], "tags"),
}
_CLASS_WORDS = {"pos", "neg", "neu", "positive", "negative", "neutral", "spam", "ham"}


@dataclass
class Arrangement:
    splits: dict[str, Any]
    ignored: list[str] = field(default_factory=list)
    class_column: str | None = None  # where a row's file or folder is its class


def split_named(word: str) -> str | None:
    return match.lastgroup if (match := _SPLIT_WORD.fullmatch(word.lower())) else None


def _bare_name(path: str) -> str:
    stem, ending = os.path.splitext(name := os.path.basename(path))
    return (stem if ending.lower() in COMPRESSIONS else name).removesuffix(".txt")


def _split_of(path: str, folders_above: int) -> str | None:
    """By the last word of the file's name that names a split, or else by a folder's whole name."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", os.path.basename(path))
    folders = os.path.dirname(path).split("/")[::-1][:folders_above]
    return next(filter(None, map(split_named, [*reversed(words), *folders])), None)


def data_files(arguments: list[str], store: ObjectStore) -> list[str]:
    """What a folder or a glob matches, less notes and sounds. A file that is named by itself is always taken."""
    found = []
    for argument in arguments:
        if not is_remote(argument) and os.path.exists(os.path.join(argument, "dataset_dict.json")):
            found += data_files(sorted(each.path for each in os.scandir(argument) if each.is_dir()), store)
        elif paths := matches(argument, store):
            found += paths
        else:
            raise InputError(f"{argument}: no such file, or nothing matches.")
    kept = [p for p in found if not _NOTES.fullmatch(os.path.basename(p)) or _split_of(p, 0) or _role(p)]
    kept = [path for path in kept if os.path.splitext(path)[1].lower() not in UNREADABLE]
    return list(dict.fromkeys(kept or found))


def speech_folders(paths: list[str], arguments: list[str]) -> Arrangement | None:
    """Those of Kaldi or LibriSpeech. Each is named as a whole."""
    pieces, splits = speech_pieces(paths, Read()), dict[str, list[str]]()
    for piece in pieces:
        folder = os.path.dirname(piece.paths[0])
        if piece.format == "librispeech":  # subset/speaker/chapter
            subset = os.path.dirname(os.path.dirname(folder))
            folder = subset if any(subset.startswith(os.path.normpath(each)) for each in arguments) else arguments[0]
        splits.setdefault(_split_of(os.path.abspath(folder), 0) or "train", []).append(folder or ".")
    return (
        Arrangement({name: _one_or_all(list(dict.fromkeys(splits[name]))) for name in SPLITS if name in splits})
        if pieces
        else None
    )


def arranged(paths: list[str], format_of: Callable[[str], str]) -> Arrangement:
    if arrangement := _class_folders(paths, format_of):
        return arrangement
    groups: dict[str | None, list[str]] = {}
    for path in paths:
        groups.setdefault(_split_of(path, 1), []).append(path)
    named = [path for split in SPLITS for path in groups.get(split, ())]
    if "train" not in groups and (others := groups.get(None)):
        kinds = Counter(
            map(format_of, named or others[:50])
        )  # Plain text beside tables is a list of classes, or notes.
        kind = max(kinds, key=lambda each: (each != "text", kinds[each]))
        groups["train"] = [path for path in others if (len(kinds) == 1 and not named) or format_of(path) == kind]
    splits = {split: groups[split] for split in SPLITS if groups.get(split)}
    used = {path for own in splits.values() for path in own}
    ignored, first = [path for path in paths if path not in used], next(iter(splits.values()))
    if format_of(first[0]) not in ("text", "conll") or len(first) == 1 or not all(map(_role_or_class, first)):
        return Arrangement({split: _one_or_all(own) for split, own in splits.items()}, ignored)
    if not any(map(_role, first)):
        return Arrangement({split: _one_or_all(own) for split, own in splits.items()}, ignored, FILE)
    columns = _columns_of(first)
    return Arrangement({split: _aligned(own, columns) for split, own in splits.items()}, ignored)


def _one_or_all(paths: list[str]) -> Any:
    """The files of `save_to_disk` are named by their folder, which lists them."""
    folders = {os.path.dirname(path) for path in paths}
    if len(folders) == 1 and os.path.exists(os.path.join(folder := folders.pop(), "state.json")):
        return folder or "."
    return paths[0] if len(paths) == 1 else paths


def _class_folders(paths: list[str], format_of: Callable[[str], str]) -> Arrangement | None:
    """Several folders side by side, with a text in each file."""
    counts = Counter(os.path.dirname(path) for path in paths if not _role(path) and not _split_of(path, 1))
    parents = Counter(map(os.path.dirname, counts))
    deepest = max((folder.count("/") for folder in counts), default=0)
    folders = [each for each in counts if parents[os.path.dirname(each)] > 1 and each.count("/") == deepest and each]
    folders = [each for each in folders if os.path.basename(each) not in ("unsup", "unlabeled", "unlabelled")]
    members = [path for path in paths if os.path.dirname(path) in folders]
    if len(members) <= len(folders) or any(format_of(p) not in ("text", "csv", "tsv") for p in members[:3]):
        return None
    if any(re.search(r"\.(csv|tsv)$", path) for path in members[:3]):
        return None
    splits: dict[str, list[str]] = {}
    for folder in folders:
        splits.setdefault(_split_of(os.path.dirname(folder), 0) or "train", []).append(folder)
    ignored = [
        os.path.dirname(p) if counts[os.path.dirname(p)] > 9 else p for p in paths if os.path.dirname(p) not in folders
    ]
    return Arrangement({name: splits[name] for name in SPLITS if name in splits}, list(dict.fromkeys(ignored)), FOLDER)


def _role(path: str) -> str | None:
    words = [word for word in re.split(r"[._]", _bare_name(path)) if not split_named(word)]
    ending = _bare_name(path).rpartition(".")[2]
    if _LANGUAGE.fullmatch(ending) and ending not in _ROLES and "." in _bare_name(path):
        return ending
    return _ROLES.get(words[-1]) if words else None


def _role_or_class(path: str) -> bool:
    return bool(_role(path)) or re.split(r"[._-]", _bare_name(path))[-1].lower() in _CLASS_WORDS


def _columns_of(paths: list[str]) -> dict[str, str]:
    """Each role's column. Languages run as a name such as `de-en` says, or else in the order of the files."""
    roles = list(dict.fromkeys(filter(None, map(_role, paths))))
    languages = [role for role in roles if role not in _ROLES.values()]
    if len(languages) > 2:
        raise InputError(f"These files are in the languages {listed(languages)}.\nName those of two, the source first.")
    if "-".join(languages[::-1]) in paths[0]:
        languages.reverse()
    order = ["source", "target", "text", "words", "tags", "label"]
    columns = dict(zip(languages, order, strict=False)) if len(languages) == 2 else dict.fromkeys(languages, "text")
    return columns | {role: role for role in order if role in roles}


def _aligned(paths: list[str], columns: dict[str, str]) -> Any:
    if len(columns) == 1:
        return _one_or_all(paths)

    def rest_of_name(path: str) -> str:
        return os.path.dirname(path) + re.sub(r"[^._]+$", "", _bare_name(path))

    files = {
        column: sorted((p for p in paths if _role(p) == role), key=rest_of_name) for role, column in columns.items()
    }
    if len({len(own) for own in files.values() if own}) > 1:
        counts = ", ".join(f"{len(own)} for {role}" for role, own in zip(columns, files.values(), strict=True))
        raise InputError(
            f"These files look line-aligned, but there are {counts}.\nName the files that belong together."
        )
    return {column: _one_or_all(own) for column, own in files.items() if own}
