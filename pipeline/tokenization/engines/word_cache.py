"""Tokenize each distinct word once. Text repeats its words, so the slow work sees a small share of it."""

import threading
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, strings_of, to_arrow, to_numpy, utf8_of
from pipeline.tokenization.cuts import WordCuts, find_word_cuts
from pipeline.tokenization.engines.base import NO_ROWS, Engine, reference_ids
from pipeline.tokenization.engines.string_table import ABSENT, StringTable
from pipeline.tokenization.spec import Spec

MAX_PIECES = 2_000_000
MAX_BYTES = 32 << 20
_RARELY_REPEATED = 48  # bytes to a piece on average, as in a script without spaces


class _Known(NamedTuple):
    ids: Ragged
    ends_safely: np.ndarray


def _joined(first: _Known, second: _Known) -> _Known:
    return _Known(Ragged.concat([first.ids, second.ids]), np.concatenate([first.ends_safely, second.ends_safely]))


class WordCache(Engine):
    """New words go to the reference. A subclass may know a faster way."""

    name = "the word cache"

    @classmethod
    def load(cls, spec: Spec) -> Self | None:
        cuts = find_word_cuts(spec)
        return cls(spec, cuts) if cuts else None

    def __init__(self, spec: Spec, cuts: WordCuts) -> None:
        self._spec, self._cuts = spec, cuts
        self._table, self._bytes, self._lock = StringTable(), 0, threading.Lock()
        self._known = _Known(Ragged.from_lists([], np.int32), np.zeros(0, bool))  # by the table's numbers
        self._doubtful = np.arange(256) >= 127
        self._doubtful[list(cuts.doubtful_endings.encode())] = True

    def encode_new(self, pieces: pa.Array) -> Ragged:
        return reference_ids(self._spec, pieces)

    def encode_uncached(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        """For texts whose pieces are too long to repeat."""
        return Ragged.from_lists([[]] * len(texts), np.int32), np.arange(len(texts))

    def encode(self, texts: pa.Array) -> tuple[Ragged, np.ndarray]:
        pieces, groups = self._cuts.split(utf8_of(texts))
        if len(pieces.values) > _RARELY_REPEATED * len(pieces):
            return self.encode_uncached(texts)
        coded = strings_of(pieces).dictionary_encode()
        distinct, codes = self._look_up(coded.dictionary), to_numpy(coded.indices)
        ids = distinct.ids.take(codes).merged(groups)
        if distinct.ends_safely.all():
            return ids, NO_ROWS
        unsafe = np.flatnonzero(~distinct.ends_safely[codes])
        rows = Ragged(codes, groups).row_of(unsafe)
        return ids, np.unique(rows[unsafe + 1 < groups[rows + 1]])  # Nothing was cut after a text's last piece.

    def _look_up(self, pieces: pa.Array) -> _Known:
        with self._lock:
            known, places = self._known, self._table.find(pieces)
        misses = np.flatnonzero(places == ABSENT)
        places[misses] = len(known.ids) + np.arange(len(misses))
        new = pieces.take(to_arrow(misses))
        fresh = self._learn(new)
        both = _joined(known, fresh)
        with self._lock:
            # Once full it stays as it is: the frequent words come early.
            if len(self._table) < MAX_PIECES and self._bytes < MAX_BYTES:
                self._table.add(new)
                self._bytes += new.nbytes
                self._known = both if self._known is known else _joined(self._known, fresh)
        return _Known(both.ids.take(places), both.ends_safely[places])

    def _learn(self, pieces: pa.Array) -> _Known:
        utf8 = utf8_of(pieces)
        doubtful = np.flatnonzero(self._doubtful[utf8.values[utf8.offsets[1:] - 1]])
        safe = np.ones(len(pieces), bool)
        safe[doubtful] = list(map(self._cuts.ends_safely, pieces.take(to_arrow(doubtful)).to_pylist()))
        return _Known(self.encode_new(pieces), safe)
