"""The tokens of the fitted kinds, found in Arrow. Counting and encoding share these, so they cannot disagree."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import import_extra
from pipeline.ragged import Ragged, strings_of, to_arrow, utf8_of

# Unicode's White_Space, which `tokenizers` splits on.
WHITE_SPACE = r"\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}"


def rewritten(texts: pa.Array, rows: np.ndarray, rewrite: Any) -> pa.Array:
    """Apply a Python function to some of the texts."""
    if not len(rows):
        return texts
    changed = pa.array(list(map(rewrite, texts.take(to_arrow(rows)).to_pylist())), pa.large_string())
    return strings_of(utf8_of(texts).replaced(rows, utf8_of(changed)))


def rows_beyond_ascii(texts: pa.Array) -> np.ndarray:
    return np.flatnonzero(utf8_of(texts).row_maxima() >= 0x80)


def rows_that_may_hold(utf8: Ragged, tokens: Iterable[str]) -> np.ndarray:
    """A token's first two bytes are enough to rule out nearly all rows."""
    found = [np.zeros(0, np.int64)]
    for start in {token.encode()[:2] for token in tokens if token}:
        places = np.flatnonzero(utf8.values[: len(utf8.values) - len(start) + 1] == start[0])
        found.append(places[utf8.values[places + len(start) - 1] == start[-1]])
    return np.searchsorted(utf8.offsets, np.concatenate(found), "right") - 1


def lowercased(texts: pa.Array) -> pa.Array:
    """As the `Lowercase` normalizer does it, which differs from Arrow and from Python beyond ASCII."""
    from tokenizers.normalizers import Lowercase

    return rewritten(pc.ascii_lower(texts), rows_beyond_ascii(texts), Lowercase().normalize_str)


def split_words(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The words between white space, and the offsets that group them by text."""
    odd = np.array([0xC2, 0xE1, 0xE2, 0xE3], np.uint8)  # how the spaces beyond ASCII begin
    utf8 = utf8_of(texts)
    rows = np.flatnonzero(utf8.with_values(np.isin(utf8.values, odd)).row_maxima())
    if len(rows):
        plain = pc.replace_substring_regex(texts.take(to_arrow(rows)), f"[{WHITE_SPACE}]", " ")
        texts = strings_of(utf8.replaced(rows, utf8_of(plain)))
    lists = pc.ascii_split_whitespace(texts)
    filled = utf8_of(lists.values).lengths > 0
    counts = Ragged(filled, lists.offsets.to_numpy().astype(np.int64)).row_sums()
    return lists.values.filter(to_arrow(filled)), np.concatenate([[0], np.cumsum(counts)])


def code_points(texts: pa.Array) -> Ragged:
    data = utf8_of(texts).values
    points = np.frombuffer(str(data.data, "utf-8").encode("utf-32-le"), np.int32)
    return Ragged.from_lengths(points, pc.utf8_length(texts).to_numpy())


def segmented(texts: pa.Array) -> pa.Array:
    """Chinese text with spaces between its words."""
    jieba = import_extra("jieba", "jieba")
    jieba.setLogLevel(logging.ERROR)
    with jieba.dt.lock:
        if not jieba.dt.initialized:
            # Its own start-up would unmarshal a cache from the shared temporary folder.
            jieba.dt.FREQ, jieba.dt.total = jieba.dt.gen_pfdict(jieba.dt.get_dict_file())
            jieba.dt.initialized = True
    return pa.array([" ".join(jieba.cut(text)) for text in texts.to_pylist()], pa.large_string())
