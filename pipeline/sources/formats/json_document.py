"""Records inside a JSON document of any size. The walk to them is here; `json` parses each record."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from pipeline.config import Read
from pipeline.errors import listed, suggestion
from pipeline.sources.formats.json_lines import MAX_NESTING, TOO_DEEP, as_record, json_lines_blocks
from pipeline.sources.formats.streams import BLOCK_BYTES, MAX_RECORD_BYTES, RawFile, head_of, utf8_chunks
from pipeline.sources.rows import Block, Rejection, Rows, Wanted, follow, rows_from_records

Found = tuple[int, dict[str, Any] | str]  # a line, and its record or what is wrong with it
EVERY_KEY, KEY = "*", "_key"  # a step of `read.records`, and the column that then has each record's key
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_TWO_LINES_OF_RECORDS = re.compile(rb"\s*(\{[^\n]*\}[ \t\r]*\n\s*\S|\[[^\n]*\][ \t\r]*\n\s*\[)")


class _Cursor:
    """A position in a window of text that slides over the file."""

    def __init__(self, file: RawFile, columns: list[str] | None) -> None:
        self.file, self.columns = file, columns
        self._chunks, self._decoder = utf8_chunks(file), codecs.getincrementaldecoder("utf-8")()
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0
        self._line, self._counted, self._dropped = 1, 0, 0

    @property
    def position(self) -> int:
        return self._dropped + self._at

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _read_more(self) -> bool:
        line, rest = self.line, self._text[self._at :]
        if len(rest) > MAX_RECORD_BYTES:
            raise self.file.oversize(line)
        chunk = next(self._chunks, b"")
        try:
            text = self._decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += rest.count("\n") + error.object.count(b"\n", 0, error.start)
            raise self.file.error(line, self.file.undecodable()) from None
        if chunk:
            self._text, self._dropped, self._at, self._counted = rest + text, self.position, 0, 0
        return bool(chunk)

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = match.start()
        return match[0]

    def expect(self, characters: str) -> str:
        found = self.peek()
        if not found or found not in characters:
            expected = " or ".join(map(repr, characters))
            raise self._invalid(f"expected {expected}, but found {repr(found) if found else 'the end of the file'}")
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._parse(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and self._read_more():
                    continue
                self._at = error.pos
                raise self._invalid(error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self.file.error(self.line, TOO_DEEP) from None
            except ValueError:
                raise self._invalid("a number has thousands of digits") from None
            # A number at the window's edge may go on.
            if end < len(self._text) - 2 or not self._read_more():
                self._at = end
                return value

    def items(self, brackets: str) -> Iterator[None]:
        """Stop at each item of a list or object, for the caller to consume."""
        self.expect(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self.expect("," + brackets[1]) == ",":
            yield

    def keys(self) -> Iterator[str]:
        """Stop after each key of an object, for the caller to consume its value."""
        for _ in self.items("{}"):
            if self.peek() != '"':
                self.expect('"')
            key = self.value()
            self.expect(":")
            yield key

    def _invalid(self, problem: str) -> Exception:
        return self.file.error(self.line, f"not valid JSON: {problem}.\nRepair the file, or export it again.")


def _records(
    cursor: _Cursor, path: list[str], wanted: Wanted, depth: int = 0, in_list: bool = False
) -> Iterator[Found]:
    """Where the path ends is a record, or a list of them."""
    opening = cursor.peek()
    line = cursor.line
    if depth > MAX_NESTING:
        raise cursor.file.error(line, TOO_DEEP)
    if opening == "[" and (path or not in_list):
        for _ in cursor.items("[]"):
            yield from _records(cursor, path, wanted, depth + 1, in_list=True)
    elif opening == "{" and path[:1] == [EVERY_KEY]:
        for key in cursor.keys():  # noqa: SIM118 (it is no dict)
            for at, record in _records(cursor, path[1:], wanted, depth + 1):
                yield at, {KEY: key} | record if isinstance(record, dict) else record
    elif opening == "{" and path:
        yield from _records_under_object(cursor, path, wanted, depth)
    else:
        yield line, as_record(cursor.value(), cursor.columns)


def _records_by_column(cursor: _Cursor, path: list[str]) -> Iterator[Found]:
    """A row's number stands in for its line. pandas gives each column an object, keyed by the index."""
    table = follow(cursor.value(), path)
    if not isinstance(table, dict) or not all(isinstance(column, list | dict) for column in table.values()):
        raise cursor.file.error(1, "read.by_column needs an object with a list, or an object, for each column.")
    if len({len(column) for column in table.values() if isinstance(column, list)}) > 1:
        lengths = listed(f"{name} has {len(column)}" for name, column in table.items())
        raise cursor.file.error(1, f"its columns differ in length: {lengths}.\nFind the lost or extra values.")
    records: dict[str, dict[str, Any]] = {}
    for name, column in table.items():
        for key, value in enumerate(column) if isinstance(column, list) else column.items():
            records.setdefault(str(key), {KEY: str(key)})[name] = value
    return enumerate(records.values(), 1)


