"""A mixture of experts' balancing loss, as the model computes it for the same examples in padded rows.

Packs and trees have no attention mask, so the model would count their padding, and count a shared token once. Its own
function is therefore called again, with the number of examples that each cell stands for as the mask.
"""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from nemo_sft.batching.layouts import BatchView, is_tree
from nemo_sft.batching.layouts.images import IMAGE_KEYS, ImageKeys
from nemo_sft.core.arrays import round_up
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.models import text_config
from nemo_sft.modeling.pieces import Piece
from nemo_sft.modeling.terms import LossTerms, example_starts, move_batch, on_host, send, terms_of

_functions: WeakKeyDictionary[nn.Module, Callable[..., Tensor]] = WeakKeyDictionary()


class Routed(NamedTuple):
    """A batch as the experts must meet it."""

    batch: BatchView
    terms: LossTerms
    # For a tree that has grown: how many examples have each cell, and where each of the given batch's cells now is.
    counts: Tensor | None = None
    places: Tensor | None = None


def routed(model: nn.Module, batch: BatchView, terms: LossTerms) -> Routed:
    """A tree has no cell for an example's last target, which predicts nothing. For a balancing loss it gets one."""
    balances = batch.get("output_router_logits", getattr(text_config(model), "output_router_logits", False))
    return _with_last_targets(batch, terms) if balances and is_tree(batch) and len(terms) else Routed(batch, terms)


