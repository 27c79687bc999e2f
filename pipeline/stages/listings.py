"""`listings`: find the audio and array files that a manifest names. They are inputs too, and decide the parts."""

import os
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

from msgspec.structs import replace

from pipeline.object_store import is_remote
from pipeline.sources.base import ALL_ROWS, Part
from pipeline.sources.inputs import Inputs
from pipeline.sources.partition import even_borders
from pipeline.sources.rows import as_list
from pipeline.stages.reading import ReadingStage
from pipeline.stages.task import Task

LINKED_BYTES = 256 << 20
# For each row, its piece and the names in it. None for a table that holds its sounds itself.
Listing = list[tuple[int, list[str]]] | None


class Listings(ReadingStage):
    name, version = "listings", 2

    def tasks(self) -> Iterator[Task]:
        """None once the parts are cut by their listings."""
        fields = self.workspace.fields
        key = [
            (field.columns, getattr(field.settings, "suffix", ""), self.workspace.digests_of(fields.input_files(name)))
            for name, field in fields.items()
            if field.names_files
        ]
        for split, parts in self.graph.parts.items():
            if key and parts and parts[0].rows is None:
                yield from self.part_tasks(split, key, [])

    def run(self, task: Task) -> None:
        self.artifacts.seal(
            task.folder, [], None if any(map(is_remote, self.part(task).paths)) else self._listing(task)
        )

    def _listing(self, task: Task) -> Listing:
        listing: list[Any] = []
        with self.open_part(task) as (reader, fields):
            linking = [field for field in fields.values() if field.names_files]
            for rows, _ in reader.all_rows():
                names = [field.linked_files(rows) for field in linking]
                has_values = any(any(as_list(rows.columns[field.columns[0]])) for field in linking)
                if not listing and has_values and not any(map(any, names)):
                    return None
                listing += [(piece, row) for piece, *row in zip(rows.sources.tolist(), *names, strict=True)]
        return listing

    def cut(self, task: Task, inputs: Inputs) -> list[Part]:
        """A listed part as ranges of equal numbers of rows, so that a file of another size moves no border."""
        part = self.part(task)
        listing: Listing = self.artifacts.info(task.folder, Listing)  # type: ignore[arg-type]
        if listing is None:
            return [replace(part, rows=ALL_ROWS)]
        pieces, roots = (
            part.pieces,
            [field.linked_root for field in self.workspace.fields.values() if field.names_files],
        )
        paths = [
            [os.path.join(root or pieces[piece].folder, name) for root, name in zip(roots, names, strict=True) if name]
            for piece, names in listing
        ]

        inputs.digest_all(chain.from_iterable(paths))

        def part_of(rows: tuple[int, int]) -> Part:
            linked = list(dict.fromkeys(chain.from_iterable(paths[slice(*rows)])))
            return Part(pieces, sum(inputs.size(path, required=False) for path in linked), rows=rows, linked=linked)

        size = part_of((0, len(paths))).bytes
        return list(
            map(part_of, pairwise(even_borders(len(paths), size / LINKED_BYTES if size > LINKED_BYTES / 16 else 0)))
        )
