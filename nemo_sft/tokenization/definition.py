"""A serialised BPE tokenizer, read without parsing its vocabulary and merges, which are nearly all of the text."""

from collections.abc import Sequence
from typing import Any

import orjson

_VOCABULARY, _MERGES = ',"vocab":{', '},"merges":['


class Definition:
    def __init__(self, text: str) -> None:
        """`text` is as `tokenizers` writes it: the vocabulary, in order of id, and the merges come last.

        Neither separator can occur inside a string, where quotes are escaped.
        """
        self.text = text
        self._vocabulary_start, self._vocabulary_end = text.index(_VOCABULARY), text.rindex(_MERGES)
        self._settings = settings = orjson.loads(text[: self._vocabulary_start] + "}}")
        self.model: dict[str, Any] = settings["model"]
        self.added_tokens: list[dict[str, Any]] = settings["added_tokens"]
        self.normalizers = _steps(settings["normalizer"])
        self.splitters = _steps(settings["pre_tokenizer"])
        last_id = int(text[text.rindex(":", 0, self._vocabulary_end) + 1 : self._vocabulary_end])
        # No token has this id or a higher one.
        self.id_count: int = 1 + max([last_id, *(token["id"] for token in self.added_tokens)])

    def changed(self, more_tokens: Sequence[str], **parts: Any) -> str:
        """The text with these parts replaced, and with more tokens in the vocabulary, numbered from `id_count`."""
        settings = orjson.dumps(self._settings | parts).decode().removesuffix("}}")
        more = (f",{orjson.dumps(token).decode()}:{id_}" for id_, token in enumerate(more_tokens, self.id_count))
        start, end = self._vocabulary_start, self._vocabulary_end
        return "".join([settings, self.text[start:end], *more, self.text[end:]])


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if component is None:
        return []
    inner = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in inner for step in _steps(part)] if component["type"] == "Sequence" else [component]
