"""`array`: precomputed features in `.npy` files. Also the ground that `audio` stands on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from pipeline.config.fields import Features
from pipeline.fields.base import Encoded, Field, sequence_layout
from pipeline.fields.lengths import fit_sequence
from pipeline.fields.values import BadValue, each_value, note_missing, scalar_text, usual_tail
from pipeline.layout import Layout
from pipeline.ragged import Ragged
from pipeline.readers.rows import Rows

F = TypeVar("F", bound=Features)


def file_names(rows: Rows, column: str, encoded: Encoded, optional: bool) -> list[str]:
    """As the manifest spells them; empty where a row has none."""
    return [name.strip() for name in each_value(rows.columns[column], column, encoded, optional, scalar_text, "")]


class ArrayField(Field[F]):
    order = 0

    def layout(self) -> Layout:
        dtype = self.settings.dtype
        return sequence_layout(self.name, f"{self.name}_features", dtype, dtype, 0.0)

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
        for row, name in enumerate(file_names(rows, self.columns[0], encoded, self.settings.optional)):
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
        encoded.tail = usual_tail(self.name, shapes, encoded)
        nothing = np.zeros((0, *(encoded.tail or (1,))), dtype)
        arrays = [nothing if row in encoded.bad else loaded.get(row, nothing) for row in range(len(rows))]
        content = Ragged.from_arrays(arrays) if arrays else Ragged(nothing, np.zeros(1, np.int64))
        frames = fit_sequence(self.name, content, self.settings, encoded).apply(content)
        encoded.arrays[f"{self.name}_features"] = Ragged(frames.values.reshape(-1), frames.offsets * nothing.shape[1])
        return encoded
