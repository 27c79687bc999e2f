"""`max_length`, `min_length` and `overflow`, for every sequence field."""

from dataclasses import dataclass

import numpy as np

from pipeline.config.fields import SequenceSettings
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded
from pipeline.ragged import Ragged, positions_within


@dataclass(frozen=True)
class Cut:
    """Example i is `lengths[i]` items of row `rows[i]`, from `starts[i]` on."""

    rows: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def apply(self, ragged: Ragged) -> Ragged:
        if np.array_equal(self.lengths, ragged.lengths):
            return ragged
        return ragged.mostly_whole_slices(self.rows, self.starts, self.lengths)


def room_for_content(name: str, settings: SequenceSettings, reserved: int) -> int | None:
    if settings.max_length is None:
        return None
    if settings.max_length <= reserved:
        raise ConfigError(f"fields.{name}.max_length: {reserved} special tokens leave no room for text. Raise it.")
    return settings.max_length - reserved


def judge_lengths(name: str, totals: np.ndarray, settings: SequenceSettings, encoded: Encoded) -> None:
    """Record the rows that are too short or too long. `totals` include special tokens."""
    short = totals < settings.min_length
    short[list(encoded.missing)] = False
    encoded.leave_out(short, lambda row: f"{name} has length {totals[row]}, under min_length {settings.min_length}")
    judge_overflow(f"{name} has length", totals, "max_length", settings.max_length, settings, encoded)


def judge_overflow(
    what: str, totals: np.ndarray, setting: str, limit: int | None, settings: SequenceSettings, encoded: Encoded
) -> None:
    if limit is None:
        return
    over = totals > limit

    def reason(row: int) -> str:
        return f"{what} {totals[row]}, over {setting} {limit}"

    if settings.overflow == "drop":
        encoded.leave_out(over, reason)
    elif settings.overflow == "error":
        for row in np.flatnonzero(over).tolist():
            encoded.reject(row, f"{reason(row)}.\nRaise it, or set overflow to truncate, window or drop.")
    elif settings.overflow != "window":
        encoded.truncated = over if encoded.truncated is None else encoded.truncated | over


def cut_to(lengths: np.ndarray, room: int | np.ndarray | None, *, window: bool) -> Cut:
    rows = np.arange(len(lengths))
    if room is None or not window:
        return Cut(rows, np.zeros_like(rows), lengths if room is None else np.minimum(lengths, room))
    counts = np.maximum(1, -(-lengths // room))
    rows = np.repeat(rows, counts)
    widths = np.broadcast_to(room, len(lengths))[rows]
    starts = positions_within(counts) * widths
    return Cut(rows, starts, np.minimum(lengths[rows] - starts, widths))


def windows_between_words(content: Ragged, word_offsets: np.ndarray, room: int) -> Cut:
    """Windows that keep words whole, unless a word alone is too long."""
    starts = [content.offsets[:-1]]
    rows = [np.arange(len(content))]
    while True:
        going_on = starts[-1] + room < content.offsets[rows[-1] + 1]
        if not going_on.any():
            break
        start = starts[-1][going_on]
        border = word_offsets[np.searchsorted(word_offsets, start + room, "right") - 1]
        starts.append(np.where(border > start, border, start + room))
        rows.append(rows[-1][going_on])
    order = np.argsort(np.concatenate(rows), kind="stable")
    row, start = np.concatenate(rows)[order], np.concatenate(starts)[order]
    return Cut(row, start - content.offsets[row], np.diff(start, append=content.offsets[-1]))


def fit_sequence(
    name: str,
    content: Ragged,
    settings: SequenceSettings,
    encoded: Encoded,
    reserved: int = 0,
    word_offsets: np.ndarray | None = None,
) -> Cut:
    """Apply a field's length settings to rows that will gain `reserved` special tokens."""
    room, window = room_for_content(name, settings, reserved), settings.overflow == "window"
    judge_lengths(name, content.lengths + reserved, settings, encoded)
    if window and room and word_offsets is not None:
        cut = windows_between_words(content, word_offsets, room)
    else:
        cut = cut_to(content.lengths, room, window=window)
    encoded.empty = content.lengths == 0
    encoded.windows = cut.rows if window else None
    encoded.axes[name] = cut.lengths + reserved
    return cut