@torch.compiler.disable
def _with_last_targets(batch: BatchView, terms: LossTerms) -> Routed:
    ids, depths, own = on_host(batch["tree_ids"]), on_host(batch["tree_depths"]), terms_of(batch)
    rows, width = ids.shape
    # Terms are in the order of their cells, so each example's last one stays.
    ends = dict(zip(own.examples.tolist(), zip(own.cells.tolist(), own.targets.tolist(), strict=True), strict=True))
    last_targets: list[dict[int, list[int]]] = [defaultdict(list) for _ in range(rows)]
    for cell, target in ends.values():
        last_targets[cell // width][cell % width].append(target)
    grown = [_grown(*row) for row in zip(ids.tolist(), depths.tolist(), last_targets, strict=True)]

    # Any multiple that the rows were padded to is kept.
    wider = max(width, round_up(max(len(cells) for cells, _ in grown), math.gcd(width, 128)))
    table, places = np.zeros((3, rows, wider), np.int64), np.zeros((rows, width), np.int64)
    for row, (cells, moved) in enumerate(grown):
        table[:, row, : len(cells)] = np.array(cells, np.int64).reshape(-1, 3).T
        # Padding counts no further than the batch did.
        table[1, row, len(cells) :] = np.arange(wider - len(cells)) % (int(depths.max()) + 1)
        places[row, : len(moved)] = np.array(moved, np.int64) + row * wider
    (new_ids, new_depths, counts), new_places = torch.from_numpy(table), torch.from_numpy(places)
    tree: dict[str, Any] = {"tree_ids": new_ids, "tree_depths": new_depths}
    if IMAGE_KEYS in batch:
        tree |= _moved_images(batch, new_places.flatten(), new_ids)
    tree = move_batch(tree, batch["tree_ids"].device)
    return Routed({**batch, **tree}, replace(terms, cells=new_places.flatten()[terms.cells]), counts, new_places)


def _moved_images(batch: BatchView, places: Tensor, like: Tensor) -> dict[str, Any]:
    """The keys that say where a tree's images are, once its cells have moved to `places`."""
    keys: ImageKeys = batch[IMAGE_KEYS]
    moved = tuple(
        (int(places[start]), int(places[end - 1]) + 1, int(places[first])) for start, end, first in keys.places
    )
    # Padding has no place and no mark, so it adds nothing.
    marks = {key: torch.zeros_like(like).put_(places, on_host(batch[key]), accumulate=True) for key in keys.per_cell}
    return marks | {IMAGE_KEYS: ImageKeys(keys.tensors, keys.per_cell, keys.processor, moved)}


def _grown(ids: list[int], depths: list[int], last_targets: dict[int, list[int]]) -> tuple[list[list[int]], list[int]]:
    """A row's cells as [token, depth, examples], with a leaf for each last target; and each old cell's place."""
    cells: list[list[int]] = []
    places: list[int] = []
    # The old cells from the root to the latest.
    path: list[int] = []

    def close(depth: int) -> None:
        """Add the leaves of the cells that can get no more descendants, and count their examples."""
        while len(path) > depth:
            cell = path.pop()
            targets = last_targets.get(cell, [])
            cells.extend([target, len(path) + 1, targets.count(target)] for target in dict.fromkeys(targets))
            cells[places[cell]][2] += len(targets)
            if path:
                cells[places[path[-1]]][2] += cells[places[cell]][2]

    # Only padding follows the last example's end.
    for cell in range(max(last_targets, default=-1) + 1):
        close(depths[cell])
        path.append(cell)
        places.append(len(cells))
        cells.append([ids[cell], depths[cell], 0])
    close(0)
    return cells, places


@torch.compiler.disable
def balancing_loss(model: nn.Module, outputs: Any, given: Routed, piece: Piece | None = None) -> Tensor | None:
    """What the model would add to its own loss. It has one only when configured with `output_router_logits`."""
    loss = getattr(outputs, "aux_loss", None)
    if not isinstance(loss, Tensor):
        return None
    if (coefficient := _setting(model, "router_aux_loss_coef", "aux_loss_coef")) is None:
        raise OptionError(
            f"This {type(model).__name__} returns an `aux_loss`, but not its weight. Set `model.router_aux_loss_coef`."
        )
    counts = _counts_in_rows(given.batch, given.terms) if given.counts is None else given.counts
    # A filler's loss weighs 0, and must only be finite.
    if counts is None or not counts.any() or (piece is None and (counts == 1).all()):
        return coefficient * loss
    if model not in _functions:
        _functions[model] = _find_function(model, outputs)
    logits = outputs.router_logits if piece is None else tuple(map(piece.joined, outputs.router_logits))
    return coefficient * _functions[model](logits, attention_mask=send(counts, loss.device))


def _counts_in_rows(batch: BatchView, terms: LossTerms) -> Tensor | None:
    """1 for the cells of examples, and 0 for padding, which is a sequence with no term. None if the model knows."""
    if is_tree(batch) or batch.get("attention_mask") is not None:
        return None
    if (starts := example_starts(batch, batch["input_ids"].shape, on_host)) is None:
        return None
    numbers = starts.flatten().cumsum(0)
    return torch.isin(numbers, numbers[terms.cells].unique_consecutive()).view_as(starts).long()


def _setting(model: nn.Module, *names: str) -> Any:
    values = (getattr(owner, name, None) for owner in (model, text_config(model)) for name in names)
    return next((value for value in values if value is not None), None)


def _find_function(model: nn.Module, outputs: Any) -> Callable[..., Tensor]:
    """The function that stands beside the model's class, if it gives the loss that the model gave."""
    found = (
        getattr(sys.modules.get(kind.__module__), "load_balancing_loss_func", None) for kind in type(model).__mro__
    )
    function, logits = next(filter(None, found), None), getattr(outputs, "router_logits", None)
    if function is not None and logits:
        experts = _setting(model, "num_experts", "num_local_experts") or logits[0].shape[-1]
        known = {
            "num_experts": experts,
            "num_keys": math.isqrt(experts),
            "top_k": _setting(model, "num_experts_per_tok"),
        }
        names = inspect.signature(function).parameters
        function = partial(function, **{name: value for name, value in known.items() if name in names})
        with torch.no_grad():
            if "attention_mask" in names and torch.allclose(function(logits).float(), outputs.aux_loss.float(), 0.02):
                return function
    raise OptionError(
        f"This {type(model).__name__}'s balancing loss would count the padding of a pack, and cannot be computed "
        "without it. Train on padded rows with packing='by_length', or set output_router_logits=False."
    )
