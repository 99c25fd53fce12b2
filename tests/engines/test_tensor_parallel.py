"""Tensor parallelism in both trainers, alone and beside FSDP2, against plain descent on one example at a time."""

from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from nemo_sft import PackedTrainer, PackingCollator, SFTModule, token_mean_loss
from nemo_sft.core.errors import OptionError
from tests.engines import sharding
from tests.engines.cases import RANK, play, results_of
from tests.engines.test_shared_packs import ROWS, WORLD, Recorded, assert_same, steps_of
from tests.training import forms, runs, toy
from tests.training.launching import launch

DATA = {
    "packs": (ROWS, {}),
    "weighted trees": (toy.weighted(toy.related_rows(17)), {"share_prefixes": True}),
    "padded rows": (ROWS, {"packing": False}),
}
LONG_RUN = forms.answers(40)
HAS_PLANS = hasattr(getattr(transformers, "distributed", None), "DistributedConfig")


def split_layers(module):
    mesh, model = module.device_mesh, module.model
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tensor_parallel"], plan)
    parallelize_module(model, mesh["tensor_parallel"], {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    for each in [*model.model.layers, model] if WORLD > 2 else ():
        fully_shard(each, mesh=mesh["data_parallel"])


class Split(SFTModule):
    configure_model = split_layers


class OwnModule(LightningModule):
    configure_model = split_layers

    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        return token_mean_loss(self, self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), runs.LR)


def lightning(*callbacks, **settings):
    strategy = ModelParallelStrategy(data_parallel_size=WORLD // 2, tensor_parallel_size=2)
    return runs.lightning(*callbacks, devices=WORLD, strategy=strategy, **{"max_epochs": 1} | settings)


def in_lightning(rows, options, folder, resume=None, **settings):
    module = Split(toy.model(), runs.LR, optimizer=partial(torch.optim.SGD, lr=runs.LR))
    recorded, saving = Recorded(module.model), ModelCheckpoint(folder, "last", every_n_train_steps=2)
    trainer = lightning(recorded, saving, accumulate_grad_batches=2, **settings)
    trainer.fit(module, datamodule=toy.data(rows, rows, **options), ckpt_path=resume and resume / "last.ckpt")
    module.save_pretrained(folder / "saved")
    return recorded.outcome(module.model, val_loss=float(trainer.callback_metrics.get("val_loss", 0)))


def in_packedtrainer(rows, options, folder):
    arguments = runs.training_arguments(folder, gradient_accumulation_steps=2)
    # Accelerate allows tensor parallelism only in this kind of run. The device stays the CPU.
    PartialState().distributed_type = DistributedType.MULTI_GPU
    config = transformers.distributed.DistributedConfig(tp_size=2, fsdp_size=WORLD // 2)
    model = AutoModelForCausalLM.from_pretrained(folder.parent / "model", distributed_config=config)
    trainer = PackedTrainer(model, arguments, None, rows, rows, toy.tokenizer(), seq_length=32, **options)
    recorded, step = Recorded(model), trainer.training_step

    def recording(model, batch, *more):
        recorded.on_train_batch_start(trainer.state, None, batch, 0)
        return step(model, batch, *more)

    trainer.training_step = recording
    trainer.train()
    trainer.save_model(folder / "saved")
    with pytest.raises(OptionError, match="gather each prediction"):
        trainer.predict(ROWS)
    return recorded.outcome(model, val_loss=trainer.evaluate()["eval_loss"])


TRAINERS = {"lightning": in_lightning} | ({"trainer": in_packedtrainer} if HAS_PLANS else {})


def resumes(folder):
    before = in_lightning(LONG_RUN, {}, folder, max_steps=2)
    return {"before": before, "after": in_lightning(LONG_RUN, {}, folder / "later", resume=folder)}


def own_loader(kind, folder):
    """No plan tells a step's weight, so the ranks add it up, and SFTModule guesses it until the step's last batch."""
    module = OwnModule(toy.model()) if kind == "own module" else Split(toy.model(), runs.LR, optimizer=torch.optim.SGD)
    collator = PackingCollator(toy.tokenizer())
    loader, recorded = DataLoader(ROWS[:12], 3, collate_fn=collator), Recorded(module.model)
    lightning(recorded, accumulate_grad_batches=1 if kind == "own module" else 2).fit(module, loader)
    return recorded.outcome(module.model)


def stated_ranks(folder):
    """As under Megatron, only the first process of each group reads the data."""
    if RANK % 2:
        return {"steps": []}
    data = toy.data(ROWS, data_parallel_rank=RANK // 2, data_parallel_size=WORLD // 2, layout="megatron")
    return {"steps": [sorted(set(toy.numbers({"inputs": batch["tokens"]}))) for batch in data.train_dataloader()]}


def with_shared_packs(folder):
    for run in TRAINERS.values():
        with pytest.raises(OptionError, match="together with tensor parallelism"):
            run(ROWS, {"sequence_parallel": 2}, folder)
    return {}


def cases_of(part):
    cases = {f"own loader-{kind}": partial(own_loader, kind) for kind in ("own module", "SFTModule")}
    for kind, run in TRAINERS.items():
        cases |= {f"{kind}-{name}": partial(run, *data) for name, data in DATA.items()}
    # transformers refuses to checkpoint the optimiser of a model that it has split.
    return cases | {"resume": resumes, "with shared packs": with_shared_packs, "stated ranks": stated_ranks}


def every(*kinds):
    parts = ["2", "4"] if "fsdp2" in sharding.ENGINES else ["2"]
    names = [(part, name) for part in parts for name in cases_of(part) if name.split("-")[0] in kinds]
    return pytest.mark.parametrize(("part", "name"), names)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @cache
    def launch_once(part):
        folder = tmp_path_factory.mktemp(part)
        toy.model().save_pretrained(folder / "model")
        return folder, launch(__name__, part, folder, int(part))[1]

    def results(part, name):
        folder, ranks = launch_once(part)
        return folder / name, results_of(ranks, name)

    return results


def descended(rows, steps):
    assert sorted(toy.flat(steps)) == list(range(len(rows)))
    toy.descend(model := toy.model(), rows, steps, runs.LR)
    return model


@every(*TRAINERS)
def test_training_validation_and_saving_equal_one_process(launched, part, name):
    (folder, ranks), (rows, _) = launched(part, name), DATA[name.split("-")[1]]
    model = descended(rows, steps_of(ranks, 2))
    assert_same(ranks[0]["weights"], model)
    assert_same(AutoModelForCausalLM.from_pretrained(folder / "saved").state_dict(), model)
    for rank in ranks:
        assert rank["val_loss"] == pytest.approx(toy.token_mean(model, rows).item(), rel=1e-4)


@every("resume")
def test_a_run_resumes_within_an_epoch(launched, part, name):
    _, ranks = launched(part, name)
    before, after = (steps_of([rank[key] for rank in ranks], 2) for key in ("before", "after"))
    assert len(before) == 2
    assert_same(ranks[0]["after"]["weights"], descended(LONG_RUN, before + after))


@every("own loader")
def test_a_loader_of_the_users_own_is_exact(launched, part, name):
    _, ranks = launched(part, name)
    assert_same(ranks[0]["weights"], descended(ROWS[:12], steps_of(ranks, 2)))


@every("stated ranks")
def test_an_own_loop_takes_the_share_that_it_states(launched, part, name):
    _, ranks = launched(part, name)
    assert sorted(toy.flat(toy.flat(rank["steps"] for rank in ranks))) == list(range(len(ROWS)))


@every("with shared packs")
def test_sequence_parallelism_is_refused_beside_it(launched, part, name):
    assert launched(part, name)[1] == [{}] * int(part)


if __name__ == "__main__":
    play(cases_of)
    dist.destroy_process_group()
