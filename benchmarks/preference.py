"""Pairs a second of DPO with LoRA: recipes/dpo_lightning.py beside TRL's DPOTrainer.

    python benchmarks/preference.py dpo_en_demo.json
    On a GPU, add --pairs 256 --pairs-a-step 16 --batch-size 4 [--trl-attention flash_attention_2].

Every contender trains the same adapters on the same ids, with AdamW, in the same precision, and without activation
checkpointing (TRL's default, which would slow it). The reference is the model with its adapters off. The clock covers
one epoch: collating, the reference's pass (also where TRL precomputes it), forward, backward and the optimiser. It
leaves out preparing the data and the one-off isolation check.

A few pairs can be far from typical, so of many random samples it takes the one whose mean prompt, shorter side and
longer side are nearest to the file's. TRL's batches are sorted by length, which pads least. Its padding-free setting
runs only in a release that has it. On a CPU, TRL's loss is a far slower fallback for its GPU kernel. So what packing
and sharing save in themselves shows against "single", which computes the cells of TRL's best with our loss.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset, disable_progress_bars
from lightning import Callback, Trainer
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

from nemo_sft import SFTDataModule, example_logprobs, make_preference_dataset

sys.path.append(str(Path(__file__).resolve().parent.parent))
from recipes.dpo_lightning import LORA, DPOModule

Rows = list[dict[str, list[int]]]

CONTENDERS = {
    "shared": "nemo_sft, shared prompts",
    "single": "nemo_sft, one padded pair a pass",
    "trl-single": "TRL, one pair a pass",
    "trl-precomputed": "TRL, one pair a pass, reference precomputed",
    "trl-batched": "TRL, batches sorted by length",
    "trl-padding-free": "TRL, padding-free batches",
}
SAMPLES_TRIED = 2000
GPU = torch.cuda.is_available()


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    steps: int
    # What went through the model in the policy's and the reference's passes, padding included.
    cells: int


class Clock:
    def __init__(self, model: Any) -> None:
        self.elapsed, self.cells, self._running = np.zeros(2), 0, False
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def start(self) -> None:
        self.elapsed, self._running = self.elapsed - _now(), True

    def stop(self) -> None:
        self.elapsed, self._running = self.elapsed + _now(), False

    def _count(self, embedding: Any, inputs: tuple[torch.Tensor]) -> None:
        self.cells += inputs[0].numel() * self._running


def _now() -> np.ndarray:
    if GPU:
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.process_time()])


def sizes_of(rows: Rows) -> np.ndarray:
    """Each pair's prompt, shorter side and longer side."""
    return np.array([[len(r["prompt_ids"]), *sorted(map(len, (r["chosen_ids"], r["rejected_ids"])))] for r in rows])


def typical_sample(rows: Rows, count: int) -> Rows:
    sizes, rng = sizes_of(rows), np.random.default_rng(0)
    samples = [rng.choice(len(rows), min(count, len(rows)), replace=False) for _ in range(SAMPLES_TRIED)]
    nearest = min(samples, key=lambda sample: np.abs(sizes[sample].mean(0) / sizes.mean(0) - 1).max())
    return [rows[index] for index in nearest]


