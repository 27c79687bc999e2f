"""Preference pairs as TRL's `DPOTrainer` takes them."""

import torch
from torch import Tensor

from pipeline.errors import ConfigError, listed
from pipeline.loading.batch import Batch
from pipeline.loading.in_memory import pad_batch
from pipeline.storage.layout import IGNORED

SIDES = "chosen", "rejected"


def preference_inputs(batch: Batch) -> dict[str, Tensor]:
    """The chosen rows and then the rejected ones, padded on the right. Filler rows are left out."""
    naming, layout = batch.naming, batch.naming.layout
    if not set(SIDES) <= {targets.field for targets in layout.all_targets} or naming.time_major:
        found = listed(targets.field for targets in layout.all_targets)
        raise ConfigError(
            f"A preference trainer needs chat fields named chosen and rejected. Those with labels: {found}."
        )
    is_real, pad_id = batch[naming.served("row")] >= 0, next(s.pad for s in layout.sequences if s.field == SIDES[0])

    def rows(key: str) -> list[Tensor]:
        masks = [batch[naming.served(f"{side}_mask")][is_real] for side in SIDES]
        values = [batch[naming.served(f"{side}_{key}")][is_real][mask] for side, mask in zip(SIDES, masks, strict=True)]
        return list(torch.cat(values).split(torch.cat([mask.sum(1) for mask in masks]).tolist()))

    ids, mask, _ = pad_batch(rows("ids"), pad_id)
    labels = pad_batch(rows("labels"), IGNORED).values
    return {"input_ids": ids, "attention_mask": mask.long(), "completion_mask": (labels != IGNORED).long()}
