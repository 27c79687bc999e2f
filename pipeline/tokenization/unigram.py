"""Unigram tokenizers, as of T5 and XLM-R: the reference normalizes, and the search runs on arrays.

The word cache cannot cut text that has no spaces, since how a path's score rounds depends on all that came before.
"""

import threading
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, join_rows, to_arrow, utf8_of
from pipeline.tokenization.cuts import steps
from pipeline.tokenization.lattice import END, Lattice
from pipeline.tokenization.reference import Reference, slices_of
from pipeline.tokenization.words import code_points, rows_that_may_hold, split_words

_SLICE_BYTES = 1 << 20  # The search holds some hundred bytes a character.
_SEARCHES_AT_ONCE = 2
_WORDS_ABREAST = 16  # With fewer, a step of the search takes longer than the reference would.


class _Model(msgspec.Struct):
    vocab: list[tuple[str, float]]
    unk_id: int
    byte_fallback: bool


def is_plain_unigram(tokenizer: Any) -> bool:
    splitters = steps(tokenizer.pre_tokenizer)
    return (
        type(tokenizer.model).__name__ == "Unigram"
        and [step["type"] for step in splitters] in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])
        and (splitters[-1]["prepend_scheme"], splitters[-1]["split"]) == ("always", True)
    )


class UnigramEngine:
    """Takes the texts on which it is known to agree with the reference, and hands that the others."""

    def __init__(self, reference: Reference) -> None:
        tokenizer, splitters = reference.tokenizer, steps(reference.tokenizer.pre_tokenizer)
        # Not from the file: the reference reads some scores one bit off, and that decides ties.
        model = msgspec.json.decode(tokenizer.model.__getstate__(), type=_Model)
        spellings, scores = [token for token, _ in model.vocab], np.array([score for _, score in model.vocab])
        if model.byte_fallback or scores.min() > 0:
            raise ValueError("unknown characters do not simply become unk")
        self._lattice = Lattice(code_points(pa.array(spellings, pa.large_string())), scores, model.unk_id)
        self._reference, self._mark, self._drops_spaces = reference, ord(splitters[-1]["replacement"]), splitters[1:]
        self._special = [*reference.added_spellings(), spellings[model.unk_id]]
        self._searching = threading.Semaphore(_SEARCHES_AT_ONCE)

    def __call__(self, texts: pa.Array) -> Ragged:
        with self._searching:
            return Ragged.concat([self._encode(some) for some in slices_of(texts, _SLICE_BYTES)])

    def _encode(self, texts: pa.Array) -> Ragged:
        normalized = pa.array(list(map(self._reference.normalize, texts.to_pylist())), pa.large_string())
        special = [rows_that_may_hold(utf8_of(each), self._special) for each in (texts, normalized)]
        words, groups = self._words(normalized)
        too_long = np.flatnonzero(words.lengths > len(words.values) // _WORDS_ABREAST)
        rows = np.unique(np.concatenate([*special, np.searchsorted(groups, too_long, "right") - 1]))
        lengths = words.lengths.copy()
        lengths[too_long] = 1
        ids = self._lattice.best_paths(join_rows(words.slices(np.arange(len(words)), 0, lengths), [END]))
        return ids.merged(groups).replaced(rows, self._reference.encode(texts.take(to_arrow(rows))))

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
