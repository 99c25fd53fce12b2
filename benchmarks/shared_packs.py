"""Each rank's peak activation memory in one training step on a long example, by `sequence_parallel`.

    python benchmarks/shared_packs.py [--tokens 4096] [--ranks 1 2 4] [--checkpointing]

The model has SmolLM2-135M's shape, whose nine heads divide by neither 2 nor 4. The second half of the example is
trained, so the last rank has the most to score. The step is one that accumulates: the weights and their gradients exist
before it, and DDP averages nothing. All that it adds is counted: on a GPU by the allocator, and on a CPU (Linux only)
as resident memory.
"""

import argparse
import os
import re
import socket
from pathlib import Path
from typing import Any

import lightning
import torch
import transformers
from tokenizers import Tokenizer, models

from nemo_sft import SFTDataModule, SFTModule

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
VOCABULARY = 49_152


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


class Measured(SFTModule):
    def on_train_batch_start(self, *_: Any) -> None:
        for weight in self.parameters():
            weight.grad = torch.zeros_like(weight)
        # DDP's buckets are as large as the weights, and become resident only when they are first filled.
        self.trainer.strategy.model.require_backward_grad_sync = False
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()
        else:
            Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
            self.before = resident("VmRSS")

    def optimizer_zero_grad(self, *_: Any) -> None:
        """The gradients stay allocated, as they do while a step accumulates."""

    def on_after_backward(self) -> None:
        self.added = (
            torch.cuda.max_memory_allocated() if self.device.type == "cuda" else resident("VmHWM")
        ) - self.before


def measure(rank: int, ranks: int, port: int, args: argparse.Namespace, results: Any) -> None:
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank}
    os.environ.update({name: str(value) for name, value in group.items()})
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        max_position_embeddings=args.tokens,
        **SHAPE,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    module = Measured(model, optimizer=torch.optim.SGD, gradient_checkpointing=args.checkpointing)
    words = Tokenizer(models.WordLevel({f"<{each}>": each for each in range(VOCABULARY)}, "<0>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<2>")
    ids, prompt = torch.randint(3, VOCABULARY, (args.tokens,)).tolist(), args.tokens // 2
    rows = [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}]
    data = SFTDataModule(rows, tokenizer=tokenizer, seq_length=args.tokens, sequence_parallel=ranks)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    precision = "bf16-mixed" if torch.cuda.is_available() else "32-true"
    trainer = lightning.Trainer(
        devices=ranks, strategy="ddp" if ranks > 1 else "auto", precision=precision, max_steps=1, **quiet
    )
    trainer.fit(module, datamodule=data)
    results.put((module.added / 1e9, float(trainer.callback_metrics["train_loss"])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4], help="the first is the baseline")
    parser.add_argument("--checkpointing", action="store_true")
    args, rows = parser.parse_args(), []
    # Else the C library keeps freed blocks, and resident memory would count them.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for ranks in args.ranks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        torch.multiprocessing.spawn(measure, (ranks, port, args, results), nprocs=ranks)
        rows.append((ranks, *max(results.get() for _ in range(ranks))))
    print(
        f"| `sequence_parallel`, {args.tokens:,} tokens | The fullest rank | Share | Loss |\n| --- | --- | --- | --- |"
    )
    for ranks, added, loss in rows:
        print(f"| {ranks} | {added:.2f} GB | {added / rows[0][1]:.0%} | {loss:.4f} |")


if __name__ == "__main__":
    main()
