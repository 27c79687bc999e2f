"""Unpadded examples, gathered from a split's parts."""

from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from pipeline.ragged import gather_spans, offsets_of, renumbered
from pipeline.storage.manifest import TokenPart
from pipeline.storage.padding import Scattered
from pipeline.storage.shard import mapped


def _ascending(examples: np.ndarray) -> np.ndarray:
    """`np.argsort`, in a third of the time: each number takes its place along through a plain sort."""
    bits = len(examples).bit_length()
    keys = examples.astype(np.int64) << bits | np.arange(len(examples))
    keys.sort()
    return keys & (1 << bits) - 1


class TokenStore:
    def __init__(self, root: Path, parts: list[TokenPart], *, keep_mapped: bool = False) -> None:
        """A shard writer maps a part only while it reads it, which keeps its memory small."""
        self._root, self._parts = root, parts
        self._firsts = offsets_of(np.array([part.examples for part in parts], np.int64))
        self._open = lru_cache(4096 if keep_mapped else 0)(self._map)

    def _map(self, number: int, key: str, kind: str) -> np.ndarray:
        part = self._parts[number]
        return mapped(self._root / part.folder / f"{key}.{kind}", part.dtypes[key] if kind == "values" else np.int64)

    def gather(
        self, key: str, examples: np.ndarray, starts: np.ndarray | None = None, lengths: np.ndarray | None = None
    ) -> Scattered:
        """One array of these examples, whole or from `starts` on."""
        order = _ascending(examples)  # Each part is then read once, front to back.
        borders = examples[order].searchsorted(self._firsts).tolist()
        by_part = {number: order[start:stop] for number, (start, stop) in enumerate(pairwise(borders)) if start < stop}
        begins, ends = np.empty((2, len(examples)), np.int64)
        for number, own in by_part.items():
            offsets, rows = self._open(number, key, "offsets"), examples[own] - self._firsts[number]
            begins[own], ends[own] = offsets[rows], offsets[rows + 1]
        sizes, begins = (ends - begins, begins) if starts is None or lengths is None else (lengths, begins + starts)

        def block(number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            own, values = by_part[number], self._open(number, key, "values")
            if (class_ids := self._parts[number].class_ids.get(key)) is None:
                return values, own, begins[own]
            return (
                renumbered(gather_spans(values, begins[own], sizes[own]), class_ids),
                own,
                offsets_of(sizes[own])[:-1],
            )

        return Scattered(sizes, np.arange(len(examples) + 1), map(block, by_part))
