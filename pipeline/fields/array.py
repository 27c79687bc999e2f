"""`array`: precomputed features in `.npy` files. Also the ground that `audio` stands on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.config.settings import doc
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded, Example, Learned, Shown
from pipeline.fields.sequence import SequenceField
from pipeline.fields.values import BadValue, each_value, note_missing, scalar_text, usual_tail
from pipeline.ragged import Ragged
from pipeline.sources.rows import Rows
from pipeline.storage.layout import Layout
from pipeline.storage.manifest import FieldInfo


class Array(SequenceField):
    """`f_features` [B,T,D], `f_mask`, `f_lengths`, from `.npy` files named relative to the manifest."""

    class Settings(SequenceField.Settings, frozen=True, kw_only=True):
        dtype: Annotated[Literal["float32", "float16"], doc("As stored and served.")] = "float32"

    settings: Settings
    order, learns, names_files, learns_its_shape = 0, True, True, True

    def outputs(self) -> Layout:
        return self.sequence(f"{self.name}_features", self.settings.dtype, self.settings.dtype, 0.0)

    def linked_files(self, rows: Rows, encoded: Encoded | None = None) -> list[str]:
        column, optional = self.columns[0], self.settings.optional
        return [
            name.strip()
            for name in each_value(rows.columns[column], column, encoded or Encoded(), optional, scalar_text, "")
        ]

    def load(self, path: Path, rows: Rows, row: int) -> np.ndarray:
        """[T, D]"""
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError, OSError):
            array = None
        if not isinstance(array, np.ndarray) or array.ndim not in (1, 2) or array.dtype.kind not in "fiub":
            raise BadValue("is not a whole .npy file of numbers, shaped [T] or [T, D].\nSave it again with numpy.save.")
        return array[:, None] if array.ndim == 1 else array

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, dtype = Encoded(), self.settings.dtype
        loaded: dict[int, np.ndarray] = {}
        for row, name in enumerate(self.linked_files(rows, encoded)):
            if not name:
                note_missing(encoded, row, self.columns[0], self.settings.optional)
                continue
            path = self.context.folders[rows.sources[row]] / name
            try:
                if not os.path.isfile(path):
                    raise BadValue("does not exist, or is no file.\nPaths are relative to the file that lists them.")
                with np.errstate(over="ignore"):
                    loaded[row] = np.array(self.load(path, rows, row), dtype)
                if not np.isfinite(loaded[row]).all():
                    raise BadValue(f"holds NaN, or values too large for {dtype}.\nCheck the file.")
            except BadValue as problem:
                encoded.reject(row, f"{name} {problem}")
        shapes = [loaded[row].shape[1:] if row in loaded else () for row in range(len(rows))]
        encoded.tail = usual_tail(self, shapes, encoded)
        nothing = np.zeros((0, *(encoded.tail or (1,))), dtype)
        arrays = [nothing if row in encoded.bad else loaded.get(row, nothing) for row in range(len(rows))]
        content = Ragged.from_arrays(arrays) if arrays else Ragged(nothing, np.zeros(1, np.int64))
        frames = self.fit(content, encoded).apply(content)
        encoded.arrays[f"{self.name}_features"] = Ragged(frames.values.reshape(-1), frames.offsets * nothing.shape[1])
        return encoded

    def sums(self, arrays: Mapping[str, Ragged], tail: tuple[int, ...] | None) -> np.ndarray | None:
        """[3, D]: the number of frames, their sum, and the sum of their squares."""
        if tail is None:
            return None
        frames = arrays[f"{self.name}_features"].values.reshape(-1, *tail)
        squares = np.einsum("ij,ij->j", frames, frames, dtype=np.float64)
        return np.stack([np.full(tail, len(frames)), frames.sum(0, np.float64), squares])

    def finish(self, info: FieldInfo, learned: Learned) -> None:
        if learned.sums is not None and learned.sums[0].any():
            mean, squares = learned.sums[1:] / learned.sums[0]
            info.mean, info.variance = mean.tolist(), np.maximum(squares - mean**2, 0).tolist()

    def settings_like(self, info: FieldInfo, settings: Mapping[str, Any]) -> Any:
        for key in self.taken_by_like:
            if settings.get(key, own := getattr(self.settings, key)) != own:
                problem = f"{key} is {own}, but the statistics that `like` gives are for {settings[key]}."
                raise ConfigError(f"{problem}\nLeave it out, or give the field another name.")
        return super().settings_like(info, settings)

    def show(self, example: Example) -> Shown:
        mask, data, heading = self.shown_mask(example)
        frames = example.arrays[f"{self.name}_features"][mask].astype(np.float64)
        data |= {"dimensions": frames.shape[1], "mean": float(frames.mean()) if frames.size else 0.0}
        return Shown(data, [f"{heading} frames of {data['dimensions']} values, mean {data['mean']:.3f}"])
