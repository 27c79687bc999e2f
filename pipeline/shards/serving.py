"""What is derived from a stored batch instead of being stored: masks, labels and the bookkeeping of packed rows."""

import numpy as np

from pipeline.layout import FILLER_ROW, IGNORED, ArraySpec, Layout, Targets
from pipeline.ragged import offsets_of, positions_within
from pipeline.shards.padding import mask_of
from pipeline.shards.shard import Arrays


class Server:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._masked = [(spec.key, spec.mask, spec.lengths, len(spec.axes), spec.left) for spec in layout.sequences]
        self._hidden = [spec.key for spec in layout.arrays if spec.served is None]
        self._target = next((s for s in layout.sequences if layout.targets and s.field == layout.targets.field), None)
        # Any key that is not named here is served as int64.
        self.dtypes = {spec.key: spec.served for spec in layout.arrays if spec.served}
        self.dtypes |= {str(spec.mask): "bool" for spec in layout.sequences}
        self.dtypes |= {"cu_seqlens": "int32"} if layout.packed else {}
        self.dtypes |= {"decoder_mask": "bool"} if layout.targets and layout.targets.kind == "teacher_forcing" else {}

    def complete(self, batch: Arrays) -> Arrays:
        """Add the derived keys, in place. Integers stay narrow."""
        for key, mask, lengths, axis, left in self._masked:
            batch[str(mask)] = mask_of(batch[str(lengths)], batch[key].shape[axis], left=left)
        if self._layout.targets and self._target:
            ids, is_data = batch[self._target.key], batch[str(self._target.mask)]
            if self._layout.packed:
                batch |= _segments(batch["segment_lengths"], is_data)
            if self._layout.targets.kind == "causal":
                batch["labels"] = _causal_labels(ids, is_data, batch, self._layout)
            else:
                batch |= _teacher_forcing(ids, is_data, self._target, self._layout.targets)
        for key in self._hidden:
            del batch[key]
        return batch

    def as_filler(self, batch: Arrays) -> Arrays:
        """The same inputs, so that a model takes its usual step, with nothing to learn from or to count."""
        blank = {spec.key: IGNORED for spec in self._layout.arrays if spec.meaning == "class"} | {"row": FILLER_ROW}
        blank |= {"labels": IGNORED} if self._layout.targets else {}
        return batch | {key: np.full(batch[key].shape, value, np.int8) for key, value in blank.items()}


def _labels(ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.where(counts, ids, np.int32(IGNORED))


def _causal_labels(ids: np.ndarray, is_data: np.ndarray, batch: Arrays, layout: Layout) -> np.ndarray:
    """Unshifted, as Hugging Face models take them. Nothing predicts a sequence's first token."""
    if layout.packed:
        counts = batch["position_ids"] > 0
    else:
        counts = np.zeros_like(is_data)
        np.logical_and(is_data[:, 1:], is_data[:, :-1], out=counts[:, 1:])
    if layout.targets and layout.targets.supervised:
        counts &= batch[layout.targets.supervised].view(bool)
    return _labels(ids, counts)


def _teacher_forcing(ids: np.ndarray, is_data: np.ndarray, spec: ArraySpec, targets: Targets) -> Arrays:
    previous, follows_data = ids[:, :-1].astype(np.int32), is_data[:, :-1]
    if targets.start_id is None:
        ids, is_data = ids[:, 1:], is_data[:, 1:] & follows_data
    else:
        shifted = np.full(ids.shape, targets.start_id, np.int32)
        np.copyto(shifted[:, 1:], previous, where=follows_data)
        previous, is_data = shifted, is_data.copy()
    inputs = np.where(is_data, previous, np.int32(spec.pad))
    return {"decoder_input_ids": inputs, "decoder_mask": is_data, "labels": _labels(ids, is_data)}


def _segments(segment_lengths: np.ndarray, is_data: np.ndarray) -> Arrays:
    rows, columns = np.nonzero(segment_lengths)
    lengths = segment_lengths[rows, columns].astype(np.int64)
    positions, segments = np.zeros((2, *is_data.shape), np.int32)
    positions[is_data] = positions_within(lengths)
    segments[is_data] = np.repeat((columns + 1).astype(np.int32), lengths)
    return {"position_ids": positions, "segment_ids": segments, "cu_seqlens": offsets_of(lengths).astype(np.int32)}
