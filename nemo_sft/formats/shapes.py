"""A row's structure, for a refusal."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from nemo_sft.formats.values import is_missing

_KEYS_SHOWN = 20
_LONGEST_OUTLINE = 600


def outline(value: Any) -> str:
    """Keys and types, without the values."""
    text = _outline(value, 4)
    return text if len(text) <= _LONGEST_OUTLINE else f"{text[:_LONGEST_OUTLINE]}..."


def _outline(value: Any, depth: int) -> str:
    if isinstance(value, Mapping):
        shown = list(islice(value.items(), _KEYS_SHOWN if depth else 0))
        keys = [f"{str(key)[:40]!r}: {_outline(item, depth - 1)}" for key, item in shown]
        return "{" + ", ".join(keys + ["..."] * (len(value) > len(shown))) + "}"
    if isinstance(value, list | tuple):
        first = [_outline(value[0], depth - 1)] if value and depth else []
        return "[" + ", ".join(first + ["..."] * (len(value) > len(first))) + "]"
    return "null" if is_missing(value) else type(value).__name__
