"""`listings`: find the audio and array files that a manifest names. They are inputs too, and decide the parts."""

import os
from collections.abc import Iterator
from itertools import chain, pairwise

from pipeline.errors import ConfigError
from pipeline.object_store import is_remote
from pipeline.sources.base import Part
from pipeline.sources.inputs import Inputs
from pipeline.sources.partition import even_borders
from pipeline.stages.reading import ReadingStage
from pipeline.stages.task import Task

LINKED_BYTES = 256 << 20
Listing = list[tuple[int, list[str]]]  # for each row, its piece and the names in it


class Listings(ReadingStage):
    name = "listings"

    def tasks(self) -> Iterator[Task]:
        """None once the parts are cut by their listings."""
        fields = self.workspace.fields
        key = [
            (field.columns, self.workspace.digests_of(fields.input_files(name)))
            for name, field in fields.items()
            if field.names_files
        ]
        for split, parts in self.graph.parts.items():
            if key and parts and parts[0].rows is None:
                if url := next(filter(is_remote, self.graph.source_names(split)), None):
                    raise ConfigError(f"{url}: a manifest of audio or array files must be local, like its files.")
                yield from self.part_tasks(split, key, [])

    def run(self, task: Task) -> None:
        listing: Listing = []
        with self.open_part(task) as (reader, fields):
            for rows, _ in reader.all_rows():
                names = [field.linked_files(rows) for field in fields.values() if field.names_files]
                listing += [(piece, row) for piece, *row in zip(rows.sources.tolist(), *names, strict=True)]
        self.artifacts.seal(task.folder, [], listing)

    def cut(self, task: Task, inputs: Inputs) -> list[Part]:
        """A listed part as ranges of equal numbers of rows, so that a file of another size moves no border."""
        pieces, listing = self.part(task).pieces, self.artifacts.info(task.folder, Listing)
        folders = [piece.folder for piece in pieces]
        paths = [[os.path.join(folders[piece], name) for name in names if name] for piece, names in listing]

        def part_of(rows: tuple[int, int]) -> Part:
            linked = list(dict.fromkeys(chain.from_iterable(paths[slice(*rows)])))
            return Part(pieces, sum(inputs.size(path, required=False) for path in linked), rows=rows, linked=linked)

        size = part_of((0, len(paths))).bytes
        return list(
            map(part_of, pairwise(even_borders(len(paths), size / LINKED_BYTES if size > LINKED_BYTES / 16 else 0)))
        )
