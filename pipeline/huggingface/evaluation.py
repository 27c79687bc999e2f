"""Evaluation over batches of any size: a loss that weighs every label alike, and outputs in source order."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers.trainer_pt_utils import nested_numpify

from pipeline.loading.batch import Batch
from pipeline.loading.dataset import ShardDataset
from pipeline.storage.layout import IGNORED


def label_count(inputs: dict[str, Any], batch: Batch, config: Any) -> Tensor:
    """What a model's mean loss is the mean of: labelled tokens or examples. It is 0 for a filler."""
    labels = inputs.get("labels")
    ctc = (
        "input_values" in inputs
        and labels is not None
        and labels.ndim == 2
        and getattr(config, "ctc_loss_reduction", None)
    )
    if labels is None or batch.is_filler or ctc:  # A CTC loss is a mean over examples, or a batch's sum.
        return batch.example_weights.new_tensor(min(len(batch), 1) if ctc == "sum" else len(batch), dtype=torch.int64)
    return (has_value(labels) if labels.is_floating_point() else labels != IGNORED).sum()


def has_value(labels: Tensor) -> Tensor:
    """For each row of numbers, whether it is not missing."""
    return ~labels.reshape(len(labels), -1).isnan().any(1)


def with_values_only(inputs: dict[str, Any]) -> dict[str, Any]:
    """Without the rows whose numbers are missing. If that is all of them they stay, with zeros, and must not count."""
    labels = inputs.get("labels")
    if labels is None or not labels.is_floating_point() or (is_given := has_value(labels)).all():
        return inputs
    return without_filler_rows(inputs, is_given) if is_given.any() else inputs | {"labels": labels.nan_to_num()}


def without_filler_rows(inputs: dict[str, Any], is_real: Tensor) -> dict[str, Any]:
    if is_real.all() or "completion_mask" in inputs:  # Pairs come without them.
        return inputs
    return {key: value[is_real] if isinstance(value, Tensor) else value for key, value in inputs.items()}


class Evaluation:
    """Stands in for an evaluation's DataLoader, and records what the trainer makes of each batch."""

    def __init__(
        self, dataset: ShardDataset, inputs_of: Callable[..., dict[str, Any]], config: Any, *, is_counted: bool
    ) -> None:
        """`is_counted` is false on a rank that sees the same batches as another, under tensor parallelism."""
        self.shards, self._inputs_of, self._is_counted = dataset, inputs_of, is_counted
        self._config, self.wants_outputs = config, False
        self._losses: list[tuple[float, int]] = []
        self._outputs: list[tuple[np.ndarray, Any]] = []

    def __len__(self) -> int:
        return self.shards.batches_a_rank

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for index in range(len(self)):
            batch = self.shards.batch_at(0, index, blank_filler=False)
            inputs, rows = self._inputs_of(batch, keep_packed=not self.wants_outputs), batch[batch.naming.served("row")]
            if not batch.naming.layout.packed:
                inputs = without_filler_rows(inputs, rows >= 0)
            self._is_filler, self._rows, self.count = (
                batch.is_filler,
                rows[rows >= 0],
                label_count(inputs, batch, self._config),
            )
            yield inputs

    def record(self, loss: Tensor | None, outputs: Any) -> None:
        """For the batch that was served last. Each tensor of `outputs` has a row for each of its examples."""
        if self._is_filler or not self._is_counted:
            return
        if loss is not None and (count := int(self.count)):
            self._losses.append((float(loss) * count, count))
        if self.wants_outputs:
            self._outputs.append(
                (self._rows.cpu().numpy(), [each if each is None else nested_numpify(each) for each in outputs])
            )

    def results(self) -> tuple[float | None, list[Any]]:
        """Of all ranks: the mean loss, and each of the outputs."""
        losses, outputs = gather_object(self._losses), gather_object(self._outputs)
        loss = sum(total for total, _ in losses) / sum(count for _, count in losses) if losses else None
        if not outputs:
            return loss, [None] * 3
        rows, blocks = zip(*outputs, strict=True)
        places = np.argsort(np.argsort(np.concatenate(rows), kind="stable"))
        return loss, _joined(blocks, np.split(places, np.cumsum(list(map(len, rows)))[:-1]))


def _joined(blocks: Any, places: list[np.ndarray]) -> Any:
    """Each block's rows go to its places, and are padded with -100 as `Trainer` pads them."""
    first = blocks[0]
    if isinstance(first, list | tuple):
        return type(first)(_joined(each, places) for each in zip(*blocks, strict=True))
    if not isinstance(first, np.ndarray) or not first.ndim:
        return None
    shape = sum(map(len, places)), *np.max([block.shape for block in blocks], 0)[1:]
    joined = np.full(shape, IGNORED, np.result_type(first.dtype, np.int8))
    for block, own in zip(blocks, places, strict=True):
        region: Any = own, *map(slice, block.shape[1:])
        joined[region] = block
    return joined
