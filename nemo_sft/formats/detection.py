"""The table of formats, the choice of one by a row's columns, and the error for a row that fits none.

`_ALIASES` has the other names of columns, such as `system_prompt` or Gemini's `systemInstruction` for `system`, and
`reasoning_trace`, `thoughts`, `chain_of_thought`, `cot` and `complex_cot` for `reasoning`.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.labels import ID_KEYS
from nemo_sft.formats import chats, exchanges
from nemo_sft.formats.entries import ROLE_KEYS, ROLES, role_of
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.pairs import CHOSEN, REJECTED, preference
from nemo_sft.formats.values import fold_name, outline, parsed_if_possible

# The optional columns of any conversation.
_COMMON = ("system", "tools", "chat_template_kwargs", "reasoning", "documents", "enable_thinking", "label")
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
    """A line of the table. Columns are named in lower case."""

    # As the report shows it.
    name: str
    # The reader. It returns None if the values show that the row is not of this format after all.
    read: Callable[[Fields], Conversation | None]
    needs: tuple[str, ...]
    optional: tuple[str, ...] = _COMMON
    aliases: Mapping[str, tuple[str, ...]] = _ALIASES
    # Those of `needs` that may be null.
    nullable: tuple[str, ...] = ()
    # False where a column of that name often holds something else, such as "contents".
    is_sure: bool = True


class Match(NamedTuple):
    """A format, tied to the columns of a row."""

    format: Format
    # Our name and the row's, for each column that the format knows.
    names: Mapping[str, str]
    # A null column without which the row would be read in the wrong format.
    lacks: str | None = None
    # The columns that are read by their singular. Each must hold one text, not a list.
    plurals: tuple[str, ...] = ()


_PASSAGES = (
    Format("SQuAD", exchanges.squad, ("context", "question", "answers")),
    Format("SQuAD", exchanges.passage_answer, ("context", "question", "answer")),
)
_CONTEXTS = ("conversations", "messages", "prompt", "question", "instruction", "input", "history")
_WITH_HISTORY = ("history", *_COMMON)
PREFERENCE = Format("preference", preference, ("chosen",), ("rejected", *_CONTEXTS, *_COMMON))
RUNNING_TEXT = Format("running text", exchanges.running_text, ("text",), ())
# The table. The first line that fits is taken, so a format comes before any whose columns it may also have.
_FORMATS = (
    PREFERENCE,
    Format("OpenAI messages", chats.openai, ("messages",)),
    Format("ShareGPT", chats.sharegpt, ("conversations",)),
    Format("prompt and completion", exchanges.prompt_completion, ("prompt", "completion")),
    Format(
        "Alpaca",
        exchanges.alpaca,
        ("instruction", "output"),
        ("input", *_WITH_HISTORY),
        {**_ALIASES, "input": ("context",)},
    ),
    *_PASSAGES,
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
    Format("OpenAI messages", chats.openai, ("messages", "completion")),
    Format("ShareGPT", chats.sharegpt, ("conversations", "completion")),
    RUNNING_TEXT,
    Format("Gemini contents", chats.gemini, ("contents",), aliases=_GEMINI, is_sure=False),
    Format("segments", exchanges.segments, ("segments",), ("label",), is_sure=False),
    Format("OpenAI Responses", chats.responses_input, ("input",), aliases=_RESPONSES, is_sure=False),
)
_SURE_FORMATS = tuple(format for format in _FORMATS if format.is_sure)
_NAMES = frozenset(name for format in _FORMATS for name in (*format.needs, *format.optional)) - {"solution"}
# The names in `columns` that have no part in choosing a format.
OF_ANY_FORMAT = frozenset({"weight", "image", "images"})
REQUEST_COLUMNS = ("question", "query", "problem", "instruction", "input")
# A table's header often names all of a column's cells.
_SINGULARS = {
    **{f"{name}s": name for name in (*REQUEST_COLUMNS, "prompt", "context") if name != "query"},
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
    """The first format that has the columns it needs, and a use for all those in `mapped`.

    `present` and `nulls` are the folded names of the row's columns with a value and without. If the columns make no
    sure format as they are named, those in the plural also go by their singular.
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


def _first_fit(
    present: tuple[str, ...], mapped: tuple[str, ...], passages_only: bool, nulls: tuple[str, ...]
) -> Match | None:
    """The first format whose columns all have values, unless the row is an earlier format with a null in it."""
    near: list[Match] = []
    for format in _PASSAGES if passages_only else _FORMATS:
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
        if format is RUNNING_TEXT and not mapped and _target_columns((*present, *nulls)):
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
    """The column that each of a format's names is found under, directly or by an alias."""
    names = {}
    for name in (*format.needs, *format.optional):
        for candidate in (name,) if name in mapped else (name, *format.aliases.get(name, ())):
            if candidate in columns:
                names[name] = candidate
                break
    return names


def _uses(format: Format, names: Collection[str]) -> bool:
    return all(name in format.needs or name in format.optional for name in names)


def singular(column: str) -> str:
    """The singular of a request's or an answer's column, such as "queries". Any other name is unchanged."""
    return _SINGULARS.get(column.replace("(s)", "s"), column)


