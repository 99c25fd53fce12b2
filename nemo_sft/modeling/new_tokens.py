"""A model's embeddings, and the tokens among them that it has yet to learn, which adapters must train too."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nemo_sft.modeling.compat import peft_trains_rows_of_a_head

# An attribute of the model and not of its configuration: once trained and saved, the tokens are new no longer.
_MARK = "_nemo_sft_new_token_ids"
# An attribute of an adapter's configuration: that configuration as the user gave it, before any rows were added.
_GIVEN = "_nemo_sft_given_adapter"

# PEFT's `trainable_token_indices`: ids for the input embeddings and a head that is tied to them, or ids by layer.
TokenRows = Sequence[int] | Mapping[str, Sequence[int]] | None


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
    setattr(_base_model(model), _MARK, sorted({*new_token_ids(model), *ids}))


def new_token_ids(model: nn.Module) -> list[int]:
    return getattr(model, _MARK, [])


def with_adapters(model: nn.Module, peft_config: Any, **settings: Any) -> nn.Module:
    """`get_peft_model`, with the new tokens' rows. An empty `trainable_token_indices` declines those and all others."""
    from peft import get_peft_model

    if declines := _declines_rows(peft_config):  # PEFT would wrap the layers all the same.
        peft_config = copy.deepcopy(peft_config)
        peft_config.trainable_token_indices = None
    adapted = get_peft_model(model, peft_config, **settings)
    if declines:
        config = adapted.peft_config["default"]
        setattr(config, _GIVEN, dataclasses.replace(config, trainable_token_indices=[]))
    train_new_tokens(adapted)
    return adapted


def token_layers(model: Any) -> dict[str, Any]:
    """The input embeddings and the head, by their names in the base model, with any adapters' wrappers."""
    base = _base_model(model)
    layers = [] if embedding_count(base) is None else [base.get_input_embeddings(), base.get_output_embeddings()]
    return {name: module for layer in layers for name, module in base.named_modules() if module is layer}


def has_frozen_rows(layer: nn.Module) -> bool:
    """Whether training leaves some token's row as it is. FSDP may have moved a layer's parameters elsewhere."""
    weights = list(layer.parameters())
    return _trains_rows(layer) or (bool(weights) and not any(weight.requires_grad for weight in weights))


def train_new_tokens(model: Any) -> None:
    """Make the model's adapter train and save the new tokens' rows too, in each layer that it would leave frozen."""
    ids, name = new_token_ids(model), _adapter_name(model)
    if ids and name is not None and any(weight.requires_grad for weight in model.parameters()):
        current = _by_layer(model.peft_config[name].trainable_token_indices, token_layers(model))
        _set_rows(model, name, {layer: [*own, *ids] for layer, own in current.items()})


