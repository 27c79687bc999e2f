"""Tokenize each distinct word once. Text repeats its words, so the slow reference sees a small share of it."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.ragged import Ragged, strings_of, to_arrow, utf8_of
from pipeline.tokenization.cuts import Cuts
from pipeline.tokenization.string_table import ABSENT, StringTable

Encode = Callable[[pa.Array], Ragged]
MAX_PIECES = 2_000_000
MAX_BYTES = 32 << 20
_RARELY_REPEATED = 48  # bytes to a piece on average, as in a script without spaces


class _Known(NamedTuple):
    ids: Ragged
    ends_safely: np.ndarray


def _joined(first: _Known, second: _Known) -> _Known:
    return _Known(Ragged.concat([first.ids, second.ids]), np.concatenate([first.ends_safely, second.ends_safely]))


class PieceCache:
    def __init__(self, cuts: Cuts, encode: Encode) -> None:
        self._cuts, self._encode = cuts, encode
        self._table, self._bytes, self._lock = StringTable(), 0, threading.Lock()
        self._known = _Known(Ragged.from_lists([], np.int32), np.zeros(0, bool))  # by the table's numbers
        self._doubtful = np.arange(256) >= 127
        self._doubtful[list(cuts.doubtful_endings.encode())] = True

    def __call__(self, texts: pa.Array) -> Ragged:
        pieces, groups = self._cuts.split(utf8_of(texts))
        if len(pieces.values) > _RARELY_REPEATED * len(pieces):
            return self._encode(texts)
        coded = strings_of(pieces).dictionary_encode()
        distinct, codes = self._look_up(coded.dictionary), coded.indices.to_numpy()
        ids = distinct.ids.take(codes).merged(groups)
        if distinct.ends_safely.all():
            return ids
        unsafe = np.flatnonzero(~distinct.ends_safely[codes])
        rows = np.searchsorted(groups, unsafe, "right") - 1
        rows = np.unique(rows[unsafe + 1 < groups[rows + 1]])  # Nothing was cut after a text's last piece.
        return ids.replaced(rows, self._encode(texts.take(to_arrow(rows))))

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
        return _Known(self._encode(pieces), safe)
