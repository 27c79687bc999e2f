"""JSON Lines: one object a line."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from pipeline.config import Read
from pipeline.sources.formats.streams import RawFile, Text, text_block, whole_records
from pipeline.sources.rows import Block, Column, Rejection, Rows, Wanted, rows_from_records

MAX_NESTING = 500  # Promised; the parsers give up at Python's recursion limit, somewhat deeper.
TOO_DEEP = f"this JSON value is nested over the limit of {MAX_NESTING} levels.\nFlatten or remove it."
_PLAIN_TYPES = {str: pa.large_string(), int: pa.int64()}


def as_record(value: Any, columns: list[str] | None) -> dict[str, Any] | str:
    """Or why it is none."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and columns:
        problem = f"this record has {len(value)} items, but read.columns names {len(columns)}.\nGive it one for each."
        return dict(zip(columns, value, strict=True)) if len(value) == len(columns) else problem
    kind = {list: "a list", str: "a string", type(None): "null"}.get(type(value), "a number or boolean")
    advice = "Name its items in read.columns." if isinstance(value, list) else 'Write it as {"text": ...}.'
    return f"a record must be a JSON object, but this is {kind}.\n{advice}"


@lru_cache
def _decoder(wanted: Wanted) -> msgspec.json.Decoder[Any]:
    if wanted.everything:
        return msgspec.json.Decoder(dict)
    keys = dict.fromkeys(wanted.roots, Any)
    return msgspec.json.Decoder(TypedDict("Record", keys, total=False))  # type: ignore[operator]


def _decode_slowly(line: bytes, columns: list[str] | None) -> dict[str, Any] | str:
    """A record, or what is wrong. Python's own parser also takes the `NaN` that Python writes."""
    try:
        value = json.loads(line.decode().lstrip("\ufeff"))  # Joining files with `cat` leaves their BOMs inside.
    except json.JSONDecodeError as error:
        return (
            f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.\n"
            "Each line must hold one whole object. For one that spans lines, set read.format: json."
        )
    except RecursionError:
        return TOO_DEEP
    except ValueError:
        return "a number here has thousands of digits.\nPut it in quotes."
    return as_record(value, columns)


def _plain_type(value: Any) -> pa.DataType | None:
    """For a string, an integer, or a list of either."""
    if isinstance(value, list):
        return pa.list_(kind) if value and (kind := _PLAIN_TYPES.get(type(value[0]))) else None
    return _PLAIN_TYPES.get(type(value))


def _plain_columns(text: Text, names: tuple[str, ...]) -> dict[str, Column] | None:
    """The usual block, whose lines all have the plain types of the first, needs no Python object and no GIL."""
    if not names or (np.frombuffer(text.data, np.uint8)[text.ends[:-1] + 1] != ord("{")).any():
        return None  # Arrow would take a blank line, and two objects on another, for two rows.
    first = _decode_slowly(text.data[: text.ends[0]], None)
    if isinstance(first, str) or None in (types := [_plain_type(first.get(name)) for name in names]):
        return None
    try:
        table = arrow_json.read_json(
            pa.BufferReader(text.data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(text.data) + 1),
            arrow_json.ParseOptions(pa.schema(zip(names, types, strict=True)), unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # An escape may spell half a character.
    except pa.ArrowException:
        return None
    if len(table) != text.newlines or any(column.null_count for column in table.columns):
        return None
    return {
        name: table[name].chunk(0) if table[name].num_chunks == 1 else table[name].combine_chunks() for name in names
    }


def json_lines_blocks(file: RawFile, read: Read, wanted: Wanted) -> Iterator[Block]:
    decode = _decoder(wanted).decode

    def parse(text: Text) -> Rows:
        if not wanted.everything and text.data.startswith(b"{") and (columns := _plain_columns(text, wanted.names)):
            return Rows(columns, np.arange(text.newlines) + text.first_line)
        lines = text.data.split(b"\n")[:-1]
        records: list[dict[str, Any]] = []
        skipped: list[int] = []
        bad = []
        decoded = map(decode, lines)
        while True:
            try:
                records.extend(decoded)  # On an error it keeps what came before, and `decoded` goes on after it.
                break
            except (ValueError, msgspec.DecodeError, RecursionError):
                number = len(records) + len(skipped)
            result = _decode_slowly(lines[number], read.columns) if lines[number].strip() else None
            if isinstance(result, dict):
                records.append(result)
                continue
            skipped.append(number)
            if result:
                bad.append(Rejection(0, text.first_line + number, result))
        numbers = np.delete(np.arange(len(lines)), skipped)

        def whole_record(row: int) -> dict[str, Any]:
            record = _decode_slowly(lines[numbers[row]], read.columns)
            return record if isinstance(record, dict) else records[row]

        rows = rows_from_records(records, numbers + text.first_line, wanted, whole_record)
        rows.bad += bad
        return rows

    for text in whole_records(file):
        yield text_block(file, text, parse)
