import pytest
import torch

from nemo_sft.modeling.loss import batch_loss
from nemo_sft.modeling.terms import move_batch
from tests.training.heads import HEADS, TILE, Wide, made_up, small_tiles, with_gradients, written_out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("head", ["tied", "lora", "quantised"])
def test_tiles_give_the_gradients_of_the_models_own_logits(device, head, dtype):
    """On a GPU, half-precision tiles are added to the float32 gradient by another kernel."""
    model, (batch, terms) = HEADS[head]().to(device), made_up()
    batch = move_batch(batch, device)
    batch_loss(model, batch, terms=terms)
    with small_tiles(), Wide() as wide:
        with torch.autocast(device.type, torch.bfloat16 if dtype == torch.float32 else dtype, dtype != torch.float32):
            loss = batch_loss(model, batch, 0.1, terms=terms).cross_entropy
        found = with_gradients(model, loss)
    assert wide.most_cells <= 2 * TILE
    for name, expected in with_gradients(model, written_out(model, batch, terms)).items():
        assert (found[name] - expected).norm() < (1e-2 if dtype == torch.float32 else 0.1) * expected.norm()
