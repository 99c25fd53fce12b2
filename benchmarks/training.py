"""Trained tokens a second in `PackedTrainer`, beside the quickest of TRL's settings.

    python benchmarks/training.py squad [SQUAD.json]          # no options
    python benchmarks/training.py chats [CHATS.jsonl]         # no options
    python benchmarks/training.py squad-shared [SQUAD.json]   # share_prefixes=True, and a seq_length
    python benchmarks/training.py reasoning [CHATS.jsonl]     # no options; counts tokens, and trains nothing
    On a GPU, add --steps 50 --step-tokens 16384 --batch-size 4 [--trl-attention flash_attention_2].

`PackedTrainer` takes the first steps of a shuffled epoch of the whole file. TRL trains the same weights on the ids and
labels of those same examples, in about as many steps, with the same optimiser and precision, and without activation
checkpointing (its default, which would slow it). The clock covers collating, forward, backward and the optimiser. It
leaves out preparing the data and trying the model. TRL's three settings first race on one step's worth of tokens,
and the winner then runs in turns with `PackedTrainer`.

On a CPU, TRL's loss is a fallback that scores every token, which it does not do on a GPU. `--single` adds
`PackedTrainer` with one example a pass, which shows what packing saves apart from that.
"""

import argparse
import gc
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import corpora
import torch
from datasets import Dataset, disable_progress_bars
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer
from workloads import in_long_chats

from nemo_sft import PackedTrainer, make_sft_dataset

Rows = list[dict[str, list[int]]]

TRL = {
    "packed": "TRL, packed",
    "padded": "TRL, padded and grouped by length",
    # No padding and no dense mask: as quick as packing on a CPU, but it leaves a GPU mostly idle.
    "single": "TRL, one row a pass",
}
TRL_LENGTH = 2048
TURNS = 12
DATA = {
    "squad": corpora.squad,
    "squad-shared": corpora.squad,
    "chats": lambda: corpora.chats(2000),
    "reasoning": lambda: corpora.chats(2400),
}


class Result(NamedTuple):
    seconds: float
    steps: int
    # What went through the model, padding included.
    cells: int


class Clock(TrainerCallback):
    """Times the steps, and counts the cells that the model is trained on."""

    cells = 0

    def on_epoch_begin(self, *args: Any, model: Any, **kwargs: Any) -> None:
        self._hook = model.get_input_embeddings().register_forward_pre_hook(self._count)
        self._began = _now()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = _now() - self._began
        self._hook.remove()

    def _count(self, embedding: Any, inputs: tuple[torch.Tensor]) -> None:
        self.cells += inputs[0].numel() * embedding.training


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def tokens_in(rows: Rows) -> int:
    return sum(len(row["input_ids"]) for row in rows)


