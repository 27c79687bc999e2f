"""CSV and TSV.

Arrow parses the cells. It knows no line numbers, and swallows rows after an unclosed quote without a word, so a
scan first finds each record and vouches for its quotes and its number of cells.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pipeline.config import Read
from pipeline.ragged import Ragged, gather_spans, join_rows
from pipeline.sources.formats.streams import (
    MAX_RECORD_BYTES,
    RawFile,
    Text,
    head_of,
    repaired,
    text_block,
    whole_records,
)
from pipeline.sources.formats.table_dialect import OTHER_QUOTE, Header, column_positions, find_header, tsv_uses_quoting
from pipeline.sources.rows import Block, Rejection, Rows, Wanted, named

_QUOTING_ADVICE = "Close it, or set read.quoting: none if quotes in this file are plain text."


@dataclass
class _Scan:
    starts: list[int] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)
    bad: list[tuple[int, str]] = field(default_factory=list)
    end: int = 0  # What lies beyond is a record that goes on in the next block.


class _Scanner:
    def __init__(self, delimiter: str, width: int, quote: str | None, unnamed: int, trailing_delimiter: bool) -> None:
        self.delimiter, self.width, self.quote = delimiter, width, quote
        d, q = re.escape(delimiter.encode()), (quote or '"').encode()
        plain = rb"[^%s\r\n]*+" % d
        cell = rb'(?:"[^"]*+(?:""[^"]*+)*+"|(?!")'.replace(b'"', q) + plain + b")" if quote else plain
        trailing = rb"%s*+" % d if trailing_delimiter else rb"(?:%s%s){0,%d}" % (d, cell, unnamed)
        blank = rb'(?:[ \t\r%s]|""(?!"))*+\n' % d
        self._cell = re.compile(cell)
        self._record = re.compile(rb"%s|(%s(?:%s%s){%d})%s\r*\n" % (blank, cell, d, cell, width - 1, trailing))

    def scan(self, data: bytes, *, last: bool) -> _Scan:
        scan, match_record = self._plain_records(data), self._record.match
        at = scan.end
        while at < len(data):
            if match := match_record(data, at):
                if match[1]:
                    scan.starts.append(at)
                    scan.stops.append(match.end(1))
                at = match.end()
                continue
            fault = self._diagnose(data, at, last)
            if fault is None:
                break
            scan.bad.append(fault[:2])
            at = fault[2]
        scan.end = at
        return scan

    def _plain_records(self, data: bytes) -> _Scan:
        """All the whole records at once if none is irregular, and otherwise none. This does not hold the GIL."""
        if not self.delimiter.isascii():
            return _Scan()
        raw, delimiter, quote = np.frombuffer(data, np.uint8), ord(self.delimiter), ord(self.quote or '"')
        marks = np.flatnonzero((raw == delimiter) | (raw == quote) | (raw <= 13))
        is_quote = (raw[marks] == quote) & bool(self.quote)
        is_inside = np.logical_xor.accumulate(is_quote)
        outside = marks[~(is_inside | is_quote)]
        if not len(ends := outside[raw[outside] == 10]):
            return _Scan()
        quotes, outside = marks[is_quote & (marks < ends[-1])], outside[outside < ends[-1]]
        opening, closing = quotes[::2], quotes[1::2]
        is_plain = (
            np.isin(raw[opening[opening > 0] - 1], [delimiter, quote, 10]).all()
            and np.isin(raw[closing + 1], [delimiter, quote, 10, 13]).all()
            and (raw[outside[raw[outside] == 13] + 1] == 10).all()
            and (np.diff(outside[raw[outside] == delimiter].searchsorted(ends), prepend=0) == self.width - 1).all()
        )
        if not is_plain:
            return _Scan()
        starts, stops = np.append(0, ends[:-1] + 1), ends - (raw[ends - 1] == 13)
        first, second = raw[starts], raw.take(starts + 1, mode="clip")
        is_filled = (first > 32) & (first != delimiter) & ((first != 34) | (second != 34))
        for row in np.flatnonzero(~is_filled).tolist():
            is_filled[row] = bool((match := self._record.match(data, starts[row])) and match[1])
        return _Scan(starts[is_filled].tolist(), stops[is_filled].tolist(), [], int(ends[-1]) + 1)

    def _diagnose(self, data: bytes, start: int, last: bool) -> tuple[int, str, int] | None:
        """Where the record at `start` is wrong, why, and where to go on. None if more data may complete it."""
        at, count = start, 1
        while True:
            cell = self._cell.match(data, at)
            if cell is None and not last:
                return None
            if cell is None or data[cell.end()] not in (ord(self.delimiter), 10, 13):
                spans_lines = cell is None or b"\n" in cell[0]
                problem = "never closes" if spans_lines else "closes before the end of its cell"
                return at, f"the quote opened here {problem}.\n{_QUOTING_ADVICE}", data.index(b"\n", at) + 1
            if data[cell.end()] != ord(self.delimiter):
                break
            at, count = cell.end() + 1, count + 1
        problem = (
            f"this row has {count} field{'s' * (count != 1)}, but the table has {self.width}.\n"
            f"Put quotes around any text with {self.delimiter!r} or a newline in it, or set read.delimiter."
        )
        end = data.index(b"\n", cell.end())
        has_other_quotes = (
            self.quote != "'" and f"{self.delimiter}'".encode() in self.delimiter.encode() + data[start:end]
        )
        return start, problem + OTHER_QUOTE * has_other_quotes, end + 1


_scanner = lru_cache(_Scanner)


def _parse(
    data: bytes, scan: _Scan, scanner: _Scanner, header: Header, columns: dict[str, int], wanted: Wanted, text: Text
) -> Rows:
    newlines, starts = text.ends, np.array(scan.starts, np.int64)
    lengths = np.array(scan.stops, np.int64) - starts
    # What opens each of several files that were joined. In a single column, only a BOM tells the header from a row.
    openings = {header.text, f"sep={header.delimiter}".encode()} - {b""}
    openings = {codecs.BOM_UTF8 + each for each in openings} | (openings if scanner.width > 1 else set())
    alike = np.flatnonzero(np.isin(lengths, list(map(len, openings)))).tolist()
    repeats = [row for row in alike if data[scan.starts[row] : scan.stops[row]] in openings]
    starts, lengths = np.delete(starts, repeats), np.delete(lengths, repeats)
    records = Ragged.from_lengths(gather_spans(np.frombuffer(data, np.uint8), starts, lengths), lengths)
    values = {name: pa.array([], pa.large_string()) for name in columns}
    if len(records):
        table = _cells(records, scanner, sorted(set(columns.values())) or [0])
        values = {name: table[str(at)].combine_chunks() for name, at in columns.items()}
    rejections = [Rejection(0, text.first_line + int(np.searchsorted(newlines, at)), why) for at, why in scan.bad]
    return Rows(
        named(values, len(records), wanted, ""), np.searchsorted(newlines, starts) + text.first_line, rejections
    )


def _cells(records: Ragged, scanner: _Scanner, columns: list[int]) -> pa.Table:
    # The first newline keeps Arrow from stripping a BOM.
    data, _ = repaired(b"".join([b"\n", join_rows(records, [10]).values.data]))
    names = [str(at) for at in columns]
    return csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(scanner.width)))),
        csv.ParseOptions(delimiter=scanner.delimiter, quote_char=scanner.quote or False, newlines_in_values=True),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), include_columns=names),
    )


def table_blocks(file: RawFile, read: Read, wanted: Wanted, *, delimiter: str) -> Iterator[Block]:
    if (header := find_header(file, head_of(file), delimiter, read, wanted)) is None:
        return
    columns = column_positions(file, header, wanted)
    quoting: bool | None = read.quoting != "none"
    if read.quoting is None and read.quote == '"' and header.delimiter == "\t" and not header.text.startswith(b'"'):
        quoting = None  # until the first quote
    pending, line = b"", header.lines + 1
    for text in chain(whole_records(file), [None]):
        if text and (above := header.lines + 1 - text.first_line) < text.newlines:
            pending += text.data[text.ends[above - 1] + 1 :] if above > 0 else text.data
        if quoting is None and b'"' in pending:
            quoting = tsv_uses_quoting(file, len(header.names))
        quote = read.quote if quoting else None
        scanner = _scanner(header.delimiter, len(header.names), quote, header.unnamed, header.trailing_delimiter)
        scan = scanner.scan(pending, last=text is None or len(pending) > MAX_RECORD_BYTES)
        if scan.end:
            done = Text.of(pending[: scan.end], line)
            pending, line = pending[scan.end :], line + done.newlines
            yield text_block(file, done, partial(_parse, done.data, scan, scanner, header, columns, wanted))
