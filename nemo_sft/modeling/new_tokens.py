"""A model's embeddings, and the tokens among them that it has yet to learn, which adapters must train too."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import nn

from nemo_sft.modeling.compat import peft_trains_rows_of_a_head

# An attribute of the model and not of its configuration: once trained and saved, the tokens are new no longer.
_MARK = "_nemo_sft_new_token_ids"


def embedding_count(model: Any) -> int | None:
    """By the layer's own count, which holds while its weight is sharded."""
    try:
        layer = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    # Adapters wrap the layer.
    inner = layer.modules() if isinstance(layer, nn.Module) else ()
    return next((each.num_embeddings for each in inner if isinstance(each, nn.Embedding)), None)


def mark_new_tokens(model: nn.Module, ids: Sequence[int]) -> None:
    setattr(model, _MARK, sorted({*new_token_ids(model), *ids}))


def new_token_ids(model: nn.Module) -> list[int]:
    return getattr(model, _MARK, [])


def training_new_tokens(peft_config: Any, model: Any) -> Any:
    """A copy of the configuration that trains and saves the new tokens' rows, unless it sees to embeddings itself."""
    if not (ids := new_token_ids(model)) or getattr(peft_config, "trainable_token_indices", ()) is not None:
        return peft_config
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head is None or head.weight is embeddings.weight
    names = [name for name, module in model.named_modules() if module is embeddings or module is head]
    targets = peft_config.target_modules
    chosen = [*(peft_config.modules_to_save or ()), *([targets] if isinstance(targets, str) else targets or ())]
    free = [name for name in names if not any(name.rpartition(".")[2] in each for each in chosen)]
    if not free or (tied and free != names):
        return peft_config
    peft_config = copy.deepcopy(peft_config)
    heads = [name for name in free if model.get_submodule(name) is head]
    if heads and not tied and not peft_trains_rows_of_a_head():
        peft_config.modules_to_save = [*(peft_config.modules_to_save or ()), *heads]
        free = [name for name in free if name not in heads]
    # Given a list, PEFT finds the input embeddings, and a head that is tied to them.
    peft_config.trainable_token_indices = list(ids) if tied else {name: list(ids) for name in free} or None
    return peft_config


def frozen_new_tokens(model: Any) -> str | None:
    """What to tell a user whose new tokens cannot be learned."""
    if not (ids := new_token_ids(model)):
        return None
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    # FSDP may have moved a layer's parameters elsewhere.
    weights = [list(layer.parameters()) for layer in layers]
    if not all(weights) or any(weight.requires_grad for each in weights for weight in each):
        return None
    return (
        "The embeddings are frozen, so the model cannot learn the chat template's tokens and may never write the one "
        f"that stops it. Add trainable_token_indices={ids} to the LoraConfig, or let the trainer add the adapters."
    )
