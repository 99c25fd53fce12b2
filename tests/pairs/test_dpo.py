"""The DPO recipe, against TRL's DPOTrainer and against each side run alone."""

import pytest
import torch
from datasets import Dataset
from lightning.pytorch import Callback
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer

from nemo_sft import make_preference_dataset
from tests.pairs import toy as pairs
from tests.training import runs, toy

TEXTS = [
    {
        key.removesuffix("_ids"): "".join(f" w{id_}" for id_ in ids).removeprefix(" " * (key == "prompt_ids"))
        for key, ids in row.items()
    }
    for row in pairs.rows(9)
]


def gradients(network):
    return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.requires_grad])


class Ours(Callback):
    loss = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.loss += outputs["loss"].item()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients = gradients(module)


class Theirs(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.gradients = gradients(model)


@pytest.fixture(scope="module")
def trl_step(tmp_path_factory):
    """One step on all the pairs, which TRL tokenises itself."""
    adapted, seen = pairs.dpo_module().model, Theirs()
    reference = toy.model()
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    step = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "max_steps": 1, "max_grad_norm": 0.0}
    config = DPOConfig(str(tmp_path_factory.mktemp("trl")), **quiet, **step)
    trainer = DPOTrainer(
        adapted, reference, config, train_dataset=Dataset.from_list(TEXTS), processing_class=toy.tokenizer()
    )
    trainer.add_callback(seen)
    return trainer.train_dataset, trainer.train().training_loss, seen.gradients


@pytest.mark.parametrize("options", [{"share_prefixes": True}, {"batch_size": 2}, {"packing": False}], ids=str)
def test_loss_and_gradients_are_trls(trl_step, options):
    tokenised, loss, expected = trl_step
    dataset, seen = make_preference_dataset(TEXTS, toy.tokenizer()), Ours()
    for key in dataset.column_names:
        theirs = key if key in tokenised.column_names else key.replace("_ids", "_input_ids")
        assert list(dataset[key]) == list(tokenised[theirs])
    runs.fit(
        pairs.dpo_module(), toy.data(dataset, seq_length=48, **options), seen, max_steps=1, accumulate_grad_batches=9
    )
    assert abs(loss - 0.6931) > 0.005
    assert seen.loss == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(seen.gradients, expected, atol=1e-5 * expected.abs().max().item(), rtol=1e-4)
