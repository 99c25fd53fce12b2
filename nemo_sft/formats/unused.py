"""Fields that nothing used: what a report keeps about them, and whether each is harmless, a warning or an error.

A field is a column, a key of a message or a variable of the template. While rows are read, each value gives a few
traits, such as "false" or "prose". `judge_fields` then goes by all of a field's traits and by the words of its name.
Words decide only where values cannot: `is_short` and `is_correct` hold the same booleans. A field with an unknown name
gets a warning, except that a flag which differs between replies is an error whatever it is called.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from numbers import Real
from typing import Literal, NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation
from nemo_sft.core.errors import Origin, Problem, amount
from nemo_sft.formats.content import MEDIA_KEYS
from nemo_sft.formats.detection import REQUEST_COLUMNS
from nemo_sft.formats.entries import ROLES
from nemo_sft.formats.fields import CHOICE_COLUMNS
from nemo_sft.formats.messages import OTHER_CALL_KEYS
from nemo_sft.formats.values import fold_name, parsed_if_possible
from nemo_sft.formats.weights import FLAG_KEYS, WEIGHT_KEYS
from nemo_sft.images.reading import image_trait

Place = Literal["column", "message key", "template variable"]
# Keys may be data themselves, and so without end.
MOST_FIELDS = 200


class UnusedField(NamedTuple):
    """A field that had a value in `rows` of the kept rows, and was read in none of them."""

    name: str
    place: Place
    rows: int
    first: Origin
    # The traits of all its values, from `traits_of`. Saved reports hold these strings.
    traits: tuple[str, ...]
    # In how many of the rows the reply seems to rest on it.
    needed: int = 0


class RowShape(NamedTuple):
    """The rows of one file that have the same `Conversation.columns`."""

    columns: tuple[str, ...]
    rows: int
    first: Origin


def merge_unused(fields: Iterable[UnusedField]) -> list[UnusedField]:
    merged: dict[tuple[str, str], UnusedField] = {}
    for field in fields:
        if known := merged.get(field[:2]):
            traits = tuple(sorted({*known.traits, *field.traits}))
            field = known._replace(rows=known.rows + field.rows, traits=traits, needed=known.needed + field.needed)
        if known or len(merged) < MOST_FIELDS:
            merged[field[:2]] = field
    return list(merged.values())


def merge_shapes(shapes: Iterable[RowShape]) -> list[RowShape]:
    merged: dict[tuple[str, tuple[str, ...]], RowShape] = {}
    for shape in shapes:
        known = merged.get(key := (shape.first.source, shape.columns))
        merged[key] = known._replace(rows=known.rows + shape.rows) if known else shape
    return list(merged.values())


# The words of a field's name


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The last word of a name says what it is: `source_id` is an id, and `id_reasoning` is not.
_BOOKKEEPING = _words(
    "id ids uid uuid guid idx index key hash sha md checksum unnamed level url uri link path file filename source src "
    "origin dataset subset split config version license licence author annotator generator model provider created "
    "updated at date time timestamp lang language locale category topic domain subject tag tags task type title "
    "count tokens len length turn turns step seed round iteration attempt attempts retries depth position order "
    "dump fingerprint country state copyright"
)
_GOOD_IF_TRUE = _words(
    "label kto desirable correct correctness accepted accept approved passed pass passes success successful succeeded "
    "resolved solved valid good helpful liked like thumbs upvote vote verdict judgement judgment feedback outcome "
    "status result grade reward rating score quality preferred chosen keep include train trainable use safe ok"
)
_BAD_IF_TRUE = _words(
    "rejected reject incorrect wrong bad discard discarded skip exclude excluded drop ignore invalid failed failure "
    "unsafe undesirable negative deleted disliked spam"
)
# Public chat logs flag messages with these. They describe the text, and say nothing of training.
_DESCRIPTIVE = _words("redacted toxic flagged cached streamed edited")
_TARGETS = _words(
    "completion response output answer solution target reply summary translation label gold reference truth ideal "
    "expected generated"
)
# What comes before these does not matter: `train_split` is a split, and `reward_model` a model.
_NAMING = _words("id model split source origin generator")
_PROVENANCE = _words("source original orig seed raw generation system")
# Last words, in the singular. Structure alone cannot tell a passage from an explanation.
_MATERIAL = _words("passage paragraph article document story context background premise evidence schema table text")
_IMAGES = _words("image images img imgs photo photos picture pictures screenshot screenshots")
_ABOUT_LOSS = frozenset({*FLAG_KEYS, "mask"})
_NAME_WORD = re.compile("[A-Z]+(?![a-z])|[A-Za-z][a-z]*")


@lru_cache(maxsize=1024)
def _name_words(name: str) -> tuple[str, ...]:
    """The lower-case words of a name's last step: "meta.sourceName" gives ("source", "name")."""
    return tuple(word.lower() for word in _NAME_WORD.findall(name.rpartition(".")[2])) or ("",)


