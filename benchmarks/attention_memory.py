"""Added peak memory of one `PackedTrainer` step on a pack of 16,384 tokens, by model and attention.

    python benchmarks/attention_memory.py [CASE ...]

The models have two narrow layers and a small vocabulary, so that attention is most of the memory. They run in float32.
Each figure is from a process of its own, after a step on a short pack: on a GPU the growth of the allocator's peak, and
on a CPU that of peak resident memory.
"""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from nemo_sft import PackedTrainer, PackingCollator

PACK, VOCABULARY = 16_384, 256
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 8 * PACK}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


@dataclass
class Case:
    title: str
    model: str = "llama"
    settings: dict[str, Any] = field(default_factory=dict)
    examples: int = 64
    # The share of the pack that is a prompt common to all examples.
    shared: float = 0.0
    dense: bool = False


CASES = {
    "sdpa": Case("Llama, 64 examples, with plain sdpa in a stock `Trainer`", dense=True),
    "llama": Case("Llama, 64 examples"),
    "gpt-oss": Case("GPT-OSS, 64 examples", "gpt_oss", EXPERTS),
    "gpt-oss-long": Case("GPT-OSS, one example", "gpt_oss", EXPERTS, examples=1),
    "gemma2": Case("Gemma 2, 64 examples", "gemma2"),
    "gemma2-long": Case("Gemma 2, one example", "gemma2", examples=1),
    "tree": Case("Llama, a tree of 28 examples that share 8,192 tokens", examples=28, shared=0.5),
}


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def make_rows(case: Case, pack: int) -> list[dict[str, list[int]]]:
    prompt = torch.randint(3, VOCABULARY, (int(case.shared * pack),)).tolist()
    replies = torch.randint(3, VOCABULARY, (case.examples, (pack - len(prompt)) // case.examples)).tolist()
    return [{"input_ids": prompt + reply, "labels": [-100] * (len(prompt) + 1) + reply[1:]} for reply in replies]


def measure(case: Case) -> float:
    torch.manual_seed(0)
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(case.model, **SHAPE, **HEADS, **ids, **case.settings))
    words = Tokenizer(models.WordLevel({f"<{each}>": each for each in range(VOCABULARY)}, "<0>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<2>")
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        for pack in (512, PACK):
            rows = make_rows(case, pack)
            args = TrainingArguments(
                folder, max_steps=1, per_device_train_batch_size=len(rows) if case.dense else 1, **quiet
            )
            if case.dense:
                trainer = Trainer(model, args, PackingCollator(tokenizer, pack, shifted=False), rows)
            else:
                options = {"share_prefixes": True, "max_group_size": None} if case.shared else {}
                trainer = PackedTrainer(model, args, None, rows, None, tokenizer, seq_length=pack, **options)
            trainer.remove_callback(PrinterCallback)
            if len(trainer.get_train_dataloader()) != 1:
                raise RuntimeError(f"The examples of {case.title!r} do not make one batch.")
            before = peak_bytes()
            trainer.train()
    return (peak_bytes() - before) / 1e9


if __name__ == "__main__":
    cases = [CASES[name] for name in sys.argv[1:] or CASES]
    print("| One step on 16,384 tokens | Added peak memory |\n| --- | --- |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, added in zip(cases, pool.map(measure, cases), strict=True):
            print(f"| {case.title} | {added:.2f} GB |", flush=True)
