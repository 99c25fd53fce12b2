"""Trained tokens a second, beside TRL's packed and padded training.

    CPU:  python benchmarks/training.py CORPUS.jsonl
    GPU:  python benchmarks/training.py CORPUS.jsonl --steps 50 [--trl-attention flash_attention_2]

Every contender trains the same weights for one epoch on the same conversations, assistant turns only, in a
transformers Trainer with the same optimiser and precision, and without activation checkpointing (TRL's default, which
would slow it). A step holds about `seq_length` real tokens. The clock covers collating, forward, backward and the
optimiser, after a warm-up; preparing the data is left out. The first step's loss shows that the work is the same.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from typing import Any, NamedTuple

import torch
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

from nemo_sft import PackedTrainer, make_sft_dataset, use_packed_attention

CONTENDERS = {
    "ours": "nemo_sft, packed",
    "trl-packed": "TRL, packed",
    "trl-padded": "TRL, padded",
    # No padding and no dense mask: as quick as packing on a CPU, but it leaves a GPU mostly idle.
    "trl-single": "TRL, one row a pass",
}


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    steps: int
    trained_tokens: int
    first_loss: float


class Clock(TrainerCallback):
    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = _now()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.elapsed = [end - start for start, end in zip(self.began, _now(), strict=True)]


def _now() -> tuple[float, float]:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter(), time.process_time()


def take_rows(corpus: str, tokenizer: Any, seq_length: int, steps: int) -> tuple[list[dict], int]:
    """The first conversations that fill `steps` packs, as a long epoch's are filled, and their tokens. None is cut."""
    rows, total, budget = [], 0, steps * seq_length
    with open(corpus, encoding="utf-8") as file:
        for row in map(json.loads, file):
            length = len(tokenizer.apply_chat_template(row["messages"])["input_ids"])
            if length <= min(seq_length, budget - total):
                rows.append({"messages": row["messages"]})
                total += length
            if total >= 0.98 * budget:
                break
    return rows, total


def train(contender: str, rows: list[dict], seq_length: int, steps: int, args: argparse.Namespace) -> Result:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    attention = "sdpa" if contender == "ours" else args.trl_attention
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation=attention)
    gpu, rows_a_step, clock = torch.cuda.is_available(), -(-len(rows) // steps), Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "num_train_epochs": 1,
            "per_device_train_batch_size": rows_a_step if contender == "trl-padded" else 1,
            "gradient_accumulation_steps": rows_a_step if contender == "trl-single" else 1,
            "learning_rate": 2e-5,
            "use_cpu": not gpu,
            "bf16": gpu,
            "activation_checkpointing": False,
            "logging_steps": 10**6,
            "logging_first_step": True,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        shared = {"processing_class": tokenizer, "callbacks": [clock]}
        if contender == "ours":
            if not use_packed_attention(model):
                raise SystemExit(f"Packed attention does not apply to {args.model}.")
            dataset = make_sft_dataset(rows, tokenizer, seq_length, cache_dir=folder, progress=False)
            trainer = PackedTrainer(
                model, TrainingArguments(**settings), None, dataset, seq_length=seq_length, **shared
            )
        else:
            packing = contender == "trl-packed"
            config = SFTConfig(**settings, max_length=seq_length, assistant_only_loss=True, packing=packing)
            trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), **shared)
        trainer.remove_callback(PrinterCallback)
        trained = sum(label != -100 for labels in trainer.train_dataset["labels"] for label in labels)
        trainer.train()
    return Result(*clock.elapsed, trainer.state.global_step, trained, trainer.state.log_history[0]["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="JSONL of OpenAI messages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=1, help="packs' worth of conversations to train on")
    parser.add_argument("--trl-attention", default="sdpa")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["ours", "trl-packed", "trl-padded"])
    args = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("This measures one GPU. Choose it with CUDA_VISIBLE_DEVICES.")
    disable_progress_bars()

    tokenizer, gpu = AutoTokenizer.from_pretrained(args.model), torch.cuda.is_available()
    rows, tokens = take_rows(args.corpus, tokenizer, args.seq_length, args.steps)
    results = {}
    for contender in args.contenders:
        # A GPU tunes kernels and grows its memory pool at full size; on a CPU, one short row warms everything.
        if gpu:
            train(contender, take_rows(args.corpus, tokenizer, args.seq_length, 3)[0], args.seq_length, 3, args)
        else:
            train(contender, [{"messages": [{**each, "content": "Hi"} for each in rows[0]["messages"]]}], 256, 1, args)
        gc.collect()
        results[contender] = train(contender, rows, args.seq_length, args.steps, args)
        print(f"{CONTENDERS[contender]}: {results[contender]}", file=sys.stderr)
        gc.collect()

    device = f"{torch.cuda.get_device_name()}, bf16" if gpu else f"CPU, {torch.get_num_threads()} threads, float32"
    print(f"\n{args.model}; {device}; {len(rows)} conversations, {tokens:,} tokens; seq_length {args.seq_length:,}\n")
    print("| Training | Steps | Seconds | CPU seconds | Trained tokens | A second | Against TRL packed | First loss |")
    print("| --- " * 8 + "|")
    rates = {contender: result.trained_tokens / result.seconds for contender, result in results.items()}
    for contender, result in results.items():
        ratio = f"{rates[contender] / rates['trl-packed']:.2f}x" if "trl-packed" in rates else ""
        print(
            f"| {CONTENDERS[contender]} | {result.steps} | {result.seconds:.1f} | {result.cpu_seconds:.1f} "
            f"| {result.trained_tokens:,} | {rates[contender]:,.1f} | {ratio} | {result.first_loss:.3f} |"
        )


if __name__ == "__main__":
    main()
