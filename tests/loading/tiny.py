"""Any architecture of transformers, shrunk so that it runs in milliseconds."""

import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

VOCABULARY = 128
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input n_words",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: """hidden_size dim d_model n_embd emb_dim embedding_size embedding_dim embed_dim word_embed_proj_dim lru_width
        attention_hidden_size input_embedding_size output_embedding_size cross_attention_hidden_size""",
    32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim
        hidden_dim intermediate_size_mlp decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner n_inner ffn_hidden_size
        block_ff_dim expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size dim_ff""",
    16: """head_dim global_head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim
        kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim index_head_dim swa_head_dim swa_v_head_dim
        hidden_size_per_layer_input mamba_d_state ssm_state_size state_size mamba_d_head mamba_head_dim""",
    8: "rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    # Windows and chunks are shorter than an example, so that they matter.
    6: "sliding_window attention_chunk_size floor_scale window_size attention_window_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads
        n_head n_heads num_heads
        decoder_attention_heads encoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num index_n_heads""",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts attn_layer_period",
    1: "depth n_group topk_group n_groups first_k_dense_replace attn_layer_offset pad_token_id",
    0: "num_kv_shared_layers",
    # Large weights, so that a leak between examples shows.
    0.2: "initializer_range init_std",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_SETTINGS |= {"bos_token_id": 2, "eos_token_id": 3, "is_decoder": True}
_MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
# What these need besides.
_OWN = {
    "bailing_hybrid": _MIXED,
    "bamba": {"attn_layer_indices": [1, 3]},
    "distilbert": {"initializer_range": 0.1},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MIXED,
    "kimi_linear": _MIXED | {"linear_head_dim": 16, "linear_num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attention_hidden_size": 128},
    "qwen4_exp_text": {f"indexer_{key}": 4 for key in ("n_heads", "budget")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 4},
        "ffn_config": {"ffn_hidden_size": 64},
    },
}


def _settings(kind):
    names = inspect.signature(kind.__init__).parameters
    settings = {name: value for name, value in _SETTINGS.items() if name in names}
    for name in kind.sub_configs:
        if (inner := getattr(kind(), name, None)) is not None:
            settings[name] = _settings(type(inner)) | {"model_type": inner.model_type}
    return settings | _OWN.get(kind.model_type, {})


def tiny(model_type, head=AutoModelForCausalLM, attention=None, **settings):
    kind = CONFIG_MAPPING[model_type]
    config = kind(**_settings(kind) | settings)
    with torch.device("meta"):
        if (size := head.from_config(config).num_parameters()) > 40e6:
            raise MemoryError(f"{model_type} still has {size:,} parameters")
    torch.manual_seed(0)
    return head.from_config(config, attn_implementation=attention, dtype=torch.float32).eval()
