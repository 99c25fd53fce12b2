"""Tiny processors of seven families, and tiny random models that match them. Nothing is downloaded.

The classes are transformers' own, on their Pillow backends. The templates write images as the published ones do.
"""

import sys
from contextlib import contextmanager
from functools import cache
from importlib import import_module

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

FAMILIES = ("idefics3", "llava", "internvl", "mistral3", "gemma3", "qwen2_5_vl", "qwen3_vl")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _content(image, text="part.text", string="m.content"):
    return (
        f"{{% if m.content is string %}}{{{{ {string} }}}}{{% else %}}{{% for part in m.content %}}"
        f"{{% if part.type == 'image' %}}{{{{ '{image}' }}}}{{% else %}}{{{{ {text} }}}}{{% endif %}}"
        "{% endfor %}{% endif %}"
    )


def _chatml(image):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        + _content(image)
        + "{% for call in m.tool_calls %}"
        "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


_QWEN = _chatml("<|vision_start|><|image_pad|><|vision_end|>")
TEMPLATES = {
    # No space comes before an image.
    "idefics3": "<s>{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    + _content("<image>")
    + "{{ '<end_of_utterance>\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
    # Typed parts only, with a message's images ahead of its text, and BOS left to the processor.
    "llava": "{% for m in messages %}{{ m.role | upper }}: {% for _ in m.content | selectattr('type', 'eq', 'image') %}"
    "{{ '<image>\n' }}{% endfor %}{% for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text + ' ' }}"
    "{% endfor %}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}",
    "internvl": _chatml("<IMG_CONTEXT>\n"),
    "mistral3": "{{ bos_token }}{% for m in messages %}{{ '[INST]' if m.role != 'assistant' }}"
    + _content("[IMG]")
    + "{{ eos_token if m.role == 'assistant' else '[/INST]' }}{% endfor %}",
    "gemma3": "{{ bos_token }}{% for m in messages %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' }}"
    + _content("<start_of_image>", "part.text | trim", "m.content | trim")
    + "{{ '<end_of_turn>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}",
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
}


def _tokenizer(eos, others, *, adds_bos=False, **named):
    """Bytes, with line breaks that merge as Gemma's do."""
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("Ġ", "a"), ("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "s"), ("Ġ", "is")]
    learned = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: id_ for id_, token in enumerate(learned)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<s>", eos, *others, *named.values()])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token=eos,
        extra_special_tokens=named,
        model_input_names=["input_ids", "attention_mask"],
    )


def on_pillow(name, **settings):
    return (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**settings)


class _WithoutVideo:
    """A video processor needs torchvision, and transformers 4 wants Qwen's own class of tokenizer."""

    def check_argument_for_proper_class(self, name, argument):
        return type(argument)


class InternVLProcessor(_WithoutVideo, transformers.InternVLProcessor):
    pass


class Qwen2_5_VLProcessor(_WithoutVideo, transformers.Qwen2_5_VLProcessor):
    pass


class Qwen3VLProcessor(_WithoutVideo, transformers.Qwen3VLProcessor):
    pass


@contextmanager
def _pixtral_on_pillow():
    """Its processor imports one function from the torchvision backend, which the Pillow backend has too."""
    name = "transformers.models.pixtral.image_processing_pixtral"
    try:
        import_module(name)
    except ImportError:
        sys.modules[name] = import_module("transformers.models.pixtral.image_processing_pil_pixtral")
        yield
        del sys.modules[name]
    else:
        yield


def new_processor(family, **image_settings):
    """A processor that a test may change. `image_settings` go to its image processor."""
    template, square = TEMPLATES[family], {"height": 16, "width": 16}
    match family:
        case "idefics3":
            tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
            tokenizer = _tokenizer(
                "<end_of_utterance>", ["<fake_token_around_image>", "<image>", "<global-img>", *tiles]
            )
            sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
            images = on_pillow("Idefics3ImageProcessor", **sizes | image_settings)
            return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
        case "llava":
            images = on_pillow(
                "CLIPImageProcessor", **{"size": {"shortest_edge": 16}, "crop_size": square} | image_settings
            )
            return transformers.LlavaProcessor(
                images,
                _tokenizer("</s>", ["<image>"], adds_bos=True),
                patch_size=8,
                vision_feature_select_strategy="default",
                num_additional_image_tokens=1,
                chat_template=template,
            )
        case "internvl":
            named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
            tokenizer = _tokenizer("<|im_end|>", ["<|im_start|>"], video_token="<video>", **named)
            images = on_pillow("GotOcr2ImageProcessor", **{"size": square, "max_patches": 4} | image_settings)
            return InternVLProcessor(images, tokenizer, None, image_seq_length=4, chat_template=template)
        case "mistral3":
            with _pixtral_on_pillow():
                kind = import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor
            tokenizer = _tokenizer("</s>", ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"], adds_bos=True)
            images = on_pillow(
                "PixtralImageProcessor", **{"size": {"longest_edge": 32}, "patch_size": 4} | image_settings
            )
            return kind(images, tokenizer, patch_size=4, spatial_merge_size=2, chat_template=template)
        case "gemma3":
            named = {
                "boi_token": "<start_of_image>",
                "eoi_token": "<end_of_image>",
                "image_token": "<image_soft_token>",
            }
            tokenizer = _tokenizer("<end_of_turn>", ["<start_of_turn>"], adds_bos=True, **named)
            images = on_pillow("Gemma3ImageProcessor", **{"size": square} | image_settings)
            return transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)
    marks = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    images = on_pillow(
        "Qwen2VLImageProcessor", **{"min_pixels": 64, "max_pixels": 1024, "patch_size": 4} | image_settings
    )
    kind = {"qwen2_5_vl": Qwen2_5_VLProcessor, "qwen3_vl": Qwen3VLProcessor}[family]
    return kind(images, _tokenizer("<|im_end|>", marks), None, chat_template=template)


