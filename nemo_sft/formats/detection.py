"""Which format a row's columns make."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import NamedTuple

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import OptionError
from nemo_sft.formats import chats, exchanges
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.preference import preference

_COMMON = ("system", "tools", "chat_template_kwargs", "reasoning", "documents", "enable_thinking", "label")
CHOSEN = ("chosen", "preferred_output", "chosen_messages", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
# Other names that a column goes by.
_ALIASES = {
    "conversations": ("conversation",),
    "question": ("query", "problem", "prompt"),
    "answer": ("response", "solution", "output"),
    "output": ("response", "answer", "completion"),
    "chosen": CHOSEN[1:],
    "rejected": REJECTED[1:],
    "human": ("user",),
    "assistant": ("gpt", "bot"),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "reasoning": (
        *("reasoning_content", "reasoning_trace", "thinking", "think", "thought", "thoughts"),
        *("chain_of_thought", "cot", "complex_cot"),
    ),
}
_GEMINI = {**_ALIASES, "system": ("systeminstruction", "system_instruction")}
_RESPONSES = {**_ALIASES, "system": ("system_prompt", "instructions"), "output": ()}


class Format(NamedTuple):
    name: str
    # Gives None if the values show that the row is not of this format after all.
    read: Callable[[Fields], Conversation | None]
    needs: tuple[str, ...]
    optional: tuple[str, ...] = _COMMON
    aliases: Mapping[str, tuple[str, ...]] = _ALIASES
    # Those of `needs` that may be null.
    nullable: tuple[str, ...] = ()


class Match(NamedTuple):
    format: Format
    # Our name and the row's, for each column that the format knows.
    names: Mapping[str, str]
    # A null column without which the row would be read in the wrong format.
    lacks: str | None = None
    # The columns that are read by their singular. Each must hold one text, not a list.
    plurals: tuple[str, ...] = ()


PASSAGES = (
    Format("SQuAD", exchanges.squad, ("context", "question", "answers")),
    Format("SQuAD", exchanges.passage_answer, ("context", "question", "answer")),
)
_CONTEXTS = ("conversations", "messages", "prompt", "question", "instruction", "input", "history")
_WITH_HISTORY = ("history", *_COMMON)
PREFERENCE = Format("preference", preference, ("chosen",), ("rejected", *_CONTEXTS, *_COMMON))
OPENAI = Format("OpenAI messages", chats.openai, ("messages",))
RUNNING_TEXT = Format("running text", exchanges.running_text, ("text",), ())
# The first that fits is taken, so a format comes before any whose columns it may also have.
_FORMATS = (
    PREFERENCE,
    OPENAI,
    Format("ShareGPT", chats.sharegpt, ("conversations",)),
    Format("prompt and completion", exchanges.prompt_completion, ("prompt", "completion")),
    Format(
        "Alpaca",
        exchanges.alpaca,
        ("instruction", "output"),
        ("input", *_WITH_HISTORY),
        {**_ALIASES, "input": ("context",)},
    ),
    *PASSAGES,
    Format("xLAM", chats.xlam, ("query", "tools", "answers")),
    Format(
        "Alpaca",
        exchanges.alpaca,
        ("instruction", "input", "output"),
        _WITH_HISTORY,
        {**_ALIASES, "instruction": ("prompt",)},
        nullable=("input",),
    ),
    Format("question and answer", exchanges.question_answer, ("question", "input", "answer"), _WITH_HISTORY),
    Format("input and output", exchanges.input_output, ("input", "output"), aliases=_RESPONSES),
    Format("question and answer", exchanges.question_answer, ("question", "answer"), ("solution", *_WITH_HISTORY)),
    Format("human and assistant", exchanges.human_assistant, ("human", "assistant")),
    # Reached only when `columns` names the completion.
    OPENAI._replace(needs=("messages", "completion")),
    Format("ShareGPT", chats.sharegpt, ("conversations", "completion")),
    RUNNING_TEXT,
    # These columns often hold something else, and so come last.
    Format("Gemini contents", chats.gemini, ("contents",), aliases=_GEMINI),
    Format("segments", exchanges.segments, ("segments",), ("label",)),
    Format("OpenAI Responses", chats.responses_input, ("input",), aliases=_RESPONSES),
)
_SURE_FORMATS = _FORMATS[: _FORMATS.index(RUNNING_TEXT) + 1]
_NAMES = frozenset(name for format in _FORMATS for name in (*format.needs, *format.optional)) - {"solution"}
# A table's header often names all of a column's cells.
_SINGULARS = {
    **{f"{name}s": name for name in ("question", "problem", "prompt", "instruction", "input", "context")},
    **{f"{name}s": name for name in ("answer", "response", "solution", "output", "completion")},
    "queries": "query",
}
KNOWN_COLUMNS = _NAMES.union(*_ALIASES.values(), _SINGULARS, _GEMINI["system"], _RESPONSES["system"])
# Beside `text`, these show that it is only one side of an exchange.
_OTHER_SIDES = {name for format in _SURE_FORMATS for name in format.needs} - {"text"}
_OTHER_SIDES |= {"conversation", "problem", "rejected", "from", "speaker", "code", "sql", "class", "highlights"}
_TARGET = re.compile(
    r"(.*[\W_])?(labels?|targets?|answers?|responses?|reply|completion|outputs?|solution|summary|translation|role"
    r"|sentiment|intent|emotion)([\W_](text|name))?"
)


@lru_cache(maxsize=256)
def detect(
    present: tuple[str, ...], mapped: tuple[str, ...] = (), passages_only: bool = False, nulls: tuple[str, ...] = ()
) -> Match | None:
    """The first format that has the columns it needs, and a use for all those that the caller mapped.

    If the columns make no sure format as they are named, those in the plural also go by their singular.
    """
    match = _first_fit(present, mapped, passages_only, nulls)
    columns = (*present, *nulls)
    plurals = {singular(column): column for column in columns if singular(column) not in columns}
    if not plurals or (match and match.format in _SURE_FORMATS):
        return match
    present, nulls = ((*names, *(name for name in plurals if plurals[name] in names)) for names in (present, nulls))
    if not (found := _first_fit(present, mapped, passages_only, nulls)):
        return match
    names = {ours: plurals.get(column, column) for ours, column in found.names.items()}
    used = tuple(plurals[column] for column in found.names.values() if column in plurals)
    return Match(found.format, names, found.lacks and plurals.get(found.lacks, found.lacks), used)


def singular(column: str) -> str:
    """The name of a request's or an answer's column, from its plural. Any other name as it is."""
    return _SINGULARS.get(column.replace("(s)", "s"), column)


def _first_fit(
    present: tuple[str, ...], mapped: tuple[str, ...], passages_only: bool, nulls: tuple[str, ...]
) -> Match | None:
    near: list[Match] = []
    for format in PASSAGES if passages_only else _FORMATS:
        if not _uses(format, mapped):
            continue
        found = _bind(format, present, mapped)
        names = {**_bind(format, nulls, mapped), **found}
        if not all(name in names for name in format.needs):
            continue
        lacks = next((names[name] for name in format.needs if name not in found and name not in format.nullable), None)
        if lacks:
            near.append(Match(format, names, lacks))
            continue
        if format is RUNNING_TEXT and not mapped and beside_text((*present, *nulls)):
            return None
        needed = {names[name] for name in format.needs}
        for fuller in near:
            # With no column of its own, this is only what is left of the fuller format.
            own = needed - {column for name, column in fuller.names.items() if name not in _COMMON}
            if not own and fuller.format.read is not format.read:
                return fuller
        return Match(format, found)
    return near[0] if near else None


def _bind(format: Format, columns: Collection[str], mapped: Collection[str] = ()) -> dict[str, str]:
    names = {}
    for name in (*format.needs, *format.optional):
        for candidate in (name,) if name in mapped else (name, *format.aliases.get(name, ())):
            if candidate in columns:
                names[name] = candidate
                break
    return names


@lru_cache(maxsize=256)
def own_nulls(nulls: tuple[str, ...]) -> tuple[str, ...]:
    """The null columns, less those that a table has only because its other rows are of another format."""
    foreign = {"labels"} if "input_ids" in nulls else set()
    for format in _SURE_FORMATS:
        names = _bind(format, nulls)
        if sum(name in names for name in format.needs) >= min(2, len(format.needs)):
            foreign.update(names.values(), REJECTED if format is PREFERENCE else ())
    return tuple(name for name in nulls if name not in foreign)


def beside_text(columns: Collection[str]) -> list[str]:
    """The columns that look like a target or a role."""
    return [name for name in columns if name in _OTHER_SIDES or _TARGET.fullmatch(name[:100])]


def _uses(format: Format, names: Collection[str]) -> bool:
    return all(name in format.needs or name in format.optional for name in names)


def check_columns(columns: Mapping[str, str]) -> None:
    example = 'It maps our name to yours, as in columns={"prompt": "q", "completion": "a"}.'
    ours = {*_NAMES, "weight"}
    for name, column in columns.items():
        if name not in ours:
            raise OptionError(f"columns has the unknown key {name!r}. {example} Ours are: {', '.join(sorted(ours))}.")
        if not isinstance(column, str):
            raise OptionError(f"columns[{name!r}] must name one column, not {column!r}. {example}")
    if not any(_uses(format, columns.keys() - {"weight"}) for format in _FORMATS):
        raise OptionError(f"No format has the columns {list(columns)} together. {list_formats()}")


def list_formats() -> str:
    needs: dict[str, str] = {}
    for format in _FORMATS[:-1]:
        needs.setdefault(format.name, " + ".join(format.needs))
    return f"Expected one of: {'; '.join(needs.values())}."


def nearest_missing(present: Collection[str], passages_only: bool) -> list[str]:
    """The columns that would complete the format of which the row has the most, if it has part of any."""
    formats = PASSAGES[:1] if passages_only else _SURE_FORMATS
    present = {*present, *map(singular, present)}
    gaps = [(format, [name for name in format.needs if name not in present]) for format in formats]
    begun = [(len(gap) - len(format.needs), len(gap), index) for index, (format, gap) in enumerate(gaps) if gap]
    have, _, index = min(begun)
    return gaps[index][1] if have or passages_only else []
