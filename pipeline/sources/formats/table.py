"""CSV and TSV.

Arrow parses the cells. It knows no line numbers, and swallows rows after an unclosed quote without a word, so a
regular expression first finds each record and vouches for its quotes and its number of cells.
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
    records: list[bytes] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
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
        scan, match_record, at = _Scan(), self._record.match, 0
        while at < len(data):
            if match := match_record(data, at):
                if record := match[1]:
                    scan.records.append(record)
                    scan.starts.append(at)
                at = match.end()
                continue
            fault = self._diagnose(data, at, last)
            if fault is None:
                break
            scan.bad.append(fault[:2])
            at = fault[2]
        scan.end = at
        return scan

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


def _parse(scan: _Scan, scanner: _Scanner, header: Header, columns: dict[str, int], wanted: Wanted, text: Text) -> Rows:
    newlines, starts, records = text.ends, scan.starts, scan.records
    # What opens each of several files that were joined. In a single column, only a BOM tells the header from a row.
    openings = {header.text, f"sep={header.delimiter}".encode()} - {b""}
    openings = {codecs.BOM_UTF8 + each for each in openings} | (openings if scanner.width > 1 else set())
    if not openings.isdisjoint(records):
        starts = [start for start, record in zip(starts, records, strict=True) if record not in openings]
        records = [record for record in records if record not in openings]
    values = {name: pa.array([], pa.large_string()) for name in columns}
    if records:
        table = _cells(records, scanner, sorted(set(columns.values())) or [0])
        values = {name: table[str(at)].combine_chunks() for name, at in columns.items()}
    rejections = [Rejection(0, text.first_line + int(np.searchsorted(newlines, at)), why) for at, why in scan.bad]
    return Rows(
        named(values, len(records), wanted, ""), np.searchsorted(newlines, starts) + text.first_line, rejections
    )


def _cells(records: list[bytes], scanner: _Scanner, columns: list[int]) -> pa.Table:
    data, _ = repaired(b"\n".join([b"", *records, b""]))  # The first newline keeps Arrow from stripping a BOM.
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
            yield text_block(file, done, partial(_parse, scan, scanner, header, columns, wanted))
