"""The tiled output layer, against the loss written out on the model's own logits."""

import gc
import weakref

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from nemo_sft import example_logprobs
from nemo_sft.modeling.loss import batch_loss
from tests.training import architectures, heads, runs, toy
from tests.training.heads import HEADS, TILE, WIDTH, Wide, made_up, with_gradients, written_out
from tests.training.launching import launch

BATCH, TERMS = made_up()
LABELLED = BATCH | {"labels": BATCH["input_ids"]}
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(autouse=True)
def small_tiles():
    with heads.small_tiles():
        yield


def ours(model, terms=TERMS):
    return batch_loss(model, BATCH, 0.1, terms=terms).cross_entropy


def assert_exact(model, network=None, **tolerance):
    """Returns what the second call did, since the first tries the model."""
    expected, network = with_gradients(model, written_out(model, BATCH, TERMS)), network or model
    torch.testing.assert_close(with_gradients(model, ours(network)), expected, **tolerance or CLOSE)
    with Wide() as wide:
        torch.testing.assert_close(with_gradients(model, ours(network)), expected, **tolerance or CLOSE)
        with torch.inference_mode():
            torch.testing.assert_close(ours(network), expected[""], **tolerance or CLOSE)
    return wide


def logprobs_written_out(model):
    logits = model(**BATCH).logits[:, :-1].transpose(1, 2)
    return -functional.cross_entropy(logits, BATCH["input_ids"][:, 1:], reduction="none").sum(1)


@pytest.mark.parametrize("head", HEADS)
def test_each_kind_of_output_layer_is_exact_and_tiled(head):
    model, signs = HEADS[head](), torch.tensor([0.5, -2.0])
    assert assert_exact(model).most_cells <= TILE
    expected = with_gradients(model, logprobs_written_out(model) @ signs)
    example_logprobs(model, LABELLED)  # The first call tries the model.
    with Wide() as wide:
        torch.testing.assert_close(with_gradients(model, example_logprobs(model, LABELLED) @ signs), expected, **CLOSE)
    assert wide.most_cells <= TILE
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.get_output_embeddings().modules())


MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
ENDINGS = {
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "falcon_h1": {"lm_head_multiplier": 0.4, **MAMBA},
    "phi": {},
}


def ending_in(name):
    torch.manual_seed(0)
    settings = architectures.ARCHITECTURES["llama"] | {"vocab_size": WIDTH, "initializer_range": 0.2, "pad_token_id": 0}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **settings | ENDINGS[name]))


@pytest.mark.parametrize("name", ENDINGS)
def test_capped_scaled_and_biased_logits(name):
    assert assert_exact(ending_in(name)).most_cells <= TILE


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_every_architecture_is_tiled(name):
    model = architectures.build(name, vocab_size=WIDTH).eval()
    with torch.no_grad():
        torch.testing.assert_close(ours(model), written_out(model, BATCH, TERMS))
        with Wide() as wide:
            ours(model)
    assert wide.most_cells <= TILE


def test_a_step_multiplies_by_the_output_layer_no_more_than_an_untiled_one():
    ours(model := toy.model())
    with Wide() as wide:
        ours(model).backward()
    assert wide.multiplications == 3 * 30 * 32 * WIDTH


@pytest.mark.parametrize(
    "action",
    [
        lambda model, logits: logits * 3 if logits.abs().max() > 1 else logits,
        lambda model, logits: logits - logits.max(-1, keepdim=True).values / 2 * (torch.arange(WIDTH) < 50),
        lambda model, logits: (logits.view(logits.shape[1] * len(logits), -1) * 2).view(logits.shape),
        lambda model, logits: (logits * 3 if logits.abs().max() > 1 else logits) if model.training else logits,
    ],
    ids=["reads them", "has several results", "names their shape", "differs in training"],
)
def test_a_model_that_cannot_be_followed_makes_its_own_logits_for_the_targets(action):
    assert assert_exact(heads.after_the_head(action).train()).most_cells == 30


def test_a_later_change_to_the_model_is_followed():
    assert_exact(model := ending_in("cohere"))
    model.logit_scale = 2.0
    assert assert_exact(model).most_cells <= TILE
    model.lm_head = heads.Quantised(model.lm_head.weight)
    assert assert_exact(model).most_cells <= TILE


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    architectures.checkpoint_activations(model := HEADS["lora"]().train(), reentrant)
    assert assert_exact(model).most_cells <= TILE