def train_ours(contender: str, rows: Rows, tokenizer: Any, args: argparse.Namespace) -> Result:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    module, clock, shared = DPOModule(model), Clock(model), contender == "shared"
    width = max(args.seq_length, int(sizes_of(rows).sum(1).max()))
    settings = {"tokenizer": tokenizer, "seq_length": width, "packing": shared, "share_prefixes": shared}
    data = SFTDataModule(rows, **settings, progress=False)
    tiny = SFTDataModule([{"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]}], **settings, progress=False)
    with torch.no_grad():  # The first batch sets off the isolation check.
        example_logprobs(module.model, next(iter(tiny.train_dataloader())))

    class Timed(Callback):
        def on_train_epoch_start(self, *_: Any) -> None:
            clock.start()

        def on_train_epoch_end(self, *_: Any) -> None:
            clock.stop()

    trainer = Trainer(
        max_epochs=1,
        accumulate_grad_batches=-(-len(data.train_dataloader()) * args.pairs_a_step // len(rows)),
        precision="bf16-mixed" if GPU else "32-true",
        gradient_clip_val=1.0,
        callbacks=[Timed()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data)
    return Result(*clock.elapsed.tolist(), trainer.global_step, clock.cells)


def train_trl(contender: str, rows: Rows, tokenizer: Any, args: argparse.Namespace) -> Result | None:
    attention = args.trl_attention
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation=attention)
    clock, batch_size = Clock(model), 1 if contender in ("trl-single", "trl-precomputed") else args.batch_size

    class SameTokens(DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

        def _precompute_ref_logps(self, *arguments: Any) -> Dataset:
            clock.start()
            dataset = super()._precompute_ref_logps(*arguments)
            clock.stop()
            return dataset

    class Timed(TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            clock.start()

        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            clock.stop()

    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=max(args.pairs_a_step // batch_size, 1),
            train_sampling_strategy="sequential",
            max_length=None,
            padding_free=contender == "trl-padding-free",
            precompute_ref_log_probs=contender == "trl-precomputed",
            activation_checkpointing=False,
            use_cpu=not GPU,
            bf16=GPU,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        # On disk, since TRL writes the precomputed values beside the rows.
        Dataset.from_list([rows[index] for index in np.argsort(sizes_of(rows) @ [1, 0, 1])]).save_to_disk(folder)
        settings = {"processing_class": tokenizer, "peft_config": LoraConfig(task_type="CAUSAL_LM", **LORA)}
        trainer = SameTokens(model, None, config, train_dataset=Dataset.load_from_disk(folder), **settings)
        if trainer.padding_free != config.padding_free:
            return None
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Timed())
        trainer.train()
    return Result(*clock.elapsed.tolist(), trainer.state.global_step, clock.cells)


def train(contender: str, rows: Rows, tokenizer: Any, args: argparse.Namespace) -> Result | None:
    gc.collect()
    result = (train_trl if contender.startswith("trl-") else train_ours)(contender, rows, tokenizer, args)
    print(f"{CONTENDERS[contender]}, {len(rows)} pairs: {result}", file=sys.stderr)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-length", type=int, help="cut each prompt and side to this; by default, nothing is cut")
    parser.add_argument("--seq-length", type=int, default=2048, help="of a pack, unless a pair needs more")
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--pairs-a-step", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=2, help="pairs in each of TRL's batches")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each contender, in turns; the quickest counts")
    parser.add_argument("--trl-attention", default="sdpa")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("This measures one GPU. Choose it with CUDA_VISIBLE_DEVICES.")
    disable_progress_bars()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    dropping = {"on_unsupervised": "drop", "on_invalid": "drop", "progress": False}
    pairs = make_preference_dataset(args.data, tokenizer, args.max_length, **dropping)
    if "chosen_mask" in pairs.column_names:
        parser.error("Some sides hold tokens that are not scored, which TRL would score.")
    epoch = pairs.to_list()
    rows = typical_sample(epoch, args.pairs)

    # The first contender should not pay for memory that the process has never touched, or for tuning kernels.
    train("shared", [epoch[sizes_of(epoch).sum(1).argsort()[len(epoch) // 10]]], tokenizer, args)
    runs: dict[str, list[Result]] = {name: [] for name in args.contenders}
    for repeat in range(args.repeats):
        for name in args.contenders[:: -1 if repeat % 2 else 1]:
            runs[name] += filter(None, [train(name, rows, tokenizer, args)])
    results = {name: min(own) for name, own in runs.items() if own}

    device = f"{torch.cuda.get_device_name()}, bf16" if GPU else f"CPU, {torch.get_num_threads()} threads, float32"
    print(f"\n{args.model}; {device}; seq_length {args.seq_length:,}; max_length {args.max_length}")
    for name, some in {"The file": epoch, "The sample": rows}.items():
        prompt, shorter, longer = means = sizes_of(some).mean(0)
        print(f"{name}: {len(some):,} pairs; mean prompt {prompt:.0f}, sides {shorter:.0f} and {longer:.0f}. ", end="")
        print(f"Even with no padding, computing each prompt twice takes {1 + prompt / means.sum():.2f}x the cells.")
    print(
        "\n| Contender | Steps | Cells | Seconds | CPU seconds | Pairs a second | Against single | Against TRL's best |"
    )
    print("| --- " * 8 + "|")
    bases = [
        min((result.seconds for name, result in results.items() if name.startswith(kind)), default=0)
        for kind in ("single", "trl-")
    ]
    for name, (seconds, cpu_seconds, steps, cells) in results.items():
        rates = " | ".join(
            [f"{len(rows) / seconds:.3f}", *(f"{base / seconds:.2f}x" if base else "" for base in bases)]
        )
        print(f"| {CONTENDERS[name]} | {steps} | {cells:,} | {seconds:.1f} | {cpu_seconds:.1f} | {rates} |")
    for name in runs.keys() - results.keys():
        print(f"\nNot run, since this release of TRL has switched it off: {CONTENDERS[name]}.")


if __name__ == "__main__":
    main()
