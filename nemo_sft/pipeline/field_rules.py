"""Whether an unused field is bookkeeping, worth a warning, or a reason not to train.

Names only ever move a field towards an error or towards silence. One that no list here knows gets a warning, and a flag
that differs between replies is an error whatever it is called.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nemo_sft.core.errors import Problem
from nemo_sft.pipeline.unused import RowShape, UnusedField

_WORD = re.compile("[A-Z]+(?![a-z])|[A-Za-z][a-z]*")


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
_ABOUT_LOSS = _words("loss weight mask masked train learn supervise supervised skip ignore exclude")
# Public chat logs flag messages with these. They describe the text, and say nothing of training.
_DESCRIPTIVE = _words("redacted toxic flagged cached streamed edited")
_TARGETS = _words(
    "completion response output answer solution target reply summary translation label gold reference truth ideal "
    "expected generated"
)
_MEDIA = _words("image images img audio video")
# What comes before these does not matter: `train_split` is a split, and `reward_model` a model.
_NAMING = _words("id model split source origin generator")
_PROVENANCE = _words("source original orig seed raw generation system")
_PLACES_FOR_TEXT = {"question and answer": "context", "Alpaca": "input", "prompt and completion": "input"}
_TOKEN_WEIGHTS = _words("loss_weights loss_scale")
_FLAGS = {"true", "false"}
_ON_REPLIES = {"true on a reply", "false on a reply"}
_ROLES = {"names the user", "names the assistant"}
# The traits that are no kind of value.
_BESIDE = {"unanswered", "spelt out", "turns down", *_ROLES}
_SHOWN = 12


class FieldVerdict(NamedTuple):
    errors: list[Problem]
    # One for all the fields that deserve it.
    warning: Problem | None


def judge_fields(
    fields: Sequence[UnusedField], formats: Sequence[str], shapes: Sequence[RowShape] = ()
) -> FieldVerdict:
    errors, doubtful = _lost_requests(shapes), []
    for field in fields:
        if fault := _fault(field) or _needed(field, formats):
            ignoring = f"If it has no bearing on training, pass ignore={json.dumps([field.name])}."
            errors.append(Problem(field.first, "unused_field", f"the {field.place} {field.name!r} {fault} {ignoring}"))
        elif not _is_bookkeeping(field):
            doubtful.append(field)
    return FieldVerdict(errors, _warning(doubtful, formats) if doubtful else None)


def _lost_requests(shapes: Sequence[RowShape]) -> list[Problem]:
    """Rows that have the columns of most of their file's rows, less the request. Alone, each passes for a whole row."""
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


def _needed(field: UnusedField, formats: Sequence[str]) -> str | None:
    """A few rows may seem to need a column by chance, so most must."""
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


@lru_cache(maxsize=1024)
def name_words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name.rpartition(".")[2])) or ("",)


@lru_cache(maxsize=1024)
def is_about_the_row(words: tuple[str, ...]) -> bool:
    """Whether a name says where the row came from or what its answer is, so that it is no part of the request."""
    return words[-1] in _BOOKKEEPING or not _PROVENANCE.isdisjoint(words) or not _TARGETS.isdisjoint(words)


def _is_bookkeeping(field: UnusedField) -> bool:
    kinds, words = set(field.traits) - _BESIDE, name_words(field.name)
    # These point to turns or pictures that the row lacks.
    if "previous" in words or _MEDIA.intersection(words):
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
    """What would be trained wrongly, and how to mend that."""
    if field.place == "message key":
        return None if _is_bookkeeping(field) else _fault_of_a_key(field)
    # A key within a message's part or call says nothing of the whole row.
    return _fault_of_a_column(field) if field.place == "column" and not field.name.startswith("messages.") else None


def _fault_of_a_key(field: UnusedField) -> str | None:
    kinds, words = set(field.traits) - _BESIDE, set(name_words(field.name))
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
    traits, last = set(field.traits), name_words(field.name)[-1]
    kinds, words = traits - _BESIDE, set(name_words(field.name))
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
    if field.name.lower() in _TOKEN_WEIGHTS:
        return "holds weights, which nothing reads. Pass a transform that gives each message its own 'weight'."
    return None


def _warning(fields: Sequence[UnusedField], formats: Sequence[str]) -> Problem:
    listed = ", ".join(
        f"the {each.place} {each.name[:60]!r} ({each.rows:,} row{'s' * (each.rows > 1)})" for each in fields[:_SHOWN]
    )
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
