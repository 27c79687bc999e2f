"""Send many words to the reference as one text, where each word's first token shows itself by a mark such as ▁.

A call costs the reference as much as a short word does, and the word cache makes hundreds of thousands of calls.
"""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.ragged import Ragged, strings_of, to_arrow, utf8_of
from pipeline.tokenization.cuts import steps
from pipeline.tokenization.reference import Reference

_WORDS_AT_ONCE = 128
# A space and one word, of characters that end safely and that no vouched-for normalizer turns into spaces.
_PLAIN_WORD = r"^ [!-~‘’“”–—]+$"


def word_mark(tokenizer: Any) -> str | None:
    splitters = steps(tokenizer.pre_tokenizer)
    if [step["type"] for step in splitters] != ["WhitespaceSplit", "Metaspace"] or splitters[1][
        "prepend_scheme"
    ] != "always":
        return None
    mark = splitters[1]["replacement"]
    return (
        str(mark) if type(tokenizer.model).__name__ == "Unigram" and tokenizer.token_to_id(mark) is not None else None
    )


class MarkedWords:
    def __init__(self, reference: Reference, mark: str) -> None:
        self._reference = reference
        self._opens_word = cache(lambda token: reference.tokenizer.id_to_token(token).startswith(mark))
        self._added = sorted({token[0] for token in reference.added_tokens()})

    def __call__(self, pieces: pa.Array) -> Ragged:
        plain = pc.match_substring_regex(pieces, _PLAIN_WORD).to_numpy(zero_copy_only=False)
        for start in self._added:
            plain &= ~pc.match_substring(pieces, start).to_numpy(zero_copy_only=False)
        words, others = np.flatnonzero(plain), np.flatnonzero(~plain)
        groups = np.append(np.arange(0, len(words), _WORDS_AT_ONCE), len(words))
        ids = self._reference.encode(strings_of(utf8_of(pieces).take(words).merged(groups))).values
        distinct, codes = np.unique(ids, return_inverse=True)
        starts = np.flatnonzero(np.array(list(map(self._opens_word, distinct.tolist())), bool)[codes])
        if len(starts) != len(words):
            return self._reference.encode(pieces)
        both = [Ragged(ids, np.append(starts, len(ids))), self._reference.encode(pieces.take(to_arrow(others)))]
        return Ragged.concat(both).take(np.argsort(np.concatenate([words, others])))
