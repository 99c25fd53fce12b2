"""Tiny random multimodal checkpoints, each in a folder with a real tokenizer and a processor's settings."""

import json

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

from tests.serving import base

_SIZES = {"intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_SIZES, "hidden_size": 32, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 0}
_VISION = {**_SIZES, "hidden_size": 16, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")} | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 3, 3]},
}
# The text part's settings, and the others.
FAMILIES = {
    "gemma3": (_WINDOWS, {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": (
        _WINDOWS | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400},
        {
            "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
            "audio_config": {**_SIZES, "hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 16},
        },
    ),
    "mistral3": (
        {"model_type": "mistral"},
        {"tie_word_embeddings": False, "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8}},
    ),
    "qwen3_5": (_DELTA, {"vision_config": _QWEN_VISION | {"num_position_embeddings": 16}}),
    "qwen2_5_vl": (
        {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        {"tie_word_embeddings": False, "vision_config": _QWEN_VISION | {"fullatt_block_indexes": [0]}},
    ),
}
INSTALLED = [name for name in FAMILIES if name in CONFIG_MAPPING]
PROCESSOR_FILES = {
    "preprocessor_config.json": {"do_resize": False, "image_mean": [0.1, 0.2, 0.3]},
    "processor_config.json": {"image_seq_length": 4},
    "video_preprocessor_config.json": {"fps": 3},
}


def model(family):
    if family not in INSTALLED:
        pytest.skip(f"this transformers has no {family}")
    torch.manual_seed(0)
    text, others = FAMILIES[family]
    settings = json.loads(json.dumps({"text_config": _TEXT | {"vocab_size": len(base.tokenizer())} | text, **others}))
    network = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    for weight in network.parameters():
        if not weight.any():  # Zeros would hide weight decay.
            torch.nn.init.normal_(weight, std=0.02)
    return network


def stored(folder, family):
    model(family).save_pretrained(folder)
    tokenizer = base.tokenizer()
    tokenizer.chat_template = base.CHATML
    tokenizer.save_pretrained(folder)
    for name, settings in PROCESSOR_FILES.items():
        (folder / name).write_text(json.dumps(settings))
    return str(folder)
