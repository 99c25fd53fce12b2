"""Trained tokens a second, with and without shared prefixes, beside the quickest of TRL's settings.

    python benchmarks/training.py squad [SQUAD.json]
    python benchmarks/training.py split [CHATS.json]
    python benchmarks/training.py distinct [CORPUS.jsonl]
    On a GPU, add --steps 50 [--trl-attention flash_attention_2].

"squad" is a SQuAD file. "split" is chats that give several examples. "distinct" is OpenAI messages, each given a
system message of its own, so that there is next to nothing to share. A tokenizer with more ids than the model gets a
wider embedding, unless --renumber leaves the model as it is and numbers the data's own ids from 0.

The examples are those of the first packs of a shuffled epoch of the whole file. The packs of "split" differ threefold
in what they share, so there they are taken at even intervals from least to most. Every contender trains the same
weights on those same ids and labels, in a transformers Trainer with the same optimiser and precision, and without
activation checkpointing (TRL's default, which would slow it). A pass holds about `seq_length` cells, or one row, and
passes are accumulated to about `--steps` steps. The clock covers collating, forward, backward and the optimiser; it
leaves out preparing the data and the one-off isolation check. To save time, TRL's three settings first race on the
first `seq_length` tokens' worth of the examples, and the winner trains them all. Name them in --contenders to run each
in full. On a CPU, TRL's loss is a slow fallback that scores every token, which it does not do on a GPU. So what packing
and sharing save in themselves shows in the comparison with "single" and "plain".
"""

import argparse
import gc
import json
import sys
import tempfile
import time
import warnings
from itertools import islice
from typing import Any, NamedTuple

import corpora
import torch
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

from nemo_sft import PackedTrainer, SFTDataModule, make_sft_dataset, make_squad_dataset, use_packed_attention

Rows = list[dict[str, list[int]]]

CONTENDERS = {
    "shared": "nemo_sft, shared prefixes",
    "plain": "nemo_sft, plain packs",
    "single": "nemo_sft, one row a pass",
    "trl-packed": "TRL, packed",
    "trl-padded": "TRL, padded and grouped by length",
    # No padding and no dense mask: as quick as packing on a CPU, but it leaves a GPU mostly idle.
    "trl-single": "TRL, one row a pass",
}
TRL = [name for name in CONTENDERS if name.startswith("trl-")]
# "trl" is the winner of the race.
DEFAULT_CONTENDERS = {
    "squad": ["shared", "trl"],
    "split": ["shared", "plain"],
    "distinct": ["shared", "plain", "single", "trl"],
}
DISTINCT_ROWS = 2000
DEFAULT_DATA = {"squad": corpora.squad, "split": corpora.tool_chats, "distinct": lambda: corpora.chats(DISTINCT_ROWS)}


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    steps: int
    # What went through the model, padding included.
    cells: int
    trained_tokens: int

    @property
    def rate(self) -> float:
        return self.trained_tokens / self.seconds


class Clock(TrainerCallback):
    cells = 0

    def on_epoch_begin(self, *args: Any, model: Any, **kwargs: Any) -> None:
        model.get_input_embeddings().register_forward_pre_hook(self._count)
        self.began = _now()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.elapsed = [end - start for start, end in zip(self.began, _now(), strict=True)]

    def _count(self, embedding: Any, inputs: tuple[torch.Tensor]) -> None:
        self.cells += inputs[0].numel()


def _now() -> tuple[float, float]:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter(), time.process_time()


def read_rows(args: argparse.Namespace, tokenizer: Any) -> Rows:
    options = {"seq_length": args.seq_length, "shift_labels": False, "progress": False}
    if args.workload == "squad":
        dataset = make_squad_dataset(tokenizer, dataset_name=args.data, pad=False, **options)
    elif args.workload == "split":
        dataset = make_sft_dataset(args.data, tokenizer, on_unsupervised="drop", **options)
    else:
        with open(args.data, encoding="utf-8") as file:
            chats = [json.loads(line)["messages"] for line in islice(file, DISTINCT_ROWS)]
        systems = ({"role": "system", "content": f"{number} is your desk."} for number in range(len(chats)))
        turns = ([message for message in chat if message["role"] != "system"] for chat in chats)
        source = [{"messages": [system, *rest]} for system, rest in zip(systems, turns, strict=True)]
        dataset = make_sft_dataset(source, tokenizer, **options)
    return dataset.select_columns(["input_ids", "labels"]).to_list()


