"""Supervised fine-tuning data to packed training batches, with verified loss masks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nemo_sft.core.version import __version__ as __version__

if TYPE_CHECKING:
    from nemo_sft.audit.check import check_dataset as check_dataset
    from nemo_sft.audit.inspection import inspect_row as inspect_row
    from nemo_sft.batching.collators import PackingCollator as PackingCollator
    from nemo_sft.batching.collators import PaddingCollator as PaddingCollator
    from nemo_sft.batching.collators import PromptCollator as PromptCollator
    from nemo_sft.core.errors import NoSupervisionError as NoSupervisionError
    from nemo_sft.core.errors import PackingLeakError as PackingLeakError
    from nemo_sft.core.errors import SFTDataError as SFTDataError
    from nemo_sft.encoding.tasks.bridge import (
        PromptCompletionSFTPreprocessingConfig as PromptCompletionSFTPreprocessingConfig,
    )
    from nemo_sft.encoding.tasks.bridge import tokenize_prompt_completion_example as tokenize_prompt_completion_example
    from nemo_sft.factories import make_preference_dataset as make_preference_dataset
    from nemo_sft.factories import make_prompt_dataset as make_prompt_dataset
    from nemo_sft.factories import make_sft_dataset as make_sft_dataset
    from nemo_sft.factories import make_squad_dataset as make_squad_dataset
    from nemo_sft.loading.mixture import Mixture as Mixture
    from nemo_sft.modeling.attention import use_packed_attention as use_packed_attention
    from nemo_sft.modeling.isolation import check_isolation as check_isolation
    from nemo_sft.modeling.loss import example_logprobs as example_logprobs
    from nemo_sft.serving.chat_model import make_chat_model as make_chat_model
    from nemo_sft.store.dataset_view import read_report as read_report
    from nemo_sft.store.packed_files import write_packed_parquet as write_packed_parquet
    from nemo_sft.tokenization.tiktoken_tokenizer import TiktokenTokenizer as TiktokenTokenizer
    from nemo_sft.tokenization.tiktoken_tokenizer import reload_mergeable_ranks as reload_mergeable_ranks
    from nemo_sft.trainers.huggingface.trainer import PackedTrainer as PackedTrainer
    from nemo_sft.trainers.lightning.datamodule import SFTDataModule as SFTDataModule
    from nemo_sft.trainers.lightning.loss import token_mean_loss as token_mean_loss
    from nemo_sft.trainers.lightning.module import SFTModule as SFTModule

# Names load on first use, so that importing the package loads neither torch nor transformers.
_MODULE_OF = {
    "make_squad_dataset": "factories",
    "make_sft_dataset": "factories",
    "make_prompt_dataset": "factories",
    "make_preference_dataset": "factories",
    "read_report": "store.dataset_view",
    "write_packed_parquet": "store.packed_files",
    "inspect_row": "audit.inspection",
    "check_dataset": "audit.check",
    "PackingCollator": "batching.collators",
    "PaddingCollator": "batching.collators",
    "PromptCollator": "batching.collators",
    "SFTDataModule": "trainers.lightning.datamodule",
    "SFTModule": "trainers.lightning.module",
    "PackedTrainer": "trainers.huggingface.trainer",
    "Mixture": "loading.mixture",
    "token_mean_loss": "trainers.lightning.loss",
    "example_logprobs": "modeling.loss",
    "check_isolation": "modeling.isolation",
    "use_packed_attention": "modeling.attention",
    "make_chat_model": "serving.chat_model",
    "TiktokenTokenizer": "tokenization.tiktoken_tokenizer",
    "reload_mergeable_ranks": "tokenization.tiktoken_tokenizer",
    "PromptCompletionSFTPreprocessingConfig": "encoding.tasks.bridge",
    "tokenize_prompt_completion_example": "encoding.tasks.bridge",
    "SFTDataError": "core.errors",
    "NoSupervisionError": "core.errors",
    "PackingLeakError": "core.errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
