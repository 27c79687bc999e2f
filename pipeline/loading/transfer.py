"""From narrow, read-only NumPy arrays to tensors of the caller's own, on the device."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import ConfigError
from pipeline.storage.shard import Arrays

_ALIGNMENT = 16


class Transfer:
    """In two halves, `send` and `receive`, so that a copy can be under way while the model works."""

    lookahead = 0

    def __init__(self, device: torch.device, dtypes: Mapping[str, str], transposed: Collection[str]) -> None:
        self.device, self._dtypes, self._transposed = device, dtypes, transposed

    def send(self, arrays: Arrays) -> Any:
        tensors = {}
        for key, array in arrays.items():
            if key in self._transposed:
                array = array.swapaxes(0, 1)
            # An array with no base was made for this batch. Any other is a view of something shared.
            own = array.astype(self._dtypes[key], order="C", copy=array.base is not None)
            tensors[key] = torch.from_numpy(own)
        return (
            tensors if self.device.type == "cpu" else {key: tensor.to(self.device) for key, tensor in tensors.items()}
        )

    def receive(self, sent: Any) -> dict[str, Tensor]:
        return dict(sent)


@dataclass(frozen=True)
class _Parcel:
    buffer: Tensor  # bytes, on the device
    contents: list[tuple[str, int, int, str, tuple[int, ...]]]  # key, first byte, end, type, shape
    arrived: Any  # a CUDA event


class StagedTransfer(Transfer):
    """One pinned buffer and one copy a batch, on a side stream. Integers cross the bus narrow.

    Each batch has a buffer of its own. torch's allocators reuse one only after the copy and the reads have finished.
    """

    lookahead = 2

    def __init__(self, device: torch.device, dtypes: Mapping[str, str], transposed: Collection[str]) -> None:
        super().__init__(device, dtypes, transposed)
        self._stream: Any = None

    def send(self, arrays: Arrays) -> _Parcel:
        contents, size = [], 0
        for key, array in arrays.items():
            contents.append((key, size, size + array.nbytes, array.dtype.name, array.shape))
            size += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        on_gpu = self.device.type == "cuda"
        # Pinning, and leaving the side stream, would otherwise make a context on the process's current GPU.
        with torch.cuda.device(self.device) if on_gpu else nullcontext():
            staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=on_gpu)
            memory = staged.numpy()
            for key, start, stop, dtype, shape in contents:
                memory[start:stop].view(dtype).reshape(shape)[...] = arrays[key]
            if not on_gpu:
                return _Parcel(staged, contents, None)
            if self._stream is None:
                self._stream = torch.cuda.Stream(self.device)
            with torch.cuda.stream(self._stream):
                return _Parcel(staged.to(self._stream.device, non_blocking=True), contents, self._stream.record_event())

    def receive(self, sent: _Parcel) -> dict[str, Tensor]:
        if sent.arrived is not None:
            stream = torch.cuda.current_stream(sent.buffer.device)
            stream.wait_event(sent.arrived)
            sent.buffer.record_stream(stream)
        tensors = {}
        for key, start, stop, dtype, shape in sent.contents:
            narrow = sent.buffer[start:stop].view(getattr(torch, dtype)).view(shape)
            narrow = narrow.transpose(0, 1) if key in self._transposed else narrow
            served = getattr(torch, self._dtypes[key])
            tensors[key] = torch.empty(narrow.shape, dtype=served, device=narrow.device).copy_(narrow)
        return tensors


def usable_device(device: torch.device | str | int) -> torch.device:
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{device!r} is not a device here: {error}") from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"device is {device!r}, but torch finds no CUDA.\nCheck the driver, or use device='cpu'.")
    return chosen


def transfer_to(device: torch.device, dtypes: Mapping[str, str], transposed: Collection[str]) -> Transfer:
    return (StagedTransfer if device.type == "cuda" else Transfer)(device, dtypes, transposed)
