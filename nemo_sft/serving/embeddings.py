"""First values for the embeddings of tokens that a model has never seen."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# A row this close to another or to zero, as a share of the usual row's length, was never trained.
_ALIKE = 0.05


@torch.no_grad()
def make_room_for(model: Any, tokenizer: Any, spellings: Mapping[int, Sequence[int]], known: int) -> None:
    """Grow the embeddings to hold the tokenizer, and start each untrained token as the mean of those that spell it.

    That tells new tokens apart, gives none a higher logit than an old one has, and is the same on every rank.
    The tokenizer had `known` tokens before.
    """
    rows = len(model.get_input_embeddings().weight)
    if len(tokenizer) > rows:  # Rows to spare are kept: they pad the matrix to a size that kernels like.
        with torch.random.fork_rng():
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained = min(known, rows)
    head = model.get_output_embeddings()
    weights = {id(layer.weight): layer.weight for layer in (model.get_input_embeddings(), head) if layer is not None}
    for weight in weights.values():
        fresh = [id_ for id_ in spellings if id_ >= trained or _is_untrained(weight[:trained], id_)]
        bias = (
            head.bias if getattr(head, "weight", None) is weight and getattr(head, "bias", None) is not None else None
        )
        for values in (weight,) if bias is None else (weight, bias):
            usual = values[:trained].mean(dim=0)
            # These include tokens that the tokenizer had already, with no embedding.
            values[rows:] = usual
            for id_ in fresh:
                pieces = [each for each in spellings[id_] if each < trained]
                values[id_] = values[pieces].mean(dim=0) if pieces else usual


def _is_untrained(weight: Tensor, id_: int) -> bool:
    """Tokens that are reserved but never seen all get the same updates, and so end up alike."""
    row, lengths = weight[id_].float(), weight.norm(dim=1).float()
    distances = torch.cat([(block.float() - row).norm(dim=1) for block in weight.split(4096)])
    distances[id_] = lengths[id_]
    return bool(distances.min() < _ALIKE * lengths.median())
