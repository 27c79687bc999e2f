"""What every field type implements."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np

from pipeline.config import Dataset
from pipeline.config import settings as config
from pipeline.config.settings import Problem, doc
from pipeline.errors import suggestion
from pipeline.ragged import Ragged
from pipeline.sources.rows import Rows
from pipeline.storage.layout import ArraySpec, Layout
from pipeline.storage.manifest import FieldInfo


@dataclass(frozen=True)
class Context:
    """What a field can see beyond its own settings."""

    dataset: Dataset
    root: Path  # what the config's paths are relative to
    fields: Mapping[str, "Field"]
    folders: Sequence[Path]  # of each piece that is read: what the paths inside it are relative to
    encoder_for: Callable[[str], Any] | None  # the loaded tokenizer that a field defines
    filters: bool = False  # whether settings may leave rows out: not in an evaluation split, nor in `loader.encode`
    is_training: bool = False  # whether this is the training split, without its holdouts


@dataclass
class Encoded:
    """One field of a block of rows. A row makes one example, or several if `windows` is set."""

    arrays: dict[str, Ragged] = field(default_factory=dict)  # flat values by example; empty where a value is missing
    axes: dict[str, np.ndarray] = field(default_factory=dict)  # by example
    supervised: np.ndarray | None = None  # tokens that carry loss, by example
    windows: np.ndarray | None = None  # each example's row
    bad: dict[int, str] = field(default_factory=dict)  # by row; these follow `on_bad_row`
    left_out: dict[int, str] = field(default_factory=dict)  # by row
    missing: set[int] = field(default_factory=set)  # rows that lack an optional value
    empty: np.ndarray | None = None  # by row: no tokens but special ones
    truncated: np.ndarray | None = None  # by row
    classes: list[str] | None = None  # what this block's class numbers stand for
    implied_classes: list[tuple[int, int]] = field(default_factory=list)  # a class, and one that exists if it does
    declared: list[str] | None = None  # the classes that the file lists, in its order
    tail: tuple[int, ...] | None = None  # where the data decides it
    shared: Any = None  # for the fields that are encoded after it, such as the words of a text for its tags
    counts: dict[str, Counter[int]] = field(default_factory=dict)  # by row, for each line of the build's summary

    def reject(self, row: int, reason: str) -> None:
        self.bad.setdefault(int(row), reason)

    def count(self, what: str, row: int, number: int = 1) -> None:
        """The summary prints the total over the kept rows, followed by `what`."""
        if number:
            self.counts.setdefault(what, Counter())[row] += number

    def take_over(self, items: "Encoded", rows: np.ndarray, row_count: int, *, has_windows: bool) -> None:
        """For a field that encodes one or more items of each row. `rows` gives the row of each."""
        self.arrays, self.axes, self.supervised, self.tail = items.arrays, items.axes, items.supervised, items.tail
        self.windows = (rows if items.windows is None else rows[items.windows]) if has_windows else None
        for own, theirs in ((self.bad, items.bad), (self.left_out, items.left_out)):
            for item, reason in theirs.items():
                own.setdefault(int(rows[item]), reason)
        self.empty = None if items.empty is None else np.bincount(rows, ~items.empty, row_count) == 0
        self.truncated = None if items.truncated is None else np.bincount(rows, items.truncated, row_count) > 0

    def leave_out(self, rows: Any, reason: str | Callable[[int], str]) -> None:
        """`rows` is a mask."""
        for row in np.flatnonzero(rows).tolist():
            self.left_out.setdefault(row, reason if isinstance(reason, str) else reason(row))


class Learned(NamedTuple):
    """What a field's blocks of the training split add up to."""

    classes: set[str]  # those of its holdouts too
    sums: np.ndarray | None  # of what `Field.sums` gave
    declared: Sequence[str] = ()  # the classes that the files list


class Passage(NamedTuple):
    """A line of text in stretches, each with whether it carries loss."""

    stretches: list[tuple[str, bool]]

    def __str__(self) -> str:
        return "".join(f"⟦{text}⟧" if has_loss else text for text, has_loss in self.stretches)


class Shown(NamedTuple):
    """One field of one example, for `prepad show` and the report."""

    data: dict[str, Any]  # for --json
    lines: Sequence[str | Passage]


class Example(NamedTuple):
    """One example of a served batch, for a field to show."""

    arrays: Mapping[str, np.ndarray]  # its row of each key, with the padding
    segment: np.ndarray | None  # its part of a packed row
    layout: Layout
    fields: Mapping[str, FieldInfo]
    reference_for: Callable[[str], Any]  # a field's tokenizer
    strings: Mapping[str, str] = {}