@lru_cache(maxsize=1024)
def _is_about_the_row(words: tuple[str, ...]) -> bool:
    """Whether a name says where the row came from or what its answer is, so that it is no part of the request."""
    return words[-1] in _BOOKKEEPING or not _PROVENANCE.isdisjoint(words) or not _TARGETS.isdisjoint(words)


# The traits of one value


_TURNED_DOWN = re.compile(r"(?<![a-z])(bad|incorrect|wrong|fail|failed|failure|rejected|invalid)(?![a-z])")
_SCALAR = re.compile(
    r"(?P<true>true|1(\.0)?|y|yes|good|correct|right|pass|passed|ok|success|accepted|chosen|valid|up)"
    rf"|(?P<false>false|0(\.0)?|-1|n|no|down|{_TURNED_DOWN.pattern})"
    r"|(?P<number>-?\d+\.?\d*)"
)
# A URL, a UUID or hash, a date.
_IDENTIFIER = re.compile(r"[a-z][a-z0-9+]*://\S+|[0-9a-f-]{16,}|\d{4}-\d\d-\d\d[\d:.+tz -]*", re.IGNORECASE)
_LONGEST_LABEL, _MOST_WORDS, _FEW_CHARACTERS = 200, 10, 30
_WORD = re.compile(r"\w+")
# Characters that a prompt's wording may add: Alpaca's preamble or a default system message, and each turn's tags.
_PREAMBLE, _TAGS_OF_A_TURN = 300, 80
_OPENING, _SENTENCE, _SHORTEST_TOPIC_WORD = 40, 20, 4
_MOST_TEXTS, _DEEPEST = 1000, 4


def traits_of(value: object, conversation: Conversation, on_reply: bool, known: set[str]) -> Iterator[str]:
    """A value's kind, and any further traits. `known` holds the field's traits so far, which saves searches.

    The kinds are "true", "false" and "number", each also "on a reply"; "identifier", "label", "prose" and "object";
    and "repeated", for text that the conversation holds anyway. A reply's "wrong" gives "false on a reply", "spelt out"
    and "turns down".
    """
    messages = conversation.messages
    if messages and messages[-1].role != "assistant":
        yield "unanswered"
    # Beside an image that is read, a file's name may only say where that came from.
    if (shows := image_trait(value)) and (shows == "image" or not conversation.images):
        yield shows
    if hasattr(value, "__len__") and not isinstance(value, str):
        items = value if isinstance(value, list | tuple) else [None]
        short = all(isinstance(item, str | Real) and len(str(item)) < _LONGEST_LABEL for item in items)
        yield "label" if short else "repeated" if _is_rendering(value, conversation) else "object"
        if short and _TURNED_DOWN.search(str(items).lower()):
            yield "turns down"
        return
    written = str(value).strip()
    if len(written) > _LONGEST_LABEL or written.count(" ") >= _MOST_WORDS:
        yield "prose" if "prose" in known or not _is_repeated(written, conversation) else "repeated"
        return
    text = written.lower()
    if scalar := _SCALAR.fullmatch(text):
        yield f"{scalar.lastgroup} on a reply" if on_reply else str(scalar.lastgroup)
        if text.isalpha():
            yield "spelt out"
    elif _IDENTIFIER.fullmatch(text):
        yield "identifier"
    else:
        yield "label" if "label" in known or not _is_repeated(written, conversation) else "repeated"
    if " " not in text and _TURNED_DOWN.search(text):
        yield "turns down"
    if not messages and (role := ROLES.get(text)) in ("user", "assistant"):
        yield f"names the {role}"


