import copy
import pickle
import subprocess
import sys
import warnings
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3ForConditionalGeneration

from nemo_sft import check_isolation, use_packed_attention
from nemo_sft.modeling import attention
from nemo_sft.modeling.attention import known_boundaries
from nemo_sft.modeling.probing import packed_inputs
from tests.training import runs
from tests.training.architectures import ARCHITECTURES, LEAKING_HERE, build, checkpoint_activations
from tests.training.packs import HAS_KERNEL, Operations, gradients, packed_logits, pair, sequences, solo_logits

SERVED = [
    *("llama", "qwen3", "gpt2", "gpt_neox", "opt", "falcon", "mixtral", "qwen3_moe", "deepseek_v3"),
    *("mistral", "gemma3_text", "llama4_text"),  # Sliding, mixed and chunked windows.
]
SERVED = [name for name in SERVED if name not in LEAKING_HERE]
WINDOWED = [name for name in ("mistral", "llama4_text") if name in SERVED]
KINDS_OF_MASK = [name for name in ("llama", "gemma3_text", "llama4_text") if name in SERVED]


@pytest.mark.parametrize("name", SERVED)
def test_logits_and_gradients_equal_those_of_each_sequence_alone(name):
    model, reference = pair(name)
    rows = sequences([11, 1, 5, 4], [21], [2, 19])
    logits, expected = packed_logits(model, rows), solo_logits(reference, rows)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(model, logits), gradients(reference, expected), rtol=1e-4, atol=1e-4)
    check_isolation(model)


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
    model, reference = pair(name)
    ids = torch.stack(sequences([9, 9])[0])
    left = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
    for mask in (left, left.flip(1)):
        logits, expected = (each(ids, attention_mask=mask).logits[mask.bool()] for each in (model, reference))
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    for cache in ({}, {"use_cache": False}, {"cache_implementation": "static", "disable_compile": True}):
        text, expected = (
            each.generate(ids, attention_mask=left, max_new_tokens=6, do_sample=False, **cache)
            for each in (model, reference)
        )
        assert torch.equal(text, expected)


def test_a_saved_model_is_an_ordinary_one(tmp_path):
    model, reference = pair("llama")
    model.save_pretrained(tmp_path)
    assert "packed" not in (tmp_path / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == "sdpa"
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


def test_a_multimodal_model_switches_its_text_part_only():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=ARCHITECTURES["gemma3_text"], vision_config=vision)
    model = Gemma3ForConditionalGeneration(config).eval()
    reference = copy.deepcopy(model)
    assert use_packed_attention(model)
    assert model.config.vision_config._attn_implementation == "sdpa"
    rows = sequences([9, 7])
    torch.testing.assert_close(packed_logits(model, rows), solo_logits(reference, rows))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        pytest.param("gpt_oss", {}, id="sinks"),
        pytest.param("gemma2", {}, id="soft-capping"),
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
    with pytest.warns(UserWarning, match="no effect on this MambaForCausalLM: its attention cannot be replaced"):
        runs.sgd_module(build("mamba"), packed_attention=True)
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


@pytest.mark.parametrize(("name", "feature"), [("gpt_oss", "sinks"), ("gemma2", "soft-capping")])
def test_forcing_it_on_sinks_or_soft_capping_raises(name, feature):
    model = build(name)
    model.config._attn_implementation = "packed_sdpa"
    with pytest.raises(ValueError, match=feature):
        packed_logits(model, sequences([4, 3]))


def flash_by_its_specification(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **settings):
    """Query i of q sees keys i + k - q - left to i + k - q + right of k, inclusive; -1 is no limit."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    assert (cu_q[-1], cu_k[-1], len(cu_q)) == (len(query), len(key), len(cu_k))
    left, right = settings["window_size_left"], settings["window_size_right"]
    owner, key_owner = torch.repeat_interleave(cu_q.diff()), torch.repeat_interleave(cu_k.diff())
    back = (torch.arange(len(query)) + (cu_k - cu_q)[owner + 1])[:, None] - torch.arange(len(key))
    allowed = (owner[:, None] == key_owner) & ((back <= left) | (left < 0)) & ((-back <= right) | (right < 0))
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).float().mul(settings["scale"]).masked_fill(~allowed, -torch.inf)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(value.dtype), value).contiguous()
    return output, scores.logsumexp(-1), torch.empty(0), torch.empty(0), torch.empty(0)


@pytest.mark.parametrize("name", KINDS_OF_MASK)
def test_what_torch_would_send_to_the_flash_kernel(name, monkeypatch):
    """There is no such kernel on a CPU, so its specification stands in; torch's own `varlen_attn` runs."""
    model, reference = pair(name)
    rows = sequences([11, 1, 9], [2, 19])
    monkeypatch.setattr(attention, "_flash_serves", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad(), torch.autocast("cpu"):
        library.impl("_flash_attention_forward", flash_by_its_specification, "CPU")
        with Operations() as operations, nullcontext() if HAS_KERNEL else pytest.warns(match="torch 2.11 or later"):
            logits = packed_logits(model, rows)
    expected = solo_logits(reference, rows)
    assert ("torch_attn::_varlen_attn" in operations.names) == HAS_KERNEL
    assert (logits - expected).norm() < 0.03 * expected.norm()
