"""Checks this package on a GPU, with no network: the GPU tests, training in each form and in TRL, and memory.

    python benchmarks/gpu_check.py          # needs the package's dependencies, pytest and hypothesis
    python benchmarks/gpu_check.py --cpu    # the same code, with a small model

The model has SmolLM2-135M's shape and random weights. The conversations and the tokenizer are made up here. Each
contender trains one epoch from the same weights under Lightning, in steps of about the same number of cells. TRL,
where it is installed, runs in its own trainer: padded, and packed too if flash attention is there to keep packs apart.
With a second GPU, it also tests DDP, FSDP and packs that two ranks share, and measures what those save.
"""

import argparse
import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# Set before the imports that read them.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
sys.path.insert(0, str(ROOT))

import lightning  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from datasets import Dataset  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from nemo_sft import SFTDataModule, SFTModule, make_sft_dataset, read_report  # noqa: E402
from nemo_sft.batching.layouts import count_targets  # noqa: E402

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WARM_UP_STEPS = 3
_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
LR = 5e-4
# How many GPUs each needs, and Python's arguments.
MORE_CHECKS = [
    (1, "benchmarks/attention_memory.py"),
    (1, "benchmarks/loss_memory.py"),
    (2, "-m pytest -q -m gpu -k two_ tests/gpu"),
    (2, "benchmarks/shared_packs.py --tokens 16384 --ranks 1 2"),
]


class Job(NamedTuple):
    vocabulary: int
    model: dict[str, int]
    seq_length: int
    packs_a_step: int
    rows: int
    typical_words: int


SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
SMALL = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
JOBS = {"cuda": Job(49_152, SMOLLM2, 4096, 4, 3000, 70), "cpu": Job(1024, SMALL, 256, 2, 160, 8)}


class Result(NamedTuple):
    tokens_a_second: float
    peak_gib: float
    loss_before: float
    loss_after: float


