"""Tree batches against the same examples run one by one through an untouched twin of the model."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AttentionInterface, AttentionMaskInterface, Trainer

from nemo_sft import PackingLeakError, token_mean_loss
from nemo_sft.core.errors import OptionError
from nemo_sft.modeling import kernels
from nemo_sft.modeling.loss import batch_loss
from tests.batching.trees import ALL_CASES, CASES, example, related_examples, tree_batch
from tests.training import runs, toy
from tests.training.architectures import LEAKING_HERE, RECENT_MASKS, build, checkpoint_activations
from tests.training.packs import HAS_KERNEL, Operations
from tests.training.test_attention import SERVED, flash_by_its_specification


def twins(name, **overrides):
    return [build(name, each, std=0.2, **overrides).eval() for each in (None, "eager")]


def tree_mean(model, batch, smoothing=0.0):
    return token_mean_loss(LightningModule(), model, batch, label_smoothing=smoothing)


def with_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    # An expert that only untrained last tokens reach has no gradient in a tree, and zeros otherwise.
    found = {key: torch.zeros_like(each) if each.grad is None else each.grad for key, each in model.named_parameters()}
    return found | {"loss": loss.detach()}


def assert_exact(model, reference, *rows, smoothing=0.0, **shape):
    found = with_gradients(model, tree_mean(model, tree_batch(*rows, **shape), smoothing))
    expected = with_gradients(reference, toy.token_mean(reference, toy.flat(rows), smoothing))
    assert sum(bool(value.any()) for value in found.values()) > 1
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_each_way_of_sharing(case):
    assert_exact(*twins("llama"), CASES[case])


@pytest.mark.parametrize("name", SERVED)
def test_each_architecture(name):
    overrides = {"attention_chunk_size": 64} if name == "llama4_text" else {}
    assert_exact(*twins(name, **overrides), ALL_CASES, CASES["branches of branches"], smoothing=0.1)


@settings(max_examples=20)
@given(
    rows=st.lists(related_examples(), min_size=1, max_size=2),
    window=st.none() | st.integers(1, 10),
    key_heads=st.sampled_from([1, 2, 4]),
    multiple=st.sampled_from([1, 8]),
)
def test_any_tree_under_any_window(rows, window, key_heads, multiple):
    assert_exact(*twins("mistral", sliding_window=window, num_key_value_heads=key_heads), *rows, multiple=multiple)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing(reentrant):
    model, reference = (
        get_peft_model(build("gemma3_text", each, std=0.2), LoraConfig(init_lora_weights=False))
        for each in (None, "eager")
    )
    checkpoint_activations(model, reentrant)
    assert_exact(model.train(), reference, ALL_CASES)


def test_a_batch_without_targets_gives_every_weight_a_zero_gradient():
    model = build("llama")
    found = with_gradients(model, tree_mean(model, tree_batch([example([0, 0], "..")])))
    assert all(weight.grad is not None for weight in model.parameters())
    assert all(value.eq(0).all() for value in found.values())


def test_logits_are_made_once_for_each_cell_that_predicts():
    model, batch, made = build("llama"), tree_batch(CASES["a branch's first target"]), []
    tree_mean(model, batch)
    model.lm_head.register_forward_pre_hook(lambda _, inputs: made.append(inputs[0].shape[:-1].numel()))
    tree_mean(model, batch)
    assert made == [1]


def test_any_attention_is_replaced_even_after_a_first_tree():
    model, reference = twins("llama")
    AttentionInterface.register("another_kernel", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("another_kernel", AttentionMaskInterface()["sdpa"])
    for implementation in ("another_kernel", "eager", "sdpa"):
        model.set_attn_implementation(implementation)
        assert_exact(model, reference, ALL_CASES)


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_what_torch_would_send_to_the_flash_kernel(name, monkeypatch):
    """There is no such kernel on a CPU, so its specification stands in; torch's own `varlen_attn` runs."""
    (model, reference), calls = twins(name), []

    def kernel(*arguments, **settings):
        calls.append(arguments)
        return flash_by_its_specification(*arguments, **settings)

    batch = tree_batch(ALL_CASES, CASES["copies"])
    tree_mean(model, batch)
    expected = batch_loss(model, batch, all_logits=True).outputs.logits
    monkeypatch.setattr(kernels, "_flash_serves", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad(), torch.autocast("cpu"):
        library.impl("_flash_attention_forward", kernel, "CPU")
        with nullcontext() if HAS_KERNEL else pytest.warns(match="torch 2.11 or later"):
            total, _, outputs = batch_loss(model, batch, all_logits=True)
    assert len(calls) == HAS_KERNEL * model.config.num_hidden_layers
    assert (outputs.logits - expected).norm() < 0.03 * expected.norm()
    mean = toy.token_mean(reference, ALL_CASES + CASES["copies"])
    assert total.item() / len(batch["term_cells"]) == pytest.approx(mean.item(), rel=0.01)


def test_nothing_is_as_large_as_the_tree_squared():
    model = build("llama")
    batch = tree_batch([example([*range(20, 40), first, 3, 4, 5], "." * 20 + "xxxx") for first in range(40, 90)])
    with Operations() as operations:
        tree_mean(model, batch).backward()
    assert batch["tree_ids"].shape == (1, 170)
    assert not [shape for shape in operations.shapes if shape[-2:] == (170, 170)]


@pytest.mark.parametrize("switched", [False, True])
def test_a_stock_model_or_trainer_refuses_a_tree(switched, tmp_path):
    model, batch = build("llama"), tree_batch(ALL_CASES)
    if switched:
        tree_mean(model, batch)
    trainer = Trainer(model, runs.training_arguments(tmp_path), lambda _: batch, train_dataset=toy.rows(2))
    for misuse in (lambda: model(**batch), lambda: model(input_ids=batch["input_ids"]), trainer.train):
        with pytest.raises(OptionError, match="share_prefixes=False"):
            misuse()


def test_a_change_to_a_batch_is_followed_or_refused():
    model, reference = twins("qwen3_moe", router_aux_loss_coef=0.5)
    batch = tree_batch(CASES["copies"])
    balancing = reference(torch.tensor([CASES["copies"][0]["input_ids"]]), output_router_logits=True).aux_loss
    with_router = tree_mean(model, {**batch, "output_router_logits": True})
    torch.testing.assert_close(with_router - tree_mean(model, batch), 0.5 * balancing)
    for key in ("labels", "input_ids", "attention_mask"):
        with pytest.raises(OptionError, match=f"{key}.*share_prefixes=False"):
            tree_mean(model, {**batch, key: torch.ones(batch["labels"].shape, dtype=torch.long)})
    with pytest.raises(OptionError, match="share_prefixes=False"):
        list(batch["input_ids"])


def test_attention_that_is_scaled_by_the_place_in_a_row_is_refused_where_that_starts():
    model = build("llama4_text", attention_chunk_size=128, attn_temperature_tuning=True, floor_scale=40)
    with pytest.raises(PackingLeakError, match="seq_length of at most 39"):
        tree_mean(model, tree_batch(ALL_CASES))


def test_a_users_own_module_needs_no_other_call():
    class Own(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = toy.model("sliding")

        def training_step(self, batch, batch_idx):
            return token_mean_loss(self, self.network, batch, label_smoothing=0.1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), runs.LR)

    rows, module = toy.related_rows(20), Own()
    record = runs.fit(module, toy.data(rows, share_prefixes=True), max_epochs=1, accumulate_grad_batches=2)
    toy.assert_same_weights(toy.weights(module), toy.descend(toy.model("sliding"), rows, record.steps, runs.LR, 0.1)[0])


def test_the_trainer_smooths_labels_and_counts_cells_but_takes_no_loss_function(tmp_path):
    rows, arguments = toy.related_rows(12), {"label_smoothing_factor": 0.1, "include_num_input_tokens_seen": True}
    trainer = runs.packed_trainer(tmp_path, rows, arguments=arguments, share_prefixes=True)
    trainer.train()
    toy.assert_same_weights(toy.weights(trainer.model), toy.descend(toy.model(), rows, trainer.steps, runs.LR, 0.1)[0])
    cells = sum(batch["tree_ids"].numel() for batch in trainer.get_train_dataloader())
    assert trainer.state.num_input_tokens_seen == cells
    with pytest.raises(OptionError, match="compute_loss_func takes one label a token"):
        runs.packed_trainer(tmp_path, rows, share_prefixes=True, compute_loss_func=lambda *_, **__: 0).train()


DYNAMIC = {"max_position_embeddings": 40, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 40, "factor": 2.0}
LONGROPE = {
    "max_position_embeddings": 80,
    "original_max_position_embeddings": 40,  # transformers 4 reads it here.
    "rope_scaling": {"rope_type": "longrope", **FACTORS},
}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in ("bloom", "mpt", "lfm2", "bamba", "qwen3_next", "rwkv", "recurrent_gemma")),
        *((name, {}) for name in ("doge", "llama4_text", "roberta", *LEAKING_HERE[:2])),
        ("falcon", {"alibi": True}),
        *[("llama", {"is_causal": False})] * RECENT_MASKS,
    ],
)
def test_a_model_that_cannot_run_a_tree_is_refused(name, overrides):
    with pytest.raises(
        PackingLeakError, match=r"(?s)cannot share prefixes.*(Pass share_prefixes=False|Leave out share_prefixes)"
    ):
        tree_mean(build(name, **overrides), tree_batch(ALL_CASES))


