"""Tiny random models of many architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

VOCABULARY = 96
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SMALL, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}

ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "gpt2": _SMALL,
    "gpt_neox": {**_SMALL, "intermediate_size": 48},
    "opt": {**_SMALL, "ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": _SMALL,
    "mistral": {**_GROUPED, "sliding_window": 4},
    "gemma2": {**_GROUPED, **_MIXED_WINDOWS},
    "gemma3_text": {**_GROUPED, **_MIXED_WINDOWS},
    "mixtral": {**_GROUPED, "num_local_experts": 8, "router_jitter_noise": 0.1},
    "qwen2_moe": {**_GROUPED, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {**_GROUPED, **_EXPERTS, "num_experts": 8},
    "gpt_oss": {**_GROUPED, **_MIXED_WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {**_GROUPED, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 4},
    "deepseek_v3": {
        **_SMALL,
        "intermediate_size": 48,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "doge": {**_GROUPED, "keep_window_size": 64},
    "roberta": {**_SMALL, "intermediate_size": 48, "is_decoder": True},
    "bloom": _SMALL,
    "mpt": _SMALL,
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "mamba2": {**_SMALL, "num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "bamba": {**_GROUPED, "attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "qwen3_next": {**_GROUPED, **_EXPERTS, **_DELTA, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "rwkv": {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2},
    "recurrent_gemma": {**_GROUPED, "lru_width": 32, "block_types": ["recurrent", "attention"]},
}

# Older releases of transformers let these see across a pack's boundaries.
RECENT_MASKS = hasattr(masking_utils, "remap_positions_for_packed_sequence")
LEAKING_HERE = [] if RECENT_MASKS else ["opt", "falcon", "gpt_oss", "llama4_text", "qwen2_moe"]


def build(name, attention=None, std=None, **overrides):
    """`std` redraws every matrix at that scale."""
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(name, **{**ARCHITECTURES[name], **ids, **overrides})
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if std is not None:
        for weight in model.parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=std)
    return model


def checkpoint_activations(model, reentrant):
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
