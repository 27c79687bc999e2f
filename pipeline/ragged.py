"""Rows of different lengths as flat values plus offsets, and the few operations that everything is built from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_PIECE_BYTES = 1 << 17
_MANY_SPANS = 16
_INTEGERS = [(t, np.iinfo(t).min, np.iinfo(t).max) for t in ("uint8", "int8", "uint16", "int16", "int32", "int64")]
_SHORT_SPAN_ITEMS, _LONG_SPAN_BYTES = 3, 2048  # on average


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def lengths_of(offsets: np.ndarray) -> np.ndarray:
    """The inverse of `offsets_of`. On the few hundred rows of one batch, `np.diff` takes five times as long."""
    return offsets[1:] - offsets[:-1]


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def run_offsets(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts, and where the last one ends."""
    if not len(keys):
        return np.zeros(1, np.int64)
    return np.concatenate([[0], (keys[1:] != keys[:-1]).nonzero()[0] + 1, [len(keys)]])


def narrowest_integer(low: int, high: int) -> str:
    return next(name for name, least, most in _INTEGERS if least <= low and high <= most)


def narrowed(integers: np.ndarray) -> np.ndarray:
    return integers.astype(narrowest_integer(int(integers.min(initial=0)), int(integers.max(initial=0))), copy=False)


