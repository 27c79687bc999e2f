"""A shard in memory, and its two file formats."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.errors import DatasetError
from pipeline.ragged import offsets_of, to_arrow, to_numpy
from pipeline.storage.manifest import REBUILD

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Column:
    """One key of consecutive batches."""

    values: np.ndarray  # flat: each batch's tensor in C order, one after the other
    shapes: np.ndarray  # [batches, rank]

    @cached_property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.shapes.prod(1, np.int64))

    @cached_property
    def _plain(self) -> tuple[list[int], list[list[int]]]:
        return self.offsets.tolist(), self.shapes.tolist()

    def __getitem__(self, batch: int) -> np.ndarray:
        offsets, shapes = self._plain
        return self.values[offsets[batch] : offsets[batch + 1]].reshape(shapes[batch])


Shard = dict[str, Column]


def shard_name(split: str, number: int, shard_format: str) -> str:
    return f"{split}-{number:05}.{shard_format}"


def write_shard(shard: Shard, file: Any, shard_format: str) -> None:
    (_write_pt if shard_format == "pt" else _write_arrow)(shard, file)


def read_shard(path: Path, *, masks: bool = False) -> Shard:
    """The arrays are read-only views of the mapped file, which holds no descriptor open.

    Masks are left out unless asked for: making them from lengths is quicker than reading them.
    """
    try:
        return (_read_pt if path.suffix == ".pt" else _read_arrow)(path, masks)
    except Exception as error:  # A damaged file can fail anywhere in Arrow or torch.
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise DatasetError(f"{path} cannot be read ({cause}).\n{REBUILD}") from None


def mapped(path: Path, dtype: Any = np.uint8) -> np.ndarray:
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)


def _write_arrow(shard: Shard, file: Any) -> None:
    columns = {}
    for key, column in shard.items():
        columns[key] = pa.LargeListArray.from_arrays(to_arrow(column.offsets), to_arrow(column.values))
        shapes = to_arrow(column.shapes.astype(np.int32).ravel())
        columns[f"{key}.shape"] = pa.FixedSizeListArray.from_arrays(shapes, column.shapes.shape[1])
    batch = pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))
    with pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)


def _read_arrow(path: Path, masks: bool) -> Shard:
    with pa.memory_map(str(path)) as file:
        batch = pa.ipc.open_file(file.read_buffer(), options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0)
    batch.validate()
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return {
        key: Column(to_numpy(column.values), to_numpy(columns[f"{key}.shape"].values).reshape(len(batch), -1))
        for key, column in columns.items()
        if pa.types.is_large_list(column.type) and (masks or not pa.types.is_boolean(column.type.value_type))
    }


def _write_pt(shard: Shard, file: Any) -> None:
    import torch

    tensors: dict[str, Any] = {}
    for key, column in shard.items():
        arrays = {key: column.values, f"{key}.offsets": column.offsets, f"{key}.shape": column.shapes.astype(np.int32)}
        tensors |= {
            name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in arrays.items()
        }
    torch.save(tensors, file)  # An open file, as a path's name would go into the archive.


def _read_pt(path: Path, masks: bool) -> Shard:
    import torch

    arrays = {key: tensor.numpy() for key, tensor in torch.load(path, "cpu", mmap=True, weights_only=True).items()}
    return {
        key: Column(values, arrays[f"{key}.shape"])
        for key, values in arrays.items()
        if f"{key}.shape" in arrays and (masks or values.dtype != bool)
    }
