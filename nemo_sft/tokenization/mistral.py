"""Transformers' tokenizer over mistral-common, behind the pipeline's interface.

It has no offsets, added tokens or chat template, so its vocabulary file is opened with the library that it uses.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from nemo_sft.core.arrays import offsets_of
from nemo_sft.core.errors import RowError
from nemo_sft.tokenization.interface import (
    AddedToken,
    Encoded,
    MarkedText,
    Tokenizer,
    Vocabulary,
    any_of,
    in_bytes,
    place_spans,
)
from nemo_sft.tokenization.tiktoken_tokenizer import TiktokenTokenizer


def snapshot(tokenizer: Any, pad_id: int) -> Tokenizer:
    path = tokenizer.tokenizer.instruct_tokenizer.tokenizer.file_path
    if path.suffix != ".json":
        return _SentencePiece(path.read_bytes(), pad_id)
    tekken = TiktokenTokenizer._as_served(path)._snapshot()
    tekken.vocabulary = replace(tekken.vocabulary, pad_id=pad_id)
    return tekken


class _SentencePiece(Tokenizer):
    """Mistral's earlier vocabularies. They spell text unchanged, after one added space."""

    def __init__(self, definition: bytes, pad_id: int) -> None:
        self._definition = definition
        self.fingerprint = xxhash.xxh3_128_hexdigest(definition)
        model = self._model
        pieces = model.id_to_piece(list(range(len(model))))
        control = {piece: AddedToken(id_, True) for id_, piece in enumerate(pieces) if model.is_control(id_)}
        self._control = any_of(control)
        self._spellings = [
            bytes([int(piece[3:5], 16)]) if model.is_byte(id_) else piece.replace("▁", " ").encode()
            for id_, piece in enumerate(pieces)
        ]
        self._sizes = np.array(list(map(len, self._spellings)))
        self.vocabulary = Vocabulary(
            size=len(pieces),
            bos_id=model.bos_id(),
            eos_id=model.eos_id(),
            pad_id=pad_id,
            added_tokens=control,
            prefix_ids=(model.bos_id(),),
            names_are_text=True,
            template_variables={"bos_token": pieces[model.bos_id()], "eos_token": pieces[model.eos_id()]},
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}

    @cached_property
    def _model(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(model_proto=self._definition)

    def encode(self, texts: Sequence[MarkedText]) -> list[Encoded]:
        return [self._encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._spellings[id_] for id_ in ids).decode(errors="replace").removeprefix(" ")

    def _encode(self, marked: MarkedText) -> Encoded:
        for match in self._control.finditer(marked.text):
            if not any(start <= match.start() < end for start, end in marked.literal):
                raise RowError(
                    f"mistral-common's SentencePiece tokenizers cannot read {match[0]!r} from text as a control token. "
                    "Load the model's tokenizer.json with PreTrainedTokenizerFast.from_pretrained.",
                    "control_token",
                )
        ids = np.array(self._model.encode(marked.text), np.int32)
        text = marked.text.replace("▁", " ")
        # The added space has no length, and belongs to the character after it.
        edges = np.maximum(offsets_of(self._sizes[ids]) - 1, 0)
        spans, size = in_bytes(text, marked.spans)
        if edges[-1] != size:
            raise RowError(
                "tokenising changes this text. Load the model's tokenizer.json with PreTrainedTokenizerFast."
            )
        return place_spans(ids, edges[:-1], np.maximum(edges[1:], 1), spans)
