"""Encoding an image once where a tree has it in several places, as it has an image that follows the question.

The model is given only the first of them, and plain tokens in the others' slots. On their way into the language model,
the embeddings of the first's slots are then copied to those. Only a model that passed the trial so is run so.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import Batch
from nemo_sft.batching.layouts.images import ImageKeys
from nemo_sft.modeling.models import core_model
from nemo_sft.modeling.terms import on_host, send
from nemo_sft.modeling.towers import language_model

# Arguments of a language model that do not depend on which slots were filled.
_OF_THE_LAYOUT = ("attention_mask", "position_ids", "cache_position")
_allowed: WeakSet[nn.Module] = WeakSet()


def allow_copies(model: nn.Module, allowed: bool) -> None:
    (_allowed.add if allowed else _allowed.discard)(core_model(model))


@torch.compiler.disable
def encoded_once(model: nn.Module, inputs: Batch, keys: ImageKeys, hooks: ExitStack) -> Batch:
    """What to change in the inputs, with a hook that makes up for it; or nothing."""
    firsts = [start == source for start, _, source in keys.places]
    if all(firsts) or core_model(model) not in _allowed or (language := language_model(model)) is None:
        return {}
    ids = inputs["input_ids"]
    slots = [on_host(ids).flatten()[start:end] for start, end, _ in keys.places]
    # Among an image's slots are marks for its ends and its tiles. The commonest id is that of its features.
    commonest = torch.cat(slots).mode().values
    features = torch.stack([(own == commonest).sum() for own in slots])
    changed = {}
    for key in keys.tensors:
        if not isinstance(tensor := inputs[key], Tensor):
            return {}
        # A tensor has a row for each image, or for each tile or patch.
        shares = torch.ones_like(features) if len(tensor) == len(slots) else features
        if (shares * len(tensor) % shares.sum()).any():
            return {}
        kept = torch.tensor(firsts, device="cpu").repeat_interleave(shares * len(tensor) // shares.sum())
        changed[key] = tensor.index_select(0, send(kept.nonzero().flatten(), tensor.device))
    cells = torch.arange(ids.numel(), device="cpu")
    sources = cells.clone()
    for start, end, source in keys.places:
        sources[start:end] += source - start
    hooks.enter_context(language.register_forward_pre_hook(partial(_copied, sources), with_kwargs=True))
    return changed | {"input_ids": ids.masked_fill(send((sources != cells).view_as(ids), ids.device), 0)}


@torch.compiler.disable
def _copied(sources: Tensor, language: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict]:
    embeddings = keywords["inputs_embeds"]
    sources = send(sources, embeddings.device)
    copied = {"inputs_embeds": embeddings.flatten(0, 1).index_select(0, sources).view_as(embeddings)}
    # Some models add more features to the filled slots in later layers.
    if (filled := keywords.get("visual_pos_masks")) is not None:
        now_filled = filled.flatten()[sources]
        rows = (filled.flatten().cumsum(0) - 1)[sources][now_filled]
        copied["visual_pos_masks"] = now_filled.view_as(filled)
        copied["deepstack_visual_embeds"] = [each[rows.to(each.device)] for each in keywords["deepstack_visual_embeds"]]
    held = {name for name, value in keywords.items() if isinstance(value, Tensor | list | tuple | dict)}
    if unknown := held - {*copied, *_OF_THE_LAYOUT} - {name for name in held if name.endswith("token_type_ids")}:
        raise NotImplementedError(f"An image's features cannot be copied for a model that takes {min(unknown)}.")
    return arguments, keywords | copied
