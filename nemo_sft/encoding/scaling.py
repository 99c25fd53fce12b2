"""The weights that apply to a finished example as a whole: the prompt's, the row's and `weigh_by`'s.

They come after truncation and the supervision check, so none of them changes a token, a cut or a drop.
"""

import numpy as np

from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import UNKNOWN_TOKEN, Example, compact
from nemo_sft.core.options import Options
from nemo_sft.encoding.drafts import Authored

_POWERS = {"token": 0.0, "sqrt": 0.5, "example": 1.0}


def scaled(example: Example, row_weight: float, options: Options, spared: np.ndarray | None = None) -> Example:
    """`spared` marks the untrained tokens that get no `prompt_weight`."""
    ids, weights = example.ids, example.weights.astype(np.float64)
    if options.prompt_weight:
        prompt = (weights == 0) & ~np.isin(ids, [UNKNOWN_TOKEN, *(options.skipped_tokens or ())])
        if spared is not None:
            prompt &= ~spared
        # What a template writes after the last reply prompts nothing.
        prompt[np.flatnonzero(weights).max(initial=0) :] = False
        weights[prompt] = options.prompt_weight
    weights[:1] = 0
    targets = int(np.count_nonzero(weights)) or 1
    with np.errstate(over="ignore", invalid="ignore"):
        return Example(ids, compact(weights * (row_weight / targets ** _POWERS[options.weigh_by])))


def weightless() -> RowError:
    return RowError(
        'its weight is 0, so it has no supervised token. Remove it, or pass on_unsupervised="drop".', "no_supervision"
    )


def excluded_tokens(authored: Authored, ids: np.ndarray) -> np.ndarray:
    """Which of `ids` belong to messages that the data flags 0. `authored` is their draft, with every author found."""
    excluded = np.zeros(len(authored.ids), bool)
    messages = authored.draft.conversation.messages
    for author, (first, last, _) in zip(authored.authors, authored.ranges, strict=True):
        if author >= 0 and messages[author].excluded:
            excluded[first:last] = True
    found, text = set(authored.authors), "".join(each.text for each in authored.draft.texts)
    unplaced = (m.content.strip() for index, m in enumerate(messages) if m.excluded and index not in found)
    if not np.array_equal(authored.ids, ids) or any(said and said in text for said in unplaced):
        raise RowError(
            "a message that is flagged 0 cannot be told from the prompt around it, which prompt_weight would train. "
            'Leave out prompt_weight, or pass history="template".',
            "unclear_mask",
        )
    return excluded
