"""`array`: precomputed features in `.npy` files. Also the ground that `audio` stands on."""

import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from msgspec.structs import replace

from pipeline.config.settings import doc
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded, Example, Learned, Shown
from pipeline.fields.sequence import SequenceField
from pipeline.fields.values import BadValue, each_value, is_missing, note_missing, scalar_text, usual_tail
from pipeline.ragged import Ragged
from pipeline.sources.rows import Rows, as_list
from pipeline.storage.layout import ArraySpec, Layout
from pipeline.storage.manifest import FieldInfo

_LEAST_VARIANCE = 1e-7


def standardised(frames: np.ndarray) -> np.ndarray:
    """With mean 0 and variance 1 in each dimension."""
    return np.asarray((frames - frames.mean(0)) / np.sqrt(frames.var(0) + _LEAST_VARIANCE)) if len(frames) else frames


class Array(SequenceField):
    """`f_features` [B,T,D], `f_mask`, `f_lengths`, from `.npy` files."""

    class Settings(SequenceField.Settings, frozen=True, kw_only=True):
        dtype: Annotated[Literal["float32", "float16"], doc("As stored and served.")] = "float32"
        root: Annotated[str | None, doc("The folder that the paths are relative to. Default: the manifest's.")] = None
        suffix: Annotated[str, doc("Added to each path, such as `.wav`.")] = ""
        normalize: Annotated[
            Literal["global", "utterance"] | None, doc("To mean 0 and variance 1, over `train` or over each row.")
        ] = None

    settings: Settings
    order, learns, names_files, learns_its_shape = 0, True, True, True
    taken_by_like: tuple[str, ...] = ("normalize",)

    @property
    def stored_scale(self) -> int:
        """What the stored values have been multiplied by."""
        return 1

    @property
    def linked_root(self) -> str | None:
        return self.settings.root and os.path.expanduser(self.settings.root)

    def encoding_settings(self) -> Any:
        own = self.settings.normalize if self.settings.normalize == "utterance" else None
        return replace(super().encoding_settings(), root=None, normalize=own)

    def finishing_settings(self) -> Any:
        return self.settings.normalize

    def outputs(self) -> Layout:
        layout = self.sequence(f"{self.name}_features", self.settings.dtype, self.settings.dtype, 0.0)
        scale = (1 / self.stored_scale,) if self.stored_scale != 1 else ()
        return replace(layout, arrays=[replace(layout.arrays[0], scale=scale)])

    def finished_output(self, spec: ArraySpec, info: FieldInfo) -> ArraySpec:
        if self.settings.normalize != "global" or not (info.mean and info.variance):
            return spec
        deviation = np.sqrt(np.add(info.variance, _LEAST_VARIANCE))
        scale, shift = 1 / (deviation * self.stored_scale), -np.divide(info.mean, deviation)
        return replace(spec, scale=tuple(scale.tolist()), shift=tuple(shift.tolist()))

    def file_name(self, value: Any) -> str:
        """Empty if the value names none."""
        return (name := scalar_text(value).strip()) and name + self.settings.suffix

    def linked_files(self, rows: Rows) -> list[str]:
        return each_value(rows.columns[self.columns[0]], "", Encoded(), True, self.file_name, "")

    def content_of(self, value: Any, rows: Rows, row: int) -> Path | bytes | None:
        if is_missing(value) or not (name := self.file_name(value)):
            return None
        if not self.context.folders:
            raise BadValue("is a file, but its table is remote or holds the sounds of other rows.\nStore all alike.")
        folder = self.context.root / self.linked_root if self.linked_root else self.context.folders[rows.sources[row]]
        if not os.path.isfile(folder / name):
            raise BadValue(
                f"does not exist in {folder}/, or is no file.\nGive the files' folder as the field's `root`."
            )
        return folder / name

    def load(self, content: Any, record: Mapping[str, Any]) -> list[np.ndarray]:
        """[T, D] for each example that a row makes. `record` has its side columns."""
        try:
            array = np.load(content, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError, OSError):
            array = None
        if not isinstance(array, np.ndarray) or array.ndim not in (1, 2) or array.dtype.kind not in "fiub":
            raise BadValue("is not a whole .npy file of numbers, shaped [T] or [T, D].\nSave it again with numpy.save.")
        return [array[:, None] if array.ndim == 1 else array]

    def _as_stored(self, frames: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            frames = standardised(frames.astype(np.float32)) if self.settings.normalize == "utterance" else frames
            frames = np.asarray(frames * self.stored_scale if self.stored_scale != 1 else frames, self.settings.dtype)
        if not np.isfinite(frames).all():
            raise BadValue(f"holds NaN, or values too large for {self.settings.dtype}.\nCheck the file.")
        return frames

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, loaded = Encoded(), dict[int, list[np.ndarray]]()
        sides = {name: as_list(rows.columns[name]) for name in self.side_columns}
        for row, value in enumerate(as_list(rows.columns[self.columns[0]])):
            try:
                if (content := self.content_of(value, rows, row)) is None:
                    note_missing(encoded, row, self.columns[0], self.settings.optional)
                else:
                    record = {name: values[row] for name, values in sides.items()}
                    loaded[row] = list(map(self._as_stored, self.load(content, record)))
            except BadValue as problem:
                encoded.reject(row, f"{value if isinstance(value, str) else self.name} {problem}")
        shapes = [loaded[row][0].shape[1:] if row in loaded else () for row in range(len(rows))]
        items = Encoded(tail=usual_tail(self, shapes, encoded))
        nothing = np.zeros((0, *(items.tail or (1,))), self.settings.dtype)
        by_row = [[nothing] if row in encoded.bad else loaded.get(row, [nothing]) for row in range(len(rows))]
        owners = np.repeat(np.arange(len(rows)), list(map(len, by_row))).astype(np.int64)
        items.missing = {item for item, row in enumerate(owners.tolist()) if row in encoded.missing}
        whole = Ragged.from_arrays(list(chain(*by_row))) if by_row else Ragged(nothing, np.zeros(1, np.int64))
        frames = self.fit(whole, items).apply(whole)
        items.arrays[f"{self.name}_features"] = Ragged(frames.values.reshape(-1), frames.offsets * nothing.shape[1])
        encoded.take_over(items, owners, len(rows), has_windows=self.makes_windows)
        return encoded

    def sums(self, arrays: Mapping[str, Ragged], tail: tuple[int, ...] | None) -> np.ndarray | None:
        """[3, D]: the number of frames, their sum, and the sum of their squares."""
        if tail is None:
            return None
        frames = arrays[f"{self.name}_features"].values.reshape(-1, *tail)
        squares = np.einsum("ij,ij->j", frames, frames, dtype=np.float64)
        return np.stack(
            [np.full(tail, len(frames)), frames.sum(0, np.float64) / self.stored_scale, squares / self.stored_scale**2]
        )

    def finish(self, info: FieldInfo, learned: Learned) -> None:
        if learned.sums is not None and learned.sums[0].any():
            mean, squares = learned.sums[1:] / learned.sums[0]
            info.mean, info.variance = mean.tolist(), np.maximum(squares - mean**2, 0).tolist()

    def settings_like(self, info: FieldInfo, settings: Mapping[str, Any]) -> Any:
        for key in self.taken_by_like:
            if key != "normalize" and settings.get(key, own := getattr(self.settings, key)) != own:
                problem = f"{key} is {own}, but the statistics that `like` gives are for {settings[key]}."
                raise ConfigError(f"{problem}\nLeave it out, or give the field another name.")
        return super().settings_like(info, settings)

    def show(self, example: Example) -> Shown:
        mask, data, heading = self.shown_mask(example)
        frames = example.arrays[f"{self.name}_features"][mask].astype(np.float64)
        data |= {"dimensions": frames.shape[1], "mean": float(frames.mean()) if frames.size else 0.0}
        return Shown(data, [f"{heading} frames of {data['dimensions']} values, mean {data['mean']:.3f}"])
