"""`overlaps`: find the examples of other splits that the training split has too, token for token."""

from collections.abc import Iterator

import numpy as np

from pipeline.batching.ordering import fingerprints, mixed
from pipeline.config import LazyStrategy
from pipeline.ragged import Ragged, offsets_of
from pipeline.stages.shapes import ShapesInfo, SplitStage
from pipeline.stages.task import Task
from pipeline.storage.manifest import TokenPart
from pipeline.storage.shard import mapped
from pipeline.storage.stored_plan import StoredPlan

_SAMPLED_PLACES = np.array([0.2, 0.5, 0.8])  # as shares of an example's length
_VALUES_AT_ONCE = 4 << 20


def overlap_note(split: str, training_split: str, count: int, file: str, line: int) -> str:
    return f"{split}: {count:,} examples are in {training_split} too, token for token; the first: {file}:{line}."


class Overlaps(SplitStage):
    """A task's receipt holds its notes for the summary."""

    name = "overlaps"

    def tasks(self) -> Iterator[Task]:
        graph, training = self.graph, self.dataset.training_split
        if self.dataset.lazy == LazyStrategy.ALL or not self.dataset.is_training(training):
            return
        for split in graph.parts:
            if split != training:
                shapes = [*graph.find("shapes", split), *graph.find("shapes", training)]
                needs = [*(task.folder for task in shapes), *graph.folders("tokens", split)]
                needs += graph.folders("tokens", training)
                yield self.task((needs, graph.source_names(split)), needs, split=split, bytes=shapes[0].bytes)

    def run(self, task: Task) -> None:
        own, training = (self.artifacts.info(folder, ShapesInfo) for folder in task.needs[:2])
        keys = sorted({spec.key for spec in own.layout.sequences} & {spec.key for spec in training.layout.sequences})
        # A few tokens of each example rule out nearly all, so that the training split is hardly read.
        sketches = [self._sketches(part, keys) for part in own.parts]
        wanted = np.unique(np.concatenate(sketches))
        shared, prints = [wanted[:0]], [wanted[:0]]
        for part in training.parts:
            theirs = self._sketches(part, keys)
            examples = np.flatnonzero(wanted[wanted.searchsorted(theirs).clip(max=len(wanted) - 1)] == theirs)
            shared.append(np.unique(theirs[examples]))
            prints.append(np.unique(self._fingerprints(part, keys, examples)))
        all_shared, all_prints, found = np.concatenate(shared), np.concatenate(prints), []
        for part, ours, first in zip(own.parts, sketches, offsets_of(np.array(list(map(len, sketches)))), strict=False):
            examples = np.flatnonzero(np.isin(ours, all_shared))
            found.append(first + examples[np.isin(self._fingerprints(part, keys, examples), all_prints)])
        plan, notes = StoredPlan.in_folder(self.artifacts.path(task.needs[0])), []
        if len(examples := np.setdiff1d(np.concatenate(found), plan.table("excluded"))):
            file, line = plan.table("origins")[examples[0]].tolist()
            path = self.graph.source_names(task.split)[file]
            notes.append(overlap_note(task.split, self.dataset.training_split, len(examples), path, line))
        self.artifacts.seal(task.folder, [], notes)

    def _arrays(self, part: TokenPart, keys: list[str]) -> Iterator[Ragged]:
        """Floats are taken by their bits."""
        folder = self.artifacts.path(part.folder)
        for key in keys:
            values = mapped(folder / f"{key}.values", f"u{np.dtype(part.dtypes[key]).itemsize}")
            yield Ragged(values, mapped(folder / f"{key}.offsets", np.int64))

    def _sketches(self, part: TokenPart, keys: list[str]) -> np.ndarray:
        sketches = np.zeros(part.examples, np.uint64)
        for array in self._arrays(part, keys):
            sketches += array.lengths.view(np.uint64)
            for share in _SAMPLED_PLACES if len(array.values) else ():
                places = array.offsets[:-1] + (array.lengths * share).astype(np.int64)
                sketches = mixed(sketches) + array.values.take(places, mode="clip") * (array.lengths > 0)
        return sketches

    def _fingerprints(self, part: TokenPart, keys: list[str], examples: np.ndarray) -> np.ndarray:
        prints = np.zeros(len(examples), np.uint64)
        for array in self._arrays(part, keys):
            pieces = np.array_split(examples, array.lengths[examples].sum() // _VALUES_AT_ONCE + 1)
            prints = mixed(prints + np.concatenate([fingerprints(array.take(some)) for some in pieces]))
        return prints
