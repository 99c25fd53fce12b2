"""Peak memory and time of one forward and backward pass with a 150,000-token vocabulary, by how the loss is computed.

    python benchmarks/loss_memory.py [--targets 8192 81920] [--hidden-size 16] [--bf16] [--losses nemo_sft TRL]

The model is one narrow layer, so that the logits would be nearly all of the memory. A wider model adds the gradient of
its output layer, whatever the loss. Each figure is from a process of its own: on a GPU the allocator's peak and the
time by the clock, and on a CPU the growth of peak resident memory and the processor's time.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, LlamaConfig

from nemo_sft.modeling.loss import batch_loss

ROW_TARGETS = 256
Loss = Callable[[dict], Tensor]


def ours(model: nn.Module) -> Loss:
    return lambda batch: batch_loss(model, batch).cross_entropy


def trl(model: nn.Module) -> Loss:
    """The loss of `SFTTrainer`, without the entropy and accuracy that it also logs."""
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model)
    return lambda batch: -model(**batch, fused_lm_head=True).log_probs.sum()


def torchs(model: nn.Module) -> Loss:
    def loss(batch: dict) -> Tensor:
        hidden = model.model(batch["input_ids"], use_cache=False).last_hidden_state[:, :-1].flatten(0, 1)
        targets, options = batch["labels"][:, 1:].flatten(), nn.LinearCrossEntropyOptions()
        return nn.functional.linear_cross_entropy(
            hidden, model.lm_head.weight, targets, reduction="sum", options=options
        )

    return loss


def own(model: nn.Module) -> Loss:
    return lambda batch: model(**batch, num_items_in_batch=1).loss


LOSSES = {"nemo_sft": ours, "TRL": trl, "torch": torchs, "own": own}
INSTALLED = {"TRL": find_spec("trl") is not None, "torch": hasattr(nn, "LinearCrossEntropyOptions")}


def peak_bytes_and_seconds() -> tuple[int, float]:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated(), time.perf_counter()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, time.process_time()


def measure(name: str, targets: int, settings: argparse.Namespace) -> tuple[float, float, float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = {"hidden_size": settings.hidden_size, "intermediate_size": 16, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=settings.vocabulary, num_attention_heads=2, **shape)
    loss_of = LOSSES[name](AutoModelForCausalLM.from_config(config).to(device))
    for size in ((1, 8), (targets // ROW_TARGETS, ROW_TARGETS + 1)):
        ids, before = torch.randint(settings.vocabulary, size, device=device), peak_bytes_and_seconds()
        with torch.autocast(device, torch.bfloat16, enabled=settings.bf16):
            loss = loss_of({"input_ids": ids, "labels": ids, "use_cache": False})
        loss.backward()
    after = peak_bytes_and_seconds()
    return (after[0] - before[0]) / 1e9, after[1] - before[1], loss.item() / targets


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", type=int, nargs="+", default=[8192, 81920], help=f"multiples of {ROW_TARGETS}")
    parser.add_argument("--hidden-size", type=int, default=16)
    parser.add_argument("--vocabulary", type=int, default=150_000)
    parser.add_argument("--bf16", action="store_true", help="use autocast, and not float32")
    installed = [name for name in LOSSES if INSTALLED.get(name, name != "own")]
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=installed, help="own holds all the logits")
    settings = parser.parse_args()
    print("| Loss | Targets | Added peak memory | Seconds | Mean loss |\n| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for targets in settings.targets:
            for name in settings.losses:
                memory, seconds, loss = pool.submit(measure, name, targets, settings).result()
                print(f"| {name} | {targets:,} | {memory:.2f} GB | {seconds:.1f} | {loss:.4f} |", flush=True)
