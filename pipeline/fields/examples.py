"""A block of rows through all of a dataset's fields: rows in, examples out."""

from collections import Counter
from dataclasses import dataclass
from itertools import compress

import numpy as np

from pipeline.fields.base import Encoded
from pipeline.fields.collection import Fields
from pipeline.ragged import Ragged, renumbered
from pipeline.sources.rows import Rejection, Rows


@dataclass
class Examples:
    """What a block of rows has become, with an account of every row that is not kept."""

    arrays: dict[str, Ragged]
    pieces: np.ndarray  # by example: which piece of the part it is from,
    lines: np.ndarray  # its line there,
    supervised: np.ndarray  # its tokens that carry loss,
    opens_row: np.ndarray  # whether it is its row's first window,
    lengths: list[np.ndarray]  # and its length on each of the layout's axes
    kept: np.ndarray  # by row
    rows_truncated: int
    bad: list[Rejection]
    left_out: list[Rejection]
    present: list[str]  # the fields that some row has a value for
    classes: dict[str, list[str]]
    declared: dict[str, list[str]]
    tails: dict[str, tuple[int, ...]]
    sums: dict[str, np.ndarray]
    counts: Counter[str]  # for the summary


def examples_of(fields: Fields, rows: Rows) -> Examples:
    done: dict[str, Encoded] = {}
    for field in sorted(fields.values(), key=lambda field: field.order):
        done[field.name] = field.encode(rows, done)
    done = {name: done[name] for name in fields}
    _leave_out_empty_rows(fields, done)
    bad: dict[int, str] = {}
    left_out: dict[int, str] = {}
    for encoded in reversed(done.values()):  # A row's first reason counts.
        bad |= encoded.bad
        left_out |= encoded.left_out
    kept = np.ones(len(rows), bool)
    kept[[*bad, *left_out]] = False
    windows = next((encoded.windows for encoded in done.values() if encoded.windows is not None), None)
    chosen = np.flatnonzero(kept if windows is None else kept[windows])
    origins = chosen if windows is None else windows[chosen]

    arrays: dict[str, Ragged] = {}
    axes: dict[str, np.ndarray] = {}
    supervised: dict[str, np.ndarray] = {}
    classes: dict[str, list[str]] = {}
    for name, encoded in done.items():
        pick = origins if encoded.windows is None else chosen
        whole = kept.all() and (windows is None or encoded.windows is not None)
        arrays |= {key: ragged if whole else ragged.take(pick) for key, ragged in encoded.arrays.items()}
        axes |= {axis: lengths[pick] for axis, lengths in encoded.axes.items()}
        if encoded.supervised is not None:
            supervised[name] = encoded.supervised[pick]
        if encoded.classes is not None:
            arrays[name], classes[name] = _with_used_classes(arrays[name], encoded)
    tails = {name: encoded.tail for name, encoded in done.items() if encoded.tail is not None}
    truncated = [encoded.truncated & kept for encoded in done.values() if encoded.truncated is not None]
    sums = {name: field.sums(arrays, tails.get(name)) for name, field in fields.items()}
    return Examples(
        arrays={
            key: arrays[key].with_values(arrays[key].values.astype(dtype, copy=False))
            for key, dtype in fields.layout.unpadded_types.items()
        },
        pieces=rows.sources[origins],
        lines=rows.lines[origins],
        supervised=_supervised(fields, supervised, arrays, tails),
        opens_row=np.diff(origins, prepend=-1) > 0,
        lengths=[axes[axis.name] for axis in fields.layout.axes],
        kept=kept,
        rows_truncated=int(np.logical_or.reduce(truncated).sum()),
        bad=rows.bad + rows.rejections(bad),
        left_out=rows.rejections({row: reason for row, reason in left_out.items() if row not in bad}),
        present=[name for name, encoded in done.items() if len(encoded.missing) < len(rows)],
        classes=classes,
        declared={name: encoded.declared for name, encoded in done.items() if encoded.declared},
        tails=tails,
        sums={name: own for name, own in sums.items() if own is not None},
        counts=Counter(
            {
                f"{name}: {what}": sum(number for row, number in by_row.items() if kept[row])
                for name, encoded in done.items()
                for what, by_row in encoded.counts.items()
            }
        ),
    )


def _leave_out_empty_rows(fields: Fields, done: dict[str, Encoded]) -> None:
    """A row goes if one of its inputs is empty, or if every sequence in it is."""
    is_hollow = np.logical_and.reduce([np.asarray(done[name].empty) for name in fields.sequences])
    for name, field in fields.sequences.items():
        if not field.settings.optional:
            reason = f"{name} has no tokens" if done[name].tail is None else f"{name} has no frames"
            done[name].leave_out(is_hollow if field.is_target else done[name].empty, reason)


def _supervised(
    fields: Fields, counts: dict[str, np.ndarray], arrays: dict[str, Ragged], tails: dict[str, tuple[int, ...]]
) -> np.ndarray:
    if fields.layout.targets:
        return np.asarray(np.sum([counts[targets.field] for targets in fields.layout.all_targets], 0))
    if counts:
        return np.asarray(np.max(list(counts.values()), 0))
    last = fields.layout.sequences[-1]  # With no labels or tags, it is the likeliest target, as under CTC.
    return arrays[last.key].lengths // int(np.prod(tails.get(last.field, last.tail)))


def _with_used_classes(codes: Ragged, encoded: Encoded) -> tuple[Ragged, list[str]]:
    """A row that is left out must not add a class."""
    names = encoded.classes or []
    used = np.bincount(codes.values[codes.values >= 0], minlength=len(names)) > 0
    for number, implied in encoded.implied_classes:
        used[implied] |= used[number]
    if used.all():
        return codes, names
    return codes.with_values(renumbered(codes.values, (np.cumsum(used) - 1).tolist())), list(compress(names, used))
