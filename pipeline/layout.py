"""What a split's batches hold. Fields declare it, the padder follows it, and the manifest records it."""

from typing import Literal

from msgspec import Struct

from pipeline.files import StoredFile
from pipeline.record import Record

IGNORED = -100  # The target that torch's losses skip.
FILLER_ROW = -1
PAD, UNK, BOS, EOS, BLANK = range(5)  # in a fitted vocabulary
FITTED = "fitted.json"
SEGMENT_AXIS = "segments.count"
# What is noted of each example. `opens_row` is 0 for the later windows of a row.
EXAMPLE_COLUMNS = ("source", "line", "supervised", "opens_row")


class ArraySpec(Record, Struct, frozen=True, omit_defaults=True):
    """One padded tensor, of shape [rows, *widths of `axes`, *tail]."""

    key: str
    field: str
    dtype: str  # as stored
    served: str | None = "int64"  # None for an array that only serves to derive others
    axes: tuple[str, ...] = ()
    tail: tuple[int, ...] = ()
    pad: int | float = 0
    left: bool = False
    lengths: str | None = None  # the key that holds its unpadded lengths
    mask: str | None = None
    # `class`: each part numbers its classes as it meets them. `position`: an index along its field's tokens.
    meaning: Literal["value", "class", "multi_hot", "position"] = "value"


class Axis(Record, Struct, frozen=True, omit_defaults=True):
    """A dimension whose width varies between batches."""

    name: str
    field: str
    planned: bool = True  # a column of shape_info; otherwise just as wide as the batch needs
    rounded: bool = True  # by pad_to_multiple


class Targets(Record, Struct, frozen=True, omit_defaults=True):
    """How `labels` are derived from a field's ids when a batch is served."""

    field: str
    kind: Literal["causal", "teacher_forcing"]
    supervised: str | None = None  # the key of a 0/1 array; without it, every token counts
    start_id: int | None = None  # what a decoder's input starts with, if the ids do not start with bos


class Layout(Record, Struct, frozen=True, omit_defaults=True):
    arrays: list[ArraySpec]
    axes: list[Axis]
    targets: Targets | None = None
    packed: bool = False

    @property
    def planned_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.planned]

    @property
    def sequences(self) -> list[ArraySpec]:
        """The ids or features of each sequence field."""
        return [spec for spec in self.arrays if spec.mask]

    def axis_numbers(self, spec: ArraySpec) -> list[int]:
        names = [axis.name for axis in self.axes]
        return [names.index(name) for name in spec.axes]


class Vocabulary(Record, Struct, frozen=True):
    size: int  # one more than the largest id
    pad_id: int
    unk_id: int | None
    bos_id: int | None
    eos_id: int | None
    blank_id: int | None
    files: list[StoredFile] = []  # the tokenizer itself, first

    @property
    def bare_file(self) -> StoredFile:
        """The tokenizer that the build ran. For a fitted one, the first file also holds the field's own settings."""
        return next((file for file in self.files if file.path.endswith(f"/{FITTED}")), self.files[0])
