"""YAML as people type it. A bare word stays text until its setting's type is known.

YAML's own guesses would make `2e-5` a string, `save_strategy: no` a boolean, and `revision: 0123` the number 83.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from nemo_sft.core.errors import OptionError

_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Bare(str):
    """A value with no quotes around it, or a flag's. It may be meant as a number, a switch or text."""


def guessed(value: Any) -> Any:
    """The value, with each bare word as what it looks like."""

    def guess(word: str) -> Any:
        if _FLOAT.fullmatch(word) or _INTEGER.fullmatch(word):
            return int(word) if _INTEGER.fullmatch(word) else float(word)
        return None if word == "None" else _WORDS.get(word.lower(), word)

    return _each_word(value, guess)


def as_text(value: Any) -> Any:
    return _each_word(value, str)


def _each_word(value: Any, read: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _each_word(item, read) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_word(item, read) for item in value]
    return read(str(value)) if isinstance(value, Bare) else value


class _Loader(yaml.SafeLoader):
    def construct_word(self, node: yaml.ScalarNode) -> str:
        return node.value if node.style else Bare(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value]
        for number, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:number]):
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if guessed(Bare(text)) == text else "'")


for _tag in ("str", "int", "float", "bool", "null", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_word)
_Dumper.add_representer(str, _Dumper.represent_text)


def parse(text: str | bytes, name: str) -> Any:
    """An error gives the line's number but not its text, which may hold a token."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise OptionError(
            f"{name}{line}: {problem}. Write one `key: value` a line, indent with spaces, and put quotes around text "
            "that has a colon or brackets."
        ) from None
    except yaml.YAMLError:
        raise OptionError(f"{name} is not plain text in UTF-8. Save it as that.") from None


def read(path: Path) -> dict[str, Any]:
    settings = parse(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise OptionError(f"{path} must hold settings, one `key: value` a line, with a space after the colon.")
    return settings


def dump(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
