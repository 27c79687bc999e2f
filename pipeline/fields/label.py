"""`label` and `multilabel`. Classes are numbered within a block here, and for the dataset once all are known."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from operator import methodcaller
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Meta
from msgspec.structs import replace

from pipeline.config.settings import Problem, doc
from pipeline.errors import InputError, quoted, suggestion
from pipeline.fields.base import Encoded, Example, Field, Learned, Shown
from pipeline.fields.values import class_name, note_missing, spelled_class, string_lists, strings
from pipeline.ragged import Ragged
from pipeline.sources.rows import Rows
from pipeline.storage.layout import IGNORED, ArraySpec, Layout
from pipeline.storage.manifest import FieldInfo

BLANK = -1
_SMALL_INTEGER = re.compile(r"0|[1-9][0-9]{0,4}")


def sorted_classes(names: set[str]) -> list[str]:
    """By value if all are numbers, so that 10 comes after 9. Integers that start at 0 keep their values."""
    if "0" in names and all(_SMALL_INTEGER.fullmatch(name) for name in names):
        return list(map(str, range(max(map(int, names)) + 1)))
    try:
        if all(math.isfinite(float(name)) for name in names):
            return sorted(names, key=lambda name: (float(name), name))
    except ValueError:
        pass
    return sorted(names)


class ClassField(Field):
    """A field whose values are classes: those that the config lists, or else those of the training split."""

    class Settings(Field.Settings, frozen=True, kw_only=True):
        classes: Annotated[
            Annotated[list[str | int | bool], Meta(min_length=1)] | None,
            doc("Class names in id order. Default: those that the files name, or else those of `train`, sorted."),
        ] = None
        unlabelled: Annotated[
            str | int | None, doc("A value that is no class, such as GLUE's -1. It acts as -100.")
        ] = None

    settings: Settings
    learns = True

    @property
    def needs_train(self) -> bool:
        return self.settings.classes is None

    @property
    def listed(self) -> list[str]:
        return list(map(spelled_class, self.settings.classes or ()))

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        if len(set(self.listed)) < len(self.listed):
            yield ".classes", "a class is listed twice."

    def _names_of_numbers(self, rows: Rows, encoded: Encoded) -> dict[str, str]:
        """Where rows hold class numbers, and their file or `classes` has the names. `datasets` writes -1 for none."""
        declared, listed = rows.class_names.get(self.columns[0]), self.listed
        if declared and (not listed or set(declared) & set(listed)):
            encoded.declared = declared
            return {str(number): name for number, name in enumerate(declared)} | {"-1": str(IGNORED)}
        is_named = not any(name.lstrip("-").isdecimal() for name in listed)
        return {str(number): name for number, name in enumerate(listed)} if is_named else {}

    def numbered(self, rows: Rows, names: pa.Array, groups: np.ndarray, encoded: Encoded) -> Ragged:
        """Sets `encoded.classes`. An empty name becomes BLANK, and `unlabelled` becomes -100."""
        coded = pc.utf8_trim_whitespace(names).dictionary_encode()
        fixed = {"": BLANK, str(IGNORED): IGNORED}
        if self.settings.unlabelled is not None:
            fixed[spelled_class(self.settings.unlabelled)] = IGNORED
        meant = self._names_of_numbers(rows, encoded)
        found = [each if each in fixed else meant.get(each, each) for each in coded.dictionary.to_pylist()]
        encoded.classes = [each for each in dict.fromkeys(found) if each not in fixed]
        numbers = {each: number for number, each in enumerate(encoded.classes)} | fixed
        codes = Ragged(np.array([numbers[each] for each in found], np.int32)[coded.indices.to_numpy()], groups)
        if allowed := dict.fromkeys(self.listed):
            places = np.flatnonzero(
                np.isin(codes.values, [numbers[each] for each in encoded.classes if each not in allowed])
            )
            for place, row in zip(places, codes.row_of(places), strict=True):
                name = encoded.classes[codes.values[place]]
                # Advice is slow to find, and only the first bad row's is ever shown.
                advice = f"\n{suggestion(name, allowed, 'Classes')}" if place == places[0] else ""
                encoded.reject(row, f"{self.name} has the class {quoted(name)}, not in `classes`.{advice}")
        return codes

    def finish(self, info: FieldInfo, learned: Learned) -> None:
        further = learned.classes.difference(learned.declared)
        info.classes = self.listed or [*learned.declared, *(sorted if learned.declared else sorted_classes)(further)]
        # pandas writes 1.0 for 1 in a column that has a gap. But 250 and 250.0 may be two codes.
        whole = {each for each in info.classes if each.removeprefix("-").isdecimal() and not self.settings.classes}
        if twice := next((each for each in info.classes if each.endswith(".0") and each[:-2] in whole), None):
            raise InputError(
                f"{self.name} has both the classes {twice[:-2]} and {twice}.\n"
                "Spell them alike in the files or, if they differ, list all classes under the field's `classes`."
            )
        composed = Counter(unicodedata.normalize("NFC", each) for each in info.classes if not self.settings.classes)
        if twice := next((each for each, count in composed.items() if count > 1), None):
            raise InputError(
                f"{self.name} has the class {quoted(twice)} in two Unicode forms, which look the same.\n"
                "Save the files in one form, such as NFC, or list both under the field's `classes`."
            )

    def settings_like(self, info: FieldInfo, settings: Mapping[str, Any]) -> Any:
        if not info.classes or self.listed not in ([], info.classes):
            return None
        return replace(self.settings, classes=info.classes)

    def names_of(self, example: Example, numbers: np.ndarray) -> list[str | None]:
        classes = example.fields[self.name].classes or []
        return [None if number == IGNORED else classes[number] for number in np.ravel(numbers).tolist()]


class Label(ClassField):
    """`f` [B]."""

    def outputs(self) -> Layout:
        return Layout([ArraySpec(self.name, self.name, "int32", pad=IGNORED, meaning="class")], [])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, column, optional = Encoded(), self.columns[0], self.settings.optional
        names = strings(rows.columns[column], column, encoded, optional, class_name)
        codes = self.numbered(rows, names, np.arange(len(rows) + 1), encoded).values
        for row in np.flatnonzero(codes == BLANK).tolist():
            note_missing(encoded, row, column, optional)
        encoded.arrays[self.name] = Ragged.one_each(np.where(codes == BLANK, IGNORED, codes))
        return encoded

    def show(self, example: Example) -> Shown:
        (name,) = self.names_of(example, example.arrays[self.name])
        return Shown({"class": name}, [f"{self.name}: {name}"])


class Multilabel(ClassField):
    """`f` [B,C], as floats."""

    class Settings(ClassField.Settings, frozen=True, kw_only=True):
        separator: Annotated[str, Meta(min_length=1), doc("Between the labels in one cell.")] = ","

    settings: Settings

    def outputs(self) -> Layout:
        return Layout([ArraySpec(self.name, self.name, "int32", "float32", meaning="multi_hot")], [])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, column, optional = Encoded(), self.columns[0], self.settings.optional
        split = methodcaller("split", self.settings.separator)
        names, groups = string_lists(rows.columns[column], column, encoded, optional, split, class_name, is_text=False)
        flags = Ragged(pc.is_in(names, pa.array(["0", "1"])).to_numpy(zero_copy_only=False), groups)
        for row in np.flatnonzero((flags.lengths > 2) & (flags.row_sums() == flags.lengths)).tolist():
            encoded.reject(
                row, f"{self.name} is a list of 0 and 1, not of classes.\nTo serve it as it is, use type: number."
            )
        codes = self.numbered(rows, names, groups, encoded)
        real = codes.values >= 0
        classes, missing = (
            Ragged.from_lengths(codes.values[real], codes.with_values(real).row_sums()),
            sorted(encoded.missing),
        )
        marks = Ragged.one_each(np.full(len(missing), IGNORED, np.int32))
        encoded.arrays[self.name] = classes.replaced(np.array(missing, np.int64), marks)
        return encoded

    def show(self, example: Example) -> Shown:
        if np.isnan(example.arrays[self.name]).any():
            return Shown({"classes": None}, [f"{self.name}: None"])
        names = self.names_of(example, np.flatnonzero(example.arrays[self.name]))
        return Shown({"classes": names}, [f"{self.name}: {', '.join(map(str, names))}"])
