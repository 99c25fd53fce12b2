"""Two real ranks, of which one often has no image or only a filler, train as one process does."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from nemo_sft.modeling.models import is_sharded
from nemo_sft.serving.folder import gathered_state
from tests.images import training
from tests.images.families import FAMILIES, picture
from tests.images.training import assert_same, rows
from tests.training.launching import launch

# A row a batch: steps with an image on either rank, on neither, and beside a filler.
KINDS = "0ttt" + "t12"
ONE_A_BATCH = {"packing": False, "shuffle": False}
TOWER, LORA = {"train_tower": True}, {"lora": {"target_modules": "all-linear"}}
# Unlike plain descent, this tells a gradient of zeros from none.
MOMENTUM = {"optimizer": lambda weights: torch.optim.SGD(weights, 0.03, momentum=0.9, foreach=False)}
STREAM = {"streaming": True, "buffer_size": 4, "seq_length": 64}


def layers_of(model):
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    return [layer for each in lists for layer in each]


class Fsdp1(DDPStrategy):
    """Wraps as Lightning's FSDPStrategy does, which refuses a CPU."""

    def configure_ddp(self):
        policy = ModuleWrapPolicy(set(map(type, layers_of(self.model))))
        self.model = FullyShardedDataParallel(
            self.model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
        )


class Fsdp2(DDPStrategy):
    def configure_ddp(self):
        model = self.lightning_module.model
        embeddings = model.get_input_embeddings()
        apart = [] if embeddings.weight is model.get_output_embeddings().weight else [embeddings]
        for each in [*layers_of(model), *apart, model]:
            fully_shard(each, reshard_after_forward=True)

    def _register_ddp_hooks(self):
        pass


def zero(stage):
    from tests.training.deepspeed_runs import on_two_ranks

    return on_two_ranks(stage)["strategy"]


STRATEGIES = {"ddp": lambda: "ddp", "fsdp1": Fsdp1, "fsdp2": Fsdp2, "zero2": lambda: zero(2), "zero3": lambda: zero(3)}
# The strategy, the family, the module's settings and the data's.
CASES = {
    "ddp, projector": ("ddp", "idefics3", {}, ONE_A_BATCH),
    "ddp, tower with unused weights": ("ddp", "llava", TOWER, ONE_A_BATCH),
    "ddp, lora in trees": ("ddp", "llava", TOWER | LORA, {"share_prefixes": True, "seq_length": 48}),
    "ddp, checkpointing": ("ddp", "llava", TOWER | {"gradient_checkpointing": True}, {"seq_length": 48}),
    "fsdp1, projector": ("fsdp1", "idefics3", {}, ONE_A_BATCH),
    "fsdp1, tower in packs": ("fsdp1", "llava", TOWER, {"seq_length": 48}),
    "fsdp1, stream": ("fsdp1", "llava", {"lora": {"target_modules": ["q_proj"]}}, STREAM),
    "fsdp1, stream that starts with text": ("fsdp1", "llava", {}, STREAM | ONE_A_BATCH),
    "zero2, tower": ("zero2", "llava", TOWER, ONE_A_BATCH),
    "zero3, projector": ("zero3", "idefics3", {}, ONE_A_BATCH),
}
# FSDP2 records events on its streams, which the CPU's lack in older releases of torch.
if hasattr(torch.cpu.Stream, "record_event"):
    CASES |= {f"fsdp2, {family}": ("fsdp2", family, TOWER, ONE_A_BATCH) for family in FAMILIES}
    CASES["fsdp2, packs with masks of our own"] = ("fsdp2", "gemma3", {}, {"seq_length": 64})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a stream with no image in its first file, by which it is judged."""
    folder = tmp_path_factory.mktemp("ranks")
    picture(0).save(folder / "0.png")
    text, image = {"question": "Is it?", "answer": "no"}, {"image": "0.png"}
    for name, own in {"a": [text] * 2, "b": [text, text | image, text, text]}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, own)))
    return folder


def in_lightning(folder, case, ranks):
    strategy, family, settings, options = CASES[case]
    trainer = {"devices": 2, "strategy": STRATEGIES[strategy]()} if ranks == 2 else {"accumulate_grad_batches": 2}
    torch.manual_seed(0)
    data = str(folder / "*.jsonl") if "starts with text" in case else rows(KINDS)
    module, steps = training.lightning(family, data, val=data, module=MOMENTUM | settings, trainer=trainer, **options)
    root = module.trainer.strategy.model if strategy == "fsdp1" else module
    state = gathered_state(root, keep=True) if is_sharded(module) else module.state_dict()
    return {"steps": steps, "weights": dict(state), "loss": module.trainer.callback_metrics["val_loss"].item()}


def in_packedtrainer(folder, find_unused, ranks):
    arguments = {"gradient_accumulation_steps": 2 // ranks, "per_device_eval_batch_size": 1}
    arguments |= {"ddp_find_unused_parameters": find_unused} | ({"ddp_backend": "gloo"} if ranks == 2 else {})
    data = rows(KINDS)
    run = training.packed_trainer(folder, "llava", data, None, arguments, eval_dataset=data, **TOWER | ONE_A_BATCH)
    run.train()
    results = {"steps": training.steps_of(run, 4), "weights": training.weights(run.model)}
    return results | {"loss": run.evaluate()["eval_loss"], "predicted loss": run.predict(data).metrics["test_loss"]}


@pytest.fixture(scope="module")
def two_ranks(folder):
    # DeepSpeed replaces torch's `linear` for good, so it has its own processes.
    return {part: launch(__name__, part, folder, DS_ACCELERATOR="cpu")[1][0] for part in ("torch", "zero")}


@pytest.mark.parametrize("case", CASES)
def test_lightning(two_ranks, case, folder):
    assert_same(two_ranks["zero" if "zero" in case else "torch"][case], in_lightning(folder, case, 1))


@pytest.mark.parametrize("find_unused", [False, True])
def test_packedtrainer(two_ranks, find_unused, tmp_path):
    found = two_ranks["torch"][find_unused]
    assert_same(found, in_packedtrainer(tmp_path, find_unused, 1))
    assert_same(found["weights"], training.by_hand("llava", KINDS, found["steps"], train_tower=True))


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2])
    results = {}
    for case in (case for case in CASES if ("zero" in case) == (part == "zero")):
        print(case, flush=True)
        results[case] = in_lightning(folder, case, 2)
    if part == "torch":
        results |= {find_unused: in_packedtrainer(folder, find_unused, 2) for find_unused in (False, True)}
    torch.save(results, folder / f"{part}-{dist.get_rank()}.pt")
