"""The padder, for sequences that are in memory already."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.batching.planner import rounded_up
from pipeline.errors import ConfigError
from pipeline.ragged import Ragged
from pipeline.storage.padding import Scattered, mask_of, pad


class Padded(NamedTuple):
    values: Tensor  # [B, T, ...]
    mask: Tensor  # [B, T], True on data
    lengths: Tensor  # [B]


def pad_batch(
    sequences: Sequence[Any],
    pad_value: float = 0,
    *,
    pad_to: int | None = None,
    pad_to_multiple: int = 1,
    pad_side: Literal["right", "left"] = "right",
) -> Padded:
    """Pad lists, arrays or CPU tensors of shape [T, ...]. Integers come back as int64, and floats as they are."""
    if pad_side not in ("right", "left") or pad_to_multiple < 1:
        raise ConfigError(
            f"pad_side must be 'right' or 'left' and pad_to_multiple positive, not {pad_side!r}, {pad_to_multiple}."
        )
    try:
        rows = [np.asarray(sequence) for sequence in sequences]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"pad_batch takes what NumPy can hold; convert the sequences first. {error}") from None
    filled = [row for row in rows if row.ndim == 0 or len(row)]
    if any(row.ndim == 0 or row.shape[1:] != filled[0].shape[1:] or row.dtype.kind not in "biuf" for row in filled):
        raise ConfigError("Each sequence must hold numbers, and have the shape [T] or [T, ...] with the same rest.")
    values = np.concatenate(filled) if filled else np.zeros(0, np.int64)
    if values.dtype.kind in "iu":
        if not abs(pad_value) < 2**63:
            raise ConfigError(f"Integers cannot be padded with {pad_value}. Make the sequences floats.")
        values = values.astype(np.int64, copy=False)
    elif values.dtype == np.float64 and all(isinstance(sequence, list | tuple) for sequence in sequences):
        values = values.astype(np.float32)  # as torch takes Python's floats
    lengths = np.array(list(map(len, rows)), np.int64)
    longest = int(lengths.max(initial=0))
    if pad_to is not None and longest > pad_to:
        raise ConfigError(f"Sequence {lengths.argmax()} has length {longest}, over pad_to {pad_to}. Truncate it first.")
    width, item = int(rounded_up(np.array(pad_to or longest), pad_to_multiple)), math.prod(values.shape[1:])
    flat_rows = Scattered.of(Ragged.from_lengths(values.ravel(), lengths * item))
    flat = pad(flat_rows, np.full(len(rows), width * item), pad_value, values.dtype, left=pad_side == "left")
    arrays = (
        flat.reshape(len(rows), width, *values.shape[1:]),
        mask_of(lengths, width, left=pad_side == "left"),
        lengths,
    )
    return Padded(*map(torch.from_numpy, arrays))
