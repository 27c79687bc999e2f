"""Feed packed rows to a model so that no example attends to another."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from pipeline.errors import ConfigError
from pipeline.masks import additive_mask, block_causal_mask

if TYPE_CHECKING:
    from pipeline.loading.batch import Batch


def _tensor(batch: "Batch", key: str) -> Tensor:
    return batch[batch.naming.rename.get(key, key)]


def varlen_arguments(batch: "Batch") -> dict[str, Any]:
    """For `flash_attn_varlen_func` and its kin, on the tokens where the batch's mask is True."""
    if not batch.naming.packed:
        raise ConfigError("varlen_arguments needs a dataset that was built with batching.pack.")
    # The row's width bounds a segment's length, and asking the device for the real maximum would stall it.
    bounds, width = (
        _tensor(batch, "cu_seqlens"),
        _tensor(batch, "position_ids").shape[0 if batch.naming.time_major else 1],
    )
    return {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": width, "max_seqlen_k": width}


def causal_lm_inputs(batch: "Batch", model: Any) -> dict[str, Any]:
    """Keyword arguments for a Hugging Face causal language model, from a packed or a padded batch."""
    from pipeline.loading.arguments import innermost

    field, model = batch.naming.target, innermost(model)[1]
    if field is None or batch.naming.time_major or model is None:
        raise ConfigError(
            "causal_lm_inputs needs a model, and a batch-major batch of chat, packed or labels: causal text."
        )
    mask = _tensor(batch, f"{field}_mask")
    inputs = {"input_ids": _tensor(batch, f"{field}_ids"), "labels": _tensor(batch, "labels")}
    if not batch.naming.packed:
        return inputs | {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
    inputs["position_ids"] = positions = _tensor(batch, "position_ids")
    if "flash" in str(model.config._attn_implementation):
        varlen = varlen_arguments(batch)
        bounds, width = varlen["cu_seqlens_q"], varlen["max_seqlen_q"]
        lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": width, "max_length_k": width}
        return {key: tensor[mask][None] for key, tensor in inputs.items()} | lengths | {"use_cache": False}
    window = getattr(model.config, "sliding_window", None)
    if window and window < positions.shape[1]:
        # A given mask would replace the model's own window. It reads the borders off the positions instead.
        return inputs | {"use_cache": False}
    allowed = block_causal_mask(_tensor(batch, "segment_ids"))[:, None]
    return inputs | {"attention_mask": additive_mask(allowed, model.dtype), "use_cache": False}
