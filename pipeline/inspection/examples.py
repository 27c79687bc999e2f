"""A served batch as plain data that a person can read. Each field shows its own part."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
import numpy as np

from pipeline.config import Dataset
from pipeline.fields.base import Example, Passage
from pipeline.fields.collection import Fields, has_own_types
from pipeline.loading.stored_split import StoredSplit
from pipeline.sources.inputs import Digests
from pipeline.stages.task import read_graph
from pipeline.storage.shard import Arrays
from pipeline.tokenization.reference import Reference, open_reference


class Decoder:
    """Shows the examples of one split."""

    def __init__(self, stored: StoredSplit) -> None:
        self._stored, self._layout, self._reference = stored, stored.split.layout, cache(self._open)
        self._fields = _fields_that_may_run(stored)

    def _open(self, field: str) -> Reference:
        vocabulary = self._stored.manifest.fields[field].vocabulary
        assert vocabulary is not None
        return open_reference(self._stored.folder.path(vocabulary.bare_file))

    def examples(self, batch: Arrays, only: np.ndarray | None = None) -> Iterator[dict[str, Any]]:
        """One entry for each row of a batch or, if it is packed, for each segment."""
        layout, names = self._layout, dict.fromkeys(each.field for each in self._layout.outputs if each.field)
        for position, rows in enumerate(batch["row"].reshape(len(batch["row"]), -1).tolist()):
            own = {key: array[position] for key, array in batch.items() if key != "cu_seqlens"}
            for segment, (row, origin) in enumerate(zip(rows, self._stored.origins(rows), strict=True), 1):
                if (segment > 1 and origin is None) or (only is not None and row not in only):
                    continue
                part = own["segment_ids"] == segment if layout.packed else None
                strings = {name: texts[0] for name, texts in self._stored.strings(np.array([row])).items()}
                example = Example(own, part, layout, self._stored.manifest.fields, self._reference, strings)
                shown = {name: self._fields[name].show(example) for name in names}
                entry = {"position": position, "row": row, "file": origin and origin[0], "line": origin and origin[1]}
                yield (
                    entry
                    | ({"segment": segment} if layout.packed else {})
                    | {
                        "fields": {name: each.data for name, each in shown.items()},
                        "lines": [line for each in shown.values() for line in each.lines],
                    }
                )


def _fields_that_may_run(stored: StoredSplit) -> Fields:
    """A dataset may come from anywhere. The code that it names runs only if a build here has run those files."""
    dataset = msgspec.convert(stored.manifest.config, Dataset)
    if not has_own_types(dataset):
        return Fields(dataset)
    graph = read_graph(stored.folder.path(stored.manifest.recipe))
    root = graph.project_root(stored.folder.home)
    digests = Digests(root, root / graph.results)
    return Fields(
        dataset, root, may_run=lambda path: digests.has_seen(path) and digests.of(path) == graph.digests.get(path)
    )


def format_example(example: dict[str, Any], limit: int) -> Iterator[Passage]:
    """Lines of text. They hold users' data as it is, so each must be escaped for where it goes."""
    where = "filler" if example["row"] < 0 else f"row {example['row']}, {example['file']}:{example['line']}"
    border = f", packed row {example['position']}, segment {example['segment']}" if "segment" in example else ""
    source = [] if example.get("source") is None else [f"source: {example['source']}"]
    lines = [f"── {where}{border}", *source, *example["lines"]]
    if len(lines) > (most := limit // 10):
        lines[most // 2 : -most // 2] = [f"  ... ({len(lines) - most:,} more lines)"]
    return (_shortened(line if isinstance(line, Passage) else Passage([(line, False)]), limit) for line in lines)


def _shortened(line: Passage, limit: int) -> Passage:
    stretches, room = [], limit
    for text, has_loss in line.stretches:
        stretches += [(text[:room], has_loss)] if room > 0 else []
        room -= len(text)
    return Passage([*stretches, (f" ... ({-room:,} more characters)", False)] if room < 0 else stretches)
