"""A snapshot borrows the caller's model, yet encodes as a copy does, whatever the caller does afterwards."""

import copy
import pickle

import pytest

from nemo_sft.tokenization.adapters import adapt
from nemo_sft.tokenization.interface import MarkedText
from tests import resources

TEXTS = [
    MarkedText("<s> Unbelievable<|im_end|>\n  e\u0301 <new> 中文</s>", [(4, 16), (20, 33)]),
    MarkedText("say <new> twice<new>", [(0, 9)], [(4, 9)]),
]


def encodings(snapshot):
    return [(ids.tolist(), ranges, snapshot.decode(ids.tolist())) for ids, ranges in snapshot.encode(TEXTS)]


@pytest.mark.parametrize("name", ["smol", "llama2-chat"])
def test_later_changes_to_the_tokenizer_do_not_reach_it(name):
    tokenizer = copy.deepcopy(resources.tokenizer(name))
    tokenizer.add_tokens(["<new>"], special_tokens=True)
    snapshot = adapt(tokenizer)
    expected = encodings(pickle.loads(pickle.dumps(snapshot)))
    assert encodings(snapshot) == expected
    assert snapshot._loan

    tokenizer.add_tokens(["believ"])
    tokenizer.backend_tokenizer.enable_truncation(2)
    assert encodings(snapshot) == expected
    tokenizer.backend_tokenizer.model.dropout = 0.9
    assert encodings(snapshot) == expected
