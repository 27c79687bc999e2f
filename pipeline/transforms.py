"""Changes to a batch as it is served: `ShardLoader(..., transform=mask_tokens)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pipeline.errors import ConfigError, listed
from pipeline.loading.batch import Batch
from pipeline.storage.layout import IGNORED


def mask_tokens(
    batch: Batch | None = None,
    generator: torch.Generator | None = None,
    *,
    probability: float = 0.15,
    field: str | None = None,
    mask_id: int | None = None,
) -> Batch | Callable[..., Any]:
    """BERT's masking. Some tokens become `labels`; of those, 80% give way to the mask token and 10% to a random one.

    Special tokens and padding are never chosen. With settings alone, it returns the transform that has them.
    """
    if not 0 < probability <= 1:
        raise ConfigError(f"probability must be over 0 and at most 1, not {probability}.")
    if batch is None:
        return partial(mask_tokens, probability=probability, field=field, mask_id=mask_id)
    naming = batch.naming
    field = field or (next(iter(naming.vocabularies)) if len(naming.vocabularies) == 1 else None)
    if field is None or field not in naming.vocabularies:
        raise ConfigError(f"Say which field to mask, as in mask_tokens(field=...): {listed(naming.vocabularies)}.")
    vocabulary, ids = naming.vocabularies[field], batch[naming.served(f"{field}_ids")]
    if (mask_id := vocabulary.mask_id if mask_id is None else mask_id) is None:
        raise ConfigError(
            f"The tokenizer of {field} has no mask token.\nAdd <mask> to its special_tokens, or give mask_id."
        )
    roles = vocabulary.pad_id, vocabulary.unk_id, vocabulary.bos_id, vocabulary.eos_id, vocabulary.blank_id
    special = torch.tensor([*vocabulary.special_ids, *(each for each in roles if each is not None)], device=ids.device)
    draws = torch.rand(ids.shape, generator=generator, device=ids.device) / probability
    random_ids = torch.randint(vocabulary.size, ids.shape, generator=generator, device=ids.device)
    is_chosen = (draws < 1) & batch[naming.served(f"{field}_mask")] & ~torch.isin(ids, special)
    replaced = torch.where(draws < 0.8, mask_id, torch.where(draws < 0.9, random_ids, ids))
    batch[naming.served("labels")] = ids.masked_fill(~is_chosen | batch.is_filler, IGNORED)
    batch[naming.served(f"{field}_ids")] = torch.where(is_chosen, replaced, ids)
    batch.naming = naming._replace(masked=field)
    return batch
