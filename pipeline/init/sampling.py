"""Read the start of a user's files, to see what is in them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.fields.values import spelled_list
from pipeline.sources.base import Piece
from pipeline.sources.files import Files
from pipeline.sources.rows import ABSENT, FILE, FOLDER, Rows, Wanted, as_list

SAMPLE_BYTES = 16 << 20
_SAMPLED_FILES = 2000
Columns = dict[str, list[Any]]


class Sample(NamedTuple):
    columns: Columns  # Nested objects have become dotted columns. None stands for a missing value.
    class_names: dict[str, list[str]]


def sample_of(files: Files, pieces: list[Piece], class_column: str | None = None) -> Sample:
    blocks, size = [], 0
    for piece in pieces[:: -(-len(pieces) // _SAMPLED_FILES)]:
        for block in files.read(piece, Wanted((), (FILE, FOLDER), everything=True)) if size < SAMPLE_BYTES else ():
            rows = block.parse()
            if rows.bad:
                first = min(rows.bad)
                raise InputError(f"{files.locate(piece, first.line, first.column)}: {first.reason}")
            blocks.append(rows)
            if (size := size + block.size) >= SAMPLE_BYTES:
                break
    if not sum(map(len, blocks)):
        raise InputError(f"{pieces[0].paths[0]} has no rows.")
    rows, hidden = Rows.concat(blocks), {FILE, FOLDER} - {class_column}
    found = (
        flat for name, own in rows.columns.items() if name not in hidden for flat in _flattened(name, as_list(own))
    )
    return Sample(dict(found), rows.class_names)


def _flattened(name: str, values: list[Any], depth: int = 0) -> Iterator[tuple[str, list[Any]]]:
    values = [None if value is ABSENT else value for value in values]
    are_objects = any(values) and all(value is None or isinstance(value, dict) for value in values)
    if (
        depth < 3
        and are_objects
        and not any(value and value.keys() & {"role", "from", "bytes"} for value in values[:9])
    ):
        for key in list(dict.fromkeys(key for value in values for key in value or ()))[:100]:
            yield from _flattened(f"{name}.{key}", [(value or {}).get(key) for value in values], depth + 1)
    else:
        yield name, values


def with_lists(columns: Columns) -> Columns:
    """Read a column as lists if each of its cells spells one."""
    for name, values in columns.items():
        if all(isinstance(value, str) and value[:1] in ("", "[") for value in values) and any(values):
            lists = [spelled_list(value) if value else None for value in values]
            columns[name] = values if any(isinstance(each, str) for each in lists) else lists
    return columns
