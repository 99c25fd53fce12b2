"""The verdicts that the trainers choose by, each against the examples run one by one."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from nemo_sft import PackingLeakError, check_isolation, example_logprobs, use_packed_attention
from nemo_sft.batching.layouts import HuggingFaceLayout, TreeLayout
from nemo_sft.core.examples import Example, Examples
from nemo_sft.modeling.isolation import CannotTry, IsolationGuard, most_tokens_together, why_no_packs, why_no_trees
from nemo_sft.modeling.loss import batch_loss
from tests.training.architectures import ARCHITECTURES, RECENT_MASKS, VOCABULARY, build

FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 2.0}
LONGROPE = {"original_max_position_embeddings": 40, "max_position_embeddings": 80}
BY_LENGTH = {
    "longrope": ("llama", {**LONGROPE, "rope_scaling": {"rope_type": "longrope", **FACTORS, **LONGROPE}}),
    "dynamic": ("llama", {"max_position_embeddings": 40, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "temperature": ("llama4_text", {"attention_chunk_size": 512, "floor_scale": 41, "no_rope_layers": [1, 0]}),
}
DTYPES = [torch.float32, torch.bfloat16]


def by_length(kind):
    name, settings = BY_LENGTH[kind]
    if name == "llama4_text" and not RECENT_MASKS:
        pytest.skip("This transformers does not keep Llama 4's packs apart at any length.")
    return build(name, std=0.2, **copy.deepcopy(settings))


def examples_of(lengths):
    random = np.random.default_rng(0)
    return [Example(random.integers(3, VOCABULARY, length), np.arange(length) > 0) for length in lengths]


def batch_of(form, examples):
    joined = Examples.join(examples)
    if form == "padded":
        return HuggingFaceLayout(0).padded(joined)
    return (TreeLayout if form == "tree" else HuggingFaceLayout)(0).packed(joined, [0, len(examples)], None)


def logprobs_alone(model, examples):
    def alone(ids):
        return copy.deepcopy(model)(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])

    return torch.stack([alone(torch.from_numpy(each.ids)).sum() for each in examples])


@pytest.mark.parametrize("form", ["pack", "padded"])
@pytest.mark.parametrize("kind", BY_LENGTH)
@torch.no_grad()
def test_a_batch_is_refused_if_and_only_if_its_lengths_make_it_inexact(kind, form):
    model, guard, refused = by_length(kind), IsolationGuard(), []
    for lengths in [(9, 7), (30, 10), (40, 30), (41, 30), (41,), (60,), (50, 60), (60, 60), (9, 7)]:
        examples = examples_of(lengths)
        batch = batch_of(form, examples)
        loss = batch_loss(copy.deepcopy(model), batch).cross_entropy
        exact = torch.isclose(loss, -logprobs_alone(model, examples).sum(), rtol=2e-6)
        with nullcontext() if exact else pytest.raises(PackingLeakError, match=r"(?s)beyond 40.*Leave out `packing`"):
            guard(model, batch)
        refused.append(not exact)
    assert any(refused) == ((kind, form) != ("temperature", "padded"))


@pytest.mark.parametrize("form", ["tree", "pack", "padded"])
def test_log_probabilities_are_exact_until_a_later_batch_passes_the_limit(form):
    model, short = by_length("longrope"), examples_of((40, 9, 33))
    expected = logprobs_alone(model, short)
    torch.testing.assert_close(example_logprobs(model, batch_of(form, short)), expected, rtol=1e-5, atol=0)
    with pytest.raises(PackingLeakError, match="rotary embedding"):
        example_logprobs(model, batch_of(form, examples_of((41, 9))))


@pytest.mark.skipif(not RECENT_MASKS, reason="Qwen2-MoE takes no packs in this transformers.")
@pytest.mark.parametrize("form", ["tree", "pack"])
def test_a_mask_that_no_layer_uses_does_not_stop_packed_attention(form):
    model, examples = build("qwen2_moe", std=0.2), examples_of((20, 9))
    expected = logprobs_alone(model, examples)
    assert use_packed_attention(model)
    torch.testing.assert_close(example_logprobs(model, batch_of(form, examples)), expected, rtol=1e-5, atol=0)


def test_padding_that_passes_the_limit_is_refused():
    batch = HuggingFaceLayout(0, pad_to_multiple_of=64).padded(Examples.join(examples_of([30])))
    with pytest.raises(PackingLeakError, match="with no padding"):
        IsolationGuard()(by_length("longrope"), batch)


@pytest.mark.parametrize("why_not", [why_no_packs, why_no_trees])
def test_a_limit_is_on_the_example_or_on_the_row(why_not):
    for kind in ("longrope", "dynamic"):
        assert why_not(by_length(kind), None, 40) is None
        assert "rotary" in why_not(by_length(kind), 41, 41)
        assert most_tokens_together(by_length(kind))[0] == 40
    model = by_length("temperature")
    assert why_not(model, 40, 40) is None
    assert all("place in the row" in why_not(model, width, 9) for width in (41, None))
    assert most_tokens_together(model) is None


@pytest.mark.parametrize("kind", BY_LENGTH)
def test_the_public_check_needs_the_length_of_a_model_that_depends_on_it(kind):
    model = by_length(kind)
    for seq_length in (None, 41):
        with pytest.raises(PackingLeakError, match=r"check_isolation\(model, seq_length=40\)"):
            check_isolation(model, seq_length)
    assert check_isolation(model, seq_length=40) is None


@pytest.mark.skipif("deepseek_v4" not in CONFIG_MAPPING, reason="This transformers has no DeepSeek-V4.")
@pytest.mark.parametrize("dtype", DTYPES)
def test_compression_over_128_tokens_is_found(dtype):
    sizes = {"head_dim": 16, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 1, "moe_intermediate_size": 16}
    sizes |= {"n_routed_experts": 8, "layer_types": ["heavily_compressed_attention"] * 2}
    config = AutoConfig.for_model("deepseek_v4", **ARCHITECTURES["gpt2"], **sizes)
    model = AutoModelForCausalLM.from_config(config).to(dtype)
    assert why_no_packs(model, 512, 200).endswith("other sequences in its pack, in rows of 320 tokens")
    assert most_tokens_together(model) is None


def pooled(hidden):
    """Each block of 128 cells is given the mean of the block before it."""
    blocks = [each.mean(1, keepdim=True).expand_as(each) for each in hidden.split(128, 1)]
    return hidden + torch.cat([torch.zeros_like(blocks[0]), *blocks], 1)[:, : hidden.shape[1]]


def scaled_by_place(hidden):
    return hidden * (1 + torch.arange(hidden.shape[1]) // 150)[:, None]


def with_capacity(hidden):
    """An expert that takes the first 150 tokens of a batch."""
    return hidden * (torch.arange(hidden.shape[:2].numel()) < 150).view(*hidden.shape[:2], 1)


def among_the_best(hidden):
    """A token is kept if it is among the 2,048 best of the row so far, whichever sequence those are in."""
    width = hidden.shape[1]
    scores = torch.arange(width, 0.0, -1).expand(len(hidden), width, width).tril()
    chosen = scores.topk(min(2048, width), dim=-1).indices
    return hidden * (1 + 9 * (chosen == (torch.arange(width) - among_the_best.positions)[..., None]).any(-1))[..., None]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("effect", [pooled, scaled_by_place, with_capacity, among_the_best])
def test_an_effect_that_starts_far_into_a_row_is_found_in_a_late_layer(effect, dtype):
    def note_positions(module, inputs, named):
        positions = named.get("position_ids")
        among_the_best.positions = torch.arange(named["input_ids"].shape[1]) if positions is None else positions

    model = build("llama", std=0.2, num_hidden_layers=5).to(dtype)
    model.register_forward_pre_hook(note_positions, with_kwargs=True)
    model.model.layers[3].mlp.register_forward_hook(lambda _, __, output: effect(output))
    assert "in rows of 320 tokens" in why_no_packs(model, 512, 200)
    assert "in rows of 320 tokens" in why_no_trees(model, 512, 200)
    if effect is not with_capacity:
        assert most_tokens_together(model) is None
        return
    assert most_tokens_together(model)[0] == 0
    guard = IsolationGuard()
    guard(model, batch_of("padded", examples_of([200])))
    with pytest.raises(PackingLeakError, match="one example a batch"):
        guard(model, batch_of("padded", examples_of([200, 90])))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_model_that_sees_its_targets_is_refused_in_every_form(dtype):
    model = build("roberta", is_decoder=False).to(dtype)
    with pytest.raises(PackingLeakError, match="see its own targets"):
        most_tokens_together(model)
    for form in ("padded", "pack", "tree"):
        with pytest.raises(PackingLeakError):
            IsolationGuard()(model, batch_of(form, examples_of([9])))


@pytest.mark.parametrize("name", sorted({*ARCHITECTURES} - {"doge"}))
def test_causal_models_take_padded_rows_in_half_precision(name):
    assert most_tokens_together(build(name, std=0.2).bfloat16()) is None


def test_a_model_that_takes_one_packed_row_is_given_packs_only_then():
    def one_row(module, inputs, named):
        if len(named["input_ids"]) > 1:
            raise ValueError("The batch size must be 1.")

    model = build("llama")
    model.register_forward_pre_hook(one_row, with_kwargs=True)
    assert "must be 1" in why_no_packs(model, 64, 64)
    assert why_no_packs(model, 64, 64, one_row=True) is None


def test_the_verdicts_run_one_layer_of_each_kind_and_leave_the_model_as_it_was():
    kinds = ["sliding_attention", "full_attention"] * 3
    model, ran = build("gemma3_text", num_hidden_layers=6, layer_types=kinds).train(), set()
    for number, layer in enumerate(model.model.layers):
        layer.register_forward_hook(lambda *_, number=number: ran.add(number))

    def state():
        return repr(model), list(model.state_dict()), model.config._attn_implementation, model.training

    before, random_state = state(), torch.get_rng_state()
    assert [why_no_trees(model, 64, 64), why_no_packs(model, 64, 64), most_tokens_together(model)] == [None] * 3
    assert ran == {0, 1}
    assert state() == before
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("why_not", [why_no_packs, why_no_trees])
def test_a_model_that_cannot_run_here_gets_no_verdict(why_not):
    def needs_a_gpu(*_):
        raise RuntimeError("Expected x.is_cuda() to be true")

    absent, elsewhere = by_length("longrope").to("meta"), by_length("longrope")
    elsewhere.model.layers[0].register_forward_pre_hook(needs_a_gpu)
    for model in (absent, elsewhere):
        with pytest.raises(CannotTry):
            why_not(model, 32, 32)
        assert most_tokens_together(model)[0] == 40
        assert len(model.model.layers) == 2


def test_rounding_by_a_whole_tensor_is_not_taken_for_a_look_ahead():
    def rounded(layer, inputs):
        step = inputs[0].detach().abs().mean()
        return inputs[0] + ((inputs[0] / step).round() * step - inputs[0]).detach()

    model = build("llama", std=0.2)
    model.model.layers[0].self_attn.v_proj.register_forward_pre_hook(rounded)
    assert most_tokens_together(model)[0] == 0
