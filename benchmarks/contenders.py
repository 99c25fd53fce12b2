"""One measurement of each contender, for preparation.py, which runs it in a new process.

Each clock starts once the libraries are imported and the tokenizer is loaded.
"""

import gc
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

BATCH_SIZES = (1, 8)
Result = dict[str, Any]


class Task(NamedTuple):
    corpus: str
    tokenizer: str
    seq_length: int


def run(contender: Callable[..., Result], task: Task, cache: str, **settings: Any) -> Result:
    from transformers import AutoTokenizer

    with open(os.devnull, "w") as nowhere:  # Progress bars and warnings. An error still reaches the caller.
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    tokenizer = AutoTokenizer.from_pretrained(task.tokenizer)
    gc.collect()
    return contender(task.corpus, tokenizer, task.seq_length, cache, **settings)


def epoch_seconds(loader: Iterable[Any]) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def ours(corpus: str, tokenizer: Any, seq_length: int, cache: str, epochs: bool = False, **options: Any) -> Result:
    from nemo_sft import SFTDataModule

    def data_module(batch_size: int) -> Any:
        return SFTDataModule(
            corpus, tokenizer=tokenizer, seq_length=seq_length, batch_size=batch_size, cache_dir=cache, **options
        )

    start = time.perf_counter()
    data = data_module(1)
    data.prepare_data()
    data.setup("fit")
    loader = data.train_dataloader()
    next(iter(loader))
    result: Result = {"seconds": time.perf_counter() - start}
    report = data.report()
    result |= {"rows": report.rows_kept, "tokens": report.tokens, "paths": report.paths}
    if epochs:
        result["epochs"] = [epoch_seconds(data_module(size).train_dataloader()) for size in BATCH_SIZES]
        # Every example here ends in a target, and padding follows a pack's last one.
        used = sum(int((batch["labels"][0] != -100).nonzero()[-1]) + 1 for batch in loader)
        result["fill"] = used / (len(loader) * seq_length)
    return result


def trl(
    corpus: str, tokenizer: Any, seq_length: int, cache: str, epochs: bool = False, num_proc: int | None = None
) -> Result:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = SFTConfig(
        cache,
        max_length=seq_length,
        assistant_only_loss=True,
        packing=True,
        dataset_num_proc=num_proc,
        per_device_train_batch_size=1,
        dataloader_pin_memory=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    start = time.perf_counter()
    rows = load_dataset("json", data_files=corpus, split="train", cache_dir=cache)
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    next(iter(trainer.get_train_dataloader()))
    result: Result = {"seconds": time.perf_counter() - start}
    if epochs:
        result["epochs"] = []
        for size in BATCH_SIZES:
            trainer._train_batch_size = size
            result["epochs"].append(epoch_seconds(trainer.get_train_dataloader()))
        packs = trainer.train_dataset["seq_lengths"]
        result["fill"] = sum(map(sum, packs)) / (len(packs) * seq_length)
    return result


def floor(corpus: str, tokenizer: Any, seq_length: int, cache: str) -> Result:
    """Parsing, rendering and tokenising with the quickest libraries: no masks, checks, storage or packing."""
    import minijinja
    import orjson
    from loky import cpu_count

    from nemo_sft.tokenization.fast import ENCODERS, Definition

    start = time.perf_counter()
    backend = tokenizer.backend_tokenizer
    definition = Definition(backend.to_str())
    for library in ENCODERS:
        with suppress(ValueError):  # It cannot serve this tokenizer.
            encoder = library(definition, backend.model)
            break
    functions = {"strftime_now": datetime.now().strftime}
    templates = minijinja.Environment(
        templates={"chat": tokenizer.chat_template},
        globals=tokenizer.special_tokens_map | functions,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    if "ensure_ascii" in tokenizer.chat_template:  # minijinja's own filter, which is quicker, has no such argument.
        templates.add_filter("tojson", lambda value, **_: orjson.dumps(value).decode())
    loading, start = time.perf_counter() - start, time.process_time()
    with open(corpus, "rb") as file:
        while lines := list(islice(file, 256)):
            encoder.encode([templates.render_template("chat", **orjson.loads(line)) for line in lines])
    return {"seconds": loading + (time.process_time() - start) / cpu_count()}
