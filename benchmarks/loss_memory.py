"""Peak memory of one forward and backward pass with a 150,000-token vocabulary, by how the loss is computed.

    python benchmarks/loss_memory.py

The model is one narrow layer, so that the logits are nearly all of the memory. It runs in bf16 on 2,048 targets. Each
figure is from a process of its own: on a GPU the allocator's peak, and on a CPU the growth of peak resident memory.
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import torch
from accelerate.utils import convert_outputs_to_fp32
from transformers import AutoModelForCausalLM, LlamaConfig

from nemo_sft.modeling.loss import batch_loss

VOCABULARY, TOKENS = 150_000, 2048
LOSSES = {
    "nemo_sft": lambda model, batch: batch_loss(model, batch).cross_entropy,
    "The model's own": lambda model, batch: model(**batch).loss,
}


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(loss: str, upcast: bool) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, **shape)).to(device)
    model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    if upcast:
        model.forward = convert_outputs_to_fp32(model.forward)
    for length in (8, TOKENS + 1):
        ids, before = torch.randint(VOCABULARY, (1, length), device=device), peak_bytes()
        LOSSES[loss](model, {"input_ids": ids, "labels": ids, "use_cache": False}).backward()
    return (peak_bytes() - before) / 2**30


if __name__ == "__main__":
    print(f"The logits take {2 * VOCABULARY * TOKENS / 2**30:.2f} GiB in bf16.\n")
    print("| Loss | As Lightning runs it | As Trainer runs it, with float32 outputs |\n| --- | --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in LOSSES:
            lightning, trainer = pool.map(measure, [name] * 2, [False, True])
            print(f"| {name} | {lightning:.2f} GiB | {trainer:.2f} GiB |")