def _is_repeated(text: str, conversation: Conversation) -> bool:
    """Whether the conversation holds a text. A short text must be in a reply, since a request may hold it by chance."""
    messages, plain = conversation.messages, conversation.plain
    if any(text == message.content.strip() for message in messages):
        return True
    if len(text) > _FEW_CHARACTERS:
        texts = [part for message in messages for part in (message.content, message.reasoning or "")]
        is_held = any(text in part for part in (*texts, *filter(None, plain or ())))
    elif messages:
        # Alpaca's instruction and input are the two ends of their request.
        is_held = messages[-1].role == "assistant" and (
            text in messages[-1].content
            or any(m.content.startswith(f"{text}\n") or m.content.endswith(f"\n{text}") for m in messages[-2:-1])
        )
    else:
        is_held = plain is not None and text in plain.completion
    return is_held or _is_rendering(text, conversation)


def _is_rendering(value: object, conversation: Conversation) -> bool:
    """Whether a value holds every word of the conversation, and no more beside them than a prompt's wording adds."""
    if isinstance(value, str):
        text = value
    else:
        leaves = list(_leaves(value))
        if not all(isinstance(leaf, str) for leaf in leaves):  # It may be the copy that has the flags.
            return False
        text = "\n".join(map(str, leaves))
    messages, plain = conversation.messages, conversation.plain
    spoken = [m.content for m in messages if m.role not in INSTRUCTING_ROLES] or list(filter(None, plain or ()))
    if not (size := sum(map(len, spoken))) or len(text) < size // 2:
        return False
    size += _PREAMBLE + (len(repr(conversation.tools)) + _PREAMBLE if conversation.tools else 0)
    for m in messages:
        size += _TAGS_OF_A_TURN + len(m.reasoning or "") + len(m.content) * (m.role in INSTRUCTING_ROLES)
        size += len(repr(m.tool_calls))
    if len(text) > size:
        return False
    words = set(_WORD.findall(text))
    return all(each in text or words.issuperset(_WORD.findall(each)) for each in spoken)


# Whether a reply rests on a field


def is_needed(name: str, place: Place, value: object, row: Mapping[str, object], conversation: Conversation) -> bool:
    """Whether the reply seems to rest on a field that the model is not shown. One row is only a hint of that."""
    if place == "message key":
        return name in OTHER_CALL_KEYS and isinstance(value, str) and "(" in value
    # A key within a message's part or call says nothing of the request.
    return not name.startswith("messages.") and _column_is_needed(name, value, row, conversation)


def _column_is_needed(name: str, value: object, row: Mapping[str, object], conversation: Conversation) -> bool:
    """Whether a column holds choices, a second request or a passage, and the conversation lacks that text."""
    messages, words = conversation.messages, _name_words(name)
    if not messages or _is_about_the_row(words):
        return False
    texts = [leaf.strip() for leaf in _leaves(parsed_if_possible(value)) if isinstance(leaf, str)]
    if not (text := max(texts, key=len, default="")):
        return False
    reply = messages[-1].content.strip() if messages[-1].role == "assistant" else ""
    request = next((m.content.strip() for m in reversed(messages) if m.role == "user"), "")
    noun = words[-1].removesuffix("s") or words[-1]
    # Choices are one list, or columns such as `A` and `option_b` beside an answer that is a letter.
    is_choice = (f"{noun}s" in CHOICE_COLUMNS and len(texts) > 1) or (len(noun) == len(reply) == 1 and reply.isalpha())
    if is_choice:
        return not any(text[:_OPENING] in message.content for message in messages if message.role != "assistant")
    if noun in REQUEST_COLUMNS:
        is_suspect = conversation.plain is not None and len(words) == 1
    elif name == "documents":
        is_suspect = " " in text
    elif len(text) < _SENTENCE or (text.count(" ") < 3 and text.isascii()):
        return False
    elif noun in _MATERIAL:
        # A chat is written as it is served, so a text beside it may only say where it came from.
        is_suspect = conversation.plain is not None or len(_topic(f"{request} {reply}") & _topic(text)) > 1
    else:
        is_named = noun in request and noun in _topic(request)
        is_suspect = is_named or _introduces(name, text, request, row, conversation.columns)
    if not is_suspect or request.partition("\n")[0][:_OPENING] in text:  # It may be the request in other wording.
        return False
    return not any(text[:_OPENING] in message.content for message in messages)


def _introduces(name: str, text: str, request: str, row: Mapping[str, object], own: Sequence[str]) -> bool:
    """Whether a longer text comes before the format's `own` columns in the row, and the request is about it."""
    if not own or len(text) <= len(request):
        return False
    if next((key for key in row if key == name or fold_name(key) in own), None) != name:
        return False
    shared = (asked := _topic(request)) & _topic(text)
    return len(shared) > 1 and 2 * len(shared) >= len(asked)


