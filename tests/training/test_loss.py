import math
import re

import pytest
import torch
from datasets import Dataset
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader

from nemo_sft import PackingCollator, PackingLeakError, PaddingCollator, SFTDataError, SFTModule, token_mean_loss
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.modeling.loss import batch_loss
from nemo_sft.packing.schedule import Geometry
from tests.training import runs, toy

EXAMPLES = toy.rows(22)
DATASET = Dataset.from_list(EXAMPLES)


class OwnModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toy.model()

    def training_step(self, batch, batch_idx):
        return token_mean_loss(self, self.model, batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=runs.LR)


def assert_exact(module, record, reference=None, label_smoothing=0.0):
    expected, losses = toy.descend(reference or toy.model(), EXAMPLES, record.steps, runs.LR, label_smoothing)
    toy.assert_same_weights(toy.weights(module), expected)
    return losses


@pytest.mark.parametrize("packing", [True, False])
def test_gradients_are_the_token_mean_however_a_step_is_split(packing):
    steps = []
    for batch_size, accumulation in [(6, 1), (2, 3), (1, 6)]:
        module, data = runs.sgd_module(), toy.data(DATASET, batch_size=batch_size, packing=packing)
        record = runs.fit(module, data, max_epochs=2, accumulate_grad_batches=accumulation)
        assert data.train_dataloader().plan.rows % 6, "the last step should be short"
        losses = assert_exact(module, record)
        assert [record.metrics[step + 1]["train_loss"] for step in range(len(losses))] == pytest.approx(
            losses, rel=1e-5
        )
        steps.append(record.steps)
    assert steps[0] == steps[1] == steps[2]


def test_logged_counts_describe_the_step():
    record = runs.fit(runs.sgd_module(), toy.data(DATASET, batch_size=2), max_steps=1, accumulate_grad_batches=2)
    examples, logged = [EXAMPLES[number] for number in record.steps[0]], record.metrics[1]
    assert logged["supervised_tokens"] == sum(label != -100 for row in examples for label in row["labels"])
    assert logged["fill"] == pytest.approx(sum(len(row["input_ids"]) for row in examples) / (4 * 32))
    assert 0 < logged["tokens_per_second"] < math.inf


def test_one_target_at_four_and_three_at_two_make_two_and_a_half():
    class Weighted(OwnModule):
        def __init__(self):
            LightningModule.__init__(self)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, batch_idx):
            return token_mean_loss(self, self.scale * batch["labels"].clamp(min=0).sum(), batch)

        validation_step = training_step

    rows = [{"input_ids": [9, 9, 9, 4], "labels": [-100, -100, -100, 4]}, {"input_ids": [9, 2, 2, 2]}]
    rows[1]["labels"] = [-100, 2, 2, 2]
    module, data = Weighted(), toy.data(*[Dataset.from_list(rows)] * 2, seq_length=4, layout="nemo")
    assert runs.lightning().validate(module, datamodule=data, verbose=False) == [{"val_loss": 2.5}]
    runs.fit(module, data, max_epochs=1, accumulate_grad_batches=2)
    assert (1 - module.scale.item()) / runs.LR == pytest.approx(2.5)


def test_accumulation_that_changes_between_epochs_stays_exact():
    module = runs.sgd_module()
    assert_exact(module, runs.fit(module, toy.data(DATASET), GradientAccumulationScheduler({0: 2, 1: 3}), max_epochs=2))


def test_a_users_own_module_gets_the_same():
    module = OwnModule()
    assert_exact(module, runs.fit(module, toy.data(DATASET), max_epochs=1, accumulate_grad_batches=4))


