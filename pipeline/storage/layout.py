"""What a split's batches hold. Fields declare it, the padder follows it, and the manifest records it."""

from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pipeline.files import StoredFile
from pipeline.record import Record

IGNORED = -100  # The target that torch's losses skip.
FILLER_ROW = -1
PAD, UNK, BOS, EOS, BLANK = range(5)  # in a fitted vocabulary
SILENT_FRAMES = 3  # They end Whisper's features. The last holds no sound, and so has the value of its padding.
FITTED = "fitted.json"
OWN_TEMPLATE = ".template.jinja"  # after the name of a chat field that has one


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
    # `number`: a row without a value is NaN, or -100 among integers.
    # `class_list`: a `multi_hot` array of many `classes`, stored as the numbers of those that each row has.
    meaning: Literal["value", "class", "multi_hot", "class_list", "position", "number"] = "value"
    classes: int = 0
    filler: int | None = None  # what a filler batch holds in place of the data, if a loss would count that
    scale: tuple[float, ...] = ()  # If given, data is served as stored * scale + shift, with one value or D of them.
    shift: tuple[float, ...] = ()
    made_as: str = ""  # the kind of audio features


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
    prefix: str = ""  # before each derived key, where several fields define labels


class Output(NamedTuple):
    """One key of a served batch, stored or derived."""

    key: str
    field: str
    dtype: str = "int64"
    is_sequence: bool = False  # `time_major` swaps its first two dimensions.
    filler: int | None = None


class Layout(Record, Struct, frozen=True, omit_defaults=True):
    arrays: list[ArraySpec]
    axes: list[Axis]
    targets: Targets | list[Targets] | None = None  # a list only for several
    packed: bool = False
    strings: list[str] = []  # Fields that are served as lists of strings. They lie beside the shards, by example.

    @classmethod
    def joined(cls, arrays: list[ArraySpec], axes: list[Axis], targets: list[Targets], strings: list[str]) -> "Layout":
        return cls(arrays, axes, targets[0] if len(targets) == 1 else targets or None, strings=strings)

    def narrowed_to(
        self, present: Collection[str], classes: Mapping[str, list[str]], tails: Mapping[str, tuple[int, ...]]
    ) -> "Layout":
        """With these fields alone, and with the sizes that only the data tells."""
        axes = [axis for axis in self.axes if axis.field in present]
        arrays = [
            replace(s, tail=(len(classes[s.field]),) if s.meaning == "multi_hot" else s.tail or tails.get(s.field, ()))
            for s in self.arrays
            if s.field in present and set(s.axes) <= {axis.name for axis in axes}
        ]
        targets = [each for each in self.all_targets if each.field in present]
        return Layout.joined(arrays, axes, targets, [name for name in self.strings if name in present])

    @property
    def unpadded_types(self) -> dict[str, str]:
        """Of all that the fields make for an example. Strings are UTF-8."""
        return {spec.key: spec.dtype for spec in self.arrays} | dict.fromkeys(self.strings, "uint8")

    def with_rows(self, dtype: str, *, packed: bool) -> "Layout":
        """With the arrays that tell which examples a batch holds."""
        row = ArraySpec("row", "", dtype, pad=FILLER_ROW)
        if not packed:
            return replace(self, arrays=[*self.arrays, row])
        segments = Axis("segments.count", "", planned=False)
        by_segment = [replace(spec, axes=(segments.name,)) for spec in (row, ArraySpec("segment_lengths", "", "int32"))]
        return replace(self, arrays=[*self.arrays, *by_segment], axes=[*self.axes, segments], packed=True)

    @property
    def all_targets(self) -> list[Targets]:
        return [self.targets] if isinstance(self.targets, Targets) else self.targets or []

    @property
    def outputs(self) -> list[Output]:
        """Every key of a served batch. Whatever needs to know the keys, their types or their fillers asks here."""
        found: list[Output] = []
        for spec in self.arrays:
            filler = IGNORED if spec.meaning == "class" else FILLER_ROW if spec.key == "row" else spec.filler
            if spec.served:
                found.append(Output(spec.key, spec.field, spec.served, bool(spec.axes and spec.field), filler))
            if spec.mask:
                found.append(Output(spec.mask, spec.field, "bool", is_sequence=True))
            if spec.lengths and len(spec.axes) == 1:  # Those of a [B,S,L] array are an array of their own.
                found.append(Output(spec.lengths, spec.field))
        for each in self.all_targets:
            found.append(Output(f"{each.prefix}labels", each.field, is_sequence=True, filler=IGNORED))
            if each.kind == "teacher_forcing":
                found.append(Output(f"{each.prefix}decoder_input_ids", each.field, is_sequence=True))
                found.append(Output(f"{each.prefix}decoder_mask", each.field, "bool", is_sequence=True))
        found += [Output(name, name, "string") for name in self.strings]
        if self.packed:
            found += [Output(key, "", is_sequence=True) for key in ("position_ids", "segment_ids")]
            found.append(Output("cu_seqlens", "", "int32"))
        return found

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
    mask_id: int | None = None
    special_ids: list[int] = []
    files: list[StoredFile] = []  # the tokenizer itself, first

    @property
    def bare_file(self) -> StoredFile:
        """The tokenizer that the build ran. For a fitted one, the first file also holds the field's own settings."""
        return next((file for file in self.files if file.path.endswith(f"/{FITTED}")), self.files[0])

    @property
    def templates(self) -> list[StoredFile]:
        return [file for file in self.files if file.path.endswith(OWN_TEMPLATE)]

    @property
    def files_to_run(self) -> dict[str, StoredFile]:
        """The bare tokenizer and its configs, by their standard names."""
        configs = (file for file in self.files[1:] if file not in (self.bare_file, *self.templates))
        model = PurePath(self.files[0].path)
        return {model.name: self.bare_file} | {str(PurePath(f.path).relative_to(model.parent)): f for f in configs}
