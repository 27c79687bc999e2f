"""All of a dataset's fields together: rows in, examples out, and an account of every row that is not kept."""

from dataclasses import dataclass
from importlib import import_module
from itertools import compress
from typing import Any

import numpy as np

from pipeline.config import Dataset
from pipeline.config.fields import Features, tag_of
from pipeline.fields.base import Context, Encoded, Field
from pipeline.layout import Layout
from pipeline.ragged import Ragged, renumbered
from pipeline.readers.rows import Rejection, Rows, Wanted

# Type: module and class. Named rather than imported, so that a job loads only the libraries it needs.
_TYPES = {
    "text": "text.TextField",
    "label": "label.LabelField",
    "multilabel": "label.MultilabelField",
    "number": "number.NumberField",
    "tags": "tags.TagsField",
    "document": "document.DocumentField",
    "array": "array.ArrayField",
    "audio": "audio.AudioField",
    "chat": "chat.ChatField",
}


def make_field(name: str, context: Context) -> Field[Any]:
    settings = context.dataset.fields[name]
    module, kind = _TYPES[tag_of(settings)].split(".")
    made: Field[Any] = getattr(import_module(f"pipeline.fields.{module}"), kind)(name, settings, context)
    return made


def wanted_columns(dataset: Dataset) -> Wanted:
    fields = dataset.fields.items()
    required = dict.fromkeys(column for name, field in fields if not field.optional for column in field.columns(name))
    used = dict.fromkeys(column for name, field in fields for column in (*field.columns(name), *field.side_columns()))
    return Wanted(tuple(required), tuple(column for column in used if column not in required))


@dataclass
class Examples:
    arrays: dict[str, Ragged]
    table: np.ndarray  # int32; its columns are EXAMPLE_COLUMNS, and then the length on each axis
    rows_kept: int
    rows_truncated: int
    bad: list[Rejection]
    left_out: list[Rejection]
    present: list[str]  # the fields that some row has a value for
    classes: dict[str, list[str]]
    tails: dict[str, tuple[int, ...]]
    moments: dict[str, np.ndarray]  # [2, D]: sums and sums of squares


class ExampleMaker:
    def __init__(self, context: Context) -> None:
        self.fields = {name: make_field(name, context) for name in context.dataset.fields}
        layouts = [field.layout() for field in self.fields.values()]
        self.layout = Layout(
            [spec for layout in layouts for spec in layout.arrays],
            [axis for layout in layouts for axis in layout.axes],
            next((layout.targets for layout in layouts if layout.targets), None),
        )

    def __call__(self, rows: Rows) -> Examples:
        done: dict[str, Encoded] = {}
        for field in sorted(self.fields.values(), key=lambda field: field.order):
            done[field.name] = field.encode(rows, done)
        done = {name: done[name] for name in self.fields}
        bad, left_out = self._verdicts(done)
        kept = np.ones(len(rows), bool)
        kept[[*bad, *left_out]] = False
        windows = next((encoded.windows for encoded in done.values() if encoded.windows is not None), None)
        chosen = np.flatnonzero(kept if windows is None else kept[windows])
        origins = chosen if windows is None else windows[chosen]

        arrays: dict[str, Ragged] = {}
        axes: dict[str, np.ndarray] = {}
        supervised = []
        for encoded in done.values():
            pick = origins if encoded.windows is None else chosen
            whole = kept.all() and (windows is None or encoded.windows is not None)
            arrays |= {key: ragged if whole else ragged.take(pick) for key, ragged in encoded.arrays.items()}
            axes |= {axis: lengths[pick] for axis, lengths in encoded.axes.items()}
            supervised += [] if encoded.supervised is None else [encoded.supervised[pick]]
        classes = {}
        for name, encoded in done.items():
            if encoded.classes is not None:
                arrays[name], classes[name] = _with_used_classes(arrays[name], encoded)
        tails = {name: encoded.tail for name, encoded in done.items() if encoded.tail is not None}
        if not supervised:
            # With no field that defines labels, the last sequence is the likeliest target, as under CTC.
            last = self.layout.sequences[-1]
            supervised = [arrays[last.key].lengths // tails.get(last.field, (1,))[0]]
        columns = [rows.sources[origins], rows.lines[origins], supervised[0], np.diff(origins, prepend=-1) > 0]
        columns += [axes[axis.name] for axis in self.layout.axes]
        truncated = [encoded.truncated & kept for encoded in done.values() if encoded.truncated is not None]
        return Examples(
            {
                spec.key: arrays[spec.key].with_values(arrays[spec.key].values.astype(spec.dtype, copy=False))
                for spec in self.layout.arrays
            },
            np.stack(columns, 1).astype(np.int32),
            int(kept.sum()),
            int(np.logical_or.reduce(truncated).sum()),
            rows.bad + rows.rejections(bad),
            rows.rejections(left_out),
            [name for name, encoded in done.items() if len(encoded.missing) < len(rows)],
            classes,
            tails,
            {
                name: _moments(arrays[f"{name}_features"].values.reshape(-1, *tail))
                for name, tail in tails.items()
                if isinstance(self.fields[name].settings, Features)
            },
        )

    @staticmethod
    def _verdicts(done: dict[str, Encoded]) -> tuple[dict[int, str], dict[int, str]]:
        """Each row's first reason: the bad ones, and those that are merely left out."""
        name, first = next((name, encoded) for name, encoded in done.items() if encoded.empty is not None)
        assert first.empty is not None
        blank = first.empty.copy()
        blank[list(first.missing)] = False
        first.leave_out(blank, lambda _: f"{name} has no tokens" if first.tail is None else f"{name} has no frames")
        bad: dict[int, str] = {}
        left_out: dict[int, str] = {}
        for encoded in reversed(done.values()):
            bad |= encoded.bad
            left_out |= encoded.left_out
        return bad, {row: reason for row, reason in left_out.items() if row not in bad}


def _with_used_classes(codes: Ragged, encoded: Encoded) -> tuple[Ragged, list[str]]:
    """A row that is left out must not add a class."""
    names = encoded.classes or []
    used = np.bincount(codes.values[codes.values >= 0], minlength=len(names)) > 0
    for number, implied in enumerate(encoded.implied_classes):
        used[implied] |= used[number]
    if used.all():
        return codes, names
    return codes.with_values(renumbered(codes.values, (np.cumsum(used) - 1).tolist())), list(compress(names, used))


def _moments(frames: np.ndarray) -> np.ndarray:
    return np.stack([frames.sum(0, np.float64), np.einsum("ij,ij->j", frames, frames, dtype=np.float64)])
