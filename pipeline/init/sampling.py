"""Read the start of a user's files, to see what is in them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from pipeline.config import Read
from pipeline.errors import InputError
from pipeline.sources.base import Piece
from pipeline.sources.files import Files
from pipeline.sources.formats.streams import MAX_RECORD_BYTES, utf8_chunks
from pipeline.sources.rows import ABSENT, Rows, Wanted, as_list

SAMPLE_BYTES = 16 << 20
Columns = dict[str, list[Any]]


def sample_columns(sources: list[Piece], read: Read) -> Columns:
    """Nested objects become dotted columns. None stands for a missing value."""
    blocks, size, files = [], 0, Files([], read)
    for source in sources:
        for block in files.read(source, Wanted((), everything=True)) if size < SAMPLE_BYTES else ():
            rows = block.parse()
            if rows.bad:
                first = min(rows.bad)
                raise InputError(f"{files.locate(source, first.line, first.column)}: {first.reason}")
            blocks.append(rows)
            if (size := size + block.size) >= SAMPLE_BYTES:
                break
    if not sum(map(len, blocks)):
        raise InputError(f"{sources[0].paths[0]} has no rows.")
    return dict(
        flat for name, column in Rows.concat(blocks).columns.items() for flat in _flattened(name, as_list(column))
    )


def _flattened(name: str, values: list[Any], depth: int = 0) -> Iterator[tuple[str, list[Any]]]:
    values = [None if value is ABSENT else value for value in values]
    if depth < 3 and any(values) and all(value is None or isinstance(value, dict) for value in values):
        for key in list(dict.fromkeys(key for value in values for key in value or ()))[:100]:
            yield from _flattened(f"{name}.{key}", [(value or {}).get(key) for value in values], depth + 1)
    else:
        yield name, values


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and bool(value[0].keys() & {"role", "from"})
    )


def propose_read(source: Piece, read: Read) -> Read:
    """The settings without which the file would be misread."""
    if source.format in ("csv", "tsv"):
        columns = sample_columns([source], read)
        if any(_looks_like_data(name, values) for name, values in columns.items()):
            return replace(read, columns=[f"column{number}" for number in range(1, len(columns) + 1)])
    return replace(read, records=_records_path(source, read)) if source.format == "json" else read


def _looks_like_data(name: str, values: list[Any]) -> bool:
    is_sentence = len(name.split()) > 5 or len(name) > 60
    return is_sentence or bool(re.fullmatch(r"-?[\d.,]+", name)) or (bool(name) and values.count(name) > 2)


def _records_path(source: Piece, read: Read) -> str | None:
    """The level of nested lists that has most distinct sentences."""
    head = b""
    for chunk in utf8_chunks(Files([], read).raw_files(source)[0]):
        if len(head := head + chunk) > MAX_RECORD_BYTES:
            return None
    try:
        document = json.loads(head)
    except (ValueError, RecursionError):
        return None  # JSON Lines, or a fault that the reader will name.
    top = [record for record in (document if isinstance(document, list) else [document]) if isinstance(record, dict)]
    if any(map(is_conversation, (value for record in top[:100] for value in record.values()))):
        return None
    scores = dict(_levels("", top, 0))
    return None if len(top) > 1 and scores[""] else max(scores, key=lambda path: scores[path]) or None


def _levels(path: str, records: list[dict[str, Any]], depth: int) -> Iterator[tuple[str, int]]:
    values = [value for record in records for value in record.values()]
    texts = {value for value in values if isinstance(value, str) and (len(value.split()) > 3 or not value.isascii())}
    yield path, len(texts) + sum(map(is_conversation, values))
    children: dict[str, list[dict[str, Any]]] = {}
    for record in records if depth < 6 else ():
        for key, value in record.items():
            if isinstance(value, list | dict) and not is_conversation(value):
                children.setdefault(key, []).extend(
                    item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)
                )
    for key, nested in children.items():
        yield from _levels(f"{path}.{key}".lstrip("."), nested, depth + 1)
