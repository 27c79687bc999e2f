"""CoNLL and CoNLL-U: a word a line, and a blank line between sentences. Each column is a list."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import Read
from pipeline.ragged import run_offsets
from pipeline.sources.formats.streams import RawFile, Text, after_last_blank_line, head_of, text_block, whole_records
from pipeline.sources.formats.text import is_blank, split_lines
from pipeline.sources.rows import Block, Column, Rejection, Rows, Wanted, named

FURTHER = "..."  # as the last of `read.columns`: a sentence may have more
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CONLLU_WORD = re.compile(r"^1(\t[^\t\n]*){9}$", re.MULTILINE)
# A plain `#` is a word, and so is a hashtag.
_NOT_A_WORD = {False: r"^(-DOCSTART-|# [\w.]+( id)? = [^\t]*$)", True: r"^(#|\d+[-.]\d+\t)"}
_MAY_BE_A_COMMENT = r"^#(\s|$|begin |end )"
_HAS_A_KEY = r"^#(\s+id|begin|end)\s|\w=\w"


class Dialect(NamedTuple):
    """It is taken from the start of a file, and holds for all of it."""

    delimiter: str | None  # None for any white space
    width: int
    is_universal: bool


def dialect_of(head: str, read: Read) -> Dialect:
    lines = [line.strip(" \t\r") for line in head.split("\n") if not line.startswith(("#", "-DOCSTART-"))]
    lines = list(filter(None, lines)) or list(filter(None, head.split("\n")))
    delimiter = read.delimiter or ("\t" if 2 * sum("\t" in line for line in lines) > len(lines) else None)
    widths = Counter(len(line.encode().split(delimiter.encode() if delimiter else None)) for line in lines)
    width = (
        len([name for name in read.columns if name != FURTHER])
        if read.columns
        else max(widths, key=widths.__getitem__, default=1)
    )
    return Dialect(delimiter, width, bool(_CONLLU_WORD.search(head.replace("\r", ""))))


def _flags(lines: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False))


def _positions(dialect: Dialect, read: Read) -> dict[str, int]:
    if read.columns:
        return {name: at for at, name in enumerate(read.columns) if name != FURTHER}
    if dialect.is_universal:
        return {"words": 1, "tokens": 1, "tags": 3} | {name: at for at, name in enumerate(_CONLLU)}
    middle = {f"column{at + 1}": at for at in range(1, dialect.width - 1)}
    return {"words": 0, "tokens": 0} | middle | ({"tags": dialect.width - 1} if dialect.width > 1 else {})


def _one_name_each(positions: dict[str, int], wanted: Wanted) -> dict[str, int]:
    """For a hook, which could otherwise edit a column under the name that no field reads."""
    if not wanted.everything:
        return positions
    taken = {positions[name] for name in wanted.names if name in positions}
    first = {at: name for name, at in reversed(positions.items())}
    return {
        name: at for name, at in positions.items() if name in wanted.names or (at not in taken and first[at] == name)
    }


def _cells(lines: pa.Array, dialect: Dialect) -> pa.Array:
    lines = pc.ascii_rtrim_whitespace(lines)
    if dialect.delimiter:
        return pc.split_pattern(lines, dialect.delimiter)
    return pc.ascii_split_whitespace(pc.ascii_ltrim_whitespace(lines))


def _word_lines(lines: pa.Array, blank: np.ndarray, dialect: Dialect) -> np.ndarray:
    """A comment comes before a sentence's words, and is not laid out as they are."""
    is_word = ~blank & ~_flags(lines, _NOT_A_WORD[dialect.is_universal])
    doubtful = np.flatnonzero(is_word & _flags(lines, _MAY_BE_A_COMMENT))
    some = lines.take(doubtful)
    is_unlike = _cells(some, dialect).value_lengths().to_numpy() != dialect.width
    for number in doubtful[is_unlike | _flags(some, _HAS_A_KEY)].tolist():
        is_word[number] = number > 0 and is_word[number - 1]
    return np.flatnonzero(is_word)


def conll_blocks(file: RawFile, read: Read, wanted: Wanted) -> Iterator[Block]:
    dialect = dialect_of(head_of(file).decode(errors="replace"), read)
    positions = _one_name_each(_positions(dialect, read), wanted)

    def parse(text: Text) -> Rows:
        lines = split_lines(text.data)
        blank = is_blank(lines)
        if not len(numbers := _word_lines(lines, blank, dialect)):
            return Rows({name: [] for name in wanted.names}, numbers)
        cells, sentences = _cells(lines.take(numbers), dialect), run_offsets(np.cumsum(blank)[numbers])
        offsets = cells.offsets.to_numpy()
        widths, expected = np.diff(offsets), np.full(len(numbers), dialect.width)
        if FURTHER in (read.columns or ()):
            expected = np.maximum(expected, np.repeat(widths[sentences[:-1]], np.diff(sentences)))
        columns: dict[str, Column] = {
            name: pa.LargeListArray.from_arrays(sentences, cells.values.take(offsets[:-1] + np.minimum(at, widths - 1)))
            for name, at in positions.items()
        }
        rows = Rows(named(columns, len(sentences) - 1, wanted, file.name), numbers[sentences[:-1]] + text.first_line)
        odd_words = np.flatnonzero(widths != expected)[::-1]
        odd = {int(np.searchsorted(sentences, word, "right")) - 1: word for word in odd_words}
        rows.bad = [
            Rejection(
                0,
                int(numbers[word]) + text.first_line,
                f"this line has {widths[word]} columns, but the others have {expected[word]}.\n"
                "Give every word all its columns, with a tab between them. If sentences differ in their last columns, "
                f"name the first ones in read.columns, and end that list with '{FURTHER}'.",
            )
            for word in odd.values()
        ]
        return rows.without(odd)

    for text in whole_records(file, after_last_blank_line):
        yield text_block(file, text, parse)
