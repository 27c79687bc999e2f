"""Stored audio features as Whisper and the wav2vec2 family take them."""

from typing import Any

import torch
from torch import Tensor

from pipeline.errors import ConfigError
from pipeline.masks import data_mask
from pipeline.storage.layout import SILENT_FRAMES, ArraySpec


def speech_inputs(spec: ArraySpec, features: Tensor, lengths: Tensor, model: Any) -> dict[str, Tensor] | None:
    """None for a model of another family, and for arrays that the user has made."""
    config, is_whisper = model.config, model.config.model_type == "whisper"
    if not spec.made_as or not (is_whisper or model.main_input_name == "input_values"):
        return None
    if not (
        spec.made_as == "whisper" and spec.tail == (config.num_mel_bins,)
        if is_whisper
        else spec.made_as.startswith("wav2vec2")
    ):
        raise ConfigError(
            f"{spec.field} holds {spec.made_as} features, with D = {spec.tail[0]}, "
            f"and they are not those of {type(model).__name__}.\n"
            "Build it with features: pretrained, and that model's name."
        )
    if not is_whisper:  # Models that were trained without a mask do worse with one.
        masks = {"attention_mask": data_mask(lengths, features.shape[1]).long()} if "mask" in spec.made_as else {}
        return {"input_values": features[..., 0].to(model.dtype)} | masks
    width = 2 * config.max_source_positions  # The last stored frame is silence, and goes on to the end.
    frames = torch.arange(width, device=lengths.device).minimum((lengths[:, None] - 1).clamp(min=0))
    padded = features.gather(1, frames[..., None].expand(-1, -1, features.shape[2])).transpose(1, 2)
    mask = data_mask(torch.where(lengths < width, lengths - SILENT_FRAMES, width).clamp(min=0), width)
    return {"input_features": padded.to(model.dtype), "attention_mask": mask.long()}
