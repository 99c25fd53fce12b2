"""Supervised fine-tuning data to packed training batches, with verified loss masks."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that importing the package loads neither torch nor transformers.
_MODULE_OF = {
    "make_squad_dataset": "factories",
    "make_sft_dataset": "factories",
    "read_report": "store.report",
    "write_packed_parquet": "batching.packed_files",
    "inspect_row": "audit.inspection",
    "check_dataset": "audit.check",
    "PackingCollator": "batching.collators",
    "PaddingCollator": "batching.collators",
    "SFTDataModule": "training.datamodule",
    "SFTModule": "training.module",
    "PackedTrainer": "training.trainer",
    "Mixture": "training.mixture",
    "token_mean_loss": "training.loss",
    "check_isolation": "training.isolation",
    "use_packed_attention": "training.attention",
    "TiktokenTokenizer": "tokenization.tiktoken_tokenizer",
    "reload_mergeable_ranks": "tokenization.tiktoken_vocabulary",
    "PromptCompletionSFTPreprocessingConfig": "encoding.bridge",
    "tokenize_prompt_completion_example": "encoding.bridge",
    "SFTDataError": "errors",
    "NoSupervisionError": "errors",
    "PackingLeakError": "errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