class Race:
    """The contenders for one workload. Each method makes a trainer with new weights."""

    def __init__(self, args: argparse.Namespace, folder: str) -> None:
        self.args, self.tokenizer = args, AutoTokenizer.from_pretrained(args.model)
        self.epoch = make_sft_dataset(args.data, self.tokenizer, progress=False)
        self.options = (
            {"share_prefixes": True, "seq_length": args.seq_length} if args.workload == "squad-shared" else {}
        )
        gpu = torch.cuda.is_available()
        self._settings = {
            "output_dir": folder,
            "num_train_epochs": 1,
            "learning_rate": 2e-5,
            "use_cpu": not gpu,
            "bf16": gpu,
            "activation_checkpointing": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        width = self.options.get("seq_length") or max(map(len, self.epoch["input_ids"]))
        self._accumulation = max(round(args.step_tokens / (width * args.batch_size)), 1)

    def ours(self, steps: int) -> PackedTrainer:
        sizes = {"per_device_train_batch_size": self.args.batch_size, "gradient_accumulation_steps": self._accumulation}
        return self._packed_trainer(self.epoch, self.options, max_steps=steps, **sizes)

    def ours_singly(self, rows: Rows, steps: int) -> PackedTrainer:
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": -(-len(rows) // steps)}
        return self._packed_trainer(rows, {"packing": False}, **sizes)

    def _packed_trainer(self, data: Any, options: dict[str, Any], **settings: Any) -> PackedTrainer:
        arguments = TrainingArguments(**self._settings | settings)
        trainer = PackedTrainer(self._model("sdpa"), arguments, None, data, None, self.tokenizer, **options)
        # The first batch sets off the checks on the device.
        tiny = PackedTrainer(trainer.model, arguments, None, [_TINY], None, self.tokenizer, **options)
        with torch.no_grad():
            trainer.compute_loss(trainer.model, trainer._prepare_inputs(next(iter(tiny.get_train_dataloader()))))
        return trainer

    def trl(self, setting: str, rows: Rows, steps: int) -> SFTTrainer:
        settings = {"per_device_train_batch_size": 1, "max_length": TRL_LENGTH, "packing": setting == "packed"}
        if setting == "packed":
            settings["per_device_train_batch_size"] = self.args.batch_size
        elif setting == "padded":
            rows_a_pass = max(TRL_LENGTH * self.args.batch_size * len(rows) // tokens_in(rows), 1)
            settings |= {"per_device_train_batch_size": rows_a_pass, "train_sampling_strategy": "group_by_length"}
        model = self._model(self.args.trl_attention)

        def trainer(accumulation: int) -> SFTTrainer:
            config = SFTConfig(**self._settings | settings, gradient_accumulation_steps=accumulation)
            return SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=self.tokenizer)

        return trainer(-(-len(trainer(1).get_train_dataloader()) // steps))

    def examples_of(self, steps: int) -> Rows:
        """Those that `ours` trains."""
        trainer = self.ours(steps)
        numbers = [origin.row for step in range(steps) for origin in trainer.origins(step)]
        if len(set(numbers)) < len(numbers):
            raise SystemExit("The file is too short for these steps, or its rows give several examples each.")
        return self.epoch.select(numbers).select_columns(["input_ids", "labels"]).to_list()

    def _model(self, attention: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.args.model, dtype=torch.float32, attn_implementation=attention)


_TINY = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}


def train(name: str, trainer: Any) -> Result:
    gc.collect()
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := Clock())
    trainer.train()
    print(name, result := Result(clock.seconds, trainer.state.global_step, clock.cells), file=sys.stderr)
    return result


def print_table(title: str, rows: Rows, runs: dict[str, list[Result]]) -> None:
    trained = sum(label != -100 for row in rows for label in row["labels"][1:])
    seconds = {name: median(run.seconds for run in own) for name, own in runs.items()}
    best = min(time for name, time in seconds.items() if name in TRL.values())
    print(f"\n{title}: {len(rows)} examples, {tokens_in(rows):,} tokens, {trained:,} of them trained\n")
    print("| Contender | Steps | Tokens computed | Seconds | Against TRL's best, by medians |\n" + "| --- " * 5 + "|")
    for name, own in runs.items():
        each = ", ".join(f"{run.seconds:.1f}" for run in own)
        print(f"| {name} | {own[0].steps} | {own[0].cells:,} | {each} | {best / seconds[name]:.2f}x |")


def compare(args: argparse.Namespace, folder: str) -> None:
    race = Race(args, folder)
    rows = race.examples_of(args.steps)
    totals = accumulate(len(row["input_ids"]) for row in rows)
    few = [row for row, total in zip(rows, totals, strict=True) if total <= args.step_tokens] or rows[:1]
    # The first contender should not pay for memory that the process has never touched, or for tuning kernels.
    train("warming up", race.trl("single", few, 1))
    heats = {name: [train(name, race.trl(setting, few, 1))] for setting, name in TRL.items()}
    winner = min(TRL, key=lambda setting: heats[TRL[setting]][0].seconds)

    contenders = {"nemo_sft": lambda: race.ours(args.steps), TRL[winner]: lambda: race.trl(winner, rows, args.steps)}
    if args.single:
        contenders["nemo_sft, one row a pass"] = lambda: race.ours_singly(rows, args.steps)
    runs: dict[str, list[Result]] = {name: [] for name in contenders}
    for repeat in range(args.repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            runs[name].append(train(name, contenders[name]()))

    gpu = torch.cuda.is_available()
    device = f"{torch.cuda.get_device_name()}, bf16" if gpu else f"CPU, {torch.get_num_threads()} threads, float32"
    print(f"\n{args.model}; {device}; options: {race.options or 'none'}")
    print_table(args.workload, rows, runs)
    print_table("TRL's race", few, heats)


def count_reasoning(args: argparse.Namespace, folder: str) -> None:
    """The cells of an epoch of long chats with Qwen3's template, which drops the reasoning of earlier turns."""
    data = corpora.write_rows(Path(folder, "chats.jsonl"), in_long_chats(corpora.read_rows(args.data), TURNS))
    tokenizer = AutoTokenizer.from_pretrained(corpora.qwen3())
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **size))
    chats = [row["messages"] for row in corpora.read_rows(data)]
    rendered = sum(len(tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]) for chat in chats)
    print(f"\n{len(chats)} chats of {TURNS} turns: {rendered:,} tokens in one render of each\n")
    print("| Options | Tokens computed | Against one render |\n| --- | --- | --- |")
    for options in ({}, {"seq_length": 8192}, {"seq_length": 8192, "share_prefixes": False}):
        arguments = TrainingArguments(folder, per_device_train_batch_size=args.batch_size, use_cpu=True)
        loader = PackedTrainer(model, arguments, None, data, None, tokenizer, **options).get_train_dataloader()
        cells = sum(batch["input_ids"].numel() for batch in loader)
        print(f"| {options or 'None'} | {cells:,} | {cells / rendered:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=DATA)
    parser.add_argument("data", nargs="?", help="see corpora.py for the default")
    parser.add_argument("--model", default=corpora.SMOLLM2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--step-tokens", type=int, default=2048, help="about this many are computed in a step")
    parser.add_argument("--seq-length", type=int, default=2048, help="for squad-shared")
    parser.add_argument("--batch-size", type=int, default=1, help="packs a pass")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender, in turns")
    parser.add_argument("--single", action="store_true")
    parser.add_argument("--trl-attention", default="sdpa")
    args = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("This measures one GPU. Choose it with CUDA_VISIBLE_DEVICES.")
    disable_progress_bars()
    args.data = args.data or DATA[args.workload]()
    with tempfile.TemporaryDirectory() as folder:
        (count_reasoning if args.workload == "reasoning" else compare)(args, folder)


if __name__ == "__main__":
    main()
