"""Several examples to a row."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pipeline.batching.ordering import ascending, descending, hashed_order
from pipeline.ragged import offsets_of, positions_within, run_offsets


@dataclass(frozen=True)
class Packs:
    segments: np.ndarray  # [segments, 3]: example, start within it, length
    offsets: np.ndarray  # the segments of each packed row

    def __len__(self) -> int:
        return len(self.offsets) - 1


def concatenate(lengths: np.ndarray, length: int) -> Packs:
    """One stream in source order, cut every `length` tokens."""
    ends = offsets_of(lengths)
    counts = np.where(lengths > 0, (ends[1:] - 1) // length - ends[:-1] // length + 1, 0)
    examples = np.repeat(np.arange(len(lengths)), counts)
    rows = ends[examples] // length + positions_within(counts)
    starts = np.maximum(rows * length, ends[examples])
    segments = np.stack([examples, starts - ends[examples], np.diff(starts, append=ends[-1])], 1)
    return Packs(segments, run_offsets(rows))


def best_fit(lengths: np.ndarray, length: int, seed: int = 0) -> Packs:
    """Best-fit decreasing. An example over `length` goes in as full rows and a remainder."""
    examples = hashed_order(len(lengths), seed)
    sizes, starts = lengths[examples], np.zeros(len(lengths), np.int64)
    if sizes.max(initial=0) > length:
        counts = -(-sizes // length)
        examples, starts = np.repeat(examples, counts), positions_within(counts) * length
        sizes = np.minimum(lengths[examples] - starts, length)
    order = descending(sizes)
    order = order[: np.count_nonzero(sizes)]
    rows = _assign(sizes[order], length)
    by_row = ascending(rows)
    order = order[by_row]
    return Packs(np.stack([examples[order], starts[order], sizes[order]], 1), run_offsets(rows[by_row]))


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
