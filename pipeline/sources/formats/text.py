"""Plain text, by line, paragraph or file, and line-aligned files."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import Read
from pipeline.errors import ConfigError, InputError
from pipeline.ragged import Ragged, gather_spans, strings_of, utf8_of
from pipeline.sources.formats.streams import (
    RawFile,
    Text,
    after_last_blank_line,
    after_last_line,
    repaired,
    text_block,
    whole_records,
)
from pipeline.sources.rows import Block, Column, Rejection, Rows, Wanted, named

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def split_lines(data: bytes) -> pa.Array:
    """The lines of a block that ends in a newline. Only LF and CRLF end a line."""
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw == 10)
    starts = np.concatenate([[0], ends[:-1] + 1])[: len(ends)]
    lengths = ends - starts - (raw[ends - 1] == 13)
    return strings_of(Ragged.from_lengths(gather_spans(raw, starts, lengths), lengths))


def is_blank(lines: pa.Array) -> np.ndarray:
    return np.asarray(pc.ascii_is_space(lines).to_numpy(zero_copy_only=False) | (utf8_of(lines).lengths == 0))


def paragraphs_of(blank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first line of each run of lines that are not blank, and its number of lines."""
    edges = np.flatnonzero(np.diff(blank, prepend=True, append=True))
    return edges[::2], edges[1::2] - edges[::2]


def _fasttext_columns(lines: pa.Array) -> tuple[dict[str, Column], np.ndarray]:
    """Labels may stand anywhere in a line. A line with several has a list."""
    labels = [_LABEL.findall(line) for line in lines.to_pylist()]
    texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(lines, r"(^|\s+)__label__\S+", ""))
    single = [own[0] if len(own) == 1 else own or None for own in labels]
    return {"text": texts, "label": single, "labels": labels}, np.ones(len(lines), bool)


def _pattern_columns(lines: pa.Array, pattern: str) -> tuple[dict[str, Column], np.ndarray]:
    """And which lines match."""
    try:
        groups = pc.extract_regex(lines, f"(?s)^(?:{pattern})$")
    except pa.ArrowInvalid as error:
        raise ConfigError(f"read.pattern: {error}.\nName every group, or write it as (?:...).") from None
    names = [each.name for each in groups.type]
    return dict(zip(names, groups.flatten(), strict=True)), groups.is_valid().to_numpy(zero_copy_only=False)


def text_blocks(file: RawFile, read: Read, wanted: Wanted, *, fasttext: bool = False) -> Iterator[Block]:
    boundary = {"line": after_last_line, "paragraph": after_last_blank_line, "file": lambda _: 0}[read.unit]

    def parse(text: Text) -> Rows:
        lines = split_lines(text.data)
        blank = is_blank(lines)
        if read.unit == "line":
            starts = np.flatnonzero(~blank)
            examples = lines.take(starts) if blank.any() else lines
        else:
            starts, counts = paragraphs_of(blank)
            if read.unit == "file" and len(starts):
                starts, counts = starts[:1], starts[-1:] + counts[-1:] - starts[:1]
            groups = pa.LargeListViewArray.from_arrays(starts, counts, lines).flatten()
            groups = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(counts)]), groups)
            examples = pc.binary_join(groups, pa.scalar("\n", pa.large_string()))
        columns, fits = {"text": examples}, np.ones(len(starts), bool)
        if fasttext or read.pattern:
            columns, fits = _pattern_columns(examples, read.pattern) if read.pattern else _fasttext_columns(examples)
        where = f"{file.name} (read as plain text; see read.format)"
        rows = Rows(named(columns, len(starts), wanted, where), starts + text.first_line)
        return rows.rejecting(dict.fromkeys(np.flatnonzero(~fits).tolist(), "this does not match read.pattern."))

    for text in whole_records(file, boundary):
        yield text_block(file, text, parse)


class _LineQueue:
    """Hands out a file's lines in whatever numbers the files beside it allow."""

    def __init__(self, file: RawFile) -> None:
        self.file, self.taken = file, 0
        self._texts = whole_records(replace(file, ends_lines_at_cr=False))  # A stray one must shift no pair.
        self._lines, self._broken = pa.array([], pa.large_string()), np.zeros(0, bool)

    def available(self) -> int:
        if not len(self._lines) and (text := next(self._texts, None)):
            data, broken = repaired(text.data)
            self._lines = split_lines(data)
            if not self.taken and text.newlines == 1 and data.strip().count(b"\r") > 1:
                raise self.file.error(1, "its lines end with a carriage return alone.\nSave it with LF or CRLF.")
            self._broken = np.isin(np.arange(len(self._lines)), broken)
        return len(self._lines)

    def take(self, count: int) -> tuple[pa.Array, np.ndarray]:
        taken = self._lines[:count], self._broken[:count]
        self._lines, self._broken = self._lines[count:], self._broken[count:]
        self.taken += count
        return taken

    def drain(self) -> bool:
        """Take the rest, and say whether any of it is text."""
        has_text = False
        while count := self.available():
            has_text |= not is_blank(self.take(count)[0]).all()
        return has_text


def aligned_blocks(files: Sequence[RawFile], names: Sequence[str], wanted: Wanted) -> Iterator[Block]:
    def parse(taken: list[tuple[pa.Array, np.ndarray]], first_line: int) -> Rows:
        count = len(taken[0][0])
        columns = {name: lines for name, (lines, _) in zip(names, taken, strict=True)}
        rows = Rows(named(columns, count, wanted, files[0].name), np.arange(count) + first_line)
        broken = {int(row): column for column, (_, flags) in enumerate(taken) for row in np.flatnonzero(flags)}
        rows.bad = [Rejection(0, first_line + row, files[at].undecodable(), at) for row, at in broken.items()]
        all_blank = np.logical_and.reduce([is_blank(lines) for lines, _ in taken])
        return rows.without([*broken, *np.flatnonzero(all_blank)])

    queues = [_LineQueue(file) for file in files]
    while count := min([queue.available() for queue in queues]):
        first_line = queues[0].taken + 1
        taken = [queue.take(count) for queue in queues]
        yield Block(sum(lines.nbytes for lines, _ in taken), partial(parse, taken, first_line))
    has_text_left = [queue.drain() for queue in queues]
    if any(has_text_left):
        counts = ", and ".join(f"{queue.file.name} has {queue.taken} lines" for queue in queues)
        raise InputError(f"{counts}.\nAligned files need one line for each example. Find the lost or extra lines.")
