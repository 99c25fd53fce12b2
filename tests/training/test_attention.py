import copy
import pickle
import subprocess
import sys
import warnings
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nemo_sft import check_isolation, use_packed_attention
from nemo_sft.modeling import attention, compat, kernels
from nemo_sft.modeling.attention import known_boundaries
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.probing import packed_inputs
from tests.batching.trees import ALL_CASES, example, tree_batch
from tests.training import runs, toy
from tests.training.architectures import (
    ARCHITECTURES,
    LEAKING_HERE,
    VOCABULARY,
    build,
    checkpoint_activations,
)
from tests.training.packs import HAS_KERNEL, Operations, gradients, packed_logits, pair, sequences, solo_logits

SERVED = [
    *("llama", "qwen3", "gpt2", "gpt_neox", "opt", "falcon", "mixtral", "qwen3_moe", "deepseek_v3"),
    *("mistral", "gemma3_text", "llama4_text"),  # Sliding, mixed and chunked windows.
    *("gpt_oss", "gemma2"),  # Sinks and soft-capping.
]
SERVED = [name for name in SERVED if name not in LEAKING_HERE]
WINDOWED = [name for name in ("mistral", "llama4_text") if name in SERVED]
KINDS_OF_MASK = [name for name in ("llama", "gemma3_text", "llama4_text", "gpt_oss", "gemma2") if name in SERVED]
# Models that change their scores, with settings under which a tiny one shows it.
SCORED = {"gpt_oss": {}, "gemma2": {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8}}
SCORED = {name: settings for name, settings in SCORED.items() if name in SERVED}


def long_branches():
    trunk, *tails = (each.tolist() for each in sequences([150, 2, 3, 40, 260])[0])
    return [example(trunk + tail, "." * len(trunk) + "x" * len(tail)) for tail in tails]


def assert_tree_is_exact(model, reference, examples):
    batch = tree_batch(examples)
    losses = batch_loss(model, batch).cross_entropy / len(batch["term_cells"]), toy.token_mean(reference, examples)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for (name, weight), twin in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(weight.grad, twin.grad, rtol=1e-4, atol=1e-4, msg=name)


def assert_generates_alike(model, reference):
    ids = torch.stack(sequences([9, 9])[0])
    settings = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    for mask in (torch.tensor([[1] * 9, [0] * 3 + [1] * 6]), torch.ones_like(ids)):
        for cache in ({}, {"use_cache": False}, {"cache_implementation": "static", "disable_compile": True}):
            found, expected = (
                each.generate(ids, attention_mask=mask, **settings, **cache) for each in (model, reference)
            )
            torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SERVED)
def test_logits_and_gradients_equal_those_of_each_sequence_alone(name):
    model, reference = pair(name, **SCORED.get(name, {}))
    rows = sequences([11, 1, 5, 4], [21], [2, 19])
    logits, expected = packed_logits(model, rows), solo_logits(reference, rows)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(model, logits), gradients(reference, expected), rtol=1e-4, atol=1e-4)
    check_isolation(model, seq_length=64)


@settings(max_examples=20)
@given(
    name=st.sampled_from(WINDOWED),
    window=st.integers(1, 12),
    cuts=st.lists(st.sets(st.integers(1, 15), max_size=5), min_size=1, max_size=3),
)
def test_any_pack_under_any_window(name, window, cuts):
    model, reference = pair(name, **{"sliding_window" if name == "mistral" else "attention_chunk_size": window})
    rows = sequences(*([end - start for start, end in pairwise([0, *sorted(row), 16])] for row in cuts))
    expected = solo_logits(reference, rows)
    torch.testing.assert_close(packed_logits(model, rows), expected, rtol=1e-4, atol=1e-4)
    with known_boundaries(packed_inputs(rows)):
        torch.testing.assert_close(packed_logits(model, rows), expected, rtol=1e-4, atol=1e-4)


def test_boundaries_that_are_not_the_models_own_stop_it():
    with known_boundaries(packed_inputs(sequences([5, 5]))), pytest.raises(RuntimeError, match="does not follow"):
        packed_logits(pair("llama")[0], sequences([4, 6]))