def test_an_ordinary_dataloader_is_exact_in_sftmodule_and_refused_where_it_cannot_be():
    loader = DataLoader(DATASET, 3, collate_fn=PackingCollator(toy.tokenizer(), shifted=False))
    module, record = runs.sgd_module(), runs.Record()
    runs.lightning(record, max_epochs=1, accumulate_grad_batches=3).fit(module, loader)
    losses = assert_exact(module, record)
    assert record.metrics[len(losses)]["train_loss"] == pytest.approx(losses[-1], rel=1e-5)
    with pytest.raises(SFTDataError, match="accumulate_grad_batches"):
        runs.lightning(max_epochs=1, accumulate_grad_batches=3).fit(OwnModule(), loader)


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"batch_size": 4}, {"batch_size": 3, "packing": False}])
def test_validation_and_test_losses_are_the_corpus_mean(settings):
    module, data = runs.sgd_module(label_smoothing=0.1), toy.data(None, DATASET, DATASET.select(range(9)), **settings)
    (validation,) = runs.lightning().validate(module, datamodule=data, verbose=False)
    (test,) = runs.lightning().test(module, datamodule=data, verbose=False)
    assert validation["val_loss"] == pytest.approx(toy.token_mean(toy.model(), EXAMPLES).item(), rel=1e-6)
    assert test["test_loss"] == pytest.approx(toy.token_mean(toy.model(), EXAMPLES[:9]).item(), rel=1e-6)


@pytest.mark.parametrize("kind", ["gpt2", "moe", "sliding"])
def test_other_architectures_with_label_smoothing(kind):
    module = runs.sgd_module(toy.model(kind), label_smoothing=0.1)
    record = runs.fit(module, toy.data(DATASET, batch_size=2), max_steps=2, accumulate_grad_batches=2)
    assert_exact(module, record, toy.model(kind), label_smoothing=0.1)


def test_lora_with_checkpointing_and_packed_attention():
    def made(**settings):
        torch.manual_seed(0)
        return runs.sgd_module(toy.model().eval(), lora={"r": 2, "target_modules": "all-linear"}, **settings)

    module, forward_passes = made(gradient_checkpointing=True, packed_attention=True), []
    module.model.base_model.model.model.layers[0].self_attn.register_forward_hook(
        lambda layer, *_: forward_passes.append(layer.training)
    )
    record = runs.fit(module, toy.data(DATASET), max_steps=3, accumulate_grad_batches=2)
    assert sum(forward_passes) == 2 * 6
    assert_exact(module, record, made().model)
    assert not torch.equal(toy.weights(module), toy.weights(made()))


def test_the_balancing_loss_of_a_mixture_of_experts_is_trained():
    def made():
        return toy.model("moe", output_router_logits=True, router_aux_loss_coef=0.5)

    module, reference, data = runs.sgd_module(made()), made(), toy.data(DATASET, batch_size=2)
    examples = [EXAMPLES[number] for number in toy.numbers(next(iter(data.train_dataloader())))]
    outputs = reference(**PaddingCollator(toy.tokenizer(), shifted=False)(examples))
    assert outputs.aux_loss > 0
    outputs.loss.backward()
    torch.optim.SGD(reference.parameters(), lr=runs.LR).step()
    runs.fit(module, data, max_steps=1)
    toy.assert_same_weights(toy.weights(module), toy.weights(reference))


def filler(packing):
    plan = toy.data(DATASET.select([0]), packing=packing).train_dataloader().plan
    return next(iter(BatchLoader(plan, Geometry(rank=1, world_size=2))))


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "moe"])
def test_a_stock_model_gives_a_filler_no_loss(kind, packing):
    assert toy.model(kind)(**filler(packing)).loss == 0


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_a_filler_gives_zero_gradients_to_every_weight(kind):
    model = toy.model(kind, output_router_logits=True)
    loss = batch_loss(model, filler(packing=True))
    (loss.cross_entropy + loss.auxiliary).backward()
    assert loss.cross_entropy == 0
    # Older releases of transformers pass over an expert that gets no token, in any batch.
    unreached = [name for name, value in model.named_parameters() if value.grad is None]
    assert all(re.search(r"experts\.\d", name) for name in unreached)
    assert not any(value.grad.any() for value in model.parameters() if value.grad is not None)


def test_mixed_precision_trains_every_weight_from_the_first_step():
    module = runs.sgd_module()
    runs.fit(module, toy.data(DATASET), max_steps=1, precision="bf16-mixed")
    assert not any(map(torch.equal, module.model.parameters(), toy.model().parameters()))


@pytest.mark.parametrize("layout", ["nemo", "megatron", "maxtext"])
def test_shifted_layouts_are_not_given_to_a_model_that_shifts(layout):
    with pytest.raises(SFTDataError, match='layout="hf"'):
        runs.fit(runs.sgd_module(), toy.data(DATASET, layout=layout), max_steps=1)


