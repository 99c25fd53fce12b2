"""Run by test_deepspeed.py as each rank: the real DeepSpeed engine, on a CPU."""

import sys
import warnings
from functools import partial
from pathlib import Path

import deepspeed
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch.utils.data import DataLoader

from nemo_sft import PackingCollator, PackingLeakError, SFTDataError, check_isolation
from nemo_sft.modeling.isolation import most_tokens_together, why_no_packs, why_no_trees
from tests.serving import sharded
from tests.training import architectures, forms, runs, tiled_ranks, toy
from tests.training.heads import HEADS
from tests.training.test_loss import OwnModule
from tests.training.two_ranks import EXAMPLES, RANK, saver

# DeepSpeed would compile this operator, which only speeds up gloo.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
ACCUMULATION = 4


class OnCpu(DeepSpeedStrategy):
    """Lightning's strategy, without its demand for CUDA devices."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def gathered_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return toy.weights(model)


def on_two_ranks(stage):
    small = {"allgather_bucket_size": 10**5, "reduce_bucket_size": 10**5, "overlap_comm": False}
    return {"strategy": OnCpu(stage=stage, **small), "devices": 2, "accumulate_grad_batches": ACCUMULATION}


def lightning_run(stage, source=EXAMPLES, *callbacks, module=None, ckpt_path=None, **options):
    module, record = module or runs.sgd_module(), runs.Record()
    trainer = runs.lightning(record, *callbacks, max_epochs=2, **on_two_ranks(stage))
    with warnings.catch_warnings(record=True) as caught:
        trainer.fit(module, datamodule=toy.data(source, **options), ckpt_path=ckpt_path)
    return {
        "steps": record.steps,
        "weights": gathered_weights(module),
        "losses": [metrics.get("train_loss") for step, metrics in record.metrics.items() if step],
        "warnings": " ".join(str(each.message) for each in caught),
    }


def refusal(action, kind=SFTDataError):
    try:
        action()
    except kind as error:
        return str(error)


def isolation_verdict(name):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    model = architectures.build(name)
    optimizer = torch.optim.AdamW(model.parameters())
    deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return refusal(lambda: check_isolation(model), PackingLeakError)


def verdicts_before_an_engine(name):
    """What each form's trial says of a model that `zero.Init` has partitioned, and the weights that stay gathered."""
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        model = architectures.build(name, pad_token_id=None)
    verdicts = [why_no_trees(model, 64, 64), why_no_packs(model, 64, 64), most_tokens_together(model)]
    return verdicts, sum(weight.numel() for weight in model.parameters())


def tiling_verdict(kind):
    sharding = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    sharding |= {"reduce_bucket_size": 10**5, "stage3_prefetch_bucket_size": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": sharding, "zero_allow_untested_optimizer": True}
    model, reference = HEADS[kind](), tiled_ranks.trained_alone(HEADS[kind](), [0, 1])
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], tiled_ranks.LR)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"gradient_clipping": 0})

    def descend(loss):
        engine.backward(loss)
        engine.step()

    return tiled_ranks.verdict(engine, reference, descend)


def tiles(folder):
    """DeepSpeed replaces torch's `linear` for good, so this has its own processes."""
    deepspeed.init_distributed("gloo")
    return {kind: tiling_verdict(kind) for kind in tiled_ranks.KINDS}


def lightning(folder):
    results = {stage: lightning_run(stage) for stage in (1, 3)}
    results[2] = lightning_run(2, EXAMPLES, saver(folder / "saved", 1))
    results["own module"] = lightning_run(2, module=OwnModule())
    results["stream"] = lightning_run(2, streaming=True)
    for done in (1, len(results[2]["steps"]) // 2):
        results["resumed", done] = lightning_run(2, ckpt_path=folder / "saved" / f"{done}.ckpt")
    results["hybrid"] = lightning_run(3, module=runs.sgd_module(forms.network("lfm2")))
    chats = {"chat_template": forms.TEMPLATE, "seq_length": 96}
    results["trees"] = lightning_run(3, forms.chats(12), **chats)
    # The schedule makes Lightning ask for the loader before it reads the checkpoint, whose batches are packs.
    scheduled = partial(runs.sgd_module, schedule="linear")
    packs = forms.chats(12), saver(folder / "packs", 1)
    results["packs"] = lightning_run(2, *packs, module=scheduled(), share_prefixes=False, **chats)
    results["resumed packs"] = lightning_run(
        2, packs[0], module=scheduled(), ckpt_path=folder / "packs/1.ckpt", **chats
    )
    limited = runs.lightning(max_epochs=1, limit_train_batches=6, **on_two_ranks(2))
    results["limited"] = refusal(lambda: limited.fit(runs.sgd_module(), datamodule=toy.data(EXAMPLES)))
    loader = DataLoader(EXAMPLES[:8], collate_fn=PackingCollator(toy.tokenizer(), shifted=False))
    results["own loader"] = refusal(lambda: runs.lightning(**on_two_ranks(2)).fit(runs.sgd_module(), loader))
    for name in ("llama", "qwen3_moe", "bloom", "mamba", "recurrent_gemma"):
        results["isolation", name] = isolation_verdict(name)
    for name in ("llama", "qwen3_moe", "lfm2"):
        results["before an engine", name] = verdicts_before_an_engine(name)
    results["served"] = sharded.save_all(folder / "served", lambda: on_two_ranks(3)["strategy"])
    return results


def packed_trainer(folder):
    def run(stage, checkpoint=None):
        automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        config = {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
        config |= automatic
        arguments = {"deepspeed": config, "use_cpu": False, "gradient_accumulation_steps": ACCUMULATION}
        arguments |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2}
        trainer = runs.packed_trainer(folder / str(stage), EXAMPLES, arguments=arguments)
        trainer.train(checkpoint)
        assert trainer.is_deepspeed_enabled
        return {"steps": trainer.steps, "weights": gathered_weights(trainer.model)}

    return {2: run(2), "resumed": run(2, str(folder / "2" / "checkpoint-2")), 3: run(3)}


if __name__ == "__main__":
    part, folder = sys.argv[1], Path(sys.argv[2])
    torch.save(
        {"lightning": lightning, "hf": packed_trainer, "tiles": tiles}[part](folder), folder / f"{part}-{RANK}.pt"
    )