def renumbered(classes: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    """Class c becomes `numbers[c]`. Negative values, such as -100, stay."""
    return np.where(classes < 0, classes, np.array([*numbers, 0], np.int32)[np.maximum(classes, 0)])


def gather_spans(values: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `values[start:start + length]` for every span, in the way that is quickest for their size."""
    total = int(lengths.sum())
    if total == 0:
        return values[:0].copy()
    ends, item_bytes = starts + lengths, values.nbytes // max(len(values), 1)
    if min(starts.min(), lengths.min()) < 0 or ends.max() > len(values):
        raise IndexError("a span lies outside its values")
    if total < _SHORT_SPAN_ITEMS * len(starts):
        places = np.repeat(starts - offsets_of(lengths)[:-1], lengths)
        places += np.arange(total)
        return values.take(places, 0)
    if total * item_bytes > _LONG_SPAN_BYTES * len(starts):
        return np.concatenate([values[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])
    import pyarrow as pa  # Here, as the stages that see only lengths start faster without it.

    # Arrow's `take` on byte strings is one memcpy a span. Every second string is a span; those between are never read.
    bounds = np.empty(2 * len(starts) + 2, np.int64)
    bounds[0], bounds[-1] = 0, len(values)
    bounds[1:-1:2], bounds[2:-1:2] = starts, ends
    bounds *= item_bytes
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(np.ascontiguousarray(values))]
    strings = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)
    picks = to_arrow(np.arange(1, len(bounds) - 1, 2))
    if (pieces := total * item_bytes // _PIECE_BYTES) < 2:
        gathered = np.frombuffer(strings.take(picks).buffers()[2], np.uint8, total * item_bytes)
    else:
        # Arrow grows its result by doubling, which is cheap only while that fits the CPU's cache.
        gathered, at, step = np.empty(total * item_bytes, np.uint8), 0, -(-len(picks) // pieces)
        for first in range(0, len(picks), step):
            piece = np.frombuffer(strings.take(picks[first : first + step]).buffers()[2], np.uint8)
            gathered[at : at + len(piece)] = piece
            at += len(piece)
    return gathered.view(values.dtype).reshape(total, *values.shape[1:])


def copy_spans(
    source: np.ndarray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    """`target[place:place + length] = source[start:start + length]` for every span. Both arrays are flat.

    Sorted batches hold few lengths, and the spans of one length are items of one size, which NumPy copies together.
    """

    source, order = np.ascontiguousarray(source), narrowed(lengths).argsort(kind="stable")
    starts, lengths, places = starts[order], lengths[order], places[order]
    runs = run_offsets(lengths)
    counts = lengths_of(runs)
    if counts.min(initial=_MANY_SPANS) < _MANY_SPANS:
        is_alone = (counts < _MANY_SPANS).repeat(counts)
        for start, length, place in zip(*(each[is_alone].tolist() for each in (starts, lengths, places)), strict=True):
            target[place : place + length] = source[start : start + length]
    for first, stop in pairwise(runs.tolist()):
        if stop - first >= _MANY_SPANS and (length := int(lengths[first])):
            step = _PIECE_BYTES // (length * source.itemsize) + 1
            for some in (slice(at, min(at + step, stop)) for at in range(first, stop, step)):
                taken = spans_of(source, length)[starts[some]].view(source.dtype).astype(target.dtype, copy=False)
                spans_of(target, length)[places[some]] = spans_of(taken, length, length)


def spans_of(values: np.ndarray, length: int, step: int = 1) -> np.ndarray:
    """A view in which item i is `values[i * step :][:length]`, as one value that NumPy copies at once."""
    count = (values.size - length) // step + 1
    return np.ndarray(count, f"V{length * values.itemsize}", values, strides=(step * values.itemsize,))


@cache
def _arrow_type(dtype: np.dtype) -> Any:
    import pyarrow as pa

    return pa.from_numpy_dtype(dtype)


def to_arrow(numbers: np.ndarray) -> Any:
    """A flat array as Arrow, without `pyarrow.array`, whose first call imports pandas where that is installed."""
    import pyarrow as pa

    data = np.packbits(numbers, bitorder="little") if numbers.dtype == bool else np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(_arrow_type(numbers.dtype), len(numbers), [None, pa.py_buffer(data)])


def to_numpy(numbers: Any) -> np.ndarray:
    """The inverse of `to_arrow`, for an array without nulls. Arrow's own method imports pandas too."""
    import pyarrow as pa

    data, kind, start = numbers.buffers()[1] or b"", numbers.type, numbers.offset
    if pa.types.is_boolean(kind):
        return np.unpackbits(np.frombuffer(data, np.uint8), count=start + len(numbers), bitorder="little").view(bool)[
            start:
        ]
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.frombuffer(data, f"{letter}{kind.byte_width}", len(numbers), start * kind.byte_width)


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray  # [total, ...]
    offsets: np.ndarray  # int64 [rows + 1], from 0 to total

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> "Ragged":
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[Any]], dtype: DTypeLike) -> "Ragged":
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def from_arrays(cls, rows: Sequence[np.ndarray]) -> "Ragged":
        return cls.from_lengths(np.concatenate(rows), np.fromiter(map(len, rows), np.int64, len(rows)))

    @classmethod
    def one_each(cls, values: np.ndarray) -> "Ragged":
        return cls(values, np.arange(len(values) + 1))

    @classmethod
    def concat(cls, blocks: Sequence["Ragged"]) -> "Ragged":
        if len(blocks) == 1:
            return blocks[0]
        values, bases = np.concatenate([block.values for block in blocks]), accumulate(len(b.values) for b in blocks)
        ends = (block.offsets[1:] + base for block, base in zip(blocks[1:], bases, strict=False))
        return cls(values, np.concatenate([blocks[0].offsets, *ends]))

    @cached_property
    def lengths(self) -> np.ndarray:
        return lengths_of(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def row_of(self, places: np.ndarray) -> np.ndarray:
        """The row that holds each of these places in `values`."""
        return np.searchsorted(self.offsets, places, "right") - 1

    def with_values(self, values: np.ndarray) -> "Ragged":
        return Ragged(values, self.offsets)

    def slices(self, rows: np.ndarray, starts: np.ndarray | int, lengths: np.ndarray) -> "Ragged":
        """Row i of the result is `self[rows[i]][starts[i] : starts[i] + lengths[i]]`."""
        return Ragged.from_lengths(gather_spans(self.values, self.offsets[rows] + starts, lengths), lengths)

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets.take(rows)
        lengths = self.offsets[1:].take(rows) - starts
        return Ragged.from_lengths(gather_spans(self.values, starts, lengths), lengths)

    def merged(self, groups: np.ndarray) -> "Ragged":
        """Join consecutive rows. `groups` holds offsets that count rows."""
        return Ragged(self.values, self.offsets[groups])

    def mostly_whole_slices(self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """As `slices`, for those that mostly follow one another in `values`: each run of them is copied at once."""
        firsts, offsets = self.offsets[rows] + starts, offsets_of(lengths)
        runs = run_offsets(firsts - offsets[:-1])
        return Ragged(gather_spans(self.values, firsts[runs[:-1]], np.diff(offsets[runs])), offsets)

    def replaced(self, rows: np.ndarray, replacements: "Ragged") -> "Ragged":
        if not len(rows):
            return self
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(rows))
        both = Ragged.concat([self, replacements])
        return both.mostly_whole_slices(order, np.zeros_like(order), both.lengths[order])

    def row_sums(self) -> np.ndarray:
        return np.diff(offsets_of(self.values)[self.offsets])

    def row_maxima(self) -> np.ndarray:
        """0 for an empty row."""
        maxima = np.zeros((len(self), *self.values.shape[1:]), self.values.dtype)
        filled = self.lengths > 0
        maxima[filled] = np.maximum.reduceat(self.values, self.offsets[:-1][filled])
        return maxima


def join_rows(*pieces: Ragged | Sequence[int]) -> Ragged:
    """Concatenate row by row. A plain sequence is put into every row, as special tokens are."""
    first = next(piece for piece in pieces if isinstance(piece, Ragged))
    pieces = tuple(piece for piece in pieces if isinstance(piece, Ragged) or len(piece))
    if len(pieces) == 1:
        return first
    pools = [piece.values if isinstance(piece, Ragged) else np.array(piece, first.values.dtype) for piece in pieces]
    starts, lengths = np.empty((2, len(first), len(pieces)), np.int64)
    base = 0
    for column, (piece, pool) in enumerate(zip(pieces, pools, strict=True)):
        starts[:, column] = base + piece.offsets[:-1] if isinstance(piece, Ragged) else base
        lengths[:, column] = piece.lengths if isinstance(piece, Ragged) else len(pool)
        base += len(pool)
    return Ragged.from_lengths(gather_spans(np.concatenate(pools), starts.ravel(), lengths.ravel()), lengths.sum(1))


def utf8_of(strings: Any) -> Ragged:
    """The bytes of an Arrow `large_string` array, without a copy."""
    _, offsets, data = strings.buffers()
    if not len(strings):
        return Ragged(np.zeros(0, np.uint8), np.zeros(1, np.int64))
    bounds = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return Ragged(np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0])


def strings_of(utf8: Ragged) -> Any:
    """The inverse of `utf8_of`."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(np.ascontiguousarray(utf8.offsets)), pa.py_buffer(utf8.values)]
    return pa.Array.from_buffers(pa.large_string(), len(utf8), buffers)


def to_strings(texts: Sequence[str]) -> Any:
    """Python's strings as Arrow's, without `pyarrow.array`; see `to_arrow`."""
    encoded = list(map(str.encode, texts))
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    return strings_of(Ragged.from_lengths(np.frombuffer(b"".join(encoded), np.uint8), lengths))
