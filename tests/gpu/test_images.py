import pytest
import torch
from lightning import LightningModule

from nemo_sft import token_mean_loss
from nemo_sft.modeling.terms import move_batch
from tests.images.test_packs import batches_of, expected, summed, switched


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
@pytest.mark.parametrize(("share", "half"), [(False, True), (True, False), (True, True)])
def test_packs_and_trees_of_images_give_the_gradients_of_their_examples(device, family, share, half):
    def loss_of(model, batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            return token_mean_loss(LightningModule(), model, move_batch(batch, device))

    _, found = summed(switched(family).to(device), batches_of(family, share_prefixes=share), loss_of)
    _, reference = expected(family)
    error = torch.cat([(found[name].cpu() - gradient).flatten() for name, gradient in reference.items()])
    size = torch.cat([gradient.flatten() for gradient in reference.values()])
    assert error.norm() < (0.15 if half else 1e-2) * size.norm()
