"""All of a dataset's fields together: their types, the rules between them, and what they read and serve."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.config import Dataset
from pipeline.config.parsing import error_at, parse
from pipeline.config.rules import batching_problems
from pipeline.config.settings import Problem
from pipeline.errors import PrepadError, quoted, suggestion
from pipeline.fields.base import Context, Field
from pipeline.fields.sequence import SequenceField
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import spelled_class
from pipeline.sources.rows import Rows, Wanted, as_list
from pipeline.storage.layout import Layout
from pipeline.storage.manifest import FieldInfo
from pipeline.user_code import UserCode

# Each type's module and class. Named rather than imported, so that a build loads only the libraries it needs.
TYPES = {
    "text": "text.Text",
    "label": "label.Label",
    "multilabel": "label.Multilabel",
    "number": "number.Number",
    "tags": "tags.Tags",
    "document": "document.Document",
    "audio": "audio.Audio",
    "array": "array.Array",
    "chat": "chat.Chat",
    "tokens": "tokens.Tokens",
    "span": "span.Span",
    "choices": "choices.Choices",
    "string": "string.String",
}
_NAMES_OF_TARGETS = ("target", "tgt", "output", "answer", "response", "summary")


def field_class(type_name: Any, root: Path, path: str = "type") -> type[Field]:
    """The class of a built-in type, or of a user's `module:Class`."""
    if isinstance(type_name, str) and ":" in type_name:
        try:
            kind: type[Field] = UserCode(type_name, root).load(Field)
        except PrepadError as error:
            raise error_at(path, str(error)) from None
        return kind
    if str(type_name) not in TYPES:
        problem = "this key is required." if type_name is None else f"{quoted(type_name)} is not valid here."
        raise error_at(path, f"{problem} {suggestion(type_name, TYPES, 'Valid values')} Your own is module:Class.")
    module, name = TYPES[type_name].split(".")
    kind = getattr(import_module(f"pipeline.fields.{module}"), name)
    return kind


def has_own_types(dataset: Dataset) -> bool:
    """Whether making its fields runs code of the user's."""
    return any(given["type"] not in TYPES for given in dataset.fields.values())