class Rebuilding(OwnModule):
    """Keeps none of the keys by which a layout could be told."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {key: batch[key] for key in ("input_ids", "labels", "position_ids")}


@pytest.mark.parametrize("layout", ["nemo", "megatron"])
def test_a_batch_that_lost_its_layouts_keys_is_still_known_to_be_shifted(layout):
    class Counting(Rebuilding):
        def validation_step(self, batch, batch_idx):
            return token_mean_loss(self, 3.0 * (batch["labels"] != -100).sum(), batch)

    # Every row's first cell has a target, which token-aligned labels would not count.
    whole = Dataset.from_list([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}] * 4)
    data = toy.data(whole, whole, seq_length=4, layout=layout)
    assert runs.lightning().validate(Counting(), datamodule=data, verbose=False) == [{"val_loss": 3}]
    with pytest.raises(SFTDataError, match=f'made with layout="{layout}"'):
        runs.lightning(max_steps=1).fit(Rebuilding(), datamodule=toy.data(whole, layout=layout))


def test_a_batch_that_a_program_turned_into_aligned_labels_is_trained():
    class Converting(OwnModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {"input_ids": batch["input_ids"], "labels": batch["labels"].roll(1, dims=1)}

    module, data = Converting(), toy.data(DATASET, layout="megatron", packing=False)
    steps = runs.fit(module, data, max_steps=2).steps
    expected, _ = toy.descend(toy.model(), DATASET.to_list(), steps, runs.LR)
    toy.assert_same_weights(toy.weights(module.model), expected)


def test_a_leaking_model_is_refused_packed_and_trained_padded():
    module = runs.sgd_module(toy.model("bloom"))
    with pytest.raises(PackingLeakError):
        runs.fit(module, toy.data(DATASET, packing=True), max_steps=1)
    record = runs.fit(module, toy.data(DATASET, packing=False, batch_size=4), max_steps=2)
    assert_exact(module, record, toy.model("bloom"))


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 2, "schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup_steps": 0.5, "schedule": "cosine"}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(settings, rates):
    module, data = SFTModule(toy.model(), 1.0, **settings), toy.data(toy.dataset(6), packing=False)
    assert runs.fit(module, data, max_epochs=2, accumulate_grad_batches=2).rates == pytest.approx(rates)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_weight_decay_spares_biases_and_norms(kind):
    decayed, spared = SFTModule(toy.model(kind), weight_decay=0.1).configure_optimizers().param_groups
    assert (decayed["weight_decay"], {value.ndim for value in decayed["params"]}) == (0.1, {2})
    assert (spared["weight_decay"], {value.ndim for value in spared["params"]}) == (0.0, {1})


@pytest.mark.parametrize(("limit", "streaming"), [(3, False), (0.4, False), (3, True)])
@pytest.mark.parametrize("own", [False, True])
def test_a_step_cut_short_by_limit_train_batches_is_the_mean_of_what_it_ran(limit, streaming, own):
    module, data = OwnModule() if own else runs.sgd_module(), toy.data(EXAMPLES, streaming=streaming)
    record = runs.fit(module, data, max_epochs=2, limit_train_batches=limit, accumulate_grad_batches=2)
    assert record.epochs == [0, 0, 0, 1, 1, 1]
    assert_exact(module, record)
    assert data.state_dict()["position"]["epoch"] == 2


def test_a_subclass_may_read_gradients_without_calling_super():
    class Watching(SFTModule):
        def on_before_optimizer_step(self, optimizer):
            pass

    loader = DataLoader(DATASET, 3, collate_fn=PackingCollator(toy.tokenizer(), shifted=False))
    module, record = Watching(toy.model(), runs.LR, optimizer=torch.optim.SGD), runs.Record()
    runs.lightning(record, max_epochs=1, accumulate_grad_batches=3).fit(module, loader)
    assert_exact(module, record)


def test_a_finished_schedule_that_is_lengthened_does_not_resume_at_zero(tmp_path):
    first, second = (SFTModule(toy.model(), 1.0, schedule="linear") for _ in range(2))
    runs.fit(first, toy.data(DATASET), max_steps=2)
    first.trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert runs.fit(second, toy.data(DATASET), max_steps=4, ckpt_path=tmp_path / "end.ckpt").rates == [0.5, 0.25]
