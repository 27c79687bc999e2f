"""CoNLL and CoNLL-U: a word a line, and a blank line between sentences. Each column is a list."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import Read
from pipeline.ragged import run_offsets
from pipeline.sources.formats.streams import RawFile, Text, after_last_blank_line, text_block, whole_records
from pipeline.sources.formats.text import is_blank, split_lines
from pipeline.sources.rows import Block, Column, Rejection, Rows, Wanted, named

_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CONLLU_WORD = re.compile(rb"^1(\t[^\t\n]*){9}$", re.MULTILINE)
# A plain `#` is a word, and so is a hashtag.
_NOT_A_WORD = {False: r"^(-DOCSTART-|# [\w.]+( id)? = [^\t]*$)", True: r"^(#|\d+[-.]\d+\t)"}


def _flags(lines: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False))


def _positions(width: int, universal: bool, read: Read) -> dict[str, int]:
    if read.columns:
        return {name: at for at, name in enumerate(read.columns)}
    if universal:
        return {"words": 1, "tokens": 1, "tags": 3} | {name: at for at, name in enumerate(_CONLLU)}
    middle = {f"column{at + 1}": at for at in range(1, width - 1)}
    return {"words": 0, "tokens": 0} | middle | ({"tags": width - 1} if width > 1 else {})


def _one_name_each(positions: dict[str, int], wanted: Wanted) -> dict[str, int]:
    """For a hook, which could otherwise edit a column under the name that no field reads."""
    if not wanted.everything:
        return positions
    taken = {positions[name] for name in wanted.names if name in positions}
    first = {at: name for name, at in reversed(positions.items())}
    return {
        name: at for name, at in positions.items() if name in wanted.names or (at not in taken and first[at] == name)
    }


def conll_blocks(file: RawFile, read: Read, wanted: Wanted) -> Iterator[Block]:
    def parse(text: Text) -> Rows:
        universal = bool(_CONLLU_WORD.search(text.data, 0, 1 << 20))
        lines = split_lines(text.data)
        blank = is_blank(lines)
        numbers = np.flatnonzero(~blank & ~_flags(lines, _NOT_A_WORD[universal]))
        if not len(numbers):
            return Rows({name: [] for name in wanted.names}, numbers)
        words = pc.ascii_rtrim_whitespace(lines.take(numbers))
        delimiter = read.delimiter or ("\t" if _flags(words, "\t").mean() > 0.5 else None)
        if delimiter:
            cells = pc.split_pattern(words, delimiter)
        else:
            cells = pc.ascii_split_whitespace(pc.ascii_ltrim_whitespace(words))
        offsets = cells.offsets.to_numpy()
        widths = np.diff(offsets)
        width = len(read.columns) if read.columns else int(np.bincount(widths).argmax())
        sentences = run_offsets(np.cumsum(blank)[numbers])
        columns: dict[str, Column] = {
            name: pa.LargeListArray.from_arrays(sentences, cells.values.take(offsets[:-1] + np.minimum(at, widths - 1)))
            for name, at in _one_name_each(_positions(width, universal, read), wanted).items()
        }
        rows = Rows(named(columns, len(sentences) - 1, wanted, file.name), numbers[sentences[:-1]] + text.first_line)
        odd = {
            int(np.searchsorted(sentences, word, "right")) - 1: word for word in np.flatnonzero(widths != width)[::-1]
        }
        rows.bad = [
            Rejection(
                0,
                int(numbers[word]) + text.first_line,
                f"this line has {widths[word]} columns, but the others have {width}.\n"
                "Give every word all its columns, with a tab between them.",
            )
            for word in odd.values()
        ]
        return rows.without(odd)

    for text in whole_records(file, after_last_blank_line):
        yield text_block(file, text, parse)
