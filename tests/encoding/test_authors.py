"""Who wrote each token does not depend on what is trained."""

from datetime import datetime

import pytest

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.options import Options
from nemo_sft.encoding.drafts import CONTEXT
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.tokenization.loading import adapt

TURNS = [("user", "one"), ("assistant", "uno"), ("user", "two <|im_end|>"), ("assistant", "dos")]


@pytest.mark.parametrize("history", ["template", "rounds"])
@pytest.mark.parametrize("loss_on", ["assistant", "last_turn", "full"])
def test_each_message_has_its_own_tokens(smol, loss_on, history):
    options = Options(loss_on=loss_on, history=history)
    encoder = Encoder(adapt(smol), {"default": smol.chat_template}, options, datetime.now())
    [draft] = encoder.draft(Conversation([Message(*turn) for turn in TURNS]))
    found = encoder.with_every_author(draft)
    ids, authors, ranges = found.ids, found.authors, found.ranges
    written = {author: smol.decode(ids[first:last]) for author, (first, last, _) in zip(authors, ranges, strict=True)}
    written.pop(CONTEXT, None)
    assert {author: text.rstrip("\n") for author, text in written.items()} == {
        index: f"{text}<|im_end|>" for index, (_, text) in enumerate(TURNS)
    }
