"""Values in the types that `torch.load(..., weights_only=True)` opens."""

import os
from collections.abc import Mapping, Set
from contextlib import suppress
from enum import Enum
from numbers import Integral, Real
from typing import Any


def plain(value: Any) -> Any:
    """A copy in built-in types. Raises TypeError if the value has no such form."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list | Set):
        return [plain(item) for item in (sorted(value) if isinstance(value, Set) else value)]
    raise TypeError(f"{type(value).__name__} is not a plain value.")


def plain_items(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the items that have a plain form."""
    kept = {}
    for name, value in values.items():
        with suppress(TypeError):
            kept[name] = plain(value)
    return kept
