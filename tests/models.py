"""Tiny random models. Their weights are large enough for a leak or a wrong label to show."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
_ROTARY = {**_COMMON, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
KINDS = {
    "llama": ("llama", _ROTARY),
    "qwen3": ("qwen3", _ROTARY),
    "gpt2": ("gpt2", {**_COMMON, **_NO_DROPOUT}),
    "sliding": ("mistral", {**_ROTARY, "sliding_window": 4}),
    "moe": ("mixtral", {**_ROTARY, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "bloom": ("bloom", _COMMON),
}


def tiny_model(kind="llama", vocab_size=128, attention="sdpa", seed=0, **overrides):
    """The same weights for the same arguments, without touching the global random state."""
    model_type, settings = KINDS[kind]
    tokens = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **{**settings, **tokens, **overrides})
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager" if kind == "bloom" else attention)
