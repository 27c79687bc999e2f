"""`loader.in_source_order`: from outputs in the order of the batches back to the records of the files."""

from typing import Any

import numpy as np
import torch

from pipeline.errors import ConfigError, DatasetError
from pipeline.loading.stored_split import StoredSplit


def in_source_order(stored: StoredSplit, rows: Any, outputs: Any) -> list[Any]:
    split, plan, by_example = stored.split, stored.plan, _by_example(rows, outputs)
    served = np.unique(plan.packs.values[:, 0] if split.layout.packed else plan.members.values).tolist()
    if split.layout.packed and len(served) < len(plan.packs.values):
        raise ConfigError(f"Packing has cut examples of {stored.name} into pieces.\nBuild it without batching.pack.")
    if by_example.keys() != set(served):
        raise ConfigError(
            f"{stored.name} has {len(served):,} examples, but `rows` names {len(by_example.keys() & served):,} of them"
            f" and {len(by_example.keys() - served):,} others.\nGive those of one whole epoch, gathered from all ranks."
        )
    numbers = record_numbers(stored).tolist()
    has_windows = any(field.get("overflow") == "window" for field in stored.manifest.config["fields"].values())
    has_windows |= len(served) > split.rows_kept
    entries: list[Any] = [None] * split.rows_read
    for example in served:
        record, output = numbers[example], by_example[example]
        entries[record] = [*(entries[record] or ()), output] if has_windows else output
    return entries


def record_numbers(stored: StoredSplit) -> np.ndarray:
    """For each example, the place of its record among all that were read."""
    rows = np.cumsum(stored.plan.details.opens_row, dtype=np.int64) - 1
    gaps = np.sort([each.after for each in stored.rejects() if each.after is not None])
    if rows[-1] + 1 + len(gaps) != stored.split.rows_read:
        raise DatasetError(f"prepad 0.2 did not store where rows of {stored.name} were left out.\nBuild it again.")
    return rows + np.searchsorted(gaps, rows, "right")


def _by_example(rows: Any, outputs: Any) -> dict[int, Any]:
    """Both are flat, or both are lists by batch. Fillers go, and of a row that was gathered twice the first counts."""
    if isinstance(rows, list | tuple) and len(rows) and torch.as_tensor(rows[0]).ndim:
        if len(rows) != len(outputs):
            raise ConfigError(f"`rows` holds {len(rows):,} batches, so `outputs` must too, not {len(outputs):,}.")
        found: dict[int, Any] = {}
        for batch in zip(rows, outputs, strict=True):
            for example, output in _by_example(torch.as_tensor(batch[0]), batch[1]).items():
                found.setdefault(example, output)
        return found
    numbers = torch.as_tensor(rows).flatten().tolist()
    numbers = numbers if len(numbers) == len(outputs) else [number for number in numbers if number >= 0]
    if len(numbers) != len(outputs):
        raise ConfigError(f"There are {len(outputs):,} outputs for {len(numbers):,} rows. Give one for each.")
    return {number: output for number, output in reversed(list(zip(numbers, outputs, strict=True))) if number >= 0}
