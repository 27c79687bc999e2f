"""The words of the fitted kinds, found in Arrow. Counting and encoding share these, so they cannot disagree."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import import_extra
from pipeline.ragged import Ragged, join_rows, strings_of, to_arrow, utf8_of
from pipeline.tokenization.normalizing import normalized

# Unicode's White_Space, which `tokenizers` splits on.
WHITE_SPACE = r"\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}"
ESCAPE_SPECIALS = r"<(?=(?:pad|bos|eos|blank)>)"  # See `fitting`.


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


def words_of(texts: pa.Array, *, lowercase: bool) -> tuple[pa.Array, np.ndarray]:
    """What a `word` tokenizer's normalizer and pre-tokenizer make of each text."""
    texts = normalized(texts, lowercase=lowercase)
    if ord("<") in utf8_of(texts).values:
        texts = pc.replace_substring_regex(texts, ESCAPE_SPECIALS.replace("?=", ""), r"<\\\1")
    return split_words(texts)


def around_tokens(texts: pa.Array, tokens: Sequence[str]) -> tuple[pa.Array, Ragged, np.ndarray]:
    """Split texts at some tokens, as `tokenizers` does at added ones: the leftmost first, and there the longest.

    Returns the segments between the tokens; for each segment the number of the token after it, unless it ends its
    text; and the offsets that group the segments by text.
    """
    text_end = b"\xff"  # No UTF-8 holds this byte.
    numbers = {token.encode(): number for number, token in enumerate(tokens)} | {text_end: -1}
    pattern = b"|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    pieces = re.split(b"(%s)" % pattern, join_rows(utf8_of(texts), list(text_end)).values.tobytes())[:-1]
    found = np.fromiter(map(numbers.get, pieces[1::2]), np.int32, len(pieces) // 2)
    segments = pa.array(pieces[::2], pa.large_binary()).view(pa.large_string())
    return segments, Ragged.from_lengths(found[found >= 0], found >= 0), np.append(0, np.flatnonzero(found < 0) + 1)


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
