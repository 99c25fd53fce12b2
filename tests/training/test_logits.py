"""Logits for the targets alone, and the loss that sums over them."""

from contextlib import nullcontext

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32

from nemo_sft import PaddingCollator, use_packed_attention
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.terms import host_copy, move_batch
from tests.batching.trees import ALL_CASES, tree_batch
from tests.training import architectures, toy
from tests.training.packs import Operations

EXAMPLES = toy.rows(22)


def packs(batch_size=4):
    return iter(toy.data(EXAMPLES, batch_size=batch_size).train_dataloader())


def whole_loss(model, batch):
    logits = model(**{key: value for key, value in batch.items() if key != "labels"} | {"use_cache": False}).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="sum")


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_a_model_that_makes_its_own_logits_projects_the_targets_alone(name):
    model, made, read = architectures.build(name, vocab_size=toy.VOCABULARY).eval(), [], []
    batch = PaddingCollator(toy.tokenizer(), shifted=False)(EXAMPLES[:3])
    expected, head = whole_loss(model, batch), model.get_output_embeddings()
    # Logits that are read cannot be deferred.
    model.register_forward_hook(lambda _, __, outputs: read.append(outputs.logits.sum().item()))
    batch_loss(model, batch)
    with head.register_forward_hook(lambda _, __, logits: made.append(logits.shape[:-1].numel())):
        torch.testing.assert_close(batch_loss(model, batch).cross_entropy, expected)
    assert made == [(batch["labels"] != -100).sum()]
    assert not head._forward_hooks
    assert not head._forward_pre_hooks


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compiled_code_is_not_compiled_again_for_each_batch(compiled):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model, graphs, counts = toy.model(), [], []
    network = torch.compile(model, backend=backend, dynamic=True) if compiled == "model" else model
    step = torch.compile(batch_loss, backend=backend, dynamic=True) if compiled == "step" else batch_loss
    batch = next(packs(2))
    for _ in range(3):
        torch.testing.assert_close(step(network, batch).cross_entropy, whole_loss(model, batch))
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]


@pytest.mark.parametrize("upcast", [False, True], ids=["as Lightning runs it", "as Accelerate runs it"])
def test_no_float32_copy_of_the_logits_is_kept_for_the_backward_pass(upcast):
    model, batch, kept = toy.model(), next(packs()), []
    model.forward = torch.autocast("cpu")(model.forward)
    model.register_forward_hook(lambda _, __, outputs: None if outputs.logits.any() else outputs)  # Not deferred.
    expected = torch.autograd.grad(batch_loss(model, batch, all_logits=True).cross_entropy, model.lm_head.weight)
    if upcast:
        model.forward = convert_outputs_to_fp32(model.forward)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        loss = batch_loss(model, batch).cross_entropy
    logits = (int((batch["labels"] != -100).sum()), toy.VOCABULARY)
    assert [tensor.dtype for tensor in kept if tensor.shape[-2:] == logits] == [torch.bfloat16]
    torch.testing.assert_close(torch.autograd.grad(loss, model.lm_head.weight), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("kind", ["llama", "sliding"])
def test_the_loss_and_the_mask_read_nothing_back_from_the_device(kind):
    """Meta tensors have no values, so any such read raises. Only transformers' own test for a pack is answered."""

    class AnswerTransformers(Operations):
        reads = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
                self.reads += 1
                return False
            return super().__torch_dispatch__(operator, types, args, kwargs)

    def reads(action):
        with AnswerTransformers() as mode:
            action()
        return mode.reads

    model, stock, meta = toy.model(kind), toy.model(kind).to("meta"), torch.device("meta")
    assert use_packed_attention(model)
    batch_loss(model, next(packs()))  # The first call tries the model, which does read.
    batch = move_batch(next(packs()), meta)
    try:
        theirs = reads(lambda: stock(**batch))
    except RuntimeError:
        pytest.skip("this release of transformers cannot run a model on the meta device")
    assert reads(lambda: batch_loss(model.to(meta), batch).cross_entropy.backward()) == theirs <= 1
    model, tree = toy.model(kind), tree_batch(ALL_CASES)
    batch_loss(model, tree)  # The first tree is checked, which does read.
    assert reads(lambda: batch_loss(model.to(meta), move_batch(tree, meta)).cross_entropy.backward()) == theirs


def test_the_output_layer_may_be_on_another_device_than_the_batch():
    batch_loss(model := toy.model(), next(packs()))
    model.lm_head.to("meta")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden.to("meta"))
    with Operations() as operations:
        assert batch_loss(model, next(packs())).cross_entropy.is_meta
    assert not operations.mixing_devices


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
def test_the_hosts_copy_is_given_up_once_the_devices_has_changed(context):
    batch = next(packs())
    with context():
        labels = move_batch(batch, torch.device("meta"))["labels"]
        assert host_copy(labels) is batch["labels"]
        assert host_copy(labels.clone()) is None
        labels[0, 1] = 7
        assert host_copy(labels) is None