def _records_under_object(cursor: _Cursor, path: list[str], wanted: Wanted, depth: int) -> Iterator[Found]:
    """Records inherit this object's keys, some of which may come after them. Those that still lack one wait."""
    line, start = cursor.line, cursor.position
    inherited: dict[str, Any] = {}
    waiting: list[Found] = []
    names = [(name, name.split(".")[0]) for name in wanted.names]
    has_path = False

    def released() -> Iterator[Found]:
        for at, record in waiting:
            yield at, inherited | record if isinstance(record, dict) else record
        waiting.clear()

    for key in cursor.keys():  # noqa: SIM118
        if key != path[0]:
            if cursor.peek() == "[" and key not in wanted.roots and not wanted.everything:
                for _ in cursor.items("[]"):  # One by one, as another split's records may be over a value's limit.
                    cursor.value()
                inherited[key] = None
                continue
            inherited[key] = cursor.value()
            if not wanted.everything and key not in wanted.roots:
                inherited[key] = None  # Only its name is needed, for messages.
            continue
        has_path = True
        for found in _records(cursor, path[1:], wanted, depth + 1):
            waiting.append(found)
            keys = inherited.keys() | (found[1] if isinstance(found[1], dict) else ())
            complete = len(waiting) == 1 and not wanted.everything and all(a in keys or b in keys for a, b in names)
            if complete or cursor.position - start > MAX_RECORD_BYTES:
                yield from released()
    yield from released()
    if not has_path:
        yield (
            line,
            f"read.records names the key {path[0]!r}, which is not here. {suggestion(path[0], inherited, 'Keys')}",
        )


def _parse(found: list[Found], wanted: Wanted, hint: str) -> Rows:
    good = [(place, line, record) for place, (line, record) in enumerate(found) if isinstance(record, dict)]
    places, lines = (np.array([each[column] for each in good], np.int64) for column in (0, 1))
    rows = rows_from_records([record for _, _, record in good], lines, wanted)
    rows.places = places[rows.places]
    rows.bad = [bad._replace(reason=bad.reason + hint, place=int(places[bad.place])) for bad in rows.bad]
    rows.bad += [Rejection(0, line, why, place=at) for at, (line, why) in enumerate(found) if isinstance(why, str)]
    return rows


def _document_blocks(file: RawFile, read: Read, wanted: Wanted) -> Iterator[Block]:
    cursor = _Cursor(file, read.columns)
    path = read.records.split(".") if read.records else []
    hint = "" if path or cursor.peek() == "[" else "\nIf the records lie under one of these keys, set read.records."
    found: list[Found] = []
    start = expanded = 0
    while cursor.peek():
        for record in _records_by_column(cursor, path) if read.by_column else _records(cursor, path, wanted):
            found.append(record)
            if path and isinstance(record[1], dict):  # Each record has its own copy of a text that it inherits.
                expanded += sum(len(value) for value in record[1].values() if isinstance(value, str))
            if (size := max(cursor.position - start, expanded)) >= BLOCK_BYTES:
                yield Block(size, partial(_parse, found, wanted, hint))
                found, start, expanded = [], cursor.position, 0
    yield Block(max(cursor.position - start, expanded), partial(_parse, found, wanted, hint))


def json_blocks(file: RawFile, read: Read, wanted: Wanted, *, named_lines: bool = False) -> Iterator[Block]:
    """People save either kind of JSON under either name, so the first bytes decide."""
    by_line = not (read.records or read.by_column)
    if by_line and not file.start:
        head = head_of(file, 4 << 20)
        is_array = re.match(rb"\s*\[", head) and file.stop is None and not _TWO_LINES_OF_RECORDS.match(head)
        by_line = not is_array if named_lines else bool(_TWO_LINES_OF_RECORDS.match(head))
    return (json_lines_blocks if by_line else _document_blocks)(file, read, wanted)