def test_a_graph_that_was_kept_gives_the_same_gradients_again():
    model = heads.changed(lambda model: setattr(model, "lm_head", heads.Quantised(model.lm_head.weight, 0.5))).train()
    loss, weights = ours(model), list(model.parameters())
    first = torch.autograd.grad(2 * loss, weights, retain_graph=True)
    state = torch.get_rng_state()
    torch.testing.assert_close(torch.autograd.grad(2 * loss, weights), first, **CLOSE)
    assert torch.equal(torch.get_rng_state(), state)


def error(found, expected):
    found, expected = (torch.cat([each.flatten() for name, each in side.items() if name]) for side in (found, expected))
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("head", ["plain", "lora", "trainable tokens"])
@pytest.mark.parametrize("way", ["lightning", "accelerate", "true bf16", "compiled by accelerate"])
def test_bf16_is_as_close_to_float32_as_the_models_own(head, way):
    model = HEADS[head]()
    exact = with_gradients(model, written_out(model, BATCH, TERMS))
    if "accelerate" in way:
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    model.to(torch.bfloat16 if way == "true bf16" else torch.float32)
    network = torch.compile(model, backend="eager") if "compiled" in way else model
    with torch.autocast("cpu", enabled=way == "lightning"):
        loss, own = ours(network), written_out(model, BATCH, TERMS)
    assert loss.item() == pytest.approx(own.item(), rel=1e-5)
    assert error(with_gradients(model, loss), exact) < 1.3 * error(with_gradients(model, own), exact)


def test_float16_gradients_are_scaled_before_they_can_underflow():
    model, faint = toy.model(), type(TERMS)(TERMS.cells, TERMS.targets, TERMS.weights * 1e-7, TERMS.examples)
    exact = with_gradients(model, 1e8 * written_out(model, BATCH, faint))
    with torch.autocast("cpu", torch.float16):
        loss, overflowing = ours(model, faint), ours(model)
    assert error(with_gradients(model, 1e8 * loss), exact) < 0.01
    assert not with_gradients(model, 1e8 * overflowing)["lm_head.weight"].isfinite().all()


@pytest.mark.parametrize("kind", ["capped", "lora", "in place"])
def test_a_compiled_model_is_tiled_and_stays_one_graph(kind):
    torch.compiler.reset()
    model = HEADS["lora"]() if kind == "lora" else ending_in("gemma2")
    network = model if kind == "in place" else torch.compile(model, backend="eager", fullgraph=kind == "capped")
    expected = with_gradients(model, written_out(model, BATCH, TERMS))
    if kind == "in place":
        model.compile(backend="eager")
    loss = ours(network)
    with Wide() as wide:
        torch.testing.assert_close(with_gradients(model, loss), expected, **CLOSE)
    assert wide.most_cells <= TILE


def test_nothing_outlives_a_step_even_without_the_collector():
    ours(model := toy.model())
    states = []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(weakref.ref(inputs[0])))
    gc.disable()
    try:
        ours(model).backward()
        assert states[0]() is None
    finally:
        gc.enable()
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_both_trainers_tile_in_training_and_evaluation(tmp_path):
    rows = [row | {"labels": [-100, *row["input_ids"][1:]]} for row in toy.rows(6)]
    module, trainer = runs.sgd_module(), runs.packed_trainer(tmp_path, rows, eval_dataset=rows)
    widths = []
    for model in (module.model, trainer.model):
        model.lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))
    for run in (
        trainer.train,
        trainer.evaluate,
        lambda: runs.fit(module, toy.data(rows), max_epochs=1),
        lambda: runs.lightning().validate(module, datamodule=toy.data(None, rows), verbose=False),
    ):
        widths.clear()
        run()
        assert widths[-1] == 1


def test_ranks_with_unequal_tiles_or_none_get_the_exact_gradients(tmp_path):
    for results in launch("tests.training.tiled_ranks", "torch", tmp_path)[1]:
        assert len(results) >= 14
        assert not {case: found for case, found in results.items() if found != "exact and tiled"}