def plan(rows: Rows, tokenizer: Any, seq_length: int, *, shared: bool) -> tuple[list[Rows], int]:
    """The rows of each pack of an epoch, and the epoch's cells."""
    data = SFTDataModule(rows, tokenizer=tokenizer, seq_length=seq_length, share_prefixes=shared, progress=False)
    cells = [batch["input_ids"].numel() for batch in data.train_dataloader()]
    with warnings.catch_warnings(action="ignore"):  # That it has not trained.
        return [[rows[origin.row] for origin in data.origins(step)] for step in range(len(cells))], sum(cells)


def tokens_in(rows: Rows) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def renumbered(rows: Rows) -> Rows:
    used = sorted({token for row in rows for token in row["input_ids"]})
    numbers = {token: number for number, token in enumerate(used)} | {-100: -100}
    return [{column: [numbers[token] for token in tokens] for column, tokens in row.items()} for row in rows]


def evenly_spread(packs: list[Rows], count: int) -> list[Rows]:
    """The middle pack of each of `count` equal bands, by their examples' tokens."""
    ranked = sorted(packs, key=tokens_in)
    return [ranked[(2 * band + 1) * len(ranked) // (2 * count)] for band in range(count)]


def without_a_part_pack(rows: Rows, tokenizer: Any, seq_length: int) -> Rows:
    """A plain pack is padded to its width, which over a few steps would cost far more than it does over an epoch."""
    packs = sorted(plan(rows, tokenizer, seq_length, shared=False)[0], key=tokens_in)
    is_part = len(packs) > 1 and tokens_in(packs[0]) < 0.95 * seq_length
    return [row for pack in packs[is_part:] for row in pack]


def make_trainer(contender: str, rows: Rows, steps: int, tokenizer: Any, folder: str, args: argparse.Namespace) -> Any:
    attention, gpu = args.trl_attention if contender in TRL else "sdpa", torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation=attention)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings: dict[str, Any] = {
        "output_dir": folder,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "learning_rate": 2e-5,
        "use_cpu": not gpu,
        "bf16": gpu,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if contender == "trl-padded":
        rows_a_pass = max(args.seq_length * len(rows) // tokens_in(rows), 1)
        settings |= {"per_device_train_batch_size": rows_a_pass, "train_sampling_strategy": "group_by_length"}
    if contender not in TRL and not use_packed_attention(model):
        raise SystemExit(f"Packed attention does not apply to {args.model}.")

    def trainer(accumulation: int) -> Any:
        own = settings | {"gradient_accumulation_steps": accumulation}
        if contender in TRL:
            config = SFTConfig(**own, max_length=args.seq_length, packing=contender == "trl-packed")
            return SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
        options = {"seq_length": args.seq_length, "share_prefixes": contender == "shared", "progress": False}
        packing = contender != "single"
        return PackedTrainer(model, TrainingArguments(**own), None, rows, None, tokenizer, packing=packing, **options)

    return trainer(max(round(len(trainer(1).get_train_dataloader()) / steps), 1))


def train(contender: str, rows: Rows, steps: int, tokenizer: Any, args: argparse.Namespace) -> Result:
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = make_trainer(contender, rows, steps, tokenizer, folder, args), Clock()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        if contender not in TRL:  # The first batch sets off the isolation check.
            with torch.no_grad():
                trainer.compute_loss(trainer.model, tiny_batch(tokenizer, args.seq_length, contender == "shared"))
        trainer.train()
    trained = sum(label != -100 for row in rows for label in row["labels"][1:])
    result = Result(*clock.elapsed, trainer.state.global_step, clock.cells, trained)
    print(f"{CONTENDERS[contender]}: {result}", file=sys.stderr)
    return result


def tiny_batch(tokenizer: Any, seq_length: int, shared: bool) -> dict[str, Any]:
    rows, width = [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}], seq_length if shared else 8
    data = SFTDataModule(rows, tokenizer=tokenizer, seq_length=width, share_prefixes=shared, progress=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return data.transfer_batch_to_device(next(iter(data.train_dataloader())), device, 0)


def print_table(title: str, results: dict[str, Result]) -> None:
    columns = "Steps | Cells | Seconds | CPU seconds | Trained tokens a second | Against plain | Against TRL's best"
    print(f"\n| {title} | {columns} |\n" + "| --- " * 8 + "|")
    bases = [max((results[name].rate for name in names if name in results), default=0) for names in (["plain"], TRL)]
    for contender, result in results.items():
        ratios = " | ".join(f"{result.rate / base:.2f}x" if base else "" for base in bases)
        print(
            f"| {CONTENDERS[contender]} | {result.steps} | {result.cells:,} | {result.seconds:.1f} "
            f"| {result.cpu_seconds:.1f} | {result.rate:,.1f} | {ratios} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=DEFAULT_CONTENDERS)
    parser.add_argument("data", nargs="?", help="see corpora.py for the default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", help="by default Qwen3's for \"split\", else the model's")
    parser.add_argument("--renumber", action="store_true", help="then go on with the model's own tokenizer")
    parser.add_argument("--seq-length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3, help="packs' worth of examples to train on")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each contender, in turns; the quickest counts")
    parser.add_argument("--trl-attention", default="sdpa")
    parser.add_argument("--contenders", nargs="+", choices=[*CONTENDERS, "trl"])
    args = parser.parse_args()
    if torch.cuda.device_count() > 1:
        parser.error("This measures one GPU. Choose it with CUDA_VISIBLE_DEVICES.")
    disable_progress_bars()
    args.data = args.data or DEFAULT_DATA[args.workload]()
    args.tokenizer = args.tokenizer or (corpora.qwen3() if args.workload == "split" else args.model)

    tokenizer, gpu = AutoTokenizer.from_pretrained(args.tokenizer), torch.cuda.is_available()
    contenders, epoch = args.contenders or DEFAULT_CONTENDERS[args.workload], read_rows(args, tokenizer)
    if args.renumber:
        epoch, tokenizer = renumbered(epoch), AutoTokenizer.from_pretrained(args.model)
    (packs, plain_cells), (trees, shared_cells) = (
        plan(epoch, tokenizer, args.seq_length, shared=shared) for shared in (False, True)
    )
    packs = packs if args.workload == "distinct" else trees
    packs = evenly_spread(packs, min(args.steps, len(packs))) if args.workload == "split" else packs[: args.steps]
    rows = [row for pack in packs for row in pack]
    if "plain" in contenders:
        rows = without_a_part_pack(rows, tokenizer, args.seq_length)

    # The first contender should not pay for memory that the process has never touched, or for tuning kernels.
    train("shared", packs[0], 1, tokenizer, args)
    few = [row for count, row in enumerate(packs[0], 1) if tokens_in(packs[0][:count]) <= args.seq_length]
    race = {name: train(name, few, 1, tokenizer, args) for name in TRL if "trl" in contenders}
    names = [max(race, key=lambda name: race[name].rate) if name == "trl" else name for name in contenders]
    runs: dict[str, list[Result]] = {name: [] for name in names}
    for repeat in range(args.repeats):
        for name in names[:: -1 if repeat % 2 else 1]:
            runs[name].append(train(name, rows, args.steps, tokenizer, args))
    results = {name: min(own, key=lambda result: result.seconds) for name, own in runs.items()}

    device = f"{torch.cuda.get_device_name()}, bf16" if gpu else f"CPU, {torch.get_num_threads()} threads, float32"
    print(f"\n{args.model}; {len(tokenizer):,} token ids; {device}; seq_length {args.seq_length:,}")
    print(f"An epoch of {len(epoch):,} examples: {plain_cells:,} cells in plain packs, ", end="")
    print(f"{shared_cells:,} in shared ones, {plain_cells / shared_cells:.2f}x fewer.")
    print_table(f"{len(rows)} examples, {tokens_in(rows):,} tokens", results)
    if race:
        print_table(f"TRL's race: {len(few)} examples, {tokens_in(few):,} tokens", race)


if __name__ == "__main__":
    main()
