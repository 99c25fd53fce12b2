"""Dotted paths into a row, for `columns` and `ignore`."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nemo_sft.formats.values import Struct, fold_name, parsed_if_possible

Path = tuple[Any, ...]
_BRACKETS = re.compile(r"\[(-?\d+)\]")
_INDEX = re.compile(r"-?\d{1,9}")


def follow(value: Any, path: str) -> tuple[Path, Any] | None:
    """The keys along a path and the value at its end, if it leads anywhere. A key that has a dot in it wins."""
    if value is None:
        return (), None
    value = parsed_if_possible(value)
    steps = path.split(".")
    for count in range(len(steps), 0, -1):
        if (key := _key(value, ".".join(steps[:count]))) is not None:
            if count == len(steps):
                return (key,), value[key]
            if below := follow(value[key], ".".join(steps[count:])):
                return (key, *below[0]), below[1]
    return follow(value, _BRACKETS.sub(r".\1", path)) if _BRACKETS.search(path) else None


def _key(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        keys = [step] if step in value else [key for key in value if fold_name(key) == fold_name(step)]
        return keys[0] if len(keys) == 1 else None
    if isinstance(value, list | tuple) and _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
        return int(step) % len(value)
    return None


def siblings(value: Any, paths: Collection[Path], prefix: str) -> Iterator[tuple[str, Any]]:
    """What lies within a value but on none of the paths, by dotted name."""
    if () in paths:
        return
    value = parsed_if_possible(value)
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if below := [path[1:] for path in paths if path[0] == key]:
            yield from siblings(item, below, f"{prefix}.{key}")
        else:
            yield f"{prefix}.{key}", item


def without(mapping: Mapping[Any, Any], names: Collection[str]) -> dict[Any, Any]:
    """A copy that lacks the keys and dotted paths in `names`, which are in lower case."""
    kept = Struct() if isinstance(mapping, Struct) else {}
    for key, value in mapping.items():
        if (name := fold_name(key)) not in names:
            below = [each.removeprefix(f"{name}.") for each in names if each.startswith(f"{name}.")]
            kept[key] = without(value, below) if below and isinstance(value, Mapping) else value
    return kept