class Field:
    """One entry under `fields`. A type implements `outputs` and `encode`; the other methods have defaults.

    An instance is made wherever the config is read, so it should load nothing until `encode` needs it.
    """

    class Settings(config.Settings, frozen=True, kw_only=True):
        column: Annotated[
            str | list[str] | None, doc("A name or dotted path; for a `text` pair, two. Default: the field's name.")
        ] = None
        optional: Annotated[bool, doc("Rows, or a whole split, may lack the column.")] = False

    settings: Settings
    order = 1  # `encode` sees the results of the fields with a lower order.
    learns = False  # Whether `finish` needs to know what the training split holds.
    names_files = False  # Whether its rows name further files, which `linked_files` then lists.
    words_of: str | None = None  # The text field that it has a value for each word of.
    holds_the_gil = False  # Whether `encode` is mostly Python's work, which threads cannot share.
    can_be_packed = False
    learns_its_shape = False  # Whether the data decides `Encoded.tail`. Most of a file's first rows then set `shape`.
    shape: tuple[int, ...] | None = None
    taken_by_like: tuple[str, ...] = ()  # Under `like`, these settings default to those of the other dataset.

    def __init__(self, name: str, settings: Any, context: Context) -> None:
        self.name, self.settings, self.context = name, settings, context

    @property
    def columns(self) -> list[str]:
        """The columns that it is made from."""
        column = self.settings.column
        return column if isinstance(column, list) else [column or self.name]

    @property
    def side_columns(self) -> list[str]:
        """Columns that it uses where a row has them."""
        return []

    @property
    def needs_train(self) -> bool:
        """Whether it matters which split is the training split."""
        return False

    def check(self) -> Iterator[Problem]:
        """What is wrong with its settings, beyond their types."""
        if isinstance(self.settings.column, list):
            yield ".column", "give one name. Only a text field takes a list, of exactly two columns."

    def check_reference(self, path: str, target: str, what: str, fits: Callable[[Any], bool]) -> Iterator[Problem]:
        """For a setting that names another field."""
        valid = [name for name, other in self.context.fields.items() if fits(other)]
        if target not in valid:
            yield path, f"{target!r} is not {what}. {suggestion(target, valid, 'Such fields')}"

    def resolved(self) -> Any:
        """Its settings, with those spelled out that follow from others."""
        return self.settings

    def encoding_settings(self) -> Any:
        """The settings that `encode` depends on, for the cache key. Files count by their bytes, not their names."""
        return self.settings

    def finishing_settings(self) -> Any:
        """The settings that only `finish` and `finished_output` depend on."""

    def input_files(self) -> list[str]:
        """The files that its settings name."""
        return []

    def linked_files(self, rows: Rows) -> list[str]:
        """For each row, the file that it names, relative to the file that holds the row; or an empty string."""
        raise NotImplementedError

    @property
    def linked_root(self) -> str | None:
        """The folder that those files are relative to instead."""
        return None

    def outputs(self) -> Layout:
        """Every array that it stores, and the labels that are derived from them."""
        raise NotImplementedError

    def prepared_outputs(self) -> Layout:
        """The same, with the types and pad values that only a loaded tokenizer can tell."""
        return self.outputs()

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        """Its arrays for a block of rows. Several threads may call this at once."""
        raise NotImplementedError

    def sums(self, arrays: Mapping[str, Ragged], tail: tuple[int, ...] | None) -> np.ndarray | None:
        """Numbers about a block's kept examples, of one shape for all blocks. `finish` gets their total."""
        return None

    def notes(self, counts: Mapping[str, int]) -> list[str]:
        """Lines for the summary, from a split's totals of `Encoded.count`."""
        return [f"{count:,} {what}" for what, count in counts.items()]

    def finish(self, info: FieldInfo, learned: Learned) -> None:
        """Write what it has learned into its entry of the manifest."""

    def finished_output(self, spec: ArraySpec, info: FieldInfo) -> ArraySpec:
        """One of its arrays, with the `scale` and `shift` that follow from what it has learned."""
        return spec

    def settings_like(self, info: FieldInfo, settings: Mapping[str, Any]) -> Any:
        """Its settings when it takes what a built dataset's field has learned; None if it learns for itself."""
        return self.settings if info.type == self.context.dataset.fields[self.name]["type"] else None

    def show(self, example: Example) -> Shown:
        specs = [spec for spec in example.layout.arrays if spec.field == self.name and spec.served]
        value: Any = example.arrays[specs[0].key]
        value = value[example.arrays[specs[0].mask]] if specs[0].mask else value
        value = None if specs[0].meaning == "number" and np.isnan(value).any() else value.tolist()
        return Shown(
            {"value": value}, [f"{self.name}: {', '.join(map(str, value)) if isinstance(value, list) else value}"]
        )
