"""Prompts as a batch for `generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.options import require_count
from nemo_sft.tokenization.adapters import pad_id_of
from nemo_sft.tokenization.loading import TokenizerLike, load_tokenizer


class PromptCollator:
    """Pads rows of `make_prompt_dataset` on the left, so that every reply starts in the same column.

    It takes a list of rows or a slice of the dataset, and gives only `input_ids` and `attention_mask`. The padding is
    the tokenizer's pad token, or else its EOS; the tokenizer's `padding_side` is neither read nor changed.

    >>> batch = PromptCollator(tokenizer)(make_prompt_dataset("val.jsonl", tokenizer)[:2])
    >>> output = model.generate(**batch, max_new_tokens=4)
    >>> replies = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :])
    """

    def __init__(self, tokenizer: TokenizerLike, *, pad_to_multiple_of: int | None = None) -> None:
        self._pad_id = pad_id_of(load_tokenizer(tokenizer))
        self._multiple = 1 if pad_to_multiple_of is None else require_count("pad_to_multiple_of", pad_to_multiple_of)

    def __call__(self, rows: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]]) -> dict[str, torch.Tensor]:
        if isinstance(rows, Mapping):
            columns = {name: rows[name] for name in ("input_ids", "attention_mask", "labels") if name in rows}
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        prompts = [_tokens(row, number) for number, row in enumerate(rows)]
        if not prompts:
            raise SFTDataError("PromptCollator takes a non-empty list of rows, each a mapping with input_ids.")
        width = max(map(len, prompts))
        width += -width % self._multiple
        input_ids = torch.full((len(prompts), width), self._pad_id)
        attention_mask = torch.zeros_like(input_ids)
        for number, prompt in enumerate(prompts):
            input_ids[number, -len(prompt) :], attention_mask[number, -len(prompt) :] = prompt, 1
        return {"input_ids": input_ids, "attention_mask": attention_mask}


def _tokens(row: Any, number: int) -> torch.Tensor:
    """Without any padding that the row came with."""
    where = f"batch, row {number}"
    if isinstance(row, Mapping) and row.get("labels") is not None:
        raise SFTDataError(f"{where} has labels, so it holds its own answer. Make prompts with make_prompt_dataset.")
    try:
        ids = torch.as_tensor(row["input_ids"], dtype=torch.long)
        if ids.ndim == 1 and (mask := row.get("attention_mask")) is not None:
            ids = ids[torch.as_tensor(mask).bool()]
        if ids.ndim == 1 and len(ids):
            return ids
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        pass
    raise SFTDataError(
        f"{where} needs input_ids, a non-empty list of ids as long as its attention_mask. Pass a list of "
        "make_prompt_dataset's rows or a slice of it; put a single row in a list."
    )