def _topic(text: str) -> set[str]:
    return {word for word in _WORD.findall(text.lower()) if len(word) >= _SHORTEST_TOPIC_WORD}


def _leaves(value: object, depth: int = _DEEPEST) -> Iterator[object]:
    if depth and isinstance(value, Mapping | list | tuple):
        for item in islice(value.values() if isinstance(value, Mapping) else value, _MOST_TEXTS):
            yield from _leaves(item, depth - 1)
    elif value is not None:
        yield value


# Errors and warnings, once a field's rows are counted


_PLACES_FOR_TEXT = {"question and answer": "context", "Alpaca": "input", "prompt and completion": "input"}
_FLAGS = {"true", "false"}
_ON_REPLIES = {"true on a reply", "false on a reply"}
_ROLES = {"names the user", "names the assistant"}
# The traits that a value has beside its kind.
_EXTRA_TRAITS = {"unanswered", "spelt out", "turns down", "image", "image's name", *_ROLES}
_SHOWN = 12


class FieldProblems(NamedTuple):
    errors: list[Problem]
    # One warning covers all the doubtful fields.
    warning: Problem | None


def judge_fields(
    fields: Sequence[UnusedField], formats: Sequence[str], shapes: Sequence[RowShape] = ()
) -> FieldProblems:
    """The errors and the warning that a report's unused fields and row shapes call for."""
    errors, doubtful = _lost_requests(shapes), []
    for field in fields:
        if fault := _fault(field) or _fault_if_needed(field, formats):
            ignoring = f"If it has no bearing on training, pass ignore={json.dumps([field.name])}."
            errors.append(Problem(field.first, "unused_field", f"the {field.place} {field.name!r} {fault} {ignoring}"))
        elif not _is_bookkeeping(field):
            doubtful.append(field)
    return FieldProblems(errors, _warning(doubtful, formats) if doubtful else None)


def _is_bookkeeping(field: UnusedField) -> bool:
    """Whether a field only says where a row came from, or repeats it, and so needs no warning."""
    kinds, words = set(field.traits) - _EXTRA_TRAITS, _name_words(field.name)
    # These point to turns or pictures that the row lacks.
    if not {"previous", "img", *MEDIA_KEYS}.isdisjoint(words):
        return False
    if kinds <= {"identifier", "repeated"}:
        return True
    # `turn` may count 0 and 1, but `bad_turn` is a flag, and so is a `type` that is "right" or "wrong".
    suggestive = words[-1] not in _NAMING and set(words) & (_GOOD_IF_TRUE | _BAD_IF_TRUE | _ABOUT_LOSS)
    if suggestive or "turns down" in field.traits or (kinds <= _FLAGS | _ON_REPLIES and "spelt out" in field.traits):
        return False
    named = words[-1] in _BOOKKEEPING or words[0] in ("num", "n") or words[-2:] == ("language", "code")
    # On a message, a bare `name` says who speaks.
    named = named or (words[-1] == "name" and (field.place == "column" or len(words) > 1))
    return named and not kinds & {"prose", "object"} and field.place != "template variable"


def _fault(field: UnusedField) -> str | None:
    """What would be trained wrongly without this field, and how to mend that. None if nothing is known to be."""
    if "image" in field.traits or ("image's name" in field.traits and not _IMAGES.isdisjoint(_name_words(field.name))):
        return (
            "holds images, and the replies would be trained without them. With a processor as the tokenizer, pass "
            f"columns={json.dumps({'images': field.name})}; join several such columns with a transform."
        )
    if field.place == "message key":
        return None if _is_bookkeeping(field) else _fault_of_a_key(field)
    # A key within a message's part or call says nothing of the whole row.
    return _fault_of_a_column(field) if field.place == "column" and not field.name.startswith("messages.") else None


def _fault_of_a_key(field: UnusedField) -> str | None:
    kinds, words = set(field.traits) - _EXTRA_TRAITS, set(_name_words(field.name))
    differs = kinds >= _ON_REPLIES
    # Digits that go from 0 to 1 on the other messages too may be counting rounds.
    counts = kinds & {"number on a reply", "label"} or (kinds >= _FLAGS and "spelt out" not in field.traits)
    weighs = words & _ABOUT_LOSS and (differs or "number on a reply" in kinds)
    excludes = words & _BAD_IF_TRUE and "true on a reply" in kinds
    if (differs and not counts and not words & _DESCRIPTIVE) or weighs or excludes:
        return (
            "flags some replies, but nothing reads it, so all replies would be trained alike. To obey it, pass a "
            "transform that removes it from each message and sets 'train' to true or false, or 'weight' to a number."
        )
    return None