@pytest.mark.parametrize("name", KINDS_OF_MASK)
def test_nothing_is_as_large_as_the_pack_squared(name):
    def squares(model):
        with Operations() as operations:
            packed_logits(model, sequences([10] * 15)).sum().backward()
        return [shape for shape in operations.shapes if shape[-2:] == (150, 150)]

    model = build(name)
    assert squares(model)
    use_packed_attention(model)
    assert not squares(model)


@pytest.mark.parametrize("name", KINDS_OF_MASK)
def test_padded_batches_and_generation_are_as_before(name):
    model, reference = pair(name, **SCORED.get(name, {}))
    ids = torch.stack(sequences([9, 9])[0])
    left = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
    for mask in (left, left.flip(1)):
        logits, expected = (each(ids, attention_mask=mask).logits[mask.bool()] for each in (model, reference))
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    assert_generates_alike(model, reference)


@pytest.mark.parametrize("name", ["llama", *SCORED])
def test_a_saved_model_is_an_ordinary_one(name, tmp_path):
    model, reference = pair(name)
    model.save_pretrained(tmp_path)
    assert "packed" not in (tmp_path / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == build(name).config._attn_implementation
    loaded.set_attn_implementation("eager")
    rows = sequences([7])
    torch.testing.assert_close(solo_logits(loaded, rows), solo_logits(reference, rows), rtol=1e-4, atol=1e-4)


def test_a_pickled_model_runs_in_a_fresh_process():
    model, _ = pair("llama")
    batch = packed_inputs(sequences([4, 3]))
    script = (
        "import pickle, sys, torch; model, batch, logits = pickle.load(sys.stdin.buffer);"
        "torch.testing.assert_close(model(**batch).logits, logits)"
    )
    payload = pickle.dumps((model, batch, model(**batch).logits.detach()))
    result = subprocess.run([sys.executable, "-c", script], input=payload, capture_output=True, timeout=240)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing(reentrant):
    model, reference = (
        get_peft_model(build("mistral", each, std=0.2), LoraConfig(init_lora_weights=False)) for each in (None, "eager")
    )
    checkpoint_activations(model, reentrant)
    assert use_packed_attention(model.train())
    rows = sequences([9, 3, 6])
    found, expected = gradients(model, packed_logits(model, rows)), gradients(reference, solo_logits(reference, rows))
    assert found
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_attention_dropout_applies_in_training():
    model, _ = pair("llama", attention_dropout=0.5)
    rows = sequences([9, 7])
    steady = packed_logits(model, rows)
    assert torch.equal(packed_logits(model, rows), steady)
    assert (packed_logits(model.train(), rows) - steady).abs().max() > 0.1


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TEXT = {**ARCHITECTURES["llama"], "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_GEMMA_4_TEXT = {
    **ARCHITECTURES["gemma3_text"],
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
MULTIMODAL = {
    "gemma3": (ARCHITECTURES["gemma3_text"], _TOWER),
    "gemma4": (_GEMMA_4_TEXT, {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "mistral3": ({**ARCHITECTURES["mistral"], "model_type": "mistral"}, {**_TOWER, "head_dim": 8}),
    "qwen2_5_vl": (_QWEN_TEXT, _QWEN_TOWER),
    "qwen3_vl": (_QWEN_TEXT, {**_QWEN_TOWER, "deepstack_visual_indexes": [0]}),
}


def multimodal_pair(name):
    if name not in CONFIG_MAPPING:
        pytest.skip(f"This release of transformers has no {name}.")
    torch.manual_seed(0)
    text, vision = copy.deepcopy(MULTIMODAL[name])
    config = AutoConfig.for_model(name, text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_model_switches_its_text_part_and_takes_packs_and_trees(name):
    model, reference = multimodal_pair(name)
    assert attention.switch_attention(model) is None
    assert model.config.vision_config._attn_implementation == "sdpa"
    rows = sequences([9, 7])
    torch.testing.assert_close(packed_logits(model, rows), solo_logits(reference, rows), rtol=1e-4, atol=1e-4)
    check_isolation(model, seq_length=64)
    assert_tree_is_exact(model, reference, ALL_CASES)
    assert_generates_alike(model, reference)


def test_a_model_that_keeps_only_its_last_queries_stays_causal():
    model, reference = multimodal_pair("gemma4")
    assert use_packed_attention(model)
    for batch in ({"input_ids": sequences([9])[0][0][None]}, packed_inputs(sequences([7, 2]))):
        found, expected = model(**batch, logits_to_keep=3).logits, reference(**batch).logits[:, -3:]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_an_undone_switch_leaves_no_hook():
    model, reference = multimodal_pair("qwen2_5_vl")
    with attention.attention_restored(model):
        assert use_packed_attention(model)
    assert model.config.get_text_config()._attn_implementation == "sdpa"
    assert vars(model).keys() == vars(reference).keys()
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param("llama", {"attention": "eager", "output_attentions": True}, id="always gives its weights"),
        pytest.param("falcon", {"alibi": True}, id="alibi"),
        pytest.param("doge", {}, id="computes with its mask"),
        *[pytest.param("llama", {"is_causal": False}, id="bidirectional")] * (not LEAKING_HERE),
        *[pytest.param(name, {}, id=f"{name} is not told the boundaries") for name in LEAKING_HERE[:2]],
        pytest.param("llama", {"attention": "flex_attention"}, id="flex"),
        pytest.param("bloom", {}, id="its own attention"),
        pytest.param("mamba", {}, id="no attention"),
        *[pytest.param("lfm2", {}, id="takes no packs")] * (not LEAKING_HERE),
    ],
)
def test_other_models_are_left_alone(name, overrides):
    model = build(name, **overrides).train()
    implementation, random_state = model.config._attn_implementation, torch.get_rng_state()
    assert use_packed_attention(model) is False
    assert model.config._attn_implementation == implementation
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_sftmodule_says_why_packed_attention_does_not_apply():
    with pytest.warns(UserWarning, match="no effect on this BloomForCausalLM: its attention cannot be replaced"):
        runs.sgd_module(build("bloom"), packed_attention=True)
    with warnings.catch_warnings(action="error"):
        runs.sgd_module(build("llama"), packed_attention=True)


@pytest.mark.parametrize("kind", [TypeError, RuntimeError])
def test_a_kernels_error_is_neither_swallowed_nor_called_a_leak(kind):
    class FailingKernel(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.scaled_dot_product_attention and args[0].shape[2] in (6, 9):
                raise kind("no such kernel")
            return function(*args, **kwargs or {})

    switched, fresh = pair("llama")[0], build("llama")
    for action, model in [(use_packed_attention, fresh), (check_isolation, switched)]:
        with FailingKernel(), pytest.raises(kind, match="no such kernel") as caught:
            action(model)
        assert caught.type is kind
        assert "kernel of packed attention failed" in caught.value.__notes__[0]
    assert fresh.config._attn_implementation == "sdpa"


def test_a_second_call_and_a_plain_module():
    assert use_packed_attention(pair("llama")[0]) is True
    assert use_packed_attention(torch.nn.Linear(2, 2)) is False


@pytest.mark.parametrize("name", SCORED)
def test_forcing_sdpa_on_sinks_or_soft_capping_raises(name):
    model = build(name)
    model.config._attn_implementation = "packed_sdpa"
    with pytest.raises(ValueError, match="no attention sinks or soft-capping"):
        model(sequences([3])[0][0][None], attention_mask=torch.tensor([[0, 1, 1]]))


def saved_bytes(run):
    """The size of each storage that `run` keeps for the backward pass."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = run()
    return result, list(kept.values())


@pytest.mark.parametrize("lengths", [[600], [590, 10]])
@pytest.mark.parametrize("name", KINDS_OF_MASK)
def test_one_long_sequences_square_is_never_made(name, lengths):
    model = pair(name)[0].train()
    with Operations() as operations:
        logits, kept = saved_bytes(lambda: packed_logits(model, sequences(lengths)))
        logits.sum().backward()
    assert not [shape for shape in operations.shapes if sum(size >= 590 for size in shape) > 1]
    twice = saved_bytes(lambda: packed_logits(model, sequences([2 * length for length in lengths])))[1]
    assert sum(twice) <= 2.01 * sum(kept)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("route", ["float32", "autocast", "flash"])
def test_a_tree_keeps_no_gathered_keys(route, checkpointed, monkeypatch):
    model = pair("llama")[0].train()
    if checkpointed:
        checkpoint_activations(model, reentrant=False)

    class Gathers(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator.name() == "aten::index_select" and result.shape[-1] == model.config.head_dim:
                gathered.append(StorageWeakRef(result.untyped_storage()))
            return result

    def kept(trunk, branches):
        shared = [3 + place % 90 for place in range(trunk)]
        rows = [example([*shared, first, 3, 4], "." * (trunk + 2) + "x") for first in range(3, 3 + branches)]
        batch = tree_batch(rows)
        assert batch["tree_ids"].shape == (1, 200)
        with torch.autocast("cpu", enabled=route != "float32"):
            batch_loss(model, batch)
            with Gathers():
                loss, sizes = saved_bytes(lambda: batch_loss(model, batch).cross_entropy)
        assert all(each.expired() for each in gathered)
        loss.backward()
        return sum(sizes)

    gathered = []
    with flash_on_the_cpu(monkeypatch) if route == "flash" else nullcontext():
        # Both have 200 cells. In each layer the 50 branches gather 5,100 keys of 16 numbers, and as many values.
        assert kept(100, 50) - kept(198, 1) < 5100 * 16
    assert gathered


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", SCORED)
def test_sinks_and_soft_capping_in_a_tree_of_many_tiles_with_checkpointing(name, reentrant):
    model, reference = pair(name, sliding_window=70, **SCORED[name])
    checkpoint_activations(model.train(), reentrant)
    assert_tree_is_exact(model, reference, long_branches() + ALL_CASES)


def test_soft_capping_is_applied_whichever_attention_the_model_was_loaded_with():
    model, reference = (build("gemma2", each, std=0.5, **SCORED["gemma2"]).eval() for each in (None, "eager"))
    uncapped = build("gemma2", std=0.5, attn_logit_softcapping=None).eval()
    assert use_packed_attention(model)
    assert use_packed_attention(uncapped)
    rows = sequences([9, 7])
    expected = solo_logits(reference, rows)
    for logits in (packed_logits, solo_logits):
        torch.testing.assert_close(logits(model, rows), expected, rtol=1e-4, atol=1e-4)
    assert (packed_logits(uncapped, rows) - expected).abs().max() > 0.01


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_the_tiles_backward_pass_against_finite_differences(dropout, monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_TILE", (3, 2**21))
    depths = torch.tensor([[0, 1, 2, 3, 4, 3, 4, 5, 6, 0, 1]])
    starts = torch.nn.functional.pad(depths.diff() != 1, (1, 0), value=True)
    segments = kernels.Segments(starts, 4, torch.device("cpu"), depths)

    def attend(query, key, value, sinks):
        torch.manual_seed(0)
        return kernels.attend(query, key, value, segments, dropout=dropout, softcap=1.5, sinks=sinks)

    torch.manual_seed(1)
    shapes = (11, 4, 3), (11, 2, 3), (11, 2, 2), (4,)
    assert torch.autograd.gradcheck(
        attend, [torch.randn(shape).double().requires_grad_() for shape in shapes], fast_mode=True
    )


def test_the_tiles_dropout_keeps_the_mean_and_draws_afresh():
    segments = kernels.Segments(torch.arange(400)[None] == 0, 50, torch.device("cpu"))
    torch.manual_seed(0)
    first, second = (kernels.attend(*[torch.ones(400, 4, 2)] * 3, segments, dropout=0.25) for _ in range(2))
    assert first.mean().item() == pytest.approx(1, abs=0.01)
    assert first[50:].var().item() == pytest.approx(0.25 / 0.75 / 50, rel=0.2)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", ["llama", "gpt2", *SCORED])
def test_an_eager_model_still_gives_its_attention_weights(name):
    model, reference = (build(name, "eager", std=0.2).eval() for _ in range(2))
    assert use_packed_attention(model)
    ids = sequences([9])[0][0][None]
    batches = [{"input_ids": ids}, {"input_ids": ids, "attention_mask": (ids != ids[0, 0]).long()}]
    # GPT-2 does not tell its attention function that the weights are wanted, so a pack has none.
    for batch in batches + [packed_inputs(sequences([5, 4]))] * (name != "gpt2"):
        found, expected = (each(**batch, output_attentions=True).attentions for each in (model, reference))
        assert len(found) == 2
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("allowed", "during"),
    [
        (["CUDNN", "FLASH", "EFFICIENT", "MATH"], ["FLASH", "EFFICIENT", "MATH"]),
        (["CUDNN", "FLASH"], ["FLASH"]),
        (["CUDNN", "MATH"], ["CUDNN", "MATH"]),
        (["MATH"], ["MATH"]),
    ],
)
def test_cudnn_is_left_out_in_both_passes_and_nothing_is_turned_on(allowed, during):
    def enabled():
        switches = {"CUDNN": "cudnn", "FLASH": "flash", "EFFICIENT": "mem_efficient", "MATH": "math"}
        return [name for name, switch in switches.items() if getattr(torch.backends.cuda, f"{switch}_sdp_enabled")()]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.name() in ("aten::_scaled_dot_product_flash_attention_for_cpu", "aten::_safe_softmax"):
                seen.append(enabled())
            return operator(*args, **kwargs or {})

    model, seen = pair("llama")[0].train(), []
    checkpoint_activations(model, reentrant=False)
    with sdpa_kernel([getattr(SDPBackend, name if name == "MATH" else f"{name}_ATTENTION") for name in allowed]):
        with Watch():
            for rows in (sequences([5, 4]), sequences([9])):
                packed_logits(model, rows).sum().backward()
        assert enabled() == allowed
    # Three sequences, in two layers, each computed twice.
    assert seen == [during] * 12


def flash_scores(query, key, cu_q, cu_k, max_q, max_k, causal, settings):
    """Query i of q sees keys i + k - q - left to i + k - q + right of k, inclusive; -1 is no limit."""
    assert query.dtype == key.dtype == torch.bfloat16
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    assert (cu_q[-1], cu_k[-1], len(cu_q)) == (len(query), len(key), len(cu_k))
    left, right = settings["window_size_left"], 0 if causal else settings["window_size_right"]
    owner, key_owner = torch.repeat_interleave(cu_q.diff()), torch.repeat_interleave(cu_k.diff())
    back = (torch.arange(len(query)) + (cu_k - cu_q)[owner + 1])[:, None] - torch.arange(len(key))
    allowed = (owner[:, None] == key_owner) & ((back <= left) | (left < 0)) & ((-back <= right) | (right < 0))
    scores = torch.einsum("qhd,khd->hqk", query.float(), for_each_head(key, query)).float()
    return scores.mul(settings["scale"]).masked_fill(~allowed, -torch.inf)


def for_each_head(shared, query):
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def flash_by_its_specification(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **settings):
    scores = flash_scores(query, key, cu_q, cu_k, max_q, max_k, causal, settings)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), for_each_head(value, query)).to(value.dtype)
    return output.contiguous(), scores.logsumexp(-1), torch.empty(0), torch.empty(0), torch.empty(0)


def flash_backward_by_its_specification(gradient, query, key, value, output, logsumexp, *rest, **settings):
    """Algorithm 2 of the FlashAttention-2 paper, which reads the output and the log-sum-exp that it is given."""
    assert gradient.dtype == output.dtype == value.dtype == query.dtype
    assert (logsumexp.dtype, logsumexp.is_contiguous()) == (torch.float32, True)
    weights = (flash_scores(query, key, *rest[:4], rest[5], settings) - logsumexp[..., None]).exp()
    gradient = gradient.float()
    to_weights = torch.einsum("qhd,khd->hqk", gradient, for_each_head(value, query))
    to_scores = weights * (to_weights - (gradient * output).sum(-1).T[..., None]) * settings["scale"]
    to_query = torch.einsum("hqk,khd->qhd", to_scores, for_each_head(key, query))
    to_key, to_value = (
        torch.einsum("hqk,qhd->khd", *factors).unflatten(1, (key.shape[1], -1)).sum(2)
        for factors in ((to_scores, query.float()), (weights, gradient))
    )
    return tuple(each.to(query.dtype).contiguous() for each in (to_query, to_key, to_value))


@contextmanager
def flash_on_the_cpu(monkeypatch):
    """There is no such kernel on a CPU, so its specification stands in; torch's own `varlen_attn` runs."""
    monkeypatch.setattr(kernels, "_flash_serves", lambda query, *_: query.dtype == torch.bfloat16)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_by_its_specification, "CPU")
        library.impl("_flash_attention_backward", flash_backward_by_its_specification, "CPU")
        with nullcontext() if HAS_KERNEL else pytest.warns(match="torch 2.11 or later"):
            yield


@pytest.mark.parametrize("name", [name for name in KINDS_OF_MASK if name not in SCORED])
def test_what_torch_would_send_to_the_flash_kernel(name, monkeypatch):
    model, reference = pair(name)
    rows = sequences([11, 1, 9], [2, 19])
    with flash_on_the_cpu(monkeypatch), torch.no_grad(), torch.autocast("cpu"), Operations() as operations:
        logits = packed_logits(model, rows)
    expected = solo_logits(reference, rows)
    assert ("torch_attn::_varlen_attn" in operations.names) == HAS_KERNEL
    assert (logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("takes_groups", [False, True])
@pytest.mark.parametrize(("window", "with_sinks"), [(None, False), (None, True), (3, True)])
def test_the_flash_kernels_gradients_for_a_tree_and_for_sinks(window, with_sinks, takes_groups, monkeypatch):
    monkeypatch.setattr(compat, "_VARLEN_TAKES_GROUPS", takes_groups and compat._VARLEN_TAKES_GROUPS)
    with flash_on_the_cpu(monkeypatch), Operations() as operations:
        assert_kernel_is_exact(torch.device("cpu"), torch.bfloat16, window, with_sinks)
    assert ("aten::_flash_attention_backward" in operations.names) == HAS_KERNEL


def assert_kernel_is_exact(device, dtype, window, with_sinks, softcap=None):
    """Holds `attend` on a small tree to a softmax over each token's path, in float64."""
    paths = [list(range(end + 1)) for end in range(7)] + [[0, 1, 2, 3, *range(7, end + 1)] for end in range(7, 10)]
    paths += [[0, 1, 2, 3, 7, 10], [11], [11, 12]]
    depths = torch.tensor([[len(path) - 1 for path in paths]])
    segments = kernels.Segments(torch.nn.functional.pad(depths.diff() != 1, (1, 0), value=True), window, device, depths)
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(shape).to(dtype) for shape in [(13, 4, 8), (13, 2, 8), (13, 2, 8), 4, (13, 4, 8)])
    ours = [each.to(device, copy=True).requires_grad_() for each in inputs]
    query, key, value, sinks = theirs = [each.double().requires_grad_() for each in inputs]
    expected = []
    for own, path in zip(query, paths, strict=True):
        keys, values = (each[path[-(window or 99) :]].repeat_interleave(2, 1) for each in (key, value))
        scores = (keys * own).sum(-1) / 8**0.5
        powers = (scores if softcap is None else softcap * (scores / softcap).tanh()).exp()
        expected.append((powers[..., None] * values).sum(0) / (powers.sum(0) + with_sinks * sinks.exp())[:, None])
    found = kernels.attend(*ours[:3], segments, softcap=softcap, sinks=ours[3] if with_sinks else None)
    results = (
        [output, *torch.autograd.grad(output, leaves[: 3 + with_sinks], upstream.to(output))]
        for output, leaves in ((found, ours), (torch.stack(expected), theirs))
    )
    for result, wanted in zip(*results, strict=True):
        assert (result.cpu() - wanted).norm() < (1e-3 if dtype == torch.float32 else 0.02) * wanted.norm()
