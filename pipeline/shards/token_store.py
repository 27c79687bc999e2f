"""Unpadded examples, gathered from a split's parts."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.ragged import Ragged, offsets_of, renumbered
from pipeline.shards.manifest import TokenPart
from pipeline.shards.shard import mapped


class TokenStore:
    def __init__(self, root: Path, parts: list[TokenPart], *, keep_mapped: bool = False) -> None:
        """A shard writer maps a part only while it reads it, which keeps its memory small."""
        self._root, self._parts = root, parts
        self._firsts = offsets_of(np.array([part.examples for part in parts], np.int64))
        self._open = lru_cache(4096 if keep_mapped else 0)(self._map)

    def _map(self, number: int, key: str) -> Ragged:
        part = self._parts[number]
        folder = self._root / part.folder
        return Ragged(mapped(folder / f"{key}.values", part.dtypes[key]), mapped(folder / f"{key}.offsets", np.int64))

    def gather(
        self, key: str, examples: np.ndarray, starts: np.ndarray | None = None, lengths: np.ndarray | None = None
    ) -> Ragged:
        """One array of these examples, whole or from `starts` on."""
        order = np.argsort(examples)  # Each part is then read once, front to back.
        ordered = examples[order]
        borders = np.searchsorted(ordered, self._firsts)
        blocks = []
        for number in np.flatnonzero(borders[1:] > borders[:-1]).tolist():
            some = slice(borders[number], borders[number + 1])
            stored, rows = self._open(number, key), ordered[some] - self._firsts[number]
            if starts is None or lengths is None:
                block = stored.take(rows)
            else:
                block = stored.slices(rows, starts[order[some]], lengths[order[some]])
            if (class_ids := self._parts[number].class_ids.get(key)) is not None:
                block = block.with_values(renumbered(block.values, class_ids))
            blocks.append(block)
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return Ragged.concat(blocks).take(places)
