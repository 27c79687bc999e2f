"""`loader.encode`: new records through the fields and the padder of the build. This loads the tokenizers."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from pipeline.batching.planner import rounded_up
from pipeline.config import Dataset
from pipeline.errors import ConfigError, InputError, listed, quoted
from pipeline.fields.collection import TYPES, Fields
from pipeline.fields.examples import Examples, examples_of
from pipeline.loading.stored_split import StoredSplit
from pipeline.ragged import Ragged, renumbered, strings_of
from pipeline.sources.hook import Hook
from pipeline.sources.rows import Rows, Wanted, as_list, rows_from_records
from pipeline.storage.assembly import pad_examples
from pipeline.storage.derived_keys import DerivedKeys
from pipeline.storage.layout import Layout
from pipeline.storage.shard import Arrays
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.examination import examine


class EncodedRecords(NamedTuple):
    layout: Layout
    arrays: Arrays
    strings: dict[str, list[str]]
    supervised: int


def reference_encoders(stored: StoredSplit) -> Callable[[str], Encoder]:
    """For each field, the tokenizer that its dataset holds, on the reference alone."""

    @cache
    def encoder_for(name: str) -> Encoder:
        vocabulary = stored.manifest.fields[name].vocabulary
        assert vocabulary is not None
        files = {standard: stored.folder.path(file) for standard, file in vocabulary.files_to_run.items()}
        templates = (
            file for info in stored.manifest.fields.values() if info.vocabulary for file in info.vocabulary.templates
        )
        return Encoder(
            examine(files), files | {Path(each.path).name: stored.folder.path(each) for each in templates}, []
        )

    return encoder_for


class RecordEncoder:
    """Encodes records for one dataset. `types` has the class of each field type that is not built in."""

    def __init__(self, stored: StoredSplit, types: Mapping[str, Any]) -> None:
        self._stored, self._types, self._encoder_for = stored, types, reference_encoders(stored)
        self._dataset = msgspec.convert(stored.manifest.config, Dataset)
        for name, given in self._dataset.fields.items():
            if given["type"] not in TYPES and name not in types:
                problem = f"{name} has the type {given['type']}, and code that a dataset names is never run."
                raise ConfigError(f"{problem}\nPass its class: loader.encode(records, types={{{name!r}: ...}}).")
        self._fields, self._layout = cache(self._fields_without), cache(self._layout_with)

    def _fields_without(self, lacking: frozenset[str]) -> Fields:
        """The fields that some record lacks become optional."""
        stored = self._stored
        fields = Fields(self._dataset, stored.folder.home, self._encoder_for, [Path()], classes=self._types)
        for name, field in fields.items():
            info = stored.manifest.fields[name]
            field.settings = (field.learns and field.settings_like(info, self._dataset.fields[name])) or field.settings
            field.settings = replace(field.settings, optional=True) if name in lacking else field.settings
        return fields

    def _layout_with(self, present: frozenset[str], tails: tuple[Any, ...]) -> tuple[Layout, DerivedKeys]:
        fields, known = self._fields(frozenset()), {spec.field: spec.tail for spec in self._stored.split.layout.arrays}
        for name, tail in tails:
            if known.get(name, tail) != tail:
                raise InputError(f"{name} has the shape {list(tail)}, but the dataset has {list(known[name])}.")
        layout = fields.layout.narrowed_to(present, self._stored.manifest.classes, dict(tails))
        layout = fields.with_learned(layout, self._stored.manifest.fields)
        layout = fields.with_padding(layout.with_rows("int64", packed=False))
        # Any pad value and any id fits these, where a build chooses the narrowest for its own.
        arrays = [replace(each, dtype="int64") if each.served == "int64" else each for each in layout.arrays]
        return (layout := replace(layout, arrays=arrays)), DerivedKeys(layout)

    def encode(self, records: Any, hook: Callable[..., Any] | None) -> EncodedRecords:
        rows, whole = self._rows(records, hook), self._fields(frozenset())
        lacks = {name: [value is None for value in as_list(column)] for name, column in rows.columns.items()}
        absent = {name for name, field in whole.items() if all(all(lacks[column]) for column in field.columns)}
        if absent >= whole.sequences.keys():
            raise InputError(f"The records have none of the columns {listed(whole.wanted.required)}.")
        partial = {name for name, field in whole.items() if any(any(lacks[column]) for column in field.columns)}
        inputs = {name for name, field in whole.sequences.items() if not field.is_target and len(whole.sequences) > 1}
        only = whole.sequences.keys() - absent if len(whole.sequences.keys() - absent) == 1 else set()
        fields = self._fields(frozenset(absent | (partial - inputs - only)))
        examples = examples_of(fields, rows)
        if refused := examples.bad + examples.left_out:
            raise InputError(f"record {min(refused).line}: {min(refused).reason}")
        layout, derived = self._layout(frozenset(examples.present), tuple(examples.tails.items()))
        arrays = examples.arrays | {"row": Ragged.one_each(examples.lines)}
        for name, classes in examples.classes.items():
            numbers = list(map((self._stored.manifest.fields[name].classes or []).index, classes))
            arrays[name] = arrays[name].with_values(renumbered(arrays[name].values, numbers))
        return EncodedRecords(
            layout,
            derived.complete(pad_examples(layout, arrays, self._widths(fields, layout, examples))),
            {name: strings_of(arrays[name]).to_pylist() for name in layout.strings},
            int(examples.supervised.sum()),
        )

    def _rows(self, records: Any, hook: Callable[..., Any] | None) -> Rows:
        """With each record's place in the list for its line."""
        fields = self._fields(frozenset())
        if self._dataset.transform and hook is None:
            problem = f"This dataset was built with the hook {self._dataset.transform}, which is never run by itself."
            raise ConfigError(f"{problem}\nPass the function: loader.encode(records, hook=...).")
        given: Sequence[Any] = [records] if isinstance(records, str | Mapping) else list(records)
        if len(columns := fields.input_columns) == 1:
            given = [{columns[0]: each} if isinstance(each, str | list | bytes) else each for each in given]
        if not given or not all(isinstance(each, Mapping) for each in given):
            raise InputError(
                f"encode takes one or more dicts with the columns {listed(columns)}, not {quoted(records)}."
            )
        wanted = Wanted((), fields.wanted.names)
        rows = rows_from_records(list(map(dict, given)), range(len(given)), wanted._replace(everything=bool(hook)))
        rows = rows.from_source(0)
        if hook:
            rows, dropped = Hook(hook, "The hook", self._stored.name)(rows, wanted)
            if dropped:
                raise InputError(f"record {min(dropped).line}: the hook filtered it out.")
        return rows

    def _widths(self, fields: Fields, layout: Layout, examples: Examples) -> list[int]:
        longest = {axis: int(own.max()) for axis, own in zip(fields.layout.axes, examples.lengths, strict=True)}
        multiple = self._dataset.batching.pad_to_multiple
        return [
            fields.sequences[axis.field].settings.pad_to or int(rounded_up(np.array(longest[axis]), multiple))
            if axis.planned and axis.rounded
            else longest[axis]
            for axis in layout.axes
        ]
