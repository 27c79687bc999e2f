"""`outlines`: from the receipts of a split's parts, settle its layout and its classes, and number its examples."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

import numpy as np
from msgspec.structs import replace

from pipeline.errors import InputError, listed
from pipeline.fields.base import Learned
from pipeline.stages.splits import Outline, Place, SplitStage
from pipeline.stages.task import Task
from pipeline.stages.tokens import LENGTHS, TokensInfo, merge_tails
from pipeline.storage.manifest import FieldInfo, TokenPart

UNKNOWN_CLASS = -1


class Outlines(SplitStage):
    """One task a split. It reads no rows."""

    name, reads_whole_graph = "outlines", True

    def tasks(self) -> Iterator[Task]:
        graph, learns = self.graph, any(map(self._learns, self.workspace.fields))
        training = [each for split in self._training_splits for each in graph.folders("tokens", split) if learns]
        learning = [field.finishing_settings() for field in self.workspace.fields.values()]
        for split, parts in graph.parts.items():
            tokens, size = graph.folders("tokens", split), sum(part.bytes for part in parts)
            places = [self._file_numbers(split), [part.pieces[0].start > 0 for part in parts]]
            yield self.task(
                (split, tokens, places, training, graph.like, learning), tokens + training, split=split, bytes=size
            )

    def _learns(self, name: str) -> bool:
        return self.workspace.fields[name].learns and name not in self.graph.like

    @property
    def _training_splits(self) -> list[str]:
        return [self.dataset.training_split, *self.dataset.holdout]

    def run(self, task: Task) -> None:
        folders = self.graph.folders("tokens", task.split)
        infos = self.infos(folders)
        fields, tails = self._describe_fields(infos)
        present = {name for info in infos for name in info.present}
        layout = infos[0].layout.narrowed_to(present, {n: f.classes or [] for n, f in fields.items()}, tails)
        parts = [_token_part(folder, info, fields) for folder, info in zip(folders, infos, strict=True)]
        places = self._places(task.split, infos)
        if not any(info.rows_kept for info in infos):
            raise self._no_rows(task.split, parts, places)
        ranges: dict[str, tuple[int, int]] = {}
        for key, own_range in chain.from_iterable(info.ranges.items() for info in infos):
            ends = (*own_range, *ranges.get(key, ()))
            ranges[key] = min(ends), max(ends)
        longest = np.max([info.largest for info in infos], 0)[LENGTHS:].tolist()
        outline = Outline(
            self.workspace.fields.with_learned(layout, fields),
            fields,
            parts,
            places,
            list(zip(infos[0].layout.axes, longest, strict=True)),
            ranges,
            most_values=dict(sorted(item for info in infos for item in info.most_values.items())),
            rows_read=sum(info.rows_read for info in infos),
            rows_kept=sum(info.rows_kept for info in infos),
            rows_truncated=sum(info.rows_truncated for info in infos),
            notes=[*sorted({note for info in infos for note in info.notes}), *self._counted(task, infos)],
            as_int16=[s.key for s in layout.arrays if s.scale and not any(s.key in info.inexact for info in infos)],
        )
        self.artifacts.seal(task.folder, [], outline)

    def _counted(self, task: Task, infos: list[TokensInfo]) -> Iterator[str]:
        totals = sorted(sum((Counter(info.counts) for info in infos), Counter()).items())
        for name, field in self.workspace.fields.items():
            own = {what.removeprefix(f"{name}: "): count for what, count in totals if what.startswith(f"{name}: ")}
            try:
                yield from (f"{task.split}, {name}: {note}" for note in field.notes(own))
            except InputError as error:
                raise InputError(f"{listed(self.graph.source_names(task.split), 3)}: {error}") from None

    def _no_rows(self, split: str, parts: list[TokenPart], places: list[Place]) -> InputError:
        for first in chain.from_iterable(map(self.rejects_of, parts, places)):
            return self.nothing_kept(split, first)
        advice = "Change its share under `holdout`." if self.graph.parts[split][0].share else "Check the file."
        problem = f"split {split!r} of {self.graph.name} has no rows."
        return InputError(f"{self.graph.source_names(split)[0]}: {problem}\n{advice}")

    def _file_numbers(self, split: str) -> list[list[list[int]]]:
        """By part and piece."""
        numbers = {path: number for number, path in enumerate(self.graph.source_names(split))}
        return [[[numbers[path] for path in piece.paths] for piece in part.pieces] for part in self.graph.parts[split]]

    def _places(self, split: str, infos: list[TokensInfo]) -> list[Place]:
        places, lines, rows, previous = [], 0, 0, None
        for part, info, files in zip(self.graph.parts[split], infos, self._file_numbers(split), strict=True):
            if previous is None or previous[0].pieces != part.pieces:
                lines = lines + previous[1].newlines if previous and part.pieces[0].start else 0
            places.append(Place(files, lines, rows))
            previous, rows = (part, info), rows + info.rows_kept
        return places

    def _describe_fields(self, own: list[TokensInfo]) -> tuple[dict[str, FieldInfo], dict[str, tuple[int, ...]]]:
        fields, tails = {}, dict[str, tuple[int, ...]]()
        for info in own:
            merge_tails(tails, info.tails)
        learns = any(map(self._learns, self.workspace.fields))
        training = self.infos(each for s in self._training_splits if learns for each in self.graph.folders("tokens", s))
        for name, field in self.workspace.fields.items():
            fields[name] = FieldInfo(self.dataset.fields[name]["type"], own[0].vocabularies.get(name))
            if taken := self.graph.like.get(name):
                fields[name] = replace(taken, type=fields[name].type, vocabulary=fields[name].vocabulary)
                merge_tails(tails, {name: (len(taken.mean),)} if taken.mean else {})
                continue
            with_holdouts = training if field.learns else []
            summed = [
                info for info in with_holdouts[: len(self.graph.parts[self._training_splits[0]])] if name in info.sums
            ]
            for info in summed:
                merge_tails(tails, {name: info.tails[name]} if name in info.tails else {})
            classes = {each for info in with_holdouts for each in info.classes.get(name, ())}
            declared = dict.fromkeys(each for info in with_holdouts for each in info.declared.get(name, ()))
            sums = np.sum([info.sums[name] for info in summed], 0) if summed else None
            try:
                field.finish(fields[name], Learned(classes, sums, list(declared)))
            except InputError as error:
                raise InputError(f"{self.graph.name}: {error}") from None
        return fields, tails


def _token_part(folder: str, info: TokensInfo, fields: dict[str, FieldInfo]) -> TokenPart:
    class_ids = {}
    for name, own in info.classes.items():
        numbers = {each: number for number, each in enumerate(fields[name].classes or ())}
        class_ids[name] = [numbers.get(each, UNKNOWN_CLASS) for each in own]
    return TokenPart(folder, info.examples, {spec.key: spec.dtype for spec in info.layout.arrays}, class_ids)
