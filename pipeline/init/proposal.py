"""From a user's files to the settings of a dataset."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.config import Read
from pipeline.errors import InputError, listed, quoted
from pipeline.init.chat import chat_fields
from pipeline.init.fields import (
    Settings,
    allow_for_all_splits,
    columns_used,
    plain_fields,
    question_fields,
    repeated_positives,
)
from pipeline.init.formats import document_of, format_of, is_lhotse, proposed_read, split_keys
from pipeline.init.sampling import Sample, sample_of, with_lists
from pipeline.init.speech import sounds_in
from pipeline.init.splits import Arrangement, arranged, data_files, speech_folders, split_named
from pipeline.object_store import ObjectStore, is_remote
from pipeline.sources.files import Files, piece_for
from pipeline.sources.formats.streams import RawFile
from pipeline.sources.rows import FOLDER

_CHOICES = "Give --format as one of jsonl, json, csv, tsv, text, fasttext or conll, or write the config by hand."
_SPLIT_COLUMNS = "split", "set", "subset", "partition", "fold"


@dataclass
class Proposal:
    splits: dict[str, Any]
    read: Read
    fields: dict[str, Settings]
    unused: list[str]  # columns
    ignored: list[str]  # files
    distinct: list[str]


def propose(arguments: list[str], read: Read, tokenizer: str | None) -> Proposal:
    store = ObjectStore()
    with tempfile.TemporaryDirectory() as downloads:

        @cache
        def local_path(path: str) -> str:
            if not is_remote(path):
                return path
            store.download(path, copy := Path(downloads, os.urandom(8).hex()))
            return str(copy)

        return _Guesser(read, store, local_path).proposal(arguments, tokenizer)


class _Guesser:
    def __init__(self, read: Read, store: ObjectStore, local_path: Callable[[str], str]) -> None:
        self._given, self._store, self._local_path = read, store, local_path
        self._format = cache(self._format_of)

    def _file(self, path: str) -> RawFile:
        return Files([], self._given, self._local_path).raw_files(piece_for(path, self._given))[0]

    def _format_of(self, path: str) -> str:
        by_ending = piece_for(path, self._given).format
        return (
            by_ending
            if self._given.format or by_ending not in ("text", "tsv")
            else format_of(self._file(path), by_ending)
        )

    def _read(self, arrangement: Arrangement) -> Read:
        """A document that holds several splits changes the arrangement."""
        first = next(iter(arrangement.splits.values()))
        if isinstance(first, dict):
            return self._given
        if arrangement.class_column:
            return replace(self._given, format="text", unit="file" if arrangement.class_column == FOLDER else "line")
        path = Files(first, self._given).pieces(self._store)[0].paths[0]
        if self._format(path) in ("json", "jsonl") and is_lhotse(self._file(path)):
            return replace(self._given, format="lhotse")
        read = proposed_read(self._file(path), replace(self._given, format=self._format(path)))
        if "{split}" in (read.records or ""):
            keys = sorted(split_keys(document_of(self._file(path))), key=lambda key: key != "train")
            arrangement.splits = dict.fromkeys(keys, first)
        return read

    def _sample(self, split: str, given: Any, read: Read, class_column: str | None) -> Sample:
        files = Files(
            given, replace(read, records=read.records and read.records.replace("{split}", split)), self._local_path
        )
        sample = sample_of(files, files.pieces(self._store), class_column)
        return sample._replace(columns=with_lists(sample.columns))

    def proposal(self, arguments: list[str], tokenizer: str | None) -> Proposal:
        paths = data_files(arguments, self._store)
        if arrangement := speech_folders(paths, arguments):
            read = self._given
        else:
            read = self._read(arrangement := arranged(paths, self._format))
        splits = arrangement.splits
        samples = {name: self._sample(name, own, read, arrangement.class_column) for name, own in splits.items()}
        columns = dict(next(iter(samples.values())).columns)
        if len(splits) == 1 and (column := _split_column(columns)):
            names = sorted(set(columns.pop(column)), key=lambda name: (name != "train", name))
            splits, read = dict.fromkeys(names, next(iter(splits.values()))), replace(read, split_column=column)
        if read.format == "conll":
            columns = {name: columns[name] for name in ("words", "tags") if name in columns}
        if read.format == "fasttext":
            columns.pop("label" if any(isinstance(each, list) for each in columns["label"]) else "labels")
        pretrained = {"kind": "pretrained", "name": tokenizer} if tokenizer else None
        manifest = Files(next(iter(splits.values())), read).pieces(self._store)[0]
        sound = sounds_in(columns, os.path.join(manifest.folder, os.path.basename(manifest.paths[0])))
        fields = {} if sound else question_fields(columns, pretrained) or chat_fields(columns, pretrained)
        fields = fields or plain_fields(columns, pretrained, sound)
        _refuse_nonsense(arguments[0], read, splits, columns, fields)
        for name, settings in fields.items():
            allow_for_all_splits(name, settings, samples)
        used = columns_used(fields)
        return Proposal(
            splits,
            read,
            fields,
            [name for name in columns if name not in used],
            arrangement.ignored,
            repeated_positives(fields, columns),
        )


def _split_column(columns: dict[str, list[Any]]) -> str | None:
    for name in (name for name in columns if name.lower() in _SPLIT_COLUMNS):
        values = set(map(str, columns[name]))
        if len(values) > 1 and all(map(split_named, values)):
            return name
    return None


def _refuse_nonsense(path: str, read: Read, splits: Any, columns: dict[str, list[Any]], fields: dict[str, Any]) -> None:
    seen = listed((f"{name} ({quoted(values[0], 30)})" for name, values in columns.items()), 12)
    reading = f"{path}, read as {read.format or 'line-aligned text'},"
    if not fields:
        raise InputError(f"{reading} has no column that looks like text or audio. Its columns: {seen}.\n{_CHOICES}")
    if max(map(len, columns.values())) == 1 and (len(columns) > 30 or len(str(columns)) > 20_000):
        raise InputError(f"{reading} is one large row, with the columns {seen}.\n{_CHOICES}")
    if len(splits) > 1 and "train" not in splits:
        raise InputError(
            f"These files make the splits {listed(splits)}, and none is `train`.\n"
            "Add the training file, or name one file alone."
        )
