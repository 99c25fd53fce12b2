"""Loss terms, against losses written out one term at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from nemo_sft import PackingCollator, PaddingCollator, SFTDataError
from nemo_sft.modeling import tiles
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.terms import LossTerms, terms_of
from nemo_sft.modeling.tiles import summed_cross_entropy
from tests.batching.reference import predictions, row, sequences, tokens
from tests.training import toy


def made(triples, weighted=True):
    """Terms from (cell, target, weight)."""
    cells, targets = (torch.tensor([triple[at] for triple in triples], dtype=torch.int64) for at in (0, 1))
    weights = torch.tensor([triple[2] for triple in triples]) if weighted else None
    return LossTerms(cells, targets, weights, torch.zeros_like(cells))


def one_by_one(logits, triples, smoothing):
    return 0 * logits.sum() + sum(
        weight * cross_entropy(logits[cell], torch.tensor(target), label_smoothing=smoothing)
        for cell, target, weight in triples
    )


@settings(max_examples=60)
@given(
    triples=st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 3, 6]), st.sampled_from([0.0, 0.25, 1.0, 3.0]))),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.2]),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
)
def test_the_summed_loss_and_its_gradient_are_torchs(triples, weighted, smoothing, dtype):
    triples = sorted((cell, target, weight if weighted else 1.0) for cell, target, weight in triples)
    logits = (4 * torch.randn(5, 7, generator=torch.Generator().manual_seed(0))).to(dtype).requires_grad_()
    expected = one_by_one(logits.to(torch.promote_types(dtype, torch.float32)), triples, smoothing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_BLOCK_LOGITS_ON_CPU", 14)
        found = summed_cross_entropy(logits, made(triples, weighted), smoothing)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            torch.autograd.grad(0.3 * found, logits), torch.autograd.grad(0.3 * expected, logits)
        )


@pytest.mark.parametrize("route", ["chosen cells", "chosen columns", "every cell"])
def test_weights_and_several_terms_on_a_cell_train_as_written_out(route):
    triples = [(1, 7, 0.5), (1, 9, 2.0), (1, 9, 0.25), (4, 3, 1.0), (6, 8, 0.125), (9, 7, 1.5), (9, 5, 0.75)]
    model, ids = toy.model(), torch.arange(10, 22).view(2, 6)
    expected = one_by_one(model(ids).logits.flatten(0, 1), triples, 0.1)
    network = torch.compile(model, backend="eager") if route == "chosen columns" else model
    found = batch_loss(network, {"input_ids": ids}, 0.1, terms=made(triples), all_logits=route == "every cell")
    torch.testing.assert_close(found.cross_entropy, expected)
    weights = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(found.cross_entropy, weights), torch.autograd.grad(expected, weights), rtol=1e-4, atol=1e-5
    )


def test_the_balancing_loss_counts_by_the_terms_total_weight():
    model, ids = toy.model("moe", output_router_logits=True, router_aux_loss_coef=0.5), torch.arange(10, 16)[None]
    found = batch_loss(model, {"input_ids": ids}, terms=made([(1, 7, 0.5), (1, 9, 2.0)]))
    torch.testing.assert_close(found.auxiliary, 0.5 * 2.5 * model(ids).aux_loss)


@settings(max_examples=40)
@given(st.lists(sequences(), min_size=1, max_size=6), st.sampled_from([None, 12, 24, "padded"]))
def test_labels_become_each_examples_own_terms(examples, width):
    collate = (
        PaddingCollator(tokens(), shifted=False)
        if width == "padded"
        else PackingCollator(tokens(), width, shifted=False)
    )
    batch = collate([row(*example, shifted=False) for example in examples])
    terms, ids = terms_of(batch), batch["input_ids"]
    positions = batch.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids)).flatten()
    found = [[] for _ in examples]
    for cell, target, example in zip(terms.cells, terms.targets.tolist(), terms.examples, strict=True):
        found[example].append((tuple(ids.flatten()[cell - positions[cell] : cell + 1].tolist()), target))
    assert sorted(found) == sorted(predictions([example]) for example in examples)
    assert terms.total_weight == len(predictions(examples))


@pytest.mark.parametrize("dropped", ["position_ids", "seq_idx"])
def test_examples_are_told_apart_by_their_numbers_or_else_by_their_positions(dropped):
    rows = [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in ([4, 5, 6], [7, 8], [9, 10, 11])]
    batch = PackingCollator(tokens(), shifted=False)(rows)
    del batch[dropped]
    assert terms_of(batch).examples.tolist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize("label", [-1, toy.VOCABULARY])
def test_a_label_that_the_model_cannot_predict_is_refused(label):
    batch = {"input_ids": torch.tensor([[4, 5, 6, 7]]), "labels": torch.tensor([[-100, 5, label, 7]])}
    with pytest.raises(SFTDataError, match=f"the label {label},"):
        batch_loss(toy.model(), batch)


@pytest.mark.parametrize(("cells", "message"), [((2, 1), "sorted"), ((1, 3), "outside")])
def test_terms_that_would_read_the_wrong_logits_are_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        summed_cross_entropy(torch.zeros(3, 7), made([(cell, 0, 1.0) for cell in cells]))


def test_a_model_that_gives_other_logits_than_were_asked_for_is_refused():
    class Deaf(torch.nn.Embedding):
        def forward(self, input_ids, logits_to_keep=0, use_cache=False):
            return super().forward(input_ids)

    with pytest.raises(ValueError, match="logits of 1 tokens, but gave 3"):
        batch_loss(Deaf(9, 9), {"input_ids": torch.tensor([[4, 5, 6]]), "labels": torch.tensor([[-100, -100, 6]])})
