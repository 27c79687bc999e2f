"""Join a split's parts: `shape_info`, each example's origin, the rejects, and the dataset's class numbers."""

from collections.abc import Iterator
from itertools import chain

import msgspec
import numpy as np
from msgspec.structs import replace

from pipeline.build.recipe import Task
from pipeline.build.stage_info import EXAMPLE_TABLE, REJECTS, Rejected, ShapesInfo, TokensInfo, merge_tails
from pipeline.build.stages.tables import LINE, OPENS_ROW, SOURCE, SUPERVISED, rejection, whole_rows, write_tables
from pipeline.build.workspace import Workspace
from pipeline.config import fields as f
from pipeline.errors import InputError, quoted
from pipeline.layout import EXAMPLE_COLUMNS, Layout
from pipeline.ragged import narrowed
from pipeline.shards.manifest import FieldInfo, TokenPart

_UNKNOWN = -1


def shape_info(workspace: Workspace, task: Task) -> None:
    recipe, artifacts = workspace.recipe, workspace.artifacts
    folders = [part.folder for part in recipe.find("tokens", task.split)]
    infos = [artifacts.info(folder, TokensInfo) for folder in folders]
    fields, tails = _describe_fields(workspace, infos)
    layout = _layout(infos, fields, tails)
    parts = [_token_part(folder, info, fields) for folder, info in zip(folders, infos, strict=True)]
    places = list(_places(workspace, task.split, infos))

    names = [axis.name for axis in infos[0].layout.axes]
    columns = [*range(len(EXAMPLE_COLUMNS)), *(len(EXAMPLE_COLUMNS) + names.index(axis.name) for axis in layout.axes)]
    table = np.empty((sum(info.examples for info in infos), len(columns)), np.int32, order="F")  # worked on by column
    unknown: dict[int, str] = {}
    start = 0
    for part, info, (files, first_line) in zip(parts, infos, places, strict=True):
        own = table[start : start + info.examples]
        stored = np.fromfile(artifacts.path(part.folder) / EXAMPLE_TABLE, np.int32)
        for place, column in enumerate(columns):
            own[:, place] = stored[column :: len(EXAMPLE_COLUMNS) + len(names)]
        own[:, SOURCE] = np.array([numbers[0] for numbers in files], np.int32).take(own[:, SOURCE])
        own[:, LINE] += first_line
        unknown |= {start + example: reason for example, reason in _unknown_classes(workspace, part, info)}
        start += info.examples
    excluded, reasons = whole_rows(unknown, table[:, OPENS_ROW])
    rejects = [rejection(table[example, [SOURCE, LINE]], reason) for example, reason in reasons.items()]
    sources = workspace.source_names(task.split)
    if rejects and recipe.dataset.on_bad_row == "error":
        raise InputError(
            f"{sources[rejects[0].file]}, line {rejects[0].line}: {rejects[0].reason}.\n"
            "Correct it, give the field its `classes` or the value that means `unlabelled`, or set on_bad_row: skip."
        )

    rows_read, rows_kept = sum(info.rows_read for info in infos), sum(info.rows_kept for info in infos) - len(rejects)
    all_rejects = chain(_earlier_rejects(workspace, folders, places), rejects)
    if not rows_kept:
        raise _nothing_kept(workspace, task, sources, next(all_rejects, None))
    axes = table[:, len(EXAMPLE_COLUMNS) :]
    planned = np.array([axis.planned for axis in layout.axes])
    tables = {
        "shape_info": axes[:, planned],
        "origins": narrowed(table[:, [SOURCE, LINE]]),
        "details": narrowed(np.concatenate([table[:, [SUPERVISED, OPENS_ROW]], axes[:, ~planned]], 1)),
        "excluded": excluded,
    }
    ranges = {
        key: (
            min(info.ranges.get(key, (0, 0))[0] for info in infos),
            max(info.ranges.get(key, (0, 0))[1] for info in infos),
        )
        for key in dict.fromkeys(key for info in infos for key in info.ranges)
    }
    truncated, notes = sum(info.rows_truncated for info in infos), {note for info in infos for note in info.notes}
    summary = ShapesInfo(layout, fields, parts, ranges, rows_read, rows_kept, truncated, sorted(notes))
    artifacts.seal(task.folder, write_tables(artifacts.path(task.folder), tables, all_rejects), summary)


def _nothing_kept(workspace: Workspace, task: Task, sources: list[str], first: Rejected | None) -> InputError:
    what = f"split {task.split!r} of {workspace.recipe.name}"
    if first:
        return InputError(f"{sources[first.file]}, line {first.line}: {first.reason}\nNo row of {what} is left.")
    advice = "Change its share under `holdout`." if workspace.recipe.parts[task.split][0].share else "Check the file."
    return InputError(f"{sources[0]}: {what} has no rows.\n{advice}")


