import pytest
import torch

from nemo_sft import PackingLeakError, check_isolation
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.terms import move_batch
from tests.batching.trees import ALL_CASES, tree_batch
from tests.training import toy
from tests.training.architectures import build, checkpoint_activations
from tests.training.packs import HAS_KERNEL, Operations, gradients, packed_logits, pair, sequences, solo_logits
from tests.training.test_attention import SCORED, assert_kernel_is_exact, long_branches


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma3_text", "deepseek_v3", *SCORED])
def test_packed_attention_gives_each_sequences_own_logits_and_gradients(device, name, precision):
    model, reference = (each.to(device) for each in pair(name, **SCORED.get(name, {})))
    if precision == "bfloat16":
        model.bfloat16()
    rows = sequences([150, 1, 49], [3, 197])
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"), Operations() as operations:
        logits = packed_logits(model, rows)
    capable = device.type == "cuda" and HAS_KERNEL and torch.cuda.get_device_capability() >= (8, 0)
    # DeepSeek's values are narrower than its keys, and Gemma 2 caps its scores. The kernel takes neither.
    flash = capable and precision != "float32" and name not in ("deepseek_v3", "gemma2")
    assert ("torch_attn::_varlen_attn" in operations.names) == flash
    expected = solo_logits(reference, rows)
    tolerance = 1e-3 if precision == "float32" else 0.05
    assert (logits - expected).norm() < tolerance * expected.norm()
    found, wanted = (
        torch.cat([gradient.flatten() for gradient in gradients(*each).values()])
        for each in ((model, logits), (reference, expected))
    )
    assert (found - wanted).norm() < 2 * tolerance * wanted.norm()
    check_isolation(model)


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_tree_gives_the_loss_and_gradients_of_its_separate_examples(device, name, precision):
    model, reference = pair(name)
    model.to(device, torch.bfloat16 if precision == "bfloat16" else torch.float32)
    # These cross the kernel's blocks: branches far shorter and far longer than what they share.
    long = long_branches()
    batch = move_batch(tree_batch(long, ALL_CASES), device)
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        batch_loss(model, batch)
        with Operations() as operations:
            loss = batch_loss(model, batch).cross_entropy / len(batch["term_cells"])
    capable = device.type == "cuda" and HAS_KERNEL and torch.cuda.get_device_capability() >= (8, 0)
    assert ("torch_attn::_varlen_attn" in operations.names) == (capable and precision != "float32")
    expected, tolerance = toy.token_mean(reference, long + ALL_CASES), 1e-3 if precision == "float32" else 0.05
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 5)
    found, wanted = (
        torch.cat([gradient.flatten().cpu() for gradient in torch.autograd.grad(total, list(each.parameters()))])
        for each, total in ((model, loss), (reference, expected))
    )
    assert (found - wanted).norm() < 2 * tolerance * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("window", "with_sinks", "softcap"), [(None, False, None), (None, True, None), (3, True, None), (3, False, 1.5)]
)
def test_each_kernels_gradients_for_a_tree_with_sinks_or_soft_capping(device, window, with_sinks, softcap, dtype):
    assert_kernel_is_exact(device, dtype, window, with_sinks, softcap)


def test_no_plan_is_made_by_cudnn(device):
    model = pair("llama", attention_dropout=0.1)[0].to(device, torch.bfloat16).train()
    checkpoint_activations(model, reentrant=False)
    with Operations() as operations:
        packed_logits(model, sequences([150, 49])).sum().backward()
    assert "aten::mm" in operations.names
    assert not [name for name in operations.names if "cudnn" in name]


@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_isolation_check_tells_a_leak_from_rounding(device, dtype, with_gradients):
    good, bad = build("qwen3_moe").to(device, dtype), build("bloom").to(device, dtype)
    if not with_gradients:
        good.forward, bad.forward = torch.no_grad()(good.forward), torch.no_grad()(bad.forward)
    random_state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
    before = random_state()
    check_isolation(good)
    with pytest.raises(PackingLeakError):
        check_isolation(bad)
    assert torch.equal(random_state(), before)
