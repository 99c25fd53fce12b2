"""Batches without an image, on the device."""

import pytest
import torch

from nemo_sft import PaddingCollator, make_sft_dataset
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.terms import move_batch
from nemo_sft.modeling.tower_passes import expect_images
from nemo_sft.tokenization.loading import images_of
from tests.images import training
from tests.images.families import FAMILIES, tiny_model, tiny_processor

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_text_gives_the_projector_a_gradient_of_zeros(family, sharded, dtype):
    model, processor = tiny_model(family).to("cuda", dtype), tiny_processor(family)
    batch = move_batch(PaddingCollator(processor)(list(make_sft_dataset(training.rows("tt"), processor))), model.device)
    alone = batch_loss(model, batch).cross_entropy.detach()
    expect_images(model, images_of(processor), sharded=sharded, certain=True)
    (loss := batch_loss(model, batch).cross_entropy).backward()
    torch.testing.assert_close(loss.detach(), alone)
    gradients = [weight.grad for name, weight in model.named_parameters() if training.part_of(name) == "projector"]
    assert gradients
    assert all(each is not None and not each.any() for each in gradients)


def test_both_trainers_train_the_tower_in_mixed_precision(tmp_path):
    data, before = training.rows("0t1t"), training.weights(tiny_model("idefics3"))
    on_gpu = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"}
    module, _ = training.lightning("idefics3", data, module={"train_tower": True}, trainer=on_gpu)
    run = training.packed_trainer(tmp_path, "idefics3", data, None, {"use_cpu": False, "bf16": True}, train_tower=True)
    run.train()
    for model in (module.model, run.model):
        assert training.moved(before, training.weights(model.cpu())) == {"tower", "projector", "language"}
