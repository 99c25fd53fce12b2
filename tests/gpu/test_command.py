"""`nemo-sft train` with the defaults of a GPU."""

import pytest

from tests.cli.conftest import here, tiny_chat_model  # noqa: F401
from tests.cli.runs import logged, reply_loss, settings_of, train

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("flags", ["", "--lora --gradient-checkpointing"])
def test_a_run_in_the_devices_precision(flags):
    """On a machine with several GPUs, it takes the first."""
    import torch

    assert "1 x cuda" in train(f"chats.jsonl --model tiny --output out --val val.jsonl --learning-rate 1e-2 {flags}")
    assert settings_of("out")["bf16"] == (torch.cuda.get_device_capability()[0] >= 8)
    before, *_, after = logged("out", "eval_loss").values()
    assert after == pytest.approx(reply_loss("out", "val.jsonl"), rel=0.05)
    assert after < before
