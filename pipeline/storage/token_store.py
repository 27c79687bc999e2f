"""Unpadded examples, gathered from a split's parts."""

from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from pipeline.ragged import Ragged, gather_spans, offsets_of, renumbered
from pipeline.storage.manifest import TokenPart
from pipeline.storage.padding import Scattered
from pipeline.storage.shard import mapped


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
    ) -> Scattered:
        """One array of these examples, whole or from `starts` on."""
        order = np.argsort(examples)  # Each part is then read once, front to back.
        ordered = examples[order]
        borders = ordered.searchsorted(self._firsts).tolist()
        blocks, sizes = [], np.empty(len(order), np.int64)
        for number, (start, stop) in enumerate(pairwise(borders)):
            if start == stop:
                continue
            stored, rows = self._open(number, key), ordered[start:stop] - self._firsts[number]
            begins = stored.offsets[rows]
            if starts is None or lengths is None:
                sizes[start:stop] = stored.offsets[rows + 1] - begins
            else:
                begins, sizes[start:stop] = begins + starts[order[start:stop]], lengths[order[start:stop]]
            block = gather_spans(stored.values, begins, sizes[start:stop])
            class_ids = self._parts[number].class_ids.get(key)
            blocks.append(block if class_ids is None else renumbered(block, class_ids))
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return Scattered(blocks, offsets_of(sizes)[places], sizes[places])
