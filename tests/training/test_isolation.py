import copy
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from nemo_sft import PackingCollator, PackingLeakError, SFTDataError, check_isolation
from nemo_sft.modeling.probing import packed_inputs
from tests import forks
from tests.resources import HUB_TOKENIZERS
from tests.training import runs, toy
from tests.training.architectures import ARCHITECTURES, LEAKING_HERE, RECENT_MASKS, build, checkpoint_activations

LEAKING = ["bloom", "mpt", "lfm2", "mamba", "mamba2", "bamba", "qwen3_next", "rwkv", "recurrent_gemma"]
ISOLATING = [name for name in ARCHITECTURES if name not in [*LEAKING, *LEAKING_HERE, "roberta"]]
# The last is too faint for any leak to move a logit.
PRECISIONS = [(torch.float32, None), (torch.bfloat16, 0.3), (torch.bfloat16, 1e-3)]
FIRST, SECOND = [11, 12, 13], [21, 22]


class Altered(torch.nn.Module):
    """A user's wrapper that changes the batch on its way to the model."""

    def __init__(self, model, alter):
        super().__init__()
        self.model, self.alter = model, alter

    def forward(self, **batch):
        return self.model(**self.alter(batch))


class WithoutGradients(Altered):
    forward = torch.no_grad()(Altered.forward)


def without(*keys):
    return lambda batch: {key: value for key, value in batch.items() if key not in keys}


def pack(tokenizer, *sequences):
    return PackingCollator(tokenizer, shifted=False)([{"input_ids": ids, "labels": ids} for ids in sequences])


@pytest.mark.parametrize("name", ISOLATING)
def test_isolating_models_pass_in_any_precision(name):
    for dtype, std in PRECISIONS:
        assert check_isolation(build(name, std=std).to(dtype), 64) is None
    assert check_isolation(build(name, "eager"), 64) is None


@pytest.mark.parametrize("name", LEAKING)
def test_leaking_models_are_refused_with_the_remedy(name):
    for dtype, std in PRECISIONS:
        with pytest.raises(PackingLeakError, match=r"(?s)cannot train on packed batches.*packing=False"):
            check_isolation(build(name, std=std).to(dtype))


@pytest.mark.parametrize("name", ["lfm2", "mamba2", "bamba", "qwen3_next"])
def test_state_that_leaks_silently_is_found(name):
    model = build(name, std=1e-3).to(torch.bfloat16)
    with pytest.raises(PackingLeakError, match="depend on the other sequences"):
        check_isolation(Altered(model, without("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")))


def test_the_verdict_follows_behaviour_and_not_the_name():
    assert check_isolation(build("lfm2", layer_types=["full_attention"] * 2)) is None
    with pytest.raises(PackingLeakError):
        check_isolation(Altered(build("llama"), lambda batch: batch | {"input_ids": batch["input_ids"].flip(1)}))


@pytest.mark.parametrize("name", ["opt", "falcon", "gpt_oss", "llama4_text"])
def test_a_model_that_only_an_older_transformers_lets_leak_is_told_of_the_newer(name):
    with nullcontext() if RECENT_MASKS else pytest.raises(PackingLeakError, match=r"transformers 5\.27"):
        check_isolation(build(name), 64)


def test_attention_chunks_longer_than_the_probe_must_count_from_each_sequence():
    model = build("llama4_text", attention_chunk_size=20, vocab_size=toy.VOCABULARY)
    data = toy.data(toy.dataset(6), packing=True)
    with nullcontext() if RECENT_MASKS else pytest.raises(PackingLeakError, match="seq_length of at most 20"):
        runs.fit(runs.sgd_module(model), data, max_steps=1)