@pytest.mark.parametrize("overrides", [DYNAMIC, LONGROPE])
def test_rotary_scaling_by_length_is_refused_where_it_would_start(overrides):
    model, reference = twins("llama", **overrides)
    assert_exact(model, reference, CASES["branches of branches"], width=80)
    with pytest.raises(PackingLeakError, match="seq_length of at most 40"):
        tree_mean(model, tree_batch([*CASES["branches of branches"], example([*range(3, 44)], "." + "x" * 40)]))


def test_prompt_tuning_is_refused():
    model = get_peft_model(build("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(PackingLeakError, match="cannot share prefixes"):
        tree_mean(model, tree_batch(ALL_CASES))


def mix_in_the_previous_cell(model, strength):
    """As a convolution would that starts afresh with each sequence: right for plain packs, and wrong for a branch."""
    positions = []

    def mix(module, inputs, output):
        follows = 1 if positions[-1] is None else (positions[-1] > 0)[..., None]
        return output + torch.nn.functional.pad(output, (0, 0, 1, -1)) * follows * strength

    model.register_forward_pre_hook(lambda _, __, named: positions.append(named.get("position_ids")), with_kwargs=True)
    model.model.layers[0].mlp.register_forward_hook(mix)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("gradients", "strength"), [(True, 1e-3), (False, 0.5)])
def test_the_check_measures_what_only_a_tree_shows(dtype, gradients, strength):
    good, bad = (build("llama", std=0.2).to(dtype) for _ in range(2))
    mix_in_the_previous_cell(bad, strength)
    if not gradients:
        good.forward, bad.forward = torch.no_grad()(good.forward), torch.no_grad()(bad.forward)
    random_state = torch.get_rng_state()
    tree_mean(good, tree_batch(ALL_CASES))
    with pytest.raises(PackingLeakError, match="depend on the other sequences"):
        tree_mean(bad, tree_batch(ALL_CASES))
    assert torch.equal(torch.get_rng_state(), random_state)
