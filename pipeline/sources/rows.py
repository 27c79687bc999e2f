"""What every reader returns: blocks of rows, by column."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from pipeline.errors import InputError, suggestion
from pipeline.ragged import to_arrow

# Arrow where the format fixes the type. JSON values stay in a list, as each row may have a type of its own.
Column: TypeAlias = pa.Array | list[Any]
ABSENT: Any = object()  # In a whole record, a key that only other records have.
FILE, FOLDER = "_file", "_folder"  # columns with the names of a row's file, and of the folder that holds that
CHANNEL = "_channel"  # the column in which a speech corpus names a row's channel


class Wanted(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    everything: bool = False  # For a hook: keep whole records, and require nothing yet.

    @property
    def names(self) -> tuple[str, ...]:
        return self.required + self.optional

    @property
    def roots(self) -> list[str]:
        """The top-level keys that the columns may lie under."""
        return list(dict.fromkeys(root for name in self.names for root in (name, name.split(".")[0])))


class Rejection(NamedTuple):
    source: int
    line: int
    reason: str
    column: int = 0  # which of a source's aligned files
    place: int = 0  # see `Rows.places`


@dataclass
class Rows:
    columns: dict[str, Column]
    lines: np.ndarray  # where each row starts, from 1 at the start of its source
    bad: list[Rejection] = field(default_factory=list)
    sources: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    places: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # They order the records of one line.
    has_filled_keys: bool = False  # Whether each object has the keys of all others, with null, as in Parquet.
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column, where the file names its numbers

    def __post_init__(self) -> None:
        self.places = self.places if len(self.places) else np.arange(len(self))

    def __len__(self) -> int:
        return len(self.lines)

    def from_source(self, source: int) -> "Rows":
        bad = [rejection._replace(source=source) for rejection in self.bad]
        return replace(self, bad=bad, sources=np.full(len(self), source))

    def rejections(self, reasons: dict[int, str]) -> list[Rejection]:
        source = self.sources if len(self.sources) else np.zeros(len(self), np.int64)
        return [
            Rejection(int(source[row]), int(self.lines[row]), reason, place=int(self.places[row]))
            for row, reason in reasons.items()
        ]

    def count_before(self, rejections: list[Rejection], counted: np.ndarray | None = None) -> list[int]:
        """For each of this block's rejections, how many of its rows come earlier. `counted` masks the rows."""
        if not rejections:
            return []
        others = np.array([(each.place, each.line, each.source) for each in rejections]).T
        order = np.lexsort(np.hstack([np.stack([self.places, self.lines, self.sources]), others]))
        weights, counts = np.zeros((2, len(order)), np.int64)
        weights[: len(self)] = True if counted is None else counted
        counts[order] = np.cumsum(weights[order])
        return list(counts[len(self) :].tolist())

    def take(self, rows: np.ndarray) -> "Rows":
        columns = {
            name: [column[row] for row in rows.tolist()] if isinstance(column, list) else column.take(to_arrow(rows))
            for name, column in self.columns.items()
        }
        sources = self.sources[rows] if len(self.sources) else self.sources
        return replace(self, columns=columns, lines=self.lines[rows], sources=sources, places=self.places[rows])

    def without(self, rows: Iterable[int]) -> "Rows":
        dropped = list(rows)
        return self.take(np.delete(np.arange(len(self)), dropped)) if dropped else self

    def rejecting(self, reasons: dict[int, str]) -> "Rows":
        return replace(self.without(reasons), bad=self.bad + self.rejections(reasons))

    @classmethod
    def concat(cls, blocks: Sequence["Rows"]) -> "Rows":
        if len(blocks) == 1:
            return blocks[0]
        columns: dict[str, Column] = {}
        for name in dict.fromkeys(name for block in blocks for name in block.columns):
            pieces = [block.columns.get(name, [ABSENT] * len(block)) for block in blocks]
            if all(isinstance(piece, pa.Array) and piece.type == getattr(pieces[0], "type", None) for piece in pieces):
                columns[name] = pa.concat_arrays(pieces)
            else:
                columns[name] = list(chain.from_iterable(map(as_list, pieces)))
        firsts = list(
            zip(blocks, accumulate((len(block) + len(block.bad) for block in blocks), initial=0), strict=False)
        )
        return cls(
            columns,
            np.concatenate([block.lines for block in blocks]),
            [bad._replace(place=first + bad.place) for block, first in firsts for bad in block.bad],
            np.concatenate([block.sources for block in blocks]),
            np.concatenate([first + block.places for block, first in firsts]),
            any(block.has_filled_keys for block in blocks),
            blocks[0].class_names,
        )


class Block(NamedTuple):
    """A piece of a file that has been read but not parsed, so that any thread can take it on."""

    size: int
    parse: Callable[[], Rows]
    lines: int = 0  # newlines in it, for the formats that can be cut into ranges


def as_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_pylist()


def missing_column(name: str, found: Iterable[str]) -> str:
    return f"there is no column {name!r}. {suggestion(name, found, 'Columns found')}\nSet the field's `column`."


def named(columns: dict[str, Column], count: int, wanted: Wanted, where: str) -> dict[str, Column]:
    """The wanted ones among a file's fixed columns."""
    if wanted.everything:
        return columns
    for name in wanted.required:
        if name not in columns:
            raise InputError(f"{where}: {missing_column(name, columns)}")
    return {name: columns[name] if name in columns else pa.nulls(count) for name in wanted.names}


def follow(value: Any, path: Sequence[str]) -> Any:
    """The value at a dotted path. A number indexes a list, and a name is looked up in each of its items."""
    for depth, step in enumerate(path):
        if isinstance(value, dict):
            value = value.get(step, ABSENT)
        elif isinstance(value, list) and step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else ABSENT
        elif isinstance(value, list):
            found = [follow(item, path[depth:]) for item in value]
            return ABSENT if any(item is ABSENT for item in found) else found
        else:
            return ABSENT
    return value


def _dotted_keys(record: dict[str, Any]) -> list[str]:
    nested = (f"{key}.{inner}" for key, value in record.items() if isinstance(value, dict) for inner in value)
    return [*record, *nested]


def rows_from_records(
    records: list[dict[str, Any]],
    lines: Sequence[int] | np.ndarray,
    wanted: Wanted,
    whole_record: Callable[[int], dict[str, Any]] | None = None,
) -> Rows:
    """Pick the wanted columns. Where `records` were decoded in part, `whole_record` supplies the keys for a message."""
    lines = np.asarray(lines, np.int64)
    if wanted.everything:
        names = dict.fromkeys(chain.from_iterable(records))
        return Rows({name: [record.get(name, ABSENT) for record in records] for name in names}, lines)
    columns: dict[str, Column] = {}
    reasons: dict[int, str] = {}
    messages: dict[tuple[str, ...], str] = {}
    for name in wanted.names:
        if name in wanted.optional and "." not in name:
            columns[name] = [record.get(name) for record in records]
            continue
        try:
            columns[name] = [record[name] for record in records]
            continue
        except KeyError:
            path = name.split(".")
            values = [record[name] if name in record else follow(record, path) for record in records]
        for row in [row for row, value in enumerate(values) if value is ABSENT]:
            values[row] = None
            if name in wanted.required and row not in reasons:
                keys = (name, *_dotted_keys(whole_record(row) if whole_record else records[row]))
                reasons[row] = messages.get(keys) or messages.setdefault(keys, missing_column(name, keys[1:]))
        columns[name] = values
    return Rows(columns, lines).rejecting(reasons)
