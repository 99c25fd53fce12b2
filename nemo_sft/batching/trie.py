"""Examples as one tree of tokens, in which a common prefix stands once.

Cells are in depth-first order, so their depths describe the whole tree: a cell's parent is the nearest cell before it
that is one less deep.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nemo_sft.core.examples import Example


class Trie(NamedTuple):
    # For each cell.
    ids: np.ndarray
    depths: np.ndarray
    # For each example, the cells that predict its targets.
    predicting: list[np.ndarray]


def build_trie(examples: Sequence[Example]) -> Trie:
    """An example's last target and the tokens after it predict nothing that is trained, so they get no cell."""
    predictors = [np.flatnonzero(example.trained[1:]) for example in examples]
    inputs = [each.ids[: own[-1] + 1 if len(own) else 0] for each, own in zip(examples, predictors, strict=True)]
    predicting = list(predictors)
    previous = np.zeros(0, np.int64)
    ids, depths, cells = [previous], [previous], 0
    # The cells of the latest example, from the root.
    path = np.empty(max(map(len, inputs), default=0), np.int64)
    # Once sorted, an example shares no more with any earlier one than with the one before it.
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        tokens = inputs[index]
        shared = _common_length(previous, tokens)
        ids.append(tokens[shared:])
        depths.append(np.arange(shared, len(tokens)))
        path[shared : len(tokens)] = depths[-1] + (cells - shared)
        predicting[index] = path[predictors[index]]
        previous, cells = tokens, cells + len(tokens) - shared
    return Trie(np.concatenate(ids), np.concatenate(depths), predicting)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
