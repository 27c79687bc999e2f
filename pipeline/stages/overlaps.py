"""`overlaps`: find the examples of other splits that the training split has too, token for token."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from pipeline.batching.ordering import fingerprints, mixed
from pipeline.config import LazyStrategy
from pipeline.ragged import Ragged
from pipeline.stages.splits import EXAMPLES_AT_ONCE, POOL_EXAMPLES, Outline, SplitStage
from pipeline.stages.task import Task
from pipeline.storage.manifest import TokenPart
from pipeline.storage.shard import mapped
from pipeline.storage.stored_plan import table_writer

FOUND = "found.npy"
_MOST_TASKS = 32  # for one split. Each reads all of it.
_SAMPLED_PLACES = np.array([0.2, 0.5, 0.8])  # as shares of an example's length
_VALUES_AT_ONCE = 4 << 20


def overlap_note(split: str, training_split: str, count: int, file: str, line: int) -> str:
    return f"{split}: {count:,} examples are in {training_split} too, token for token; the first: {file}:{line}."


class _Chunk(NamedTuple):
    """Some consecutive examples of a part."""

    part: TokenPart
    start: int
    stop: int
    number: int  # of the first, in the split


def _chunks(parts: list[TokenPart]) -> Iterator[_Chunk]:
    first = 0
    for part in parts:
        for start in range(0, part.examples, EXAMPLES_AT_ONCE):
            yield _Chunk(part, start, min(start + EXAMPLES_AT_ONCE, part.examples), first + start)
        first += part.examples


class Overlaps(SplitStage):
    """A task compares a split with a share of the training split, and stores the numbers of the examples found."""

    name, version = "overlaps", 2

    def tasks(self) -> Iterator[Task]:
        graph, training = self.graph, self.dataset.training_split
        if self.dataset.lazy == LazyStrategy.ALL or not self.dataset.is_training(training):
            return
        (theirs,), tokens = graph.find("outlines", training), graph.folders("tokens", training)
        count = min(-(-max(theirs.bytes, 1) // (4 * self.pool_bytes)), len(tokens), _MOST_TASKS)
        for split in graph.parts:
            if split == training:
                continue
            whole = [*graph.folders("outlines", split), theirs.folder]
            for number, share in enumerate(pairwise(len(tokens) * end // count for end in range(count + 1))):
                needs = [*whole, *graph.folders("tokens", split), *tokens[slice(*share)]]
                place = {"split": split, "number": number, "of": count, "bytes": theirs.bytes // count}
                yield self.task((whole, share), needs, share=share, **place)

    def run(self, task: Task) -> None:
        own, training = (self.artifacts.info(folder, Outline) for folder in task.needs[:2])
        keys = sorted({spec.key for spec in own.layout.sequences} & {spec.key for spec in training.layout.sequences})
        theirs, found = list(_chunks(training.parts[slice(*task.share)])), [np.zeros(0, np.int64)]
        for _, ours in groupby(_chunks(own.parts), lambda chunk: chunk.number // POOL_EXAMPLES):
            found += self._found(list(ours), theirs, keys)
        with table_writer(self.artifacts.path(task.folder) / FOUND, "int64", (sum(map(len, found)),)) as add:
            add(np.concatenate(found))
        self.artifacts.seal(task.folder, [FOUND])

    def _found(self, ours: list[_Chunk], theirs: list[_Chunk], keys: list[str]) -> Iterator[np.ndarray]:
        # A few tokens of each example rule out nearly all, so that the training split is hardly read.
        sketches = [self._sketches(chunk, keys) for chunk in ours]
        wanted = np.unique(np.concatenate(sketches))
        is_shared, prints = np.zeros(len(wanted), bool), [wanted[:0]]
        for chunk in theirs:
            own = self._sketches(chunk, keys)
            places = wanted.searchsorted(own).clip(max=len(wanted) - 1)
            examples = np.flatnonzero(wanted[places] == own)
            is_shared[places[examples]] = True
            prints.append(np.unique(self._fingerprints(chunk, keys, examples)))
        all_prints = np.unique(np.concatenate(prints))
        for chunk, own in zip(ours, sketches, strict=True):
            examples = np.flatnonzero(is_shared[wanted.searchsorted(own)])
            yield chunk.number + examples[np.isin(self._fingerprints(chunk, keys, examples), all_prints)]

    def _arrays(self, chunk: _Chunk, keys: list[str]) -> Iterator[Ragged]:
        """Floats are taken by their bits."""
        folder = self.artifacts.path(chunk.part.folder)
        for key in keys:
            values = mapped(folder / f"{key}.values", f"u{np.dtype(chunk.part.dtypes[key]).itemsize}")
            offsets = mapped(folder / f"{key}.offsets", np.int64)[chunk.start : chunk.stop + 1]
            yield Ragged(values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def _sketches(self, chunk: _Chunk, keys: list[str]) -> np.ndarray:
        sketches = np.zeros(chunk.stop - chunk.start, np.uint64)
        for array in self._arrays(chunk, keys):
            sketches += array.lengths.view(np.uint64)
            for share in _SAMPLED_PLACES:
                places = array.offsets[:-1] + (array.lengths * share).astype(np.int64)
                sampled = array.values.take(places, mode="clip") * (array.lengths > 0) if len(array.values) else 0
                sketches = mixed(sketches) + sampled
        return sketches

    def _fingerprints(self, chunk: _Chunk, keys: list[str], examples: np.ndarray) -> np.ndarray:
        prints = np.zeros(len(examples), np.uint64)
        for array in self._arrays(chunk, keys):
            pieces = np.array_split(examples, array.lengths[examples].sum() // _VALUES_AT_ONCE + 1)
            prints = mixed(prints + np.concatenate([fingerprints(array.take(some)) for some in pieces]))
        return prints
