"""Batches that share prefixes: each row is a tree of tokens, in which a common prefix stands once.

Cells are in depth-first order, so their depths describe the whole tree: a cell's parent is the nearest cell before it
that is one less deep. The examples "a b c d" and "a b x y", with the last token of each trained, become:

    tree_ids     a b c x
    tree_depths  0 1 2 2
    terms        cell 2 predicts d, and cell 3 predicts y
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from nemo_sft.batching.images import image_keys
from nemo_sft.batching.layouts.base import Batch, BatchView, Layout
from nemo_sft.batching.layouts.huggingface import SEQUENCE_PARALLEL, HuggingFaceLayout, Withheld
from nemo_sft.batching.layouts.images import IMAGE_KEYS
from nemo_sft.core.arrays import round_up
from nemo_sft.core.errors import OptionError
from nemo_sft.core.examples import Example, Examples, PlacedImage, is_inside_image
from nemo_sft.core.labels import PAIRS_IN_STEP
from nemo_sft.packing.schedule import PackingRules

_PLACEHOLDERS = ("input_ids", "labels")
_COUNTS = ("seq_length", "num_items_in_batch", PAIRS_IN_STEP, SEQUENCE_PARALLEL)


class TreeLayout(HuggingFaceLayout):
    """Packed batches hold the keys below. Padded ones are those of the "hf" layout.

    `tree_ids` and `tree_depths` give each cell's token and position. Term i asks the cell `term_cells[i]` of the
    flattened batch to predict `term_targets[i]`, for the batch's example `term_examples[i]`, with the weight
    `term_weights[i]` if the data has weights. No example is longer than `seq_length`. If the data has images, a shared
    one stands once in the image tensors, and `image_keys` names those and the arrays with a value for each cell.
    """

    marks = frozenset({"tree_ids", "tree_depths", "term_cells", "term_targets", "term_examples", "term_weights"})

    @classmethod
    def of(cls, layout: Layout) -> Self:
        if not isinstance(layout, HuggingFaceLayout):
            raise OptionError(
                f'share_prefixes=True needs layout="hf": layout="{layout.name}" has no way to describe a tree.'
            )
        return cls(**vars(layout))

    @classmethod
    def count_targets(cls, batch: BatchView) -> torch.Tensor:
        if not is_tree(batch):
            return super().count_targets(batch)
        return batch["term_targets"].new_full((), len(batch["term_targets"]))

    def packed(self, examples: Examples, row_offsets: Sequence[int] | np.ndarray, width: int | None) -> Batch:
        """Rows are as wide as the fullest, which `width` only limits."""
        examples = self._weighed(examples)
        listed = list(examples)
        trees = [_prefix_tree(listed[first:end]) for first, end in pairwise(row_offsets)]
        fullest = max(len(tree.ids) for tree in trees)
        if width is not None and fullest > width:
            raise ValueError(f"A pack needs {fullest:,} cells, but was planned to fit in {width:,}.")
        shape = len(trees), round_up(fullest or 1, self._multiple)
        ids, depths = np.full(shape, self.pad_id, np.int64), np.empty(shape, np.int64)
        for row, tree in enumerate(trees):
            used = len(tree.ids)
            ids[row, :used], depths[row, :used] = tree.ids, tree.depths
            depths[row, used:] = np.arange(shape[1] - used) % self.padding_run
        predicting = [cells + row * shape[1] for row, tree in enumerate(trees) for cells in tree.predicting]
        cells = np.concatenate(predicting)
        targets = np.concatenate([example.ids[1:][example.trained[1:]] for example in listed]).astype(np.int64)
        owners = np.arange(len(listed)).repeat(list(map(len, predicting)))
        order = cells.argsort(kind="stable")
        plain = examples.weights.dtype == bool
        weights = None if plain else torch.from_numpy(examples.weights[examples.trained][order])
        images = [[each.moved(row * shape[1])] for row, tree in enumerate(trees) for each in tree.images]
        pixels = image_keys(self.processor, ids, None if examples.images is None else images)
        return (
            (pixels if examples.images is None else self._noted(pixels, shape, images))
            | {
                "tree_ids": torch.from_numpy(ids),
                "tree_depths": torch.from_numpy(depths),
                "term_cells": torch.from_numpy(cells[order]),
                "term_targets": torch.from_numpy(targets[order]),
                "term_examples": torch.from_numpy(owners[order]),
                "seq_length": width or int(examples.known_lengths.max()),
                "input_ids": _TreeTokens("input_ids", shape),
                "labels": _TreeTokens("labels", shape, weights),
            }
            | ({} if plain else {"term_weights": weights})
        )

    def _whole_batches(
        self, examples: Examples, row_offsets: list[int], batch_offsets: list[int], rules: PackingRules
    ) -> Iterator[Batch]:
        return Layout.planned_batches(self, examples, row_offsets, batch_offsets, rules)


def is_tree(batch: BatchView) -> bool:
    return "tree_ids" in batch


def tree_inputs(batch: BatchView) -> Batch:
    """What a model is given for a tree, with any setting that was added to the batch."""
    for key in _PLACEHOLDERS:
        if key in batch and not isinstance(batch[key], Withheld):
            raise OptionError(
                f"The {key} of this batch were replaced, but it shares prefixes, so it is a tree, which would be "
                "trained without that change. Change the rows before training, or pass share_prefixes=False."
            )
    added = {key: batch[key] for key in batch if key not in (*TreeLayout.marks, *_PLACEHOLDERS, *_COUNTS)}
    own = added.pop(IMAGE_KEYS).names if IMAGE_KEYS in added else ()
    if tensors := [key for key, each in added.items() if torch.is_tensor(each) and each.ndim > 1 and key not in own]:
        raise OptionError(
            f"This batch was given {', '.join(tensors)}, but it shares prefixes, so its rows are trees, to which "
            "values for a sequence's tokens do not apply. Leave those out, or pass share_prefixes=False."
        )
    return {"use_cache": False, **added, "input_ids": batch["tree_ids"], "position_ids": batch["tree_depths"]}


class _TreeTokens(Withheld):
    _batch = "a tree"
    _refusal = (
        "This batch shares prefixes. Its rows are trees, so it has no input_ids or labels that "
        "a model or a loss could read as sequences. Train it with SFTModule, PackedTrainer or "
        "token_mean_loss(module, model, batch), or pass share_prefixes=False."
    )


class PrefixTree(NamedTuple):
    # For each cell.
    ids: np.ndarray
    depths: np.ndarray
    # For each example, the cells that predict its targets.
    predicting: list[np.ndarray]
    # Each that has cells, placed among them.
    images: Sequence[PlacedImage] = ()


def _prefix_tree(examples: Sequence[Example]) -> PrefixTree:
    """Merge examples into one tree. Tokens from an example's last target on predict nothing, and get no cell."""
    predictors = [np.flatnonzero(example.trained[1:]) for example in examples]
    inputs = [each.keys[: own[-1] + 1 if len(own) else 0] for each, own in zip(examples, predictors, strict=True)]
    predicting = list(predictors)
    previous = np.zeros(0, np.int64)
    ids, depths, images, cells = [previous], [previous], [], 0
    # The cells of the latest example, from the root.
    path = np.empty(max(map(len, inputs), default=0), np.int64)
    # Once sorted, an example shares no more with any earlier one than with the one before it.
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        tokens = inputs[index]
        shared = _common_length(previous, tokens)
        ids.append(examples[index].ids[shared : len(tokens)])
        images += [each.moved(cells - shared) for each in examples[index].images if shared <= each.start < len(tokens)]
        depths.append(np.arange(shared, len(tokens)))
        path[shared : len(tokens)] = depths[-1] + (cells - shared)
        predicting[index] = path[predictors[index]]
        previous, cells = tokens, cells + len(tokens) - shared
    return PrefixTree(np.concatenate(ids), np.concatenate(depths), predicting, images)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    # Two images' first keys may be equal by chance.
    return int(differing[0] - is_inside_image(first[differing[0]])) if len(differing) else length
