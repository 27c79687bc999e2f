"""`label` and `multilabel`. Classes are numbered within a block here, and for the dataset once all are known."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.fields import Classified, Label, Multilabel, spelled_class
from pipeline.errors import quoted, suggestion
from pipeline.fields.base import Encoded, Field
from pipeline.fields.values import class_name, note_missing, string_lists, strings
from pipeline.layout import IGNORED, ArraySpec, Layout
from pipeline.ragged import Ragged
from pipeline.readers.rows import Rows

BLANK = -1


def number_classes(names: pa.Array, groups: np.ndarray, name: str, settings: Classified, encoded: Encoded) -> Ragged:
    """Sets `encoded.classes`. An empty name becomes BLANK, and `unlabelled` becomes -100."""
    coded = pc.utf8_trim_whitespace(names).dictionary_encode()
    found = coded.dictionary.to_pylist()
    fixed = {"": BLANK, str(IGNORED): IGNORED}
    if settings.unlabelled is not None:
        fixed[spelled_class(settings.unlabelled)] = IGNORED
    encoded.classes = [each for each in found if each not in fixed]
    numbers = {each: number for number, each in enumerate(encoded.classes)} | fixed
    codes = np.array([numbers[each] for each in found], np.int32)[coded.indices.to_numpy()]
    if settings.classes is not None:
        allowed = dict.fromkeys(map(spelled_class, settings.classes))
        reasons = {
            number: f"{name} has the class {quoted(each)}, not in `classes`. {suggestion(each, allowed, 'Classes')}"
            for number, each in enumerate(encoded.classes)
            if each not in allowed
        }
        for place in np.flatnonzero(np.isin(codes, list(reasons))):
            encoded.reject(int(np.searchsorted(groups, place, "right")) - 1, reasons[codes[place]])
    return Ragged(codes, groups)


class LabelField(Field[Label]):
    def layout(self) -> Layout:
        return Layout([ArraySpec(self.name, self.name, "int32", pad=IGNORED, meaning="class")], [])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, column, optional = Encoded(), self.columns[0], self.settings.optional
        names = strings(rows.columns[column], column, encoded, optional, class_name)
        codes = number_classes(names, np.arange(len(rows) + 1), self.name, self.settings, encoded).values
        for row in np.flatnonzero(codes == BLANK).tolist():
            note_missing(encoded, row, column, optional)
        encoded.arrays[self.name] = Ragged.one_each(np.where(codes == BLANK, IGNORED, codes))
        return encoded


class MultilabelField(Field[Multilabel]):
    def layout(self) -> Layout:
        return Layout([ArraySpec(self.name, self.name, "int32", "float32", meaning="multi_hot")], [])

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, column, settings = Encoded(), self.columns[0], self.settings
        names, groups = string_lists(
            rows.columns[column],
            column,
            encoded,
            settings.optional,
            lambda cell: cell.split(settings.separator),
            class_name,
        )
        codes = number_classes(names, groups, self.name, settings, encoded)
        real = codes.values >= 0
        encoded.arrays[self.name] = Ragged.from_lengths(codes.values[real], codes.with_values(real).row_sums())
        return encoded
