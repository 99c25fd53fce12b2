"""The balancing loss of packs and trees, against the model's own on padded rows with an attention mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from nemo_sft import PackingCollator, PaddingCollator
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling.isolation import why_no_trees
from nemo_sft.modeling.loss import batch_loss
from tests.batching.trees import ALL_CASES, CASES, related_examples, tree_batch, until_last_target
from tests.training import architectures, toy
from tests.training.heads import with_gradients
from tests.training.test_loss import filler

EXAMPLES = [until_last_target(each) for each in ALL_CASES]
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LAYOUTS = {
    "packs": PackingCollator(toy.tokenizer(), 64, shifted=False),
    "padded": PaddingCollator(toy.tokenizer(), shifted=False),
    "trees": lambda examples: tree_batch(examples, multiple=16),
}


def build(name, attention=None):
    return architectures.build(name, attention, std=0.2, **BALANCED).eval()


def own(model, examples):
    """The model's own loss, and the balancing part of it."""
    inputs = {
        key: pad_sequence([torch.tensor(each[key]) for each in examples], batch_first=True, padding_value=fill)
        for key, fill in (("input_ids", 0), ("labels", -100))
    }
    outputs = model(**inputs, attention_mask=(inputs["input_ids"] != 0).long())
    return outputs.loss, 0.5 * outputs.aux_loss


def assert_exact(name, batch, examples):
    model, reference = build(name), build(name, "eager")
    targets = sum(label != -100 for each in examples for label in each["labels"])
    whole, balancing = own(reference, examples)
    loss = batch_loss(model, batch)
    torch.testing.assert_close((loss.cross_entropy + loss.auxiliary) / targets, whole)
    found, expected = with_gradients(model, loss.auxiliary / targets), with_gradients(reference, balancing)
    # Some releases give no gradient to an expert that gets no token.
    zeros = {key: torch.zeros_like(each) for key, each in (found | expected).items()}
    found, expected = zeros | found, zeros | expected
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_loss_and_its_gradients_are_the_models_own(name, layout):
    if name == "gpt_oss" and layout != "padded" and name in architectures.LEAKING_HERE:
        pytest.skip("this release of transformers cannot pack the model")
    if name == "gpt_oss" and layout == "trees" and why_no_trees(build(name), 64, 64):
        pytest.skip("the model takes no trees")
    assert_exact(name, LAYOUTS[layout](EXAMPLES), EXAMPLES)


@settings(max_examples=10)
@given(rows=st.lists(related_examples(), min_size=1, max_size=2), multiple=st.sampled_from([1, 8]))
def test_any_tree(rows, multiple):
    assert_exact(
        "qwen3_moe", tree_batch(*rows, multiple=multiple), [until_last_target(each) for each in toy.flat(rows)]
    )


def test_all_logits_are_those_of_the_tree_that_was_given():
    model, batch = build("qwen3_moe"), tree_batch(CASES["branches of branches"])
    plain = batch_loss(model, batch | {"output_router_logits": False}, all_logits=True)
    torch.testing.assert_close(batch_loss(model, batch, all_logits=True).outputs.logits, plain.outputs.logits)


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_a_filler_gives_zeros(name, packing):
    model = build(name)
    loss = batch_loss(model, filler(packing))
    assert all(each.eq(0).all() for each in with_gradients(model, loss.cross_entropy + loss.auxiliary).values())


def test_a_balancing_loss_of_another_kind_is_refused_where_it_would_count_padding():
    model = build("mixtral")
    model.register_forward_hook(lambda _, __, outputs: setattr(outputs, "aux_loss", outputs.router_logits[0].var()))
    assert batch_loss(model, LAYOUTS["padded"](EXAMPLES)).auxiliary > 0
    with pytest.raises(OptionError, match="by_length"):
        batch_loss(model, LAYOUTS["packs"](EXAMPLES))
