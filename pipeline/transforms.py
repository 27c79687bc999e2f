"""Changes to a batch as it is served: `ShardLoader(..., transform=mask_tokens)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pipeline.errors import ConfigError, listed
from pipeline.loading.batch import Batch
from pipeline.masks import data_mask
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


def spec_augment(
    batch: Batch | None = None,
    generator: torch.Generator | None = None,
    *,
    field: str | None = None,
    frequency_masks: int = 2,
    frequency_width: int = 27,
    time_masks: int = 10,
    time_share: float = 0.05,
) -> Batch | Callable[..., Any]:
    """SpecAugment's masks. Bands of up to `frequency_width` bins, and stretches of up to `time_share` of a row's own
    length, are set to the row's mean. Padding stays as it is. With settings alone, it returns the transform."""
    sizes = {"frequency_masks": frequency_masks, "frequency_width": frequency_width, "time_masks": time_masks}
    if min(sizes.values()) < 0 or not 0 <= time_share <= 1:
        raise ConfigError("spec_augment takes no negative numbers, and a time_share from 0 to 1.")
    if batch is None:
        return partial(spec_augment, field=field, time_share=time_share, **sizes)  # type: ignore[arg-type]
    naming = batch.naming
    specs = [spec for spec in naming.layout.sequences if spec.tail > (1,) and field in (None, spec.field)]
    if len(specs) != 1:
        raise ConfigError(
            f"Say which features to mask, as in spec_augment(field=...): {listed(s.field for s in specs)}."
        )
    key, lengths = naming.served(specs[0].key), batch[naming.served(str(specs[0].lengths))]
    features, is_data = (
        batch[name].transpose(0, int(naming.time_major)) for name in (key, naming.served(str(specs[0].mask)))
    )
    if specs[0].made_as == "whisper":  # Its last frame stands for all the padding.
        lengths = (lengths - 1).clamp(min=0)
        is_data = data_mask(lengths, is_data.shape[1])

    def stretches(count: int, widest: torch.Tensor, extent: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        draws = torch.rand((2, len(lengths), count), generator=generator, device=features.device)
        widths = (draws[0] * (widest[:, None] + 1)).long()
        starts = (draws[1] * (extent[:, None] - widths + 1)).long()
        return ((places[:, None] >= starts[..., None]) & (places[:, None] < (starts + widths)[..., None])).any(1)

    bins = torch.full_like(lengths, features.shape[2])
    bands = stretches(
        frequency_masks,
        bins.clamp(max=frequency_width),
        bins,
        torch.arange(features.shape[2], device=bins.device)[None],
    )
    times = stretches(time_masks, (lengths * time_share).long(), lengths, is_data.cumsum(1) - 1)
    means = (features.float() * is_data[..., None]).sum((1, 2)) / (lengths * bins).clamp(min=1)
    is_masked = (bands[:, None] | times[..., None]) & is_data[..., None]
    batch[key] = torch.where(is_masked, means[:, None, None].to(features.dtype), features).transpose(
        0, int(naming.time_major)
    )
    return batch