def _fault_of_a_column(field: UnusedField) -> str | None:
    traits, last = set(field.traits), _name_words(field.name)[-1]
    kinds, words = traits - _EXTRA_TRAITS, set(_name_words(field.name))
    if words & _TARGETS and last not in _NAMING and "unanswered" in traits and kinds - {"repeated", "identifier"}:
        return (
            "looks like the reply to a conversation that ends without one, and would not be trained. Pass a transform "
            "that moves it into the messages."
        )
    if traits >= _ROLES and last not in _NAMING:
        return (
            "says who wrote each text, and the user's texts would be trained too. Group the rows into 'messages' "
            "first, or leave those out with a transform."
        )
    if _is_bookkeeping(field):
        return None
    bad = "true" if words & _BAD_IF_TRUE else "false" if words & _GOOD_IF_TRUE else None
    judges = bad in kinds and (kinds <= _FLAGS or (kinds <= {*_FLAGS, "label"} and "spelt out" in traits))
    if judges or (kinds == _FLAGS and "turns down" in traits):
        return (
            "looks like a verdict on each row, and the rows that it turns down would be trained too. To leave them "
            "out, pass a transform that returns None for them."
        )
    if ("weight" in words or words >= {"loss", "scale"}) and kinds & {"number", "false"}:
        mapping = json.dumps({"weight": field.name})
        return f"gives rows different weights, and all would be trained alike. To apply them, pass columns={mapping}."
    if "loss" in words and field.name.lower().removesuffix("s") in WEIGHT_KEYS:
        return "holds weights, which nothing reads. Pass a transform that gives each message its own 'weight'."
    return None


def _fault_if_needed(field: UnusedField, formats: Sequence[str]) -> str | None:
    """The fault of a field that most of its rows need. A few rows may seem to need one by chance."""
    if 2 * field.needed <= field.rows:
        return None
    if field.place == "message key":
        return (
            "holds tool calls as text, which this chat template does not write, so they would not be trained. Pass a "
            "transform that gives them as 'tool_calls', or a chat_template that reads the key."
        )
    remedy = "Join it to the request with a transform"
    if field.place == "template variable":
        remedy += ", or pass a chat_template that reads it"
    elif len(formats) == 1 and "object" not in field.traits and (ours := _PLACES_FOR_TEXT.get(formats[0])):
        remedy += f"; or, if it is one text, pass columns={json.dumps({ours: field.name}, ensure_ascii=False)}"
    return f"seems to be part of the request, and the replies would be trained without it. {remedy}."


def _lost_requests(shapes: Sequence[RowShape]) -> list[Problem]:
    """Errors for rows that have the columns of most of their file's rows, but no request."""
    by_size = sorted(shapes, key=lambda each: each.rows)
    wholes = {(each.first.source, each.columns[1:]): each for each in by_size if each.columns[0]}
    problems = []
    for (request, *others), rows, first in shapes:
        # Where they are no fewer than the others, the file mixes two formats.
        if not request and (whole := wholes.get((first.source, tuple(others)))) and whole.rows > rows:
            more = f" and {rows - 1:,} more have" if rows > 1 else " has"
            detail = (
                f"this row{more} no {whole.columns[0]!r}, or an empty one, though most rows have it beside {others}. "
                "The reply would be trained without its request. Fill it in, or return None for such rows, with a "
                "transform. Rows that are of another format on purpose can go into a file of their own."
            )
            problems.append(Problem(first, "missing_column", detail))
    return problems[:_SHOWN]


def _warning(fields: Sequence[UnusedField], formats: Sequence[str]) -> Problem:
    listed = ", ".join(f"the {each.place} {each.name[:60]!r} ({amount(each.rows, 'row')})" for each in fields[:_SHOWN])
    more = f", and {len(fields) - _SHOWN} more" if len(fields) > _SHOWN else ""
    names = json.dumps(list(dict.fromkeys(each.name for each in fields[:_SHOWN])), ensure_ascii=False)
    remedies = ["name it in columns", "move it with a transform"]
    if any(each.place != "column" for each in fields):
        remedies.append("pass a chat_template that reads it")
    detail = (
        f"read as {' and '.join(formats)}, which leaves unused {listed}{more}. To use one, {', or '.join(remedies)}. "
        f"If this is meant, pass ignore={names}."
    )
    return Problem(fields[0].first, "unused_field", detail)
