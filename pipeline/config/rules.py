"""Rules that span several keys of a dataset. Those that concern its fields stand with the fields."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from pipeline.config.model import Batching, Dataset, Read
from pipeline.config.parsing import error_at
from pipeline.config.settings import Problem
from pipeline.errors import suggestion

_NAME = re.compile(r"\w[\w.-]{0,99}")  # Names become parts of file names.


def checked_dataset(name: str, dataset: Dataset) -> Dataset:
    if dataset.read.delimiter in ("tab", "\\t"):
        dataset = replace(dataset, read=replace(dataset.read, delimiter="\t"))
    if isinstance(dataset.holdout_by, str):
        dataset = replace(dataset, holdout_by=[dataset.holdout_by])
    for path, problem in _problems(name, dataset):
        raise error_at(f"datasets.{name}{path}", problem)
    return dataset


def _problems(name: str, dataset: Dataset) -> Iterator[Problem]:
    names = {"": [name], ".splits": dataset.splits, ".holdout": dataset.holdout, ".fields": dataset.fields}
    for path, group in names.items():
        for item in group:
            if not _NAME.fullmatch(item):
                yield path, f"the name {item!r} may hold only letters, digits, '_', '-' and '.', 100 at most."
    if not dataset.fields and not dataset.like:
        yield ".fields", "this key is required."
    yield from read_problems(dataset.read)
    yield from _split_problems(dataset)
    if dataset.transform is not None and not re.fullmatch(r".+:\w+", dataset.transform):
        yield ".transform", "write it as file.py:function."
    if not all(re.fullmatch(r".+:\w+", extension) for extension in dataset.extensions):
        yield ".extensions", "write each as module:Class."


def read_problems(read: Read) -> Iterator[Problem]:
    try:
        "".encode(read.encoding)
    except (LookupError, ValueError):
        yield ".read.encoding", f"{read.encoding!r} is not a text encoding. Common ones: utf-8, utf-16, cp1252, gbk."
    if read.delimiter is not None and (len(read.delimiter.encode()) != 1 or read.delimiter in '"\r\n'):
        yield ".read.delimiter", 'give one ASCII character, such as ";" or "\\t".'
    try:
        if read.pattern is not None and not re.compile(read.pattern).groupindex:
            yield ".read.pattern", "name a group for each column, as in (?P<label>\\S+) (?P<text>.*)."
    except re.error as error:
        yield ".read.pattern", f"this is not a regular expression: {error}."


def _split_problems(dataset: Dataset) -> Iterator[Problem]:
    for split, files in dataset.splits.items():
        if not files:
            yield f".splits.{split}", "name at least one file."
    for split in dataset.holdout.keys() & dataset.splits.keys():
        yield f".holdout.{split}", "a split of this name is listed under `splits` already."
    for split in dataset.filter_splits:
        if split not in (*dataset.splits, *dataset.holdout):
            yield ".filter_splits", f"there is no split {split!r}. {suggestion(split, dataset.splits, 'Splits')}"
    if dataset.holdout_by and not dataset.holdout:
        yield ".holdout_by", "this needs `holdout`."
    if sum(dataset.holdout.values()) >= 1:
        yield ".holdout", "the shares must add up to less than 1."


def batching_problems(batching: Batching, sequence_count: int) -> Iterator[Problem]:
    if batching.max_frames and batching.batch_size:
        yield "", "give max_frames or batch_size, not both. To cap the rows under max_frames, use max_batch_size."
    if not (batching.max_frames or batching.batch_size or batching.max_joint or batching.pack):
        yield "", "give max_frames (a budget of padded tokens or frames) or batch_size."
    if batching.max_joint and sequence_count < 2:
        yield ".max_joint", "this bound needs two sequence fields."
    if batching.max_shapes and not batching.sort:
        yield ".max_shapes", "choosing shapes needs sort: true."
    if batching.distinct and (batching.pack or batching.max_shapes):
        yield ".distinct", "this cannot go with pack or max_shapes."
    if batching.pack and batching.pack.length % batching.pad_to_multiple:
        yield ".pack.length", "this must be a multiple of pad_to_multiple."
    if batching.pack and batching.max_frames and batching.max_frames < batching.pack.length:
        yield ".max_frames", f"{batching.max_frames} is less than one packed row of {batching.pack.length}."
