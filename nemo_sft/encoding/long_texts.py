"""Long running text as several examples, which between them train each token once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nemo_sft.core.examples import Example

# A last piece of a token or two would teach the model to stop with nothing to go by.
_LEAST_SHARE = 1 / 8


def pieces_of(text: Example, limit: int, prefix: Sequence[int]) -> list[Example]:
    """Each later piece opens with `prefix` (BOS) and the last token of the piece before, which it does not train.

    With a limit of 4, `BOS a b c d e EOS` gives `BOS a b c`, `BOS c d e` and `BOS e EOS`.
    """
    head = np.array(prefix if limit > len(prefix) + 1 else (), text.ids.dtype)
    step = limit - len(head) - 1
    edges = [*range(limit, len(text.ids), step), len(text.ids)]
    edges[-2] = min(edges[-2], len(text.ids) - int(step * _LEAST_SHARE))
    untrained = np.zeros(len(head) + 1, text.weights.dtype)
    later = [
        Example(np.concatenate([head, text.ids[start - 1 : end]]), np.concatenate([untrained, text.weights[start:end]]))
        for start, end in pairwise(edges)
    ]
    return [text.cut(edges[0]), *later]