@pytest.mark.parametrize("name", [*ISOLATING, *LEAKING])
def test_the_verdict_is_the_same_without_gradients(name):
    """As under FSDP1 and ZeRO-3, whose real wrappers have tests of their own."""
    for dtype, std in PRECISIONS[:2]:
        boundaries = without("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
        model = WithoutGradients(build(name, std=std).to(dtype), boundaries)
        with pytest.raises(PackingLeakError, match="depend on the other") if name in LEAKING else nullcontext():
            check_isolation(model, 64)


def test_the_probe_has_the_keys_of_another_collators_batch():
    def with_mask(rows):
        batch = DataCollatorWithFlattening()(rows)
        return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}

    def fit(collator):
        runs.lightning(max_steps=1).fit(runs.sgd_module(), DataLoader(toy.rows(4), 4, collate_fn=collator))

    fit(DataCollatorWithFlattening())
    with pytest.raises(PackingLeakError, match="hold an attention_mask"):
        fit(with_mask)


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (lambda batch: {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}, "depend on"),
        (lambda batch: {**batch, "use_cache": True}, "depend on"),
        (without("position_ids"), "depend on"),
        (lambda batch: {**batch, "use_cache": len(batch["input_ids"]) > 1}, "several rows"),
        (lambda batch: {**batch, "input_ids": batch["input_ids"].cummax(1).values}, "moves its logits"),
    ],
    ids=["all-ones mask", "cache", "no positions", "later rows", "no gradient"],
)
def test_a_wrapper_that_breaks_isolation_is_refused(alter, cause):
    with pytest.raises(PackingLeakError, match=cause):
        check_isolation(Altered(build("llama"), alter))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_positions_that_do_not_restart_are_refused(dtype):
    model = build("gpt2").to(dtype)
    model.transformer.wpe.register_forward_pre_hook(lambda _, inputs: torch.arange(inputs[0].shape[1])[None])
    with pytest.raises(PackingLeakError, match="moves its logits"):
        check_isolation(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_counts_positions_from_elsewhere_is_refused(dtype):
    with pytest.raises(PackingLeakError, match="moves its logits" if RECENT_MASKS else "cannot train on packed"):
        check_isolation(build("roberta").to(dtype))


def test_a_model_that_takes_one_row_only_passes():
    def one_row(batch):
        if len(batch["input_ids"]) > 1:
            raise ValueError("The batch size must be 1.")
        return batch

    assert check_isolation(Altered(build("llama"), one_row)) is None


def test_real_weights_pass_in_bf16():
    model = AutoModelForCausalLM.from_pretrained(HUB_TOKENIZERS["smol"], dtype=torch.bfloat16)
    del model.model.layers[4:]  # A CPU's backward pass in bf16 is slow.
    assert check_isolation(model) is None


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_verdict_is_the_same_in_any_context(context):
    good, faint = build("mixtral", std=0.3), build("bloom", std=1e-4).to(torch.bfloat16)
    with context():
        check_isolation(good)
        with pytest.raises(PackingLeakError):
            check_isolation(faint)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_nothing_is_disturbed_in_the_middle_of_lora_training(name, reentrant):
    model = build(name)
    checkpoint_activations(model, reentrant)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5, fan_in_fan_out=name == "gpt2"))
    model.train()
    model.get_input_embeddings().eval()
    ids = torch.arange(8)[None]
    model(input_ids=ids, labels=ids).loss.backward()

    def state():
        gradients = {key: weight.grad for key, weight in model.named_parameters()}
        flags = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        flags += [weight.requires_grad for weight in model.parameters()]
        return copy.deepcopy(([model.state_dict(), gradients, torch.get_rng_state()], flags, model.config.to_dict()))

    before = state()
    if name == "bloom":
        with pytest.raises(PackingLeakError):
            check_isolation(model)
    else:
        check_isolation(model)
    after = state()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]


def test_a_check_within_an_autocast_step_leaves_its_gradients_whole():
    def gradients(check):
        model, ids = build("llama"), torch.arange(8)[None]
        with torch.autocast("cpu"):
            check(model)
            loss = model(input_ids=ids, labels=ids).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(gradients(check_isolation), gradients(lambda model: None), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_is_refused():
    model = get_peft_model(build("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(PackingLeakError):
        check_isolation(model)


def test_ddp_and_fsdp_train_on_unchanged(tmp_path):
    forks.run(["-m", "tests.training.wrapped_isolation", tmp_path / "store"], tmp_path / "log")


def test_what_cannot_be_measured_is_named():
    with pytest.raises(SFTDataError, match="Expected a causal language model"):
        check_isolation("gpt2")
    with pytest.raises(SFTDataError, match="no token embedding"):
        check_isolation(torch.nn.Linear(2, 2))
    with pytest.raises(SFTDataError, match="meta device"):
        check_isolation(build("llama").to("meta"))
    broken = build("llama")
    torch.nn.init.constant_(broken.model.norm.weight, float("nan"))
    with pytest.raises(ValueError, match="not finite"):
        check_isolation(broken)


def test_the_probe_sends_what_the_collator_sends(smol):
    rows = [[FIRST, SECOND], [[31, 32, 33, 34, 35]]]
    examples = [{"input_ids": ids, "labels": ids} for row in rows for ids in row]
    batch = dict(PackingCollator(smol, 5, shifted=False)(examples))
    packed = zip(batch["input_ids"], batch["seq_idx"], strict=True)
    probe = packed_inputs([ids.split(owner.unique(return_counts=True)[1].tolist()) for ids, owner in packed])
    del batch["labels"]
    torch.testing.assert_close(probe, batch)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_packed_sample_matches_its_solo_run_whatever_precedes_it(smol, attention):
    model = build("llama", attention, std=0.3).eval()
    alone = model(torch.tensor([SECOND])).logits
    for first in (FIRST, [41, 42, 43]):
        batch = pack(smol, first, SECOND)
        assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
        assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5]
        torch.testing.assert_close(model(**batch).logits[:, 3:], alone)
    for spoiler in ({"attention_mask": torch.ones(1, 5, dtype=torch.long)}, {"use_cache": True}):
        assert (model(**{**batch, **spoiler}).logits[:, 3:] - alone).abs().max() > 0.1


def test_restarting_positions_does_not_stop_recurrent_state(smol):
    model = build("lfm2", std=0.3).eval()
    batch = pack(smol, FIRST, SECOND)
    assert batch["seq_idx"].tolist() == [[0, 0, 0, 1, 1]]
    leaked = model(**without("seq_idx")(batch)).logits[:, 3:] - model(torch.tensor([SECOND])).logits
    assert leaked.abs().max() > 0.1
    with pytest.raises(PackingLeakError, match="fails on a packed batch" if RECENT_MASKS else "depend on the other"):
        check_isolation(model)
