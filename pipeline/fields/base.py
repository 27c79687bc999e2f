"""What every field type implements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from pipeline.config import Dataset
from pipeline.config.fields import FieldSettings
from pipeline.layout import ArraySpec, Axis, Layout
from pipeline.ragged import Ragged
from pipeline.readers.rows import Rows

if TYPE_CHECKING:
    from pipeline.tokenization.encoder import Encoder

S = TypeVar("S", bound=FieldSettings)


@dataclass(frozen=True)
class Context:
    dataset: Dataset
    root: Path  # what the config's paths are relative to
    folders: Sequence[Path]  # of each source: what the paths inside it are relative to
    encoder_for: Callable[[str], "Encoder"]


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
    implied_classes: list[int] = field(default_factory=list)  # for each class, one that exists if it does
    tail: tuple[int, ...] | None = None  # where the data decides it
    words: Any = None  # a `Words`, for the tags of this field

    def reject(self, row: int, reason: str) -> None:
        self.bad.setdefault(int(row), reason)

    def leave_out(self, rows: np.ndarray, reason: Callable[[int], str]) -> None:
        """`rows` is a mask."""
        for row in np.flatnonzero(rows).tolist():
            self.left_out.setdefault(row, reason(row))


class Field(Generic[S]):
    order = 1  # A field sees the results of those with a lower order.

    def __init__(self, name: str, settings: S, context: Context) -> None:
        self.name, self.settings, self.context = name, settings, context
        self.columns = settings.columns(name)

    def layout(self) -> Layout:
        raise NotImplementedError

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        raise NotImplementedError

    def texts(self, rows: Rows) -> pa.Array:
        """What a vocabulary is fitted on."""
        raise NotImplementedError


def sequence_layout(name: str, key: str, dtype: str, served: str, pad: float) -> Layout:
    """A masked [B,T,...] array, and its axis."""
    spec = ArraySpec(key, name, dtype, served, (name,), pad=pad, lengths=f"{name}_lengths", mask=f"{name}_mask")
    return Layout([spec], [Axis(name, name)])