@cache
def tiny_processor(family):
    """One instance for all tests: use `new_processor` for one to change."""
    return new_processor(family)


@cache
def smolvlm_processor(longest_edge=512):
    """The real one, with one tile unless `longest_edge` is larger. Its own setting is 2048."""
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor = type(processor.image_processor).from_pretrained(
        SMOLVLM, size={"longest_edge": longest_edge}, do_image_splitting=longest_edge > 512
    )
    return processor


def _config(family):
    tokenizer = tiny_processor(family).tokenizer
    id_of = tokenizer.convert_tokens_to_ids
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    size |= {"initializer_range": 0.2}
    tokens = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    text = size | tokens | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16}
    vision = size | {"image_size": 16, "patch_size": 4}
    match family:
        case "idefics3":
            text["model_type"], own = "llama", {"scale_factor": 2, "image_token_id": id_of("<image>")}
            own["pad_token_id"] = tokenizer.pad_token_id
        case "llava":
            text["model_type"], own = "llama", {"image_token_index": id_of("<image>"), "vision_feature_layer": -1}
            vision |= {"model_type": "clip_vision_model", "patch_size": 8}
        case "internvl":
            text["model_type"], own = "qwen2", {"image_token_id": id_of("<IMG_CONTEXT>"), "image_seq_length": 4}
            vision |= {"image_size": [16, 16], "patch_size": [4, 4]}
        case "mistral3":
            text["model_type"], own = "mistral", {"image_token_index": id_of("[IMG]"), "spatial_merge_size": 2}
            vision |= {"model_type": "pixtral", "image_size": 32, "head_dim": 16}
        case "gemma3":
            text |= {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
            marks = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
            own = {f"{name}_token_index": id_of(token) for name, token in marks.items()} | {"mm_tokens_per_image": 4}
        case _:
            text["rope_scaling"] = {"rope_type": "default", "mrope_section": [4, 2, 2]}
            vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
            vision |= {"patch_size": 4, "initializer_range": 0.2}
            if family == "qwen3_vl":
                vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
            else:
                vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
            marks = {
                "image": "image_pad",
                "video": "video_pad",
                "vision_start": "vision_start",
                "vision_end": "vision_end",
            }
            own = {f"{name}_token_id": id_of(f"<|{token}|>") for name, token in marks.items()}
    return AutoConfig.for_model(family, text_config=text, vision_config=vision, **own)


def tiny_model(family, attention="sdpa", seed=0):
    """The same weights for the same arguments, without touching the global random state."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(_config(family), attn_implementation=attention)
        for name, weight in model.named_parameters():
            if "projection" in name and weight.ndim > 1 and not weight.any():  # Gemma 3's would hide the image.
                torch.nn.init.normal_(weight, std=0.2)
    return model


def picture(seed, size=(40, 30)):
    """An image of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def ask(*parts):
    """A request of strings and images, as transformers' typed parts."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in parts
    ]
    return {"role": "user", "content": content}


def say(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def processors_own(processor, chats, *, side="right", **settings):
    """The processor's own padded batch of these conversations, whose images are PIL images."""
    texts = [processor.apply_chat_template(chat, **settings) for chat in chats]
    images = [[part["image"] for each in chat for part in each["content"] if part["type"] == "image"] for chat in chats]
    return processor(
        text=texts,
        images=images if any(images) else None,
        add_special_tokens=not texts[0].startswith(processor.tokenizer.bos_token),
        padding=True,
        padding_side=side,
        return_tensors="pt",
    )
