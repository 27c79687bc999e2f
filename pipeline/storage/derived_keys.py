"""What is derived from a stored batch instead of being stored: masks, labels and the bookkeeping of packed rows."""

from functools import lru_cache

import numpy as np

from pipeline.ragged import offsets_of
from pipeline.storage.layout import IGNORED, ArraySpec, Layout, Targets
from pipeline.storage.padding import mask_of
from pipeline.storage.shard import Arrays


class DerivedKeys:
    """Completes stored batches of one layout."""

    def __init__(self, layout: Layout, integers: str = "int32") -> None:
        """`integers` is the type of the derived ones: narrow if they are to cross a bus, and otherwise as served."""
        self._integers = integers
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
        """Add the derived keys, in place."""
        for key, mask, lengths, axis, left in self._masked:
            batch[str(mask)] = mask_of(batch[str(lengths)], batch[key].shape[axis], left=left)
        for targets, spec in self._targets:
            ids, is_data = batch[spec.key], batch[str(spec.mask)]
            if self._packed:
                batch |= _packed_keys(ids, is_data, batch["segment_lengths"], spec.left, self._integers)
            elif targets.kind == "causal":
                batch[f"{targets.prefix}labels"] = _causal_labels(ids, is_data, self._integers)
            else:
                derived = _teacher_forcing(ids, is_data, spec, targets, self._integers)
                batch |= {targets.prefix + key: array for key, array in derived.items()}
            if targets.supervised:
                np.putmask(batch[f"{targets.prefix}labels"], batch[targets.supervised] == 0, IGNORED)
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


def _labels(ids: np.ndarray, counts: np.ndarray, dtype: str) -> np.ndarray:
    labels = ids.astype(dtype)
    np.putmask(labels, ~counts, IGNORED)
    return labels


def _causal_labels(ids: np.ndarray, is_data: np.ndarray, dtype: str) -> np.ndarray:
    """Unshifted, as Hugging Face models take them. Nothing predicts a sequence's first token."""
    counts = np.zeros_like(is_data)
    np.logical_and(is_data[:, 1:], is_data[:, :-1], out=counts[:, 1:])
    return _labels(ids, counts, dtype)


def _teacher_forcing(ids: np.ndarray, is_data: np.ndarray, spec: ArraySpec, targets: Targets, dtype: str) -> Arrays:
    previous, follows_data = ids[:, :-1].astype(np.int32), is_data[:, :-1]
    if targets.start_id is None:
        ids, is_data = ids[:, 1:], is_data[:, 1:] & follows_data
    else:
        shifted = np.full(ids.shape, targets.start_id, np.int32)
        np.copyto(shifted[:, 1:], previous, where=follows_data)
        previous, is_data = shifted, is_data.copy()
    inputs = np.where(is_data, previous, np.int32(spec.pad))
    return {"decoder_input_ids": inputs, "decoder_mask": is_data, "labels": _labels(ids, is_data, dtype)}


def _packed_keys(ids: np.ndarray, is_data: np.ndarray, segment_lengths: np.ndarray, left: bool, dtype: str) -> Arrays:
    """A row's padding counts as one more span here, so that each key is a single pass over the batch."""
    height, count = segment_lengths.shape
    sizes, numbers = np.empty((height, count + 1), np.int64), np.zeros((height, count + 1), dtype)
    own, gap = (slice(1, None), 0) if left else (slice(count), count)
    sizes[:, own], numbers[:, own] = segment_lengths, np.arange(1, count + 1)
    sizes[:, gap] = ids.shape[1] - sizes[:, own].sum(1)
    sizes = sizes.ravel()
    starts, padding = sizes.cumsum() - sizes, (~is_data).ravel().nonzero()[0]
    labels, positions, segments = ids.astype(dtype), np.empty(ids.shape, dtype), numbers.repeat(sizes)
    np.subtract(_counting(ids.size, dtype), starts.astype(dtype).repeat(sizes), out=positions.ravel())
    positions.put(padding, 0)
    labels.put(np.concatenate([starts[sizes > 0], padding]), IGNORED)
    segments.resize(ids.shape, refcheck=False)  # Unlike a view, it is not copied again.
    borders = offsets_of(segment_lengths[segment_lengths > 0])
    return {"position_ids": positions, "segment_ids": segments, "cu_seqlens": borders, "labels": labels}


@lru_cache(16)
def _counting(count: int, dtype: str) -> np.ndarray:
    return np.arange(count, dtype=dtype)
