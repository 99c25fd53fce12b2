"""One measurement in a fresh process, for preparation.py: NAME CORPUS TOKENIZER CACHE SETTINGS -> JSON.

Each clock starts once the libraries are imported and the tokenizer is loaded.
"""

import json
import sys
import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

from transformers import AutoTokenizer

SEQ_LENGTH = 2048
BATCH_SIZES = (1, 8)


def epoch_seconds(loader: Iterable[Any]) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def ours(corpus: str, tokenizer: Any, cache: str, epochs: bool = False, **options: Any) -> dict[str, Any]:
    from nemo_sft import SFTDataModule

    def data_module(batch_size: int) -> Any:
        return SFTDataModule(
            corpus, tokenizer=tokenizer, seq_length=SEQ_LENGTH, batch_size=batch_size, cache_dir=cache, **options
        )

    start = time.perf_counter()
    data = data_module(1)
    data.prepare_data()
    data.setup("fit")
    loader = data.train_dataloader()
    next(iter(loader))
    result: dict[str, Any] = {"seconds": time.perf_counter() - start}
    report = data.report()
    result |= {"rows": report.rows_kept, "tokens": report.tokens, "paths": report.paths}
    if epochs:
        result["epochs"] = [epoch_seconds(data_module(size).train_dataloader()) for size in BATCH_SIZES]
        # Every example here ends in a target, and padding follows a pack's last one.
        used = sum(int((batch["labels"][0] != -100).nonzero()[-1]) + 1 for batch in loader)
        result["fill"] = used / (len(loader) * SEQ_LENGTH)
    return result


def trl(corpus: str, tokenizer: Any, cache: str, epochs: bool = False, num_proc: int | None = None) -> dict[str, Any]:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = SFTConfig(
        cache,
        max_length=SEQ_LENGTH,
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
    result: dict[str, Any] = {"seconds": time.perf_counter() - start}
    if epochs:
        result["epochs"] = []
        for size in BATCH_SIZES:
            trainer._train_batch_size = size
            result["epochs"].append(epoch_seconds(trainer.get_train_dataloader()))
        packs = trainer.train_dataset["seq_lengths"]
        result["fill"] = sum(map(sum, packs)) / (len(packs) * SEQ_LENGTH)
    return result


def floor(corpus: str, tokenizer: Any, cache: str) -> dict[str, Any]:
    """Parsing, rendering and tokenising with the quickest libraries: no masks, checks, storage or packing."""
    import fastokens
    import minijinja
    import orjson
    from loky import cpu_count

    start = time.perf_counter()
    encoder = fastokens.Tokenizer.from_json_str(tokenizer.backend_tokenizer.to_str())
    templates = minijinja.Environment(templates={"chat": tokenizer.chat_template}, trim_blocks=True, lstrip_blocks=True)
    loading, start = time.perf_counter() - start, time.process_time()
    with open(corpus, "rb") as file:
        while lines := list(islice(file, 1000)):
            encoder.encode_batch_flat([templates.render_template("chat", **orjson.loads(line)) for line in lines])
    return {"seconds": loading + (time.process_time() - start) / cpu_count()}


if __name__ == "__main__":
    name, corpus, tokenizer, cache, settings = sys.argv[1:]
    contender = {"ours": ours, "trl": trl, "floor": floor}[name]
    print(json.dumps(contender(corpus, AutoTokenizer.from_pretrained(tokenizer), cache, **json.loads(settings))))