class Fields(dict[str, Field]):
    """A dataset's fields by name. Only encoding needs `encoder_for` and `folders`; see `Context`."""

    def __init__(
        self,
        dataset: Dataset,
        root: Path = Path(),
        encoder_for: Callable[[str], Any] | None = None,
        folders: Sequence[Path] = (),
        *,
        split: str | None = None,
        may_run: Callable[[str], bool] | None = None,
        classes: Mapping[str, type[Field]] | None = None,
    ) -> None:
        """A user's type with a file that `may_run` refuses is replaced by a plain `Field`, which can only be shown.

        A field in `classes` is made from that class, and the code that its type names is left alone.
        """
        self._dataset, self._root = dataset, root
        context = Context(
            dataset,
            root,
            self,
            folders,
            encoder_for,
            dataset.filters(split),
            bool(split and dataset.is_training(split)),
        )
        for name, given in dataset.fields.items():
            if may_run and given["type"] not in TYPES and not _may_run(given["type"], root, may_run):
                self[name] = Field(name, Field.Settings(), context)
                continue
            kind = (classes or {}).get(name) or field_class(given.get("type"), root, f"fields.{name}.type")
            settings = {key: value for key, value in given.items() if key != "type"}
            self[name] = kind(name, parse(settings, kind.Settings, f"fields.{name}"), context)
        self.sequences = {name: field for name, field in self.items() if isinstance(field, SequenceField)}
        self.tokenized = {
            name: field for name, field in self.items() if isinstance(field, TokenizedField) and field.has_tokenizer
        }

    def checked(self, taken: Collection[str] = ()) -> Dataset:
        """The dataset, spelled out. The result is its own checked form. `taken` are the fields that `like` has."""
        for path, problem in self._problems(taken):
            raise error_at(path, problem)
        for field in self.values():
            field.settings = field.resolved()
        for path, problem in self._key_problems():
            raise error_at(path, problem)
        return self.spelled_out()

    def spelled_out(self) -> Dataset:
        """The dataset, with every setting of every field."""
        spelled_out = {
            name: {"type": given["type"]} | msgspec.to_builtins(self[name].settings)
            for name, given in self._dataset.fields.items()
        }
        return replace(self._dataset, fields=spelled_out)

    def _problems(self, taken: Collection[str]) -> Iterator[Problem]:
        dataset, sequences = self._dataset, self.sequences.values()
        for name, field in self.items():
            yield from ((f"fields.{name}{path}", problem) for path, problem in field.check())
        learns = dataset.holdout or any(field.needs_train for name, field in self.items() if name not in taken)
        if learns and len(dataset.splits) > 1 and "train" not in dataset.splits:
            yield "splits", "vocabularies, classes and holdouts come from the split named `train`. Give one that name."
        if all(field.settings.optional for field in sequences):
            yield "fields", "give at least one text, document, chat, tokens, audio or array field that is not optional."
        if sum(field.makes_windows for field in sequences) > 1:
            yield "fields", "only one field may have overflow: window, train_on: each or speeds."
        yield from (
            (f"batching{path}", problem) for path, problem in batching_problems(dataset.batching, len(sequences))
        )
        for name in dataset.batching.distinct:
            if name not in self:
                yield "batching.distinct", f"there is no field {name!r}. {suggestion(name, self, 'Fields')}"
        if dataset.batching.pack and (len(sequences) > 1 or not all(field.can_be_packed for field in self.values())):
            yield (
                "batching.pack",
                "packing needs exactly one field, beside strings: chat, tokens, or text that is not a pair.",
            )

    def _key_problems(self) -> Iterator[Problem]:
        rename, layout = self._dataset.rename, _joined([field.outputs() for field in self.values()])
        keys = [each.key for each in layout.with_rows("int64", packed=bool(self._dataset.batching.pack)).outputs]
        for key in rename:
            if key not in keys:
                yield f"rename.{key}", f"no batch has this key. {suggestion(key, keys, 'Batch keys')}"
        hidden = [spec.key for spec in layout.arrays if not spec.served]
        for path, served in (("fields", keys + hidden), ("rename", [rename.get(key, key) for key in keys])):
            for key, count in Counter(served).items():
                if count > 1:
                    yield path, f"two things would be served as {key!r}. Give one of them another name."

    def input_files(self, name: str) -> list[str]:
        """The files that decide what a field does, its own source included."""
        type_name = self._dataset.fields[name]["type"]
        return [*([] if type_name in TYPES else UserCode(type_name, self._root).files()), *self[name].input_files()]

    def for_ids_alone(self) -> Dataset:
        """The dataset without the fields that have no bearing on any ids. Sound files would be slow to read."""
        kept = {
            name: given for name, given in self._dataset.fields.items() if name in self.tokenized or self[name].words_of
        }
        return replace(self._dataset, fields=kept)

    @property
    def cost(self) -> int:
        """About how many times longer than plain text a row's bytes take. Python's work cannot be shared by threads."""
        holds_the_gil = self._dataset.transform or any(field.holds_the_gil for field in self.values())
        return 8 if holds_the_gil and not any(field.names_files for field in self.values()) else 1

    @property
    def wanted(self) -> Wanted:
        fields = self.values()
        required = dict.fromkeys(column for field in fields if not field.settings.optional for column in field.columns)
        used = dict.fromkeys(column for field in fields for column in (*field.columns, *field.side_columns))
        required |= dict.fromkeys(filter(None, [self._dataset.read.split_column]))
        return Wanted(tuple(required), tuple(column for column in used if column not in required))

    def wanted_in(self, split: str) -> Wanted:
        """With the columns that decide a holdout."""
        dataset, wanted = self._dataset, self.wanted
        if dataset.read_as(split) != dataset.training_split:
            return wanted
        required = tuple(dict.fromkeys([*wanted.required, *dataset.holdout_by]))
        return Wanted(required, tuple(column for column in wanted.optional if column not in required))

    @property
    def _inputs(self) -> list[SequenceField]:
        """The sequence fields that are no targets, by their settings or their names. If none is left, all of them."""
        fields = [self.sequences[name] for name in sorted(self.sequences)]
        inputs = [field for field in fields if not field.is_target and field.name not in _NAMES_OF_TARGETS]
        return inputs if not all(field.settings.optional for field in inputs) else fields

    @property
    def input_columns(self) -> list[str]:
        return list(dict.fromkeys(column for field in self._inputs for column in field.input_columns))

    def sides(self, rows: Rows) -> Iterator[Any]:
        """For each row, what decides on which side of a holdout it falls."""
        if names := self._dataset.holdout_by:  # 17 and "17" are one speaker.
            columns = [[spelled_class(value) for value in as_list(rows.columns[name])] for name in names]
        else:
            columns = [values for field in self._inputs for values in field.holdout_values(rows)]
        return zip(*columns, strict=True)

    @property
    def tokenizer_users(self) -> dict[str, list[TokenizedField]]:
        """For each field that defines a tokenizer, the fields that use it."""
        fields = sorted(self.tokenized.values(), key=lambda field: field.name)
        return {owner.owner: [field for field in fields if field.owner == owner.owner] for owner in fields}

    @cached_property
    def layout(self) -> Layout:
        return _joined([field.prepared_outputs() for field in self.values()])

    def with_learned(self, layout: Layout, infos: Mapping[str, FieldInfo]) -> Layout:
        return replace(layout, arrays=[self[s.field].finished_output(s, infos[s.field]) for s in layout.arrays])

    def with_padding(self, layout: Layout) -> Layout:
        """A layout with the fields' `pad_side` and `pad_value`."""
        arrays = []
        for spec in layout.arrays:
            if spec.axes and (along := self.sequences.get(spec.axes[-1])):
                pad = along.settings.pad_value if spec.mask else None
                spec = replace(spec, left=along.settings.pad_side == "left", pad=spec.pad if pad is None else pad)
            arrays.append(spec)
        return replace(layout, arrays=arrays)

    def settle_shapes(self, opening: Rows | None) -> None:
        """From a file's first rows, so that no row is judged by the block that it is in."""
        for field in self.values():
            if opening and field.learns_its_shape:
                field.shape = field.encode(opening, {}).tail


def _may_run(type_name: str, root: Path, may_run: Callable[[str], bool]) -> bool:
    try:
        return all(map(may_run, UserCode(type_name, root).files()))
    except PrepadError:  # It is not at hand.
        return False


def _joined(layouts: list[Layout]) -> Layout:
    targets = [each for layout in layouts for each in layout.all_targets]
    if len(targets) > 1:
        targets = [replace(each, prefix=f"{each.field}_") for each in targets]
    arrays = [spec for layout in layouts for spec in layout.arrays]
    axes = [axis for layout in layouts for axis in layout.axes]
    return Layout.joined(arrays, axes, targets, [name for layout in layouts for name in layout.strings])
