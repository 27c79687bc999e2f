"""Masks and positions, made on the device that their input is on. Bool masks are True on data, or on "may attend"."""

from collections.abc import Iterable

import torch
from torch import Tensor


def data_mask(lengths: Tensor, width: int, *, left: bool = False) -> Tensor:
    """[...] -> [..., width]. `left` is for rows that are padded on the left."""
    positions = torch.arange(width, device=lengths.device)
    return (positions.flip(0) if left else positions) < lengths[..., None]


def padding_mask(lengths: Tensor, width: int, *, left: bool = False) -> Tensor:
    """True on padding, as `key_padding_mask` of `nn.MultiheadAttention` wants it."""
    return ~data_mask(lengths, width, left=left)


def float_mask(lengths: Tensor, width: int, dtype: torch.dtype = torch.float32, *, left: bool = False) -> Tensor:
    return data_mask(lengths, width, left=left).to(dtype)


def additive_mask(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """0 where `mask` is True, else the lowest finite value: unlike -inf, it cannot make a softmax NaN."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def causal_mask(width: int, device: torch.device | str | None = None) -> Tensor:
    """[T, T]: query, key."""
    return torch.ones(width, width, dtype=torch.bool, device=device).tril_()


def context_mask(mask: Tensor, left: int | None = None, right: int | None = None) -> Tensor:
    """[B, T] -> [B, T, T]: the data within `left` steps back and `right` ahead. None is no limit; `right=0` is causal.

    Every position may attend to itself, so that no row is empty.
    """
    positions = torch.arange(mask.shape[-1], device=mask.device)
    ahead = positions - positions[:, None]
    allowed = mask[..., None, :] | (ahead == 0)
    if left is not None:
        allowed &= ahead >= -left
    if right is not None:
        allowed &= ahead <= right
    return allowed


def block_causal_mask(segment_ids: Tensor) -> Tensor:
    """[B, T] -> [B, T, T]: earlier tokens of the same segment. Padding attends to padding."""
    return (segment_ids[:, :, None] == segment_ids[:, None, :]) & causal_mask(segment_ids.shape[1], segment_ids.device)


def lengths_after(lengths: Tensor, layers: Iterable[torch.nn.Module] | torch.nn.Module, axis: int = 0) -> Tensor:
    """Lengths after the convolutions and poolings among `layers`. `axis` is which of their spatial axes is time."""
    stack = [layers] if isinstance(layers, torch.nn.Module) else layers
    for layer in (inner for outer in stack for inner in outer.modules()):
        if not hasattr(layer, "kernel_size") or getattr(layer, "padding", 0) == "same":
            continue
        kernel, stride, padding, dilation, extra = (
            _along(getattr(layer, name, default), axis)
            for name, default in (
                ("kernel_size", 1),
                ("stride", 1),
                ("padding", 0),
                ("dilation", 1),
                ("output_padding", 0),
            )
        )
        reach = dilation * (kernel - 1) + 1 - 2 * padding
        if getattr(layer, "transposed", False):
            steps = (lengths - 1) * stride + reach + extra
        elif getattr(layer, "ceil_mode", False):
            steps = torch.minimum((lengths - reach + stride - 1) // stride + 1, (lengths + padding - 1) // stride + 1)
        else:
            steps = (lengths - reach) // stride + 1
        lengths = steps.clamp(min=0) * (lengths > 0)
    return lengths


def _along(setting: object, axis: int) -> int:
    if isinstance(setting, tuple | list):
        return int(setting[axis if len(setting) > 1 else 0])
    return setting if isinstance(setting, int) else 0  # padding="valid"


def sinusoidal_positions(mask: Tensor, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """[B, T] -> [B, T, size]: sines and cosines in turn, counted from each row's first token; 0 on padding."""
    channels = torch.arange(size, device=mask.device)
    angles = (mask.cumsum(-1) - 1)[..., None] * 10000.0 ** (-(channels - channels % 2) / size)
    return (torch.where(channels % 2 == 0, angles.sin(), angles.cos()) * mask[..., None]).to(dtype)
