"""Unigram tokenizers, as of T5 and XLM-R: the reference normalizes, and the search runs on arrays.

The word cache cannot cut text that has no spaces, since how a path's score rounds depends on all that came before.
"""

import threading
from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, join_rows, to_arrow, to_strings, utf8_of
from pipeline.tokenization.characters import code_points
from pipeline.tokenization.cuts import WordCuts
from pipeline.tokenization.engines.base import NO_ROWS, Unsupported, slices_of
from pipeline.tokenization.engines.lattice import END, Lattice
from pipeline.tokenization.engines.word_cache import WordCache
from pipeline.tokenization.spec import Spec
from pipeline.tokenization.words import split_words

_SLICE_BYTES = 1 << 20  # The search holds some hundred bytes a character.
_WORTH_A_SEARCH = 10_000  # bytes
_SEARCHES_AT_ONCE = 2
_WORDS_ABREAST = 16  # With fewer, a step of the search takes longer than the reference would.


class _Model(msgspec.Struct):
    vocab: list[tuple[str, float]]
    unk_id: int | None
    byte_fallback: bool


def _rows_that_may_hold(utf8: Ragged, tokens: Iterable[str]) -> np.ndarray:
    """A token's first two bytes are enough to rule out nearly all rows."""
    found = [np.zeros(0, np.int64)]
    for start in {token.encode()[:2] for token in tokens if token}:
        places = np.flatnonzero(utf8.values[: len(utf8.values) - len(start) + 1] == start[0])
        found.append(places[utf8.values[places + len(start) - 1] == start[-1]])
    return utf8.row_of(np.concatenate(found))


class UnigramSearch(WordCache):
    """A word cache whose new words are searched, but for those with an added token or of great length."""

    name = "the Unigram search"
    loads_slowly = True

    @classmethod
    def load(cls, spec: Spec) -> Self | None:
        kinds = [step["type"] for step in spec.splitters]
        if spec.model != "Unigram" or kinds not in (["Metaspace"], ["WhitespaceSplit", "Metaspace"]):
            return None
        is_plain = (spec.splitters[-1]["prepend_scheme"], spec.splitters[-1]["split"]) == ("always", True)
        return super().load(spec) if is_plain else None

    def __init__(self, spec: Spec, cuts: WordCuts) -> None:
        super().__init__(spec, cuts)
        # Not from the file: the reference reads some scores one bit off, and that decides ties.
        model = msgspec.json.decode(spec.reference.tokenizer.model.__getstate__(), type=_Model)
        spellings, scores = [token for token, _ in model.vocab], np.array([score for _, score in model.vocab])
        if model.byte_fallback or model.unk_id is None or scores.min() > 0:
            raise Unsupported("its unknown characters do not simply become unk")
        self._lattice = Lattice(code_points(to_strings(spellings)), scores, model.unk_id)
        self._mark, self._drops_spaces = ord(spec.splitters[-1]["replacement"]), len(spec.splitters) > 1
        self._special = [*spec.added_spellings, spellings[model.unk_id]]
        self._searching = threading.Semaphore(_SEARCHES_AT_ONCE)

    def encode_new(self, pieces: pa.Array) -> Ragged:
        if pieces.nbytes < _WORTH_A_SEARCH:
            return super().encode_new(pieces)
        with self._searching:
            return Ragged.concat([self._search(some) for some in slices_of(pieces, _SLICE_BYTES)])

    def encode_uncached(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        return self.encode_new(texts), NO_ROWS

    def _search(self, texts: pa.Array) -> Ragged:
        normalized = to_strings(list(map(self._spec.normalize, texts.to_pylist())))
        special = [_rows_that_may_hold(utf8_of(each), self._special) for each in (texts, normalized)]
        words, groups = self._words(normalized)
        too_long = np.flatnonzero(words.lengths > len(words.values) // _WORDS_ABREAST)
        rows = np.unique(np.concatenate([*special, np.searchsorted(groups, too_long, "right") - 1]))
        lengths = words.lengths.copy()
        lengths[too_long] = 1
        ids = self._lattice.best_paths(join_rows(words.slices(np.arange(len(words)), 0, lengths), [END]))
        return ids.merged(groups).replaced(rows, super().encode_new(texts.take(to_arrow(rows))))

    def _words(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        """Code points as the pre-tokenizer leaves them, and the offsets that group them by text."""
        runs, groups = split_words(texts) if self._drops_spaces else (texts, np.arange(len(texts) + 1))
        points = code_points(runs)
        values, firsts = np.where(points.values == ord(" "), self._mark, points.values), points.offsets[:-1]
        unmarked = firsts[(points.lengths > 0) & (np.append(values, END)[firsts] != self._mark)]
        values = np.insert(values, unmarked, self._mark)
        borders = points.offsets[groups] + np.searchsorted(unmarked, points.offsets[groups])
        starts = np.flatnonzero(values == self._mark)
        return Ragged(values, np.append(starts, len(values))), np.searchsorted(starts, borders)
