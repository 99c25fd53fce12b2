"""Which format a row's columns make."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import OptionError
from nemo_sft.core.options import Options
from nemo_sft.reading.formats import readers
from nemo_sft.reading.formats.fields import Fields

_COMMON = ("system", "tools", "chat_template_kwargs")
# Other names that a column goes by.
_ALIASES = {
    "conversations": ("conversation",),
    "question": ("query", "problem", "prompt"),
    "answer": ("response", "solution", "output"),
    "output": ("response", "answer", "completion"),
    "system": ("system_prompt",),
    "tools": ("functions",),
}


class Format(NamedTuple):
    name: str
    read: Callable[[Fields, Options], Conversation]
    needs: tuple[str, ...]
    optional: tuple[str, ...] = _COMMON
    aliases: Mapping[str, tuple[str, ...]] = _ALIASES


class Match(NamedTuple):
    format: Format
    # Our name and the row's, for each column that is used.
    names: tuple[tuple[str, str], ...]


PASSAGES = (
    Format("SQuAD", readers.squad, ("context", "question", "answers")),
    Format("SQuAD", readers.passage_answer, ("context", "question", "answer")),
)
_CONTEXTS = ("conversations", "messages", "prompt", "question", "instruction", "input", "history")
# The first that fits is taken, so a format comes before any whose columns it may also have.
_FORMATS = (
    Format("preference", readers.preference, ("chosen",), (*_CONTEXTS, *_COMMON)),
    Format("OpenAI messages", readers.openai, ("messages",)),
    Format("ShareGPT", readers.sharegpt, ("conversations",)),
    Format("prompt and completion", readers.prompt_completion, ("prompt", "completion"), ("label", *_COMMON)),
    Format(
        "Alpaca",
        readers.alpaca,
        ("instruction", "output"),
        ("input", "history", *_COMMON),
        {**_ALIASES, "input": ("context",)},
    ),
    *PASSAGES,
    Format("xLAM", readers.xlam, ("query", "tools", "answers")),
    Format(
        "Alpaca", readers.alpaca, ("instruction", "input", "output"), aliases={**_ALIASES, "instruction": ("prompt",)}
    ),
    Format("input and output", readers.input_output, ("input", "output"), aliases={**_ALIASES, "output": ()}),
    Format("question and answer", readers.question_answer, ("question", "answer"), ("history", *_COMMON)),
    Format("running text", readers.running_text, ("text",), ()),
)
_NEEDED = frozenset(name for format in _FORMATS for name in format.needs)
_NAMES = _NEEDED.union(*(format.optional for format in _FORMATS))
KNOWN_COLUMNS = _NAMES.union(*_ALIASES.values())


@lru_cache(maxsize=256)
def detect(present: tuple[str, ...], mapped: tuple[str, ...] = (), passages_only: bool = False) -> Match | None:
    """The first format that has the columns it needs, and a use for all those that the caller mapped."""
    for format in PASSAGES if passages_only else _FORMATS:
        if not _uses(format, mapped):
            continue
        if format.read is readers.running_text and not mapped and len(_NEEDED.intersection(present)) > 1:
            # Half of another format beside a `text` column: training on the text alone would be a guess.
            continue
        names = {}
        for name in (*format.needs, *format.optional):
            for candidate in (name, *format.aliases.get(name, ())):
                if candidate in present:
                    names[name] = candidate
                    break
        if all(name in names for name in format.needs):
            return Match(format, tuple(names.items()))
    return None


def _uses(format: Format, names: Collection[str]) -> bool:
    return all(name in format.needs or name in format.optional for name in names)


def check_columns(columns: Mapping[str, str]) -> None:
    example = 'It maps our name to yours, as in columns={"prompt": "q", "completion": "a"}.'
    for name, column in columns.items():
        if name not in _NAMES:
            raise OptionError(f"columns has the unknown key {name!r}. {example} Ours are: {', '.join(sorted(_NAMES))}.")
        if not isinstance(column, str):
            raise OptionError(f"columns[{name!r}] must name one column, not {column!r}. {example}")
    if not any(_uses(format, columns) for format in _FORMATS):
        raise OptionError(f"No format has the columns {list(columns)} together. {list_formats()}")


def list_formats(formats: Collection[Format] = _FORMATS) -> str:
    return "Expected one of: " + "; ".join(" + ".join(format.needs) for format in formats) + "."


def nearest_missing(present: Collection[str], passages_only: bool) -> list[str]:
    """The columns that would complete the format of which the row has the most, if it has part of any."""
    formats = PASSAGES[:1] if passages_only else _FORMATS
    gaps = [(format, [name for name in format.needs if name not in present]) for format in formats]
    begun = [(len(gap) - len(format.needs), len(gap), index) for index, (format, gap) in enumerate(gaps) if gap]
    have, _, index = min(begun)
    return gaps[index][1] if have or passages_only else []
