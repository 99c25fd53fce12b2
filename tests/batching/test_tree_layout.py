import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy
from torch.utils.data._utils.pin_memory import pin_memory

from nemo_sft.batching.layouts import TreeLayout, count_targets, layout_named
from nemo_sft.core.errors import OptionError
from tests.batching.trees import CASES, example, examples_in, related_examples, tree_batch, until_last_target


def test_a_small_tree():
    batch = tree_batch([example([7, 8, 5, 3, 9], "...x."), example([7, 8, 4, 6], "..xx"), example([7, 8], ".x")])
    assert batch["tree_ids"].tolist() == [[7, 8, 4, 5]]
    assert batch["tree_depths"].tolist() == [[0, 1, 2, 2]]
    assert batch["term_cells"].tolist() == [0, 1, 2, 3]
    assert batch["term_targets"].tolist() == [8, 4, 6, 3]
    assert batch["term_examples"].tolist() == [2, 1, 1, 0]


@given(rows=st.lists(related_examples(), min_size=1, max_size=3), multiple=st.sampled_from([1, 8]))
def test_a_batch_holds_its_examples_and_each_prefix_once(rows, multiple):
    batch = tree_batch(*rows, multiple=multiple)
    cut = [[until_last_target(each) for each in row] for row in rows]
    assert examples_in(batch) == [each for row in cut for each in row]
    assert count_targets(batch) == sum(label != -100 for row in rows for each in row for label in each["labels"])
    fullest = max(
        len({tuple(each["input_ids"][:end]) for each in row for end in range(1, len(each["input_ids"]))}) for row in cut
    )
    assert batch["tree_ids"].shape == (len(rows), fullest + -fullest % multiple)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda batch: cross_entropy(torch.zeros(3, 5), batch["labels"]),
        lambda batch: batch["labels"][:, 1:],
        lambda batch: batch["labels"].view(-1),
        lambda batch: batch["labels"] != -100,
        lambda batch: torch.nn.Embedding(99, 2)(batch["input_ids"]),
        lambda batch: np.asarray(batch["input_ids"]),
    ],
)
def test_reading_a_tree_as_sequences_raises(misuse):
    with pytest.raises(OptionError, match=r"token_mean_loss.*share_prefixes=False"):
        misuse(tree_batch(CASES["copies"]))


def test_a_batch_can_be_copied_sent_between_processes_and_pinned():
    batch = tree_batch(CASES["copies"])
    for clone in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        assert examples_in(clone) == CASES["copies"]
    assert pin_memory(batch["labels"]) is batch["labels"]


def test_what_a_tree_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="needs 6 cells"):
        tree_batch(CASES["copies"], width=5)
    with pytest.raises(OptionError, match='needs layout="hf"'):
        TreeLayout.of(layout_named("nemo")(0))
