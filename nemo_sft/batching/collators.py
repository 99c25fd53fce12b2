"""Collate functions for any DataLoader or Trainer: tokenised rows in, a checked batch out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from nemo_sft.batching.images import image_keys
from nemo_sft.batching.layouts import Batch, Layout, layout_named
from nemo_sft.core.arrays import round_up
from nemo_sft.core.errors import OptionError, Origin, Problem, RowError, SFTDataError, error_for
from nemo_sft.core.examples import Example, Examples, PlacedImage
from nemo_sft.core.labels import WEIGHTS_KEY, Rows, with_its_weights
from nemo_sft.core.options import Options, require_count
from nemo_sft.encoding.token_rows import (
    declared_pad_id,
    import_rows,
    read_token_row,
    require_convention,
    settle_doubt,
    which_are_shifted,
)
from nemo_sft.formats import row_weight
from nemo_sft.images.stored import IMAGES_KEY, from_cell
from nemo_sft.packing.packer import Packs, first_fit, plan_packs, require_fit
from nemo_sft.store.description import recorded_shifts
from nemo_sft.store.guard import datasets_being_loaded, guard_batch
from nemo_sft.tokenization.loading import TokenizerLike, images_of, load_tokenizer, pad_id_of

Row = Mapping[str, Any]
_NO_OPTIONS = Options()


class _Collator:
    def __init__(
        self, tokenizer: TokenizerLike, layout: str, shifted: bool | None, pad_to_multiple_of: int | None
    ) -> None:
        if not isinstance(shifted, bool | None):
            raise OptionError(f"shifted must be True or False, or be left out, not {shifted!r}.")
        self._layout = layout_named(layout).for_tokenizer(load_tokenizer(tokenizer), pad_to_multiple_of)
        self._shifted = shifted

    def _layout_for(self, rows: Sequence[Row]) -> Layout:
        layout, pad_id = self._layout, declared_pad_id(rows[0])
        if layout.carries_weights and WEIGHTS_KEY in rows[0]:
            layout = layout.for_weights()
        return layout if pad_id is None or not layout.takes_pad_id_from_rows else replace(layout, pad_id=pad_id)

    def _read(self, rows: Sequence[Row]) -> tuple[Examples, list[Origin]]:
        """Every sequence of every row, checked, with the row that it came from."""
        if isinstance(rows, Mapping) or not len(rows) or not all(isinstance(row, Mapping) for row in rows):
            raise SFTDataError("A collator takes a non-empty list of rows, each a mapping with input_ids and labels.")
        guard_batch(rows[0].keys())
        read, problems, images = [], [], []
        for number, row in enumerate(map(with_its_weights, rows)):
            try:
                sequences, has_labels, weights = read_token_row(row, weight=row_weight(row, _NO_OPTIONS)[0])
                images += _images_of(row, sequences)
                read.append((has_labels, sequences, Origin("batch", number), weights))
            except RowError as error:
                problems.append(Problem(Origin("batch", number), error.reason, str(error)))
        if problems:
            raise error_for(problems)

        examples: list[Example] = []
        origins: list[Origin] = []
        labelled = [sequences for has_labels, sequences, _, _ in read if has_labels]
        for has_labels, group in groupby(read, key=lambda item: item[0]):
            _, parts, part_origins, part_weights = zip(*group, strict=True)
            joined = Rows.join(parts)
            own = [origin for part, origin in zip(parts, part_origins, strict=True) for _ in part.offsets[1:]]
            shifted = self._conventions(joined, own, labelled) if has_labels else np.zeros(len(own), bool)
            weights = _joined_weights(parts, part_weights)
            examples += import_rows(joined, shifted=shifted, origin_of=own.__getitem__, weights=weights)
            origins += own
        has_images = any(IMAGES_KEY in row for row in rows)
        return replace(Examples.join(examples), images=images if has_images else None), origins

    def _conventions(self, rows: Rows, origins: list[Origin], batch: list[Rows]) -> np.ndarray:
        if self._shifted is not None:
            require_convention(rows, origins.__getitem__, shifted=self._shifted)
            return np.full(len(origins), self._shifted)
        return which_are_shifted(
            rows, origins.__getitem__, lambda: settle_doubt(batch, recorded_shifts(*datasets_being_loaded()))
        )


class PackingCollator(_Collator):
    """Packs rows end to end, marking their boundaries so that no sequence sees another.

    Without `seq_length` the batch is one `[1, T]` row. With it, the batch is as many `[B, seq_length]` rows as it
    takes. Each row's labels may be token-aligned or shifted, as NeMo's are (`labels[i]` follows `input_ids[i]`).
    `shifted=True` or `False` holds all rows to one convention.
    `max_segments` is the most sequences in a row, as MaxText's `max_segments_per_seq`.

    >>> rows = [{"input_ids": [5, 6], "labels": [-100, 7]}, {"input_ids": [8], "labels": [9]}]
    >>> batch = PackingCollator(tokenizer)(rows)
    >>> batch["input_ids"].tolist(), batch["position_ids"].tolist()
    ([[5, 6, 7, 8, 9]], [[0, 1, 2, 0, 1]])
    """

    def __init__(
        self,
        tokenizer: TokenizerLike,
        seq_length: int | None = None,
        *,
        layout: str = "hf",
        shifted: bool | None = None,
        pad_to_multiple_of: int | None = None,
        max_segments: int | None = None,
    ) -> None:
        super().__init__(tokenizer, layout, shifted, pad_to_multiple_of)
        self._seq_length = None if seq_length is None else self._layout.require_width(seq_length)
        self._max_segments = None if max_segments is None else require_count("max_segments", max_segments)
        if max_segments is not None and seq_length is None:
            raise OptionError("max_segments needs a seq_length: without one, the whole batch is a single row.")

    def __call__(self, rows: Sequence[Row]) -> Batch:
        examples, origins = self._read(rows)
        layout = self._layout_for(rows)
        if self._seq_length is None:
            return layout.packed(examples, [0, len(examples)], None)
        slots = layout.slots(examples.lengths, examples.known_lengths)
        require_fit(slots, self._seq_length, origins.__getitem__)
        members, offsets = _pack(slots, self._seq_length, self._max_segments)
        return layout.packed(examples.take(members), offsets, self._seq_length)


class PaddingCollator(_Collator):
    """Gives each sequence its own row, padded on the right to the longest. Arguments are `PackingCollator`'s.

    >>> rows = [{"input_ids": [5, 6], "labels": [-100, 7]}, {"input_ids": [8], "labels": [9]}]
    >>> PaddingCollator(tokenizer)(rows)["labels"].tolist()
    [[-100, -100, 7], [-100, 9, -100]]
    """

    def __init__(
        self,
        tokenizer: TokenizerLike,
        *,
        layout: str = "hf",
        shifted: bool | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> None:
        super().__init__(tokenizer, layout, shifted, pad_to_multiple_of)

    def __call__(self, rows: Sequence[Row]) -> Batch:
        examples, _ = self._read(rows)
        return self._layout_for(rows).padded(examples)


def _images_of(row: Row, sequences: Rows) -> list[Sequence[PlacedImage]]:
    """The images of each of a row's sequences."""
    images, count = from_cell(row.get(IMAGES_KEY)), len(sequences.offsets) - 1
    if images and (count > 1 or images[-1].end > len(sequences.input_ids)):
        raise RowError(f"its tokens no longer match its {IMAGES_KEY}. Do not cut or pack prepared rows.")
    return [images] * count


