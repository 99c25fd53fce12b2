"""Each message's own tokens are found, whatever its role."""

import pytest

from tests.encoding.encoded import prepared

TURNS = [("user", "one"), ("assistant", "uno"), ("user", "two <|im_end|>"), ("assistant", "dos")]


@pytest.mark.parametrize("history", ["template", "rounds"])
@pytest.mark.parametrize("loss_on", ["assistant", "last_turn"])
@pytest.mark.parametrize("author", range(len(TURNS)))
def test_a_message_that_is_flagged_alone_is_trained_alone(smol, author, loss_on, history):
    row = [{"role": role, "content": text, "train": at == author} for at, (role, text) in enumerate(TURNS)]
    [example] = prepared("smol", row, loss_on=loss_on, history=history)
    assert smol.decode(example.trained_ids).rstrip("\n") == f"{TURNS[author][1]}<|im_end|>"


@pytest.mark.parametrize("history", ["template", "rounds"])
@pytest.mark.parametrize("author", range(len(TURNS)))
def test_a_message_that_is_flagged_0_is_all_that_a_full_loss_leaves_out(author, history):
    row = [{"role": role, "content": text} for role, text in TURNS]
    row[author]["train"] = False
    [example] = prepared("smol", row, loss_on="full", history=history)
    # Nothing predicts the first token.
    untrained = [piece.partition("«")[0].rstrip("\n") for piece in example.text.split("»")[1:]]
    assert list(filter(None, untrained)) == [f"{TURNS[author][1]}<|im_end|>"]
