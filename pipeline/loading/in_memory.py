"""The padder, for sequences that are in memory already."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.errors import ConfigError
from pipeline.masks import data_mask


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
    """Pad lists, arrays or tensors of shape [T, ...]. Integers come back as int64, and the other types as they are.

    Tensors stay on their device and keep their gradients, so this can be used inside `forward`.
    """
    if pad_side not in ("right", "left") or pad_to_multiple < 1:
        raise ConfigError(
            f"pad_side must be 'right' or 'left' and pad_to_multiple positive, not {pad_side!r}, {pad_to_multiple}."
        )
    try:
        sizes, values = list(map(len, sequences)), _joined([each for each in sequences if len(each)] or sequences)
    except (TypeError, ValueError, RuntimeError) as error:
        problem = "Each sequence must hold numbers, and have the shape [T] or [T, ...] with the same rest."
        raise ConfigError(f"{problem} {error}") from None
    if not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool):
        if not abs(pad_value) < 2**63:
            raise ConfigError(f"Integers cannot be padded with {pad_value}. Make the sequences floats.")
        values = values.long()
    longest = max(sizes, default=0)
    if pad_to is not None and longest > pad_to:
        raise ConfigError(
            f"Sequence {sizes.index(longest)} has length {longest}, over pad_to {pad_to}. Truncate it first."
        )
    width, lengths = (
        -(-(pad_to or longest) // pad_to_multiple) * pad_to_multiple,
        values.new_tensor(sizes, dtype=torch.int64),
    )
    mask = data_mask(lengths, width, left=pad_side == "left")
    return Padded(
        values.new_full((*mask.shape, *values.shape[1:]), pad_value).index_put_((mask,), values), mask, lengths
    )


def _joined(sequences: Sequence[Any]) -> Tensor:
    if tensors := [each for each in sequences if isinstance(each, Tensor)]:
        return torch.cat([torch.as_tensor(each, device=tensors[0].device) for each in sequences])
    are_lists = all(isinstance(each, list | tuple) for each in sequences)
    if are_lists and not any(sequences):
        return torch.zeros(0, dtype=torch.int64)
    values = torch.from_numpy(np.concatenate(sequences))
    return values.float() if are_lists and values.is_floating_point() else values  # as torch takes Python's floats
