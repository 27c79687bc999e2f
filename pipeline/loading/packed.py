"""Packed rows into a Hugging Face model, so that each example gives what it would give alone."""

import sys
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pipeline.errors import ConfigError
from pipeline.loading.naming import Tensors
from pipeline.masks import additive_mask, data_mask
from pipeline.storage.layout import IGNORED

# Causal models that read the examples' borders off `position_ids`, by the first release of transformers in which
# tests/loading/test_packed.py has shown that.
_SINCE_RELEASE = {
    (5, 0): """
    arcee aria_text bitnet cohere cohere2 cwm dbrx deepseek_v2 deepseek_v3 diffllama dots1 ernie4_5 ernie4_5_moe
    flex_olmo gemma gemma2 gemma3_text gemma3n_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox
    granite granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe jais2 llama longcat_flash
    minimax_m2 ministral mistral mixtral modernbert-decoder nanochat olmo olmo2 olmo3 olmoe phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe seed_oss smollm3 solar_open starcoder2 vaultgemma""",
    (5, 27): """
    afmoe apertus apertus1p5_text axk1 beam bert bert-generation biogpt codegen cohere2_moe ctrl electra ergo ernie
    exaone exaone4 exaone_moe falcon flint gemma3 gemma4 gemma4_text gemma4_unified gpt_neo gpt_neox_japanese
    gpt_oss gptj granite_swa granitemoe_swa hy_v3 hyperclovax internlm3 iquestcoder jetmoe kolibri1 laguna
    mellum mimo_v2_flash minicpm3 minicpm5_moe ministral3 nemotron opt param2moe persimmon phi roc_bert
    sarvam_mla sarvam_moe stablelm xglm youtu""",
}
KEEP_EXAMPLES_APART = {name: release for release, names in _SINCE_RELEASE.items() for name in names.split()}
# Their outputs depend on a row's padding, whatever the mask says.
READ_PADDING = ("cpmant", "prophetnet")
# Encoders that take a mask for each pair of tokens, each with the position of its first token after the pad id.
ENCODERS = {"bert": None, "electra": None, "roberta": 1, "xlm-roberta": 1}
_verdicts: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def varlen_arguments(batch: Tensors) -> dict[str, Any]:
    """For `flash_attn_varlen_func` and its kin, on the tokens where the batch's mask is True."""
    naming = batch.naming
    if not naming.layout.packed:
        raise ConfigError("varlen_arguments needs a dataset that was built with batching.pack.")
    # The row's width bounds a segment's length, and asking the device for the real maximum would stall it.
    bounds, width = (
        batch[naming.served("cu_seqlens")],
        batch[naming.served("position_ids")].shape[not naming.time_major],
    )
    return {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": width, "max_seqlen_k": width}


def can_stay_packed(model: Any, *, causal: bool) -> bool:
    """Only for transformers' own code, and not where a setting brings in layers or biases of another kind."""
    if model not in _verdicts:
        config, text = model.config, model.config.get_text_config()
        release = tuple(map(int, getattr(sys.modules.get("transformers"), "__version__", "0.0").split(".")[:2]))
        if causal:
            is_listed = release >= KEEP_EXAMPLES_APART.get(config.model_type, (99,))
        else:
            is_listed = (
                config.model_type in ENCODERS and release >= (5,) and "flash" not in str(config._attn_implementation)
            )
        _verdicts[model] = (
            is_listed
            and type(model.base_model).__module__.startswith("transformers.models.")
            and set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
            and not any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
            and not any(getattr(text, flag, None) in (True, "all") for flag in ("alibi", "use_bidirectional_attention"))
            and (causal or not getattr(config, "is_decoder", False))
        )
    return _verdicts[model]


def packed_inputs(batch: Tensors, inputs: dict[str, Any], mask: Tensor, model: Any, *, causal: bool) -> dict[str, Any]:
    """`inputs` holds the ids and any labels."""
    config, positions = model.config, batch[batch.naming.served("position_ids")]
    if not causal:
        segments, offset = batch[batch.naming.served("segment_ids")], ENCODERS[config.model_type]
        return inputs | {
            "attention_mask": additive_mask((segments[:, :, None] == segments[:, None, :])[:, None], model.dtype),
            "position_ids": positions if offset is None else positions + config.pad_token_id + offset,
            "token_type_ids": torch.zeros_like(positions),
        }
    inputs = inputs | {"position_ids": positions}
    if "flash" in str(config._attn_implementation):
        bounds, width = batch[batch.naming.served("cu_seqlens")], positions.shape[1]
        inputs = {key: tensor[mask][None] for key, tensor in inputs.items()}
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": width, "max_length_k": width}
    return inputs | {"use_cache": False}  # With a mask or a cache, the model would not look at the positions.


def unpacked(batch: Tensors, inputs: dict[str, Tensor], mask: Tensor, pad_id: int) -> tuple[dict[str, Tensor], Tensor]:
    """Each example in a row of its own, padded on the right, and the mask of those rows."""
    lengths = batch[batch.naming.served("cu_seqlens")].diff()
    own = data_mask(lengths, int(lengths.max()))
    if own.numel() > 4 * mask.numel():
        warnings.warn(
            "This model is not known to keep packed examples apart, so it gets them as padded rows, which takes "
            "several times the memory. Build its dataset without batching.pack.",
            stacklevel=2,
        )
    fillers = {key: IGNORED if key == "labels" else pad_id for key in inputs}
    return {key: t.new_full(own.shape, fillers[key]).masked_scatter_(own, t[mask]) for key, t in inputs.items()}, own
