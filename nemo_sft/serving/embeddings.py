"""Which tokens a model has never seen, as its embeddings show, and first values for their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# A row this close to another or to zero, as a share of the usual row's length, was never trained.
_ALIKE = 0.05
# Rows are first compared in this many random directions, which keeps distances to well within a factor of two.
_DIRECTIONS = 32
_ROWS_TOGETHER = 1024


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
        fresh = [id_ for id_ in spellings if id_ >= trained]
        fresh += untrained_rows(weight[:trained], [id_ for id_ in spellings if id_ < trained])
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


@torch.no_grad()
def untrained_rows(weight: Tensor, ids: Sequence[int]) -> list[int]:
    """Those of `ids` that were never trained.

    Tokens that are reserved but never seen all get the same updates, and so end up alike. Rows that are added
    afterwards start as zero or as the mean.
    """
    blocks, width = weight.split(_ROWS_TOGETHER), weight.shape[1]
    limit = _ALIKE * float(torch.cat([block.float().norm(dim=1) for block in blocks]).median())
    mean = torch.stack([block.float().sum(dim=0) for block in blocks]).sum(dim=0) / len(weight)
    starts = torch.stack([mean, torch.zeros_like(mean)])
    directions = torch.randn(width, _DIRECTIONS, generator=torch.Generator().manual_seed(0), device="cpu")
    directions = directions.to(weight.device) / _DIRECTIONS**0.5
    sketch = torch.cat([(block.float() - mean) @ directions for block in (*blocks, starts)])
    chosen = torch.tensor(list(ids), dtype=torch.long, device=weight.device)
    chosen = chosen[_nearest(sketch[chosen], chosen, sketch.split(_ROWS_TOGETHER)) < 2 * limit]
    return chosen[_nearest(weight[chosen].float(), chosen, [*blocks, starts]) < limit].tolist()


def _nearest(rows: Tensor, places: Tensor, blocks: Sequence[Tensor]) -> Tensor:
    """Each row's distance to the nearest in `blocks`, other than itself. `places` says where the rows stand in them."""
    least, start = rows.new_full((len(rows),), torch.inf), 0
    for block in map(Tensor.float, blocks if len(rows) else ()):
        squares = block.square().sum(dim=1)
        for some, own, best in zip(
            *(each.split(_ROWS_TOGETHER) for each in (rows, places - start, least)), strict=True
        ):
            partial = torch.addmm(squares, some, block.T, alpha=-2)
            inside = (own >= 0) & (own < len(block))
            partial[inside, own[inside]] = torch.inf
            torch.minimum(best, partial.amin(dim=1), out=best)
        start += len(block)
    return (least + rows.square().sum(dim=1)).clamp(min=0).sqrt()
