"""What is derived from a stored batch instead of being stored: masks, labels and the bookkeeping of packed rows."""

import numpy as np

from pipeline.ragged import offsets_of, positions_within
from pipeline.storage.layout import IGNORED, ArraySpec, Layout, Targets
from pipeline.storage.padding import mask_of
from pipeline.storage.shard import Arrays


class DerivedKeys:
    """Completes stored batches of one layout."""

    def __init__(self, layout: Layout) -> None:
        self._packed, sequences = layout.packed, {spec.field: spec for spec in layout.sequences}
        self._masked = [(spec.key, spec.mask, spec.lengths, len(spec.axes), spec.left) for spec in layout.sequences]
        self._scaled = [(s, np.array(s.scale, "f4"), np.array(s.shift or 0, "f4")) for s in layout.sequences if s.scale]
        self._hidden = [spec.key for spec in layout.arrays if spec.served is None]
        self._targets = [(targets, sequences[targets.field]) for targets in layout.all_targets]
        # Only a field with a missing row is stored in a signed type.
        self._with_gaps = [s.key for s in layout.arrays if s.meaning == "multi_hot" and s.dtype.startswith("int")]
        self._class_lists = [(spec.key, spec.classes) for spec in layout.arrays if spec.meaning == "class_list"]
        self._fillers = {output.key: output.filler for output in layout.outputs if output.filler is not None}

    def complete(self, batch: Arrays) -> Arrays:
        """Add the derived keys, in place. Integers stay narrow."""
        for key, mask, lengths, axis, left in self._masked:
            batch[str(mask)] = mask_of(batch[str(lengths)], batch[key].shape[axis], left=left)
        for targets, spec in self._targets:
            ids, is_data = batch[spec.key], batch[str(spec.mask)]
            if self._packed:
                batch |= _segments(batch["segment_lengths"], is_data)
            if targets.kind == "causal":
                batch[f"{targets.prefix}labels"] = _causal_labels(ids, is_data, batch, targets, self._packed)
            else:
                derived = _teacher_forcing(ids, is_data, spec, targets)
                batch |= {targets.prefix + key: array for key, array in derived.items()}
        for spec, scale, shift in self._scaled:
            values = batch[spec.key] * scale
            if spec.shift or spec.pad:
                values += shift
                values[~batch[str(spec.mask)]] = spec.pad
            batch[spec.key] = values.astype(str(spec.served), copy=False)
        for key in self._with_gaps:
            batch[key] = np.where(batch[key] == IGNORED, np.float32("nan"), batch[key])
        for key, classes in self._class_lists:
            numbers, hot = batch[key], np.zeros((len(batch[key]), classes), np.float32)
            hot[np.nonzero(numbers >= 0)[0], numbers[numbers >= 0]] = 1
            hot[numbers[:, 0] == IGNORED] = np.nan
            batch[key] = hot
        for key in self._hidden:
            del batch[key]
        return batch

    def as_filler(self, batch: Arrays) -> Arrays:
        """The same inputs, so that a model takes its usual step, with nothing to learn from or to count."""
        return batch | {key: np.full(batch[key].shape, value, np.int32) for key, value in self._fillers.items()}


def _labels(ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.where(counts, ids, np.int32(IGNORED))


def _causal_labels(ids: np.ndarray, is_data: np.ndarray, batch: Arrays, targets: Targets, packed: bool) -> np.ndarray:
    """Unshifted, as Hugging Face models take them. Nothing predicts a sequence's first token."""
    if packed:
        counts = batch["position_ids"] > 0
    else:
        counts = np.zeros_like(is_data)
        np.logical_and(is_data[:, 1:], is_data[:, :-1], out=counts[:, 1:])
    if targets.supervised:
        counts &= batch[targets.supervised].view(bool)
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
