"""Numbers for strings, looked up a whole array at a time. Arrow has such a table, but builds it anew for each call."""

from itertools import repeat

import numpy as np
import pyarrow as pa

from pipeline.ragged import to_arrow, utf8_of

ABSENT = -1
_SHORT = 15  # bytes. With its length, such a string fits two 64-bit words, and they are its key.
_LOW_MASKS = np.array([(1 << 8 * min(length, 8)) - 1 for length in range(_SHORT + 2)], np.uint64)
_HIGH_MASKS = np.concatenate([np.zeros(8, np.uint64), _LOW_MASKS[:8], _LOW_MASKS[:1]])
_LENGTH_SHIFT = np.uint64(56)
_LONG = np.uint64(_SHORT + 1) << _LENGTH_SHIFT  # the high word of every longer string


def _keys(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    utf8 = utf8_of(strings)
    padded, lengths = np.concatenate([utf8.values, np.zeros(16, np.uint8)]), np.minimum(utf8.lengths, _SHORT + 1)
    words = np.ndarray(len(padded) - 15, "V16", padded, strides=(1,))[utf8.offsets[:-1]].view("<u8")
    low, high = words[::2] & _LOW_MASKS.take(lengths), words[1::2] & _HIGH_MASKS.take(lengths)
    high |= lengths.view(np.uint64) << _LENGTH_SHIFT
    return low, high


class StringTable:
    """Strings are numbered from 0 in the order that they were added. No thread may look while one adds."""

    def __init__(self) -> None:
        self._count = 0
        self._long: dict[str, int] = {}
        self._low, self._high = np.zeros((2, 1), np.uint64)  # by number
        self._slots = np.full(4, ABSENT, np.int32)  # open addressing, at most a quarter full

    def __len__(self) -> int:
        return self._count

    def _first_slots(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        hashes = high * np.uint64(0xBF58476D1CE4E5B9)
        hashes += low
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes >>= np.uint64(65 - len(self._slots).bit_length())
        return hashes.view(np.int64)

    def add(self, strings: pa.Array) -> None:
        """A string that is added twice has two numbers, and either may be found."""
        first, unplaced = self._count, self._count
        self._count += len(strings)
        if self._count >= len(self._low):
            keys = np.zeros((2, 1 << self._count.bit_length()), np.uint64)
            keys[:, :first] = self._low[:first], self._high[:first]
            (self._low, self._high), self._slots, unplaced = keys, np.full(4 * keys.shape[1], ABSENT, np.int32), 0
        self._low[first : self._count], self._high[first : self._count] = _keys(strings)
        long = np.flatnonzero(self._high[first : self._count] == _LONG)
        self._long.update(zip(strings.take(to_arrow(long)).to_pylist(), (first + long).tolist(), strict=True))
        numbers = unplaced + np.flatnonzero(self._high[unplaced : self._count] != _LONG)
        slots = self._first_slots(self._low[numbers], self._high[numbers])
        while len(numbers):
            is_free = self._slots[slots] == ABSENT
            self._slots[slots[is_free]] = numbers[is_free]
            lost = self._slots[slots] != numbers
            numbers, slots = numbers[lost], (slots[lost] + 1) % len(self._slots)

    def find(self, strings: pa.Array) -> np.ndarray:
        """The number of each, or ABSENT."""
        low, high = _keys(strings)
        found, long = np.empty(len(strings), np.int64), np.flatnonzero(high == _LONG)
        found[long] = list(map(self._long.get, strings.take(to_arrow(long)).to_pylist(), repeat(ABSENT)))
        rows = np.flatnonzero(high != _LONG)
        slots = self._first_slots(low[rows], high[rows])
        while len(rows):
            found[rows] = numbers = self._slots.take(slots)
            is_other = (self._low.take(numbers) != low[rows]) | (self._high.take(numbers) != high[rows])
            going_on = np.flatnonzero(is_other & (numbers != ABSENT))
            rows, slots = rows[going_on], (slots[going_on] + 1) % len(self._slots)
        return found