class Clock(lightning.Callback):
    """Times the steps after the warm-up, and counts their trained tokens."""

    tokens = 0

    def on_train_batch_start(self, trainer: Any, module: Any, batch: dict[str, Any], batch_idx: int) -> None:
        if batch_idx == WARM_UP_STEPS:
            self.began = _now()
        if batch_idx >= WARM_UP_STEPS:
            self.tokens += count_targets(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.is_last_batch:
            self.seconds = _now() - self.began


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def make_tokenizer(size: int) -> Any:
    words = ["<pad>", "<|im_start|>", "<|im_end|>", "user", "assistant", *(f"w{n}" for n in range(5, size))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


def make_chats(job: Job, count: int, seed: int) -> list[dict]:
    """One to four rounds, with log-normal lengths and Zipf-distributed words, so that there is something to learn.

    Every few chats open with the same message, so that there is something to share.
    """
    rng = np.random.default_rng(seed)

    def text() -> str:
        length = 1 + int(rng.lognormal(np.log(job.typical_words), 0.7))
        return " ".join(f"w{5 + rank % (job.vocabulary - 5)}" for rank in rng.zipf(1.3, length))

    chats = [
        [{"role": role, "content": text()} for role in ("user", "assistant") * rng.integers(1, 5)] for _ in range(count)
    ]
    return [{"messages": [chats[index - index % 4][0], *chat[1:]]} for index, chat in enumerate(chats)]


class TRLClock(transformers.TrainerCallback):
    """As `Clock`. It is also the trainer's collator, where it sees the targets."""

    def __init__(self, collator: Any) -> None:
        self._collator, self._targets = collator, []

    def __call__(self, rows: list[dict]) -> dict[str, Any]:
        batch = self._collator(rows)
        self._targets.append(int(count_targets({"labels": batch["labels"]})))
        return batch

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._targets.clear()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
        if state.global_step == WARM_UP_STEPS:
            self._began = _now()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.rate = sum(self._targets[WARM_UP_STEPS:]) / (_now() - self._began)


def make_model(job: Job, device: str, attention: str = "sdpa") -> Any:
    """The same weights every time. This also starts the count of peak memory."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=job.vocabulary, num_key_value_heads=3, tie_word_embeddings=True, **job.model
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def peak_gib(device: str) -> float:
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() if device == "cuda" else on_host) / 2**30


def train(job: Job, device: str, data: SFTDataModule) -> Result:
    module, clock, gpu = SFTModule(make_model(job, device), lr=LR), Clock(), device == "cuda"
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed" if gpu else "32-true",
        max_epochs=1,
        num_sanity_val_steps=0,
        callbacks=[clock],
        **quiet,
    )
    before = trainer.validate(module, datamodule=data, verbose=False)[0]["val_loss"]
    trainer.fit(module, datamodule=data)
    after = float(trainer.callback_metrics["val_loss"])
    return Result(int(clock.tokens) / clock.seconds, peak_gib(device), before, after)


def train_in_trl(job: Job, device: str, tokenizer: Any, splits: list[Any], attention: str, **settings: Any) -> Result:
    from trl import SFTConfig, SFTTrainer

    # These two settings have been renamed.
    known = SFTConfig.__dataclass_fields__
    spelt = (
        {"activation_checkpointing": False}
        if "activation_checkpointing" in known
        else {"gradient_checkpointing": False}
    )
    if not settings.get("packing"):
        spelt |= (
            {"train_sampling_strategy": "group_by_length"}
            if "train_sampling_strategy" in known
            else {"group_by_length": True}
        )
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    rate = {"learning_rate": LR, "lr_scheduler_type": "constant", "num_train_epochs": 1, "max_length": job.seq_length}
    rows, held_out = (Dataset.from_dict(each.select_columns(["input_ids", "labels"])[:]) for each in splits)
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(folder, use_cpu=device == "cpu", bf16=device == "cuda", **rate | quiet | spelt | settings)
        trainer = SFTTrainer(make_model(job, device, attention), config, None, rows, held_out, tokenizer)
        trainer.data_collator = clock = TRLClock(trainer.data_collator)
        trainer.add_callback(clock)
        trainer.remove_callback(transformers.PrinterCallback)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        return Result(clock.rate, peak_gib(device), before, trainer.evaluate()["eval_loss"])


def compare(device: str, cache: str) -> dict[str, Result]:
    job, results = JOBS[device], {}
    tokenizer = make_tokenizer(job.vocabulary)
    train_rows, held_out = (
        make_sft_dataset(make_chats(job, count, seed), tokenizer, job.seq_length, cache_dir=cache, progress=False)
        for seed, count in enumerate([job.rows, job.rows // 20])
    )
    rows_a_step = round(job.packs_a_step * job.seq_length * job.rows / read_report(train_rows).tokens)
    contenders = {
        "Shared prefixes": {"batch_size": job.packs_a_step, "share_prefixes": True},
        "No options, which packs": {"batch_size": job.packs_a_step},
        "Padded to as many tokens": {"batch_size": job.packs_a_step, "packing": "by_length"},
        "Padded, grouped by length": {"batch_size": rows_a_step, "packing": False},
    }
    for name, settings in contenders.items():
        data = SFTDataModule(train_rows, held_out, tokenizer=tokenizer, seq_length=job.seq_length, **settings)
        results[name] = train(job, device, data)
    if find_spec("trl"):
        trl = partial(train_in_trl, job, device, tokenizer, [train_rows, held_out])
        results["TRL, padded and grouped by length"] = trl("sdpa", per_device_train_batch_size=rows_a_step)
        if device == "cuda" and find_spec("flash_attn"):
            results["TRL, packed"] = trl(
                "flash_attention_2", per_device_train_batch_size=job.packs_a_step, packing=True
            )
    return results


def faults(results: dict[str, Result]) -> list[str]:
    found = [f"{name}: the loss did not fall" for name, run in results.items() if not run.loss_after < run.loss_before]
    if not np.ptp([run.loss_before for run in results.values()]) < 0.01:
        found.append("shared, packed and padded batches give the same weights different losses")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="run the same code on the CPU, with a small model")
    device, began = "cpu" if parser.parse_args().cpu else "cuda", time.perf_counter()
    # Trainer would spread a batch over all the GPUs that it sees.
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if device == "cpu" else gpus[0]
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Pass --cpu to run on the CPU.")

    selection = "gpu" if device == "cuda" else "not gpu"
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", selection, "tests/gpu"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as cache:
        results = compare(device, cache)

    name = torch.cuda.get_device_name() if device == "cuda" else "CPU (memory is the process's peak so far)"
    print(f"\n{name}; torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Training | Trained tokens a second | Peak memory | Held-out loss |\n| --- | --- | --- | --- |")
    for name, (rate, peak, before, after) in results.items():
        print(f"| {name} | {rate:,.0f} | {peak:.2f} GiB | {before:.3f} to {after:.3f} |")
    found = faults(results) + ["tests failed"] * bool(tests.returncode)
    for devices, command in MORE_CHECKS if device == "cuda" else ():
        environment = os.environ | {"PYTHONPATH": _PATH, "CUDA_VISIBLE_DEVICES": ",".join(gpus[:devices])}
        print(
            f"\n{command}" if devices <= len(gpus) else f"\nLeft out, for want of a second GPU: {command}", flush=True
        )
        if (
            devices <= len(gpus)
            and subprocess.run([sys.executable, *command.split()], env=environment, cwd=ROOT).returncode
        ):
            found.append(f"{command} failed")
    print(f"\n{'; '.join(found) or 'Passed'}, in {time.perf_counter() - began:.0f} s.")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