@lru_cache(maxsize=256)
def without_foreign_nulls(nulls: tuple[str, ...]) -> tuple[str, ...]:
    """The null columns, less those that a table has only because its other rows are of another format."""
    foreign = {"labels"} if "input_ids" in nulls else set()
    for format in _SURE_FORMATS:
        names = _bind(format, nulls)
        if sum(name in names for name in format.needs) >= min(2, len(format.needs)):
            foreign.update(names.values(), REJECTED if format is PREFERENCE else ())
    return tuple(name for name in nulls if name not in foreign)


def _target_columns(columns: Collection[str]) -> list[str]:
    """The columns that look like a target or a role, and so keep a `text` beside them from being running text."""
    return [name for name in columns if name in _OTHER_SIDES or _TARGET.fullmatch(name[:100])]


def check_columns(columns: Mapping[str, str]) -> None:
    """Raise `OptionError` unless some format has all the names that the option `columns` maps."""
    example = 'It maps our name to yours, as in columns={"prompt": "q", "completion": "a"}.'
    ours = _NAMES | OF_ANY_FORMAT
    for name, column in columns.items():
        if name not in ours:
            raise OptionError(f"columns has the unknown key {name!r}. {example} Ours are: {', '.join(sorted(ours))}.")
        if not isinstance(column, str):
            raise OptionError(f"columns[{name!r}] must name one column, not {column!r}. {example}")
    if not any(_uses(format, columns.keys() - OF_ANY_FORMAT) for format in _FORMATS):
        raise OptionError(f"No format has the columns {list(columns)} together. {_list_formats()}")


# A row of no known format


_ONE_MESSAGE = "If each row is one message, group them into 'messages' first; `columns` and `transform` see one row"
_MOST_VALUES = 200
# Only the user knows which column is the answer. A guess that is followed would train on the wrong one.
_NAME_THEM = 'name its request and its answer, as in columns={"question": "COLUMN", "answer": "COLUMN"}'


def unrecognised(fields: Fields, passages_only: bool) -> RowError:
    """The error for a row of no known format, with the option that would read it."""
    row = fields.row
    if all(key in fields for key in ID_KEYS):
        return RowError(
            "it is a tokenised preference pair. An SFTDataModule takes these, as make_preference_dataset returns them, "
            "and inspect_row shows them. "
            'For SFT on the chosen sides, pass the original rows and preference="chosen".',
            "preference",
        )
    shape = f"The row is {outline(row)}."
    missing = " and ".join(map(repr, _nearest_missing(fields.values, passages_only)))
    cause = f"Missing or null: {missing}." if missing else "The format is not recognised."
    if passages_only:
        remedy = "SQuAD rows have context, question and answers; make_sft_dataset reads other formats."
    elif "text" in fields and (others := _target_columns([*fields.values, *fields.nulls])):
        names = list(map(fields.spelling, others))
        cause = f"'text' is not read as running text, because {names[0]!r} beside it looks like its other side or role."
        is_message = any(name.endswith("role") or name in ROLE_KEYS for name in others)
        advice = _ONE_MESSAGE if is_message else f"To train one column on another, {_NAME_THEM}"
        remedy = f"{advice}; to train on the whole text alone, pass ignore={_as_option(names)}."
    elif any(role_of(fields.peek(key), fields.options) for key in ROLE_KEYS):
        remedy = f"{_ONE_MESSAGE}."
    elif (
        len(lists := [path for path, value in islice(_values(row, "", 4), _MOST_VALUES) if _look_like_messages(value)])
        == 1
    ):
        remedy = f"To read its one list of messages, pass columns={_as_option({'messages': lists[0]})}."
    else:
        remedy = f"Rewrite it with `transform`, or {_NAME_THEM}. Running text is named under the key 'text'."
    known = "" if passages_only or "text" in fields else f" {_list_formats()}"
    return RowError(f"{cause} {shape} {remedy}{known}", "missing_column")


def _nearest_missing(present: Collection[str], passages_only: bool) -> list[str]:
    """The columns that would complete the format of which the row has the most, if it has part of any."""
    formats = _PASSAGES[:1] if passages_only else _SURE_FORMATS
    present = {*present, *map(singular, present)}
    gaps = [(format, [name for name in format.needs if name not in present]) for format in formats]
    begun = [
        (len(needed_separator) - len(format.needs), len(needed_separator), index)
        for index, (format, needed_separator) in enumerate(gaps)
        if needed_separator
    ]
    have, _, index = min(begun)
    return gaps[index][1] if have or passages_only else []


def _list_formats() -> str:
    needs: dict[str, str] = {}
    for format in _FORMATS:
        if format.needs != ("input",):  # A string under that name alone is no row.
            needs.setdefault(format.name, " + ".join(format.needs))
    return f"Expected one of: {'; '.join(needs.values())}."


def _values(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each value within objects and short lists, by its dotted path."""
    yield path, (value := parsed_if_possible(value))
    is_short_list = isinstance(value, list | tuple) and len(value) <= 2 and not _look_like_messages(value)
    if depth and (isinstance(value, Mapping) or is_short_list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values(item, f"{path}.{key}" if path else str(key), depth - 1)


def _look_like_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    keys = set(map(fold_name, first)) if isinstance(first, Mapping) else set()
    return not keys.isdisjoint(ROLE_KEYS) or len(keys.intersection(ROLES)) > 1


def _as_option(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:400]
