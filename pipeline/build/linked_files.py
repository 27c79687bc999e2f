"""The audio and array files that a manifest names. They are inputs too, and their size decides the parts."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path

import msgspec

from pipeline.build.digests import Digests
from pipeline.build.partition import even_borders
from pipeline.build.recipe import STORE, Part
from pipeline.config import Dataset
from pipeline.config.fields import Features
from pipeline.errors import ConfigError
from pipeline.files import write_atomically
from pipeline.object_store import is_remote

LINKED_BYTES = 256 << 20
Listing = list[tuple[int, list[str]]]  # for each row, its source and the names in it


def has_linked_files(dataset: Dataset) -> bool:
    return any(isinstance(field, Features) for field in dataset.fields.values())


def _list_names(part: Part, dataset: Dataset) -> Listing:
    from pipeline.build.part_rows import PartReader
    from pipeline.fields.array import file_names
    from pipeline.fields.base import Encoded

    columns = [field.columns(name)[0] for name, field in dataset.fields.items() if isinstance(field, Features)]
    listing: Listing = []
    for rows, _ in PartReader(part, dataset, Path()).all_rows():
        names = [file_names(rows, column, Encoded(), optional=True) for column in columns]
        listing += [(source, row) for source, *row in zip(rows.sources.tolist(), *names, strict=True)]
    return listing


def cut_by_linked_files(
    part: Part, key: str, dataset: Dataset, results: Path, digests: Digests, note: Callable[[str], str]
) -> list[Part]:
    """`key` stands for the manifests and how they are read."""
    if any(map(is_remote, part.paths)):
        raise ConfigError(f"{part.paths[0]}: a manifest of audio or array files must be local, like its files.")
    cached = results / STORE / "listings" / f"{key}.json"
    try:
        listing = msgspec.json.decode(cached.read_bytes(), type=Listing)
    except (OSError, ValueError, msgspec.DecodeError):
        with digests.unchanged(part.paths, {path: note(path) for path in part.paths}):
            listing = _list_names(part, dataset)
        with suppress(OSError):
            write_atomically(cached, msgspec.json.encode(listing))
    folders = [os.path.dirname(source.paths[0]) for source in part.sources]
    paths = [[os.path.join(folders[source], name) for name in names if name] for source, names in listing]

    def linked(start: int, stop: int) -> tuple[list[str], int]:
        distinct = list(dict.fromkeys(chain.from_iterable(paths[start:stop])))
        return distinct, sum(digests.size(path) for path in distinct if note(path))

    # Equal numbers of rows, so that a file of another size moves no border.
    size = linked(0, len(paths))[1]
    borders = even_borders(len(paths), size / LINKED_BYTES if size > LINKED_BYTES / 16 else 0)
    pieces = ((rows, *linked(*rows)) for rows in pairwise(borders))
    return [Part(part.sources, own, rows=rows, linked=files) for rows, files, own in pieces]