def train_rows_as_saved(model: Any, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Add or remove rows, so that the weights and the optimiser's state of a checkpoint fit.

    `saved` has the checkpoint's settings for each adapter. Rows that the user asked for are never removed.
    """
    if (name := _adapter_name(model)) is not None:
        _set_rows(model, name, _by_layer(saved.get(name, {}).get("trainable_token_indices"), token_layers(model)))


def frozen_new_tokens(model: Any) -> str | None:
    """What to tell a user whose new tokens cannot be learned."""
    layers = list(token_layers(model).values()) if new_token_ids(model) else []
    declined = any(_declines_rows(_given(config)) for config in getattr(model, "peft_config", {}).values())
    if not layers or not has_frozen_rows(head := layers[-1]) or declined:
        return None
    trained = head.token_adapter.token_indices.values() if _trains_rows(head) else ()
    if not (ids := sorted(set(new_token_ids(model)).difference(*trained))):
        return None
    return (
        f"The model never learned the tokens {ids}, and their rows in its output layer are frozen, so it may never "
        "write them, or stop. Train that layer too. With LoRA, the trainers do so in a run that starts afresh, unless "
        "the adapter changes only one of two tied layers; a resumed run trains what its checkpoint did."
    )


def _base_model(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _adapter_name(model: Any) -> str | None:
    """Of the one adapter that is trained, if it is of a kind that can hold rows."""
    configs = getattr(model, "peft_config", {})
    names = list(configs)
    if len(names) > 1:
        trained = {part for name, value in model.named_parameters() if value.requires_grad for part in name.split(".")}
        names = [name for name in names if name in trained]
    return names[0] if len(names) == 1 and hasattr(configs[names[0]], "trainable_token_indices") else None


def _given(peft_config: Any) -> Any:
    return getattr(peft_config, _GIVEN, peft_config)


def _declines_rows(peft_config: Any) -> bool:
    rows = getattr(peft_config, "trainable_token_indices", None)
    return rows is not None and not rows


def _trains_rows(layer: nn.Module) -> bool:
    return "token_adapter" in layer._modules


def _unwrapped(layer: Any) -> Any:
    return getattr(layer, "original_module", layer)


def _by_layer(rows: TokenRows, layers: Mapping[str, Any]) -> dict[str, list[int]]:
    by_name = rows if isinstance(rows, Mapping) else dict.fromkeys(list(layers)[:1], rows or ())
    return {name: [id_ for key, ids in by_name.items() if name.endswith(key) for id_ in ids] for name in layers}


def _set_rows(model: Any, adapter: str, wanted: Mapping[str, Sequence[int]]) -> None:
    """Make the adapter train the rows that the user named and those `wanted`, and no others."""
    from peft.utils.other import set_additional_trainable_modules

    base, layers, current = _base_model(model), token_layers(model), model.peft_config[adapter]
    given = _given(current)
    if not layers or _declines_rows(given):
        return
    first, head = next(iter(layers)), next(reversed(layers))
    tied = _unwrapped(layers[first]).weight is _unwrapped(layers[head]).weight
    config = _with_rows(given, wanted, layers, adapter, tied=tied)
    before, after = (_by_layer(each.trainable_token_indices, layers) for each in (current, config))
    changed = [name for name in layers if before[first if tied else name] != after[first if tied else name]]
    whole_before, whole_after = (head in (each.modules_to_save or ()) for each in (current, config))
    if not changed and whole_before == whole_after:
        return
    setattr(config, _GIVEN, given)
    dtype = next((value.dtype for name, value in model.named_parameters() if adapter in name.split(".")), None)
    learned = {name: _delta(layers[name], adapter) for name in changed if before[name]}
    for name in {*changed, *([head] if whole_before > whole_after else [])}:
        base.set_submodule(name, _unwrapped(layers[name]))

    # PEFT wraps only the layers that this configuration names.
    step = copy.copy(config)
    step.modules_to_save, step.modules_to_tie = [head] if whole_after > whole_before else None, None
    fresh = {name: after[name] for name in changed if after[name]}
    step.trainable_token_indices = (after[first] if tied else fresh) if fresh else None
    set_additional_trainable_modules(base, step, {"tie_word_embeddings": tied}, adapter)
    model.peft_config[adapter] = config
    for name, ids in fresh.items():
        delta = _delta(base.get_submodule(name), adapter)
        delta.data = delta.data.to(dtype)  # As precise as the adapter's other weights.
        with torch.no_grad():
            for id_ in set(ids) & set(before[name]):
                delta[ids.index(id_)] = learned[name][before[name].index(id_)]


def _with_rows(
    given: Any, wanted: Mapping[str, Sequence[int]], layers: Mapping[str, Any], adapter: str, *, tied: bool
) -> Any:
    """A copy of the configuration with the `wanted` rows, for each layer that has no other kind of adapter."""
    free = [name for name, layer in layers.items() if _takes_rows(layer, adapter)]
    if tied:  # PEFT ties the head's rows to those of the input embeddings.
        free = free[:1] if len(free) == len(layers) else []
    own = _by_layer(given.trainable_token_indices, layers)
    more = {name: ids for name in free if (ids := sorted(set(wanted[name]) - set(own[name])))}
    config, head = copy.copy(given), list(layers)[-1]
    if more and not tied and not peft_trains_rows_of_a_head():
        more.pop(head, None)
        config.modules_to_save = list(dict.fromkeys([*(given.modules_to_save or ()), head]))
    if more:
        rows = {name: ids for name in layers if (ids := [*own[name], *more.get(name, ())])}
        config.trainable_token_indices = rows[free[0]] if tied else rows
    return config


def _takes_rows(layer: Any, adapter: str) -> bool:
    if _trains_rows(layer):
        return set(layer.token_adapter.token_indices) == {adapter}
    is_plain = isinstance(layer, nn.Embedding | nn.Linear) and layer.weight.is_floating_point()
    return is_plain and not layer.weight.requires_grad


def _delta(layer: Any, adapter: str) -> nn.Parameter:
    return layer.token_adapter.trainable_tokens_delta[adapter]