def _joined_weights(parts: Sequence[Rows], weights: Sequence[np.ndarray | None]) -> np.ndarray | None:
    if all(each is None for each in weights):
        return None
    weighed = zip(parts, weights, strict=True)
    return np.concatenate([np.ones(len(part.labels), np.float32) if each is None else each for part, each in weighed])


def _pack(slots: np.ndarray, capacity: int, max_segments: int | None) -> Packs:
    """Keep the rows' order unless another order saves a pack."""
    in_order = first_fit(slots, capacity, open_rows=1, max_segments=max_segments)
    if len(in_order.offsets) - 1 == -(-slots.sum() // capacity):
        return in_order
    return min(in_order, plan_packs(slots, capacity, None, max_segments), key=lambda packs: len(packs.offsets))


class PromptCollator:
    """Pads rows of `make_prompt_dataset` on the left, so that every reply starts in the same column.

    It takes a list of rows or a slice of the dataset, and gives `input_ids`, `attention_mask` and any images' tensors.
    The padding is the tokenizer's pad token, or else its EOS; its `padding_side` is neither read nor changed.

    >>> batch = PromptCollator(tokenizer)(make_prompt_dataset("val.jsonl", tokenizer)[:2])
    >>> output = model.generate(**batch, max_new_tokens=4)
    >>> replies = tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :])
    """

    def __init__(self, tokenizer: TokenizerLike, *, pad_to_multiple_of: int | None = None) -> None:
        tokenizer = load_tokenizer(tokenizer)
        self._pad_id, self._images = pad_id_of(tokenizer), images_of(tokenizer)
        self._multiple = 1 if pad_to_multiple_of is None else require_count("pad_to_multiple_of", pad_to_multiple_of)

    def __call__(self, rows: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]]) -> dict[str, torch.Tensor]:
        if isinstance(rows, Mapping):
            columns = {
                name: rows[name] for name in ("input_ids", "attention_mask", "labels", IMAGES_KEY) if name in rows
            }
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        prompts = [_prompt_ids(row, number) for number, row in enumerate(rows)]
        if not prompts:
            raise SFTDataError("PromptCollator takes a non-empty list of rows, each a mapping with input_ids.")
        width = round_up(max(map(len, prompts)), self._multiple)
        input_ids = torch.full((len(prompts), width), self._pad_id)
        attention_mask = torch.zeros_like(input_ids)
        for number, prompt in enumerate(prompts):
            input_ids[number, -len(prompt) :], attention_mask[number, -len(prompt) :] = prompt, 1
        images = None
        if any(IMAGES_KEY in row for row in rows):
            starts = (width * number - len(prompt) for number, prompt in enumerate(prompts, 1))
            images = [
                [each.moved(at) for each in from_cell(row.get(IMAGES_KEY))]
                for row, at in zip(rows, starts, strict=True)
            ]
        batch = {"input_ids": input_ids, "attention_mask": attention_mask}
        return batch | image_keys(self._images, input_ids.numpy(), images)


def _prompt_ids(row: Any, number: int) -> torch.Tensor:
    """A prompt's ids, without any padding that its row came with."""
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