def _places(workspace: Workspace, split: str, infos: list[TokensInfo]) -> Iterator[tuple[list[list[int]], int]]:
    """For each part, the file numbers of each of its sources, and the lines that come before it."""
    numbers = {path: number for number, path in enumerate(workspace.source_names(split))}
    lines, previous = 0, None
    for part, info in zip(workspace.recipe.parts[split], infos, strict=True):
        if previous is None or previous[0].sources != part.sources:
            lines = lines + previous[1].newlines if previous and part.sources[0].start else 0
        yield [[numbers[path] for path in source.paths] for source in part.sources], lines
        previous = part, info


def _earlier_rejects(
    workspace: Workspace, folders: list[str], places: list[tuple[list[list[int]], int]]
) -> Iterator[Rejected]:
    for folder, (files, first_line) in zip(folders, places, strict=True):
        with open(workspace.artifacts.path(folder) / REJECTS, "rb") as lines:
            for source, column, line, reason in map(msgspec.json.decode, lines):
                yield Rejected(files[source][column], first_line + line, reason)


def _describe_fields(
    workspace: Workspace, own: list[TokensInfo]
) -> tuple[dict[str, FieldInfo], dict[str, tuple[int, ...]]]:
    recipe, dataset = workspace.recipe, workspace.recipe.dataset

    def infos_of(*splits: str) -> list[TokensInfo]:
        return [
            workspace.artifacts.info(task.folder, TokensInfo)
            for split in splits
            for task in recipe.find("tokens", split)
        ]

    fields, tails = {}, dict[str, tuple[int, ...]]()
    for info in own:
        merge_tails(tails, info.tails)
    for name, settings in dataset.fields.items():
        fields[name] = described = FieldInfo(f.tag_of(settings))
        if isinstance(settings, f.Tokenized):
            described.vocabulary = own[0].vocabularies[name]
        elif isinstance(settings, f.Classified) and settings.classes:
            described.classes = list(map(f.spelled_class, settings.classes))
        elif isinstance(settings, f.Classified):
            training = infos_of(dataset.training_split, *dataset.holdout)
            described.classes = f.sorted_classes({each for info in training for each in info.classes.get(name, [])})
            _refuse_two_spellings(workspace, name, described.classes)
        elif isinstance(settings, f.Features):
            training = [info for info in infos_of(dataset.training_split) if info.frames.get(name)]
            for info in training:
                merge_tails(tails, {name: info.tails[name]})
            if training:
                mean, squares = np.sum([info.moments[name] for info in training], 0) / sum(
                    info.frames[name] for info in training
                )
                described.mean, described.variance = mean.tolist(), np.maximum(squares - mean**2, 0).tolist()
    return fields, tails


def _refuse_two_spellings(workspace: Workspace, name: str, classes: list[str]) -> None:
    """pandas writes 1.0 for 1 in a column that has a gap. But 250 and 250.0 may be two codes."""
    whole = {each for each in classes if each.removeprefix("-").isdecimal()}
    if twice := next((each for each in classes if each.endswith(".0") and each[:-2] in whole), None):
        raise InputError(
            f"{workspace.recipe.name}: {name} has both the classes {twice[:-2]} and {twice}.\n"
            "Spell them alike in the files or, if they differ, list all classes under the field's `classes`."
        )


def _layout(infos: list[TokensInfo], fields: dict[str, FieldInfo], tails: dict[str, tuple[int, ...]]) -> Layout:
    """Without the optional fields that no row of the split has."""
    layout, present = infos[0].layout, {name for info in infos for name in info.present}
    axes = [axis for axis in layout.axes if axis.field in present]
    arrays = [
        replace(
            spec,
            tail=(len(fields[spec.field].classes or ()),) if spec.meaning == "multi_hot" else tails.get(spec.field, ()),
        )
        for spec in layout.arrays
        if spec.field in present and set(spec.axes) <= {axis.name for axis in axes}
    ]
    return Layout(arrays, axes, layout.targets if layout.targets and layout.targets.field in present else None)


def _token_part(folder: str, info: TokensInfo, fields: dict[str, FieldInfo]) -> TokenPart:
    class_ids = {}
    for name, own in info.classes.items():
        numbers = {each: number for number, each in enumerate(fields[name].classes or ())}
        class_ids[name] = [numbers.get(each, _UNKNOWN) for each in own]
    return TokenPart(folder, info.examples, {spec.key: spec.dtype for spec in info.layout.arrays}, class_ids)


def _unknown_classes(workspace: Workspace, part: TokenPart, info: TokensInfo) -> Iterator[tuple[int, str]]:
    folder, training = workspace.artifacts.path(part.folder), workspace.recipe.dataset.training_split
    for name, numbers in part.class_ids.items():
        if _UNKNOWN in numbers:
            values = np.fromfile(folder / f"{name}.values", part.dtypes[name])
            places = np.flatnonzero(np.isin(values, np.flatnonzero(np.array(numbers) == _UNKNOWN)))[::-1]
            examples = np.searchsorted(np.fromfile(folder / f"{name}.offsets", np.int64), places, "right") - 1
            for example, place in zip(examples.tolist(), places, strict=True):
                yield (
                    example,
                    f"{name} has the class {quoted(info.classes[name][values[place]])}, which {training} lacks",
                )
