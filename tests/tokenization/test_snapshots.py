"""A snapshot borrows the caller's model, yet encodes as a copy does, whatever the caller does afterwards."""

import copy
import json
import pickle

import pytest
from click.testing import CliRunner
from tokenizers.models import BPE

from nemo_sft import make_sft_dataset
from nemo_sft.tokenization.interface import MarkedText
from nemo_sft.tokenization.loading import adapt
from tests import resources
from tests.command import main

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

    tokenizer.add_tokens(["believ"])
    tokenizer.backend_tokenizer.enable_truncation(2)
    assert encodings(snapshot) == expected
    tokenizer.backend_tokenizer.model.dropout = 0.9
    assert encodings(snapshot) == expected


ROWS = [{"question": "Is it believable?", "answer": "Unbelievable."}]


def test_a_snapshot_stands_in_for_its_tokenizer(smol, tmp_path):
    snapshot = pickle.loads(pickle.dumps(adapt(smol)))
    assert adapt(snapshot) is snapshot
    first, second = (make_sft_dataset(ROWS, each, cache_dir=tmp_path) for each in (snapshot, smol))
    assert first.cache_files == second.cache_files
    listed = json.loads(CliRunner().invoke(main, ["cache", "--json", "--cache-dir", str(tmp_path)]).stdout)
    assert [entry["tokenizer"] for entry in listed["entries"]] == [smol.name_or_path]


def without_merges(tokenizer):
    backend = tokenizer.backend_tokenizer
    backend.model = BPE(backend.get_vocab(with_added_tokens=False), [])


@pytest.mark.parametrize(
    "change",
    [
        without_merges,
        lambda tokenizer: tokenizer.add_tokens(["believ"]),
        lambda tokenizer: setattr(tokenizer, "chat_template", tokenizer.chat_template.replace("helpful", "kind")),
    ],
)
def test_a_tokenizer_that_changed_between_calls_is_never_served_stale(smol, tmp_path, change):
    tokenizer = copy.deepcopy(smol)
    before = make_sft_dataset(ROWS, tokenizer, cache_dir=tmp_path)[0]["input_ids"]
    change(tokenizer)
    after = make_sft_dataset(ROWS, tokenizer, cache_dir=tmp_path)[0]["input_ids"]
    chat = [{"role": "user", "content": ROWS[0]["question"]}, {"role": "assistant", "content": ROWS[0]["answer"]}]
    served = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False), add_special_tokens=False)
    assert before != after == served[: len(after)]
