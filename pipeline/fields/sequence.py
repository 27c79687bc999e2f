"""What the fields of varying length share: limits, overflow and padding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from pipeline.config.settings import Positive, Problem, doc
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded, Example, Field
from pipeline.ragged import Ragged, positions_within
from pipeline.sources.rows import Rows, as_list
from pipeline.storage.layout import ArraySpec, Axis, Layout


@dataclass(frozen=True)
class Cut:
    """Example i is `lengths[i]` items of row `rows[i]`, from `starts[i]` on."""

    rows: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def apply(self, ragged: Ragged) -> Ragged:
        if np.array_equal(self.lengths, ragged.lengths) and not self.starts.any():
            return ragged
        return ragged.mostly_whole_slices(self.rows, self.starts, self.lengths)


def cut_to(lengths: np.ndarray, room: int | np.ndarray | None, *, window: bool, stride: int = 0) -> Cut:
    """Windows share `stride` items."""
    rows = np.arange(len(lengths))
    if room is None or not window:
        return Cut(rows, np.zeros_like(rows), lengths if room is None else np.minimum(lengths, room))
    counts = 1 + np.maximum(0, -((room - lengths) // np.maximum(room - stride, 1)))
    rows = np.repeat(rows, counts)
    widths = np.broadcast_to(room, len(lengths))[rows]
    starts = positions_within(counts) * (widths - stride)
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


class SequenceField(Field):
    """A field with a mask and lengths, whose length decides which batch a row goes into."""

    class Settings(Field.Settings, frozen=True, kw_only=True):
        max_length: Annotated[Positive | None, doc("In tokens, special ones included, or in frames.")] = None
        min_length: Annotated[int, Meta(ge=0), doc("Shorter rows are left out.")] = 0
        overflow: Annotated[
            Literal["truncate", "drop", "window", "error"] | None,
            doc("What happens past `max_length`. Unset, rows are truncated."),
        ] = None
        pad_to: Annotated[Positive | None, doc("One width for every batch; also the default `max_length`.")] = None
        pad_value: Annotated[int | float | None, doc("Default: the tokenizer's pad id, or 0 for features.")] = None
        pad_side: Annotated[Literal["right", "left"], doc("Where the padding goes.")] = "right"

    settings: Settings
    stays_whole = False  # Whether best_fit packing must refuse a row that is too long, where it would cut it.
    is_target = False  # A target may be empty, as the transcript of silence is.

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        settings = self.settings
        limit = settings.max_length or settings.pad_to
        if settings.pad_to and settings.max_length and settings.max_length > settings.pad_to:
            yield ".max_length", f"{settings.max_length} does not fit into pad_to: {settings.pad_to}."
        if not abs(settings.pad_value or 0) < (65504 if getattr(settings, "dtype", "") == "float16" else 2**31):
            yield ".pad_value", "this must be a finite number that the field's type can hold."
        if limit and settings.min_length > limit:
            yield ".min_length", f"{settings.min_length} is over the longest allowed length, {limit}."

    def resolved(self) -> Any:
        return replace(self.settings, max_length=self.settings.max_length or self.settings.pad_to)

    def encoding_settings(self) -> Any:
        return replace(self.settings, pad_to=None, pad_value=None, pad_side="right")

    def holdout_values(self, rows: Rows) -> list[list[Any]]:
        """Columns of JSON-like values that say what each row's input is."""
        return [as_list(rows.columns[column]) for column in self.columns]

    @property
    def input_columns(self) -> list[str]:
        """Those of its columns that hold no target."""
        return self.columns

    @property
    def fixed_width(self) -> int | None:
        """The longest row that the batches' shapes allow."""
        batching = self.context.dataset.batching
        if batching.pack and batching.pack.mode == "best_fit":
            return batching.pack.length
        return self.settings.pad_to or (self.settings.max_length if batching.max_shapes else None)

    @property
    def _keeps_long_rows(self) -> bool:
        return self.settings.overflow == "drop" and not self.context.filters

    @property
    def truncates(self) -> bool:
        return self._keeps_long_rows or self.settings.overflow in (None, "truncate")

    @property
    def makes_windows(self) -> bool:
        """Whether a row may become several examples."""
        return self.settings.overflow == "window"

    def longest_for_model(self) -> int | None:
        """The longest row that a model is known to take."""
        return None

    def limit(self, setting: str = "max_length") -> int | None:
        """A setting that follows `overflow`. Where a row may not be dropped, it is cut only as far as it must be."""
        limit: int | None = getattr(self.settings, setting)
        if limit is None or not self._keeps_long_rows:
            return limit
        if setting != "max_length":
            return limit if self.context.dataset.batching.max_shapes else None
        longest = self.longest_for_model()
        return min(filter(None, [self.fixed_width, longest and max(longest, limit)]), default=None)

    def sequence(self, key: str, dtype: str, served: str = "int64", pad: float = 0) -> Layout:
        """A [B,T,...] array with this field's mask and lengths, and its axis."""
        name = self.name
        spec = ArraySpec(key, name, dtype, served, (name,), pad=pad, lengths=f"{name}_lengths", mask=f"{name}_mask")
        return Layout([spec], [Axis(name, name)])

    def fit(
        self,
        content: Ragged,
        encoded: Encoded,
        reserved: int = 0,
        word_offsets: np.ndarray | None = None,
        stride: int = 0,
    ) -> Cut:
        """Apply the length settings to rows that will gain `reserved` special tokens."""
        room, window = self.room_for_content(reserved), self.settings.overflow == "window"
        if room and stride >= room:
            raise ConfigError(f"fields.{self.name}.stride: a window holds only {room} tokens. Lower it.")
        self.judge_lengths(content.lengths + reserved, encoded)
        if window and room and word_offsets is not None:
            cut = windows_between_words(content, word_offsets, room)
        else:
            cut = cut_to(content.lengths, room, window=window, stride=stride)
        encoded.empty = content.lengths == 0
        encoded.windows = cut.rows if window else None
        encoded.axes[self.name] = cut.lengths + reserved
        return cut

    def room_for_content(self, reserved: int) -> int | None:
        if (limit := self.limit()) is not None and limit <= reserved:
            problem = f"{reserved} special tokens leave no room for text. Raise it."
            raise ConfigError(f"fields.{self.name}.max_length: {problem}")
        return limit and limit - reserved

    def judge_lengths(self, totals: np.ndarray, encoded: Encoded) -> None:
        """Record the rows that are too short or too long. `totals` include special tokens."""
        least = self.settings.min_length if self.context.filters else 0
        short = totals < least
        short[list(encoded.missing)] = False
        encoded.leave_out(short, lambda row: f"{self.name} has length {totals[row]}, under min_length {least}")
        self.judge_overflow("length", totals, "max_length", encoded)

    def judge_overflow(self, measure: str, totals: np.ndarray, setting: str, encoded: Encoded) -> None:
        limit, overflow = self.limit(setting), "truncate" if self._keeps_long_rows else self.settings.overflow
        if limit is None:
            return
        over = totals > limit

        def reason(row: int) -> str:
            return f"{self.name} has {measure} {totals[row]}, over {setting} {limit}"

        if overflow == "drop":
            encoded.leave_out(over, reason)
        elif overflow == "error":
            for row in np.flatnonzero(over).tolist():
                encoded.reject(row, f"{reason(row)}.\nRaise it, or set overflow: drop to leave such rows out.")
        elif overflow != "window":
            encoded.truncated = over if encoded.truncated is None else encoded.truncated | over

    def shown_mask(self, example: Example) -> tuple[np.ndarray, dict[str, Any], str]:
        """An example's mask, the same as plain data, and a heading that gives its length."""
        mask = example.arrays[f"{self.name}_mask"] if example.segment is None else example.segment
        data = {"length": int(mask.sum()), "width": int(mask.size), "mask": mask.astype(int).tolist()}
        return mask, data, f"{self.name} ({data['length']} of {data['width']}):"
