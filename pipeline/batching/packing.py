"""Several examples to a row."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pipeline.batching.ordering import ascending, descending, hashed_order
from pipeline.ragged import narrowed, offsets_of, positions_within, run_offsets


@dataclass(frozen=True)
class Packs:
    segments: np.ndarray  # [segments, 3]: example, start within it, length
    offsets: np.ndarray  # the segments of each packed row

    def __len__(self) -> int:
        return len(self.offsets) - 1


def _empty_segments(count: int, examples: int) -> np.ndarray:
    return np.empty((count, 3), np.int32 if examples < 2**31 else np.int64)


def concatenate(lengths: np.ndarray, length: int) -> Packs:
    """One stream in source order, cut every `length` tokens."""
    begins = offsets_of(lengths)
    row_starts = np.arange(0, begins[-1], length)
    places = begins.searchsorted(row_starts)
    inside = begins[places] != row_starts
    starts = np.insert(begins, places[inside], row_starts[inside])
    starts = starts[:-1][starts[1:] > starts[:-1]]
    segments = _empty_segments(len(starts), len(lengths))
    segments[:, 0] = begins.searchsorted(starts, "right")
    segments[:, 0] -= 1
    np.subtract(starts, begins[segments[:, 0]], out=segments[:, 1], casting="unsafe")
    np.subtract(starts[1:], starts[:-1], out=segments[:-1, 2], casting="unsafe")
    segments[-1:, 2] = begins[-1] - starts[-1:]
    return Packs(segments, np.append(starts.searchsorted(row_starts), len(starts)))


def best_fit(lengths: np.ndarray, length: int, seed: int = 0) -> Packs:
    """Best-fit decreasing. An example over `length` goes in as full rows and a remainder."""
    long = np.flatnonzero(lengths > length)
    full_rows = (lengths[long] - 1) // length
    segments = _empty_segments(len(lengths) + int(full_rows.sum()), len(lengths))
    last, full = segments[: len(lengths)], segments[len(lengths) :]
    full[:, 0], full[:, 1], full[:, 2] = np.repeat(long, full_rows), positions_within(full_rows) * length, length
    last[:, 0] = hashed_order(len(lengths), seed)
    last[:, 2] = lengths[last[:, 0]]
    last[:, 1] = np.maximum(last[:, 2] - 1, 0) // length * length
    last[:, 2] -= last[:, 1]
    del last, full
    segments = segments[descending(segments[:, 2])[: np.count_nonzero(segments[:, 2])]]
    rows = narrowed(_assign(segments[:, 2], length))
    return Packs(segments[ascending(rows)], offsets_of(np.bincount(rows)))


def _assign(sizes: np.ndarray, length: int) -> np.ndarray:
    """The row of each item, for sizes that fall. Items of one size, and rows with equal room, are handled together."""
    rows = np.empty(len(sizes), np.int64)
    by_room: dict[int, list[np.ndarray]] = {}
    rooms: list[int] = []  # the keys of `by_room`, sorted
    opened = 0

    def put_back(room: int, these: np.ndarray) -> None:
        if room and len(these):
            if room not in by_room:
                insort(rooms, room)
            by_room.setdefault(room, []).append(these)

    runs = run_offsets(sizes).tolist()
    for at, stop in pairwise(runs):
        size = int(sizes[at])
        while at < stop:
            place = bisect_left(rooms, size)
            if place < len(rooms):
                room = rooms[place]
                candidates = by_room[room].pop()
                if not by_room[room]:
                    del by_room[room], rooms[place]
            else:
                room, candidates = length, opened + np.arange(-(-(stop - at) // (length // size)))
                opened += len(candidates)
            each = min(room // size, stop - at)
            used = min(len(candidates), (stop - at) // each)
            rows[at : at + used * each] = np.repeat(candidates[:used], each)
            at += used * each
            put_back(room - each * size, candidates[:used])
            put_back(room, candidates[used:])
    return rows
