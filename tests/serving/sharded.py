"""Two ranks that each hold half of the weights save one whole folder. DeepSpeed's launch runs this too."""

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import AutoModelForCausalLM

from nemo_sft import SFTModule
from tests.training import runs, toy


class Fsdp(DDPStrategy):
    """Wraps as Lightning's FSDPStrategy does, which refuses a CPU."""

    def configure_ddp(self):
        layers = ModuleWrapPolicy({type(each) for each in self.model.modules() if hasattr(each, "self_attn")})
        self.model = FullyShardedDataParallel(
            self.model, auto_wrap_policy=layers, device_id=torch.device("cpu"), use_orig_params=True
        )


def network():
    """Adapters must add the row of a token that it never learned, wherever that row is held."""
    model = toy.model(tie_word_embeddings=True)
    model.lm_head.weight.data[toy.FIRST_NUMBER] = model.lm_head.weight.data[-1]
    return model


def trained(folder, strategy, **arguments):
    module = runs.sgd_module(network(), **arguments)
    runs.fit(module, toy.data(toy.rows(8)), max_steps=1, devices=2, strategy=strategy)
    module.save_pretrained(folder)
    return module


def save_all(folder, zero3):
    trained(folder / "ddp", "ddp")
    trained(folder / "fsdp", Fsdp())
    trained(folder / "zero3", zero3())
    for name, strategy in {"ddp": "ddp", "fsdp": Fsdp(), "zero3": zero3()}.items():
        torch.manual_seed(0)
        trained(folder / f"{name} adapter", strategy, lora={}).save_pretrained(folder / f"{name} merged", merge=True)
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(folder / "ddp")
    fully_shard(model.model.layers[0])
    SFTModule(fully_shard(model)).save_pretrained(folder / "fsdp2", tokenizer=toy.tokenizer())
    return str(folder)
