"""Whether an unused field is bookkeeping, worth a warning, or a reason not to train.

Names only ever move a field towards an error or towards silence. One that no list here knows gets a warning, and a flag
that differs between replies is an error whatever it is called.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from nemo_sft.core.errors import Problem
from nemo_sft.pipeline.unused import UnusedField

_WORD = re.compile("[A-Z]+(?![a-z])|[A-Za-z][a-z]*")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The last word of a name says what it is: `source_id` is an id, and `id_reasoning` is not.
_BOOKKEEPING = _words(
    "id ids uid uuid guid idx index key hash sha md checksum unnamed level url uri link path file filename source src "
    "origin dataset subset split config version license licence author annotator generator model provider created "
    "updated at date time timestamp lang language locale category topic domain subject tag tags task type title "
    "count tokens len length turn turns step seed"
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
_TARGETS = _words("completion response output answer solution target reply summary translation label gold reference")
_FLAGS = {"true", "false"}
_ON_REPLIES = {"true on a reply", "false on a reply"}
_BESIDE = {"unanswered", "spelt out"}
_SHOWN = 12


class FieldVerdict(NamedTuple):
    errors: list[Problem]
    # One for all the fields that deserve it.
    warning: Problem | None


def judge_fields(fields: Sequence[UnusedField], formats: Sequence[str]) -> FieldVerdict:
    errors, doubtful = [], []
    for field in fields:
        if fault := _fault(field):
            ignoring = f"If it has no bearing on training, pass ignore={json.dumps([field.name])}."
            errors.append(Problem(field.first, "unused_field", f"the {field.place} {field.name!r} {fault} {ignoring}"))
        elif not _is_bookkeeping(field):
            doubtful.append(field)
    return FieldVerdict(errors, _warning(doubtful, formats) if doubtful else None)


def _name_words(field: UnusedField) -> list[str]:
    return [word.lower() for word in _WORD.findall(field.name.rpartition(".")[2])] or [""]


def _is_bookkeeping(field: UnusedField) -> bool:
    kinds, words = set(field.traits) - _BESIDE, _name_words(field)
    if "previous" in words:  # It points to turns that the row lacks.
        return False
    if kinds <= {"identifier", "repeated"}:
        return True
    # `turn` may count 0 and 1, but `bad_turn` is a flag, and so is a `type` that is "right" or "wrong".
    suggestive = words[-1] != "id" and set(words) & (_GOOD_IF_TRUE | _BAD_IF_TRUE | _ABOUT_LOSS)
    if kinds <= _FLAGS | _ON_REPLIES and (suggestive or "spelt out" in field.traits):
        return False
    named = words[-1] in _BOOKKEEPING or words[0] in ("num", "n")
    # On a message, a bare `name` says who speaks.
    named = named or (words[-1] == "name" and (field.place == "column" or len(words) > 1))
    return named and not kinds & {"prose", "object"} and field.place != "template variable"


def _fault(field: UnusedField) -> str | None:
    """What would be trained wrongly, and how to mend that."""
    traits, words = set(field.traits), set(_name_words(field))
    kinds = traits - _BESIDE
    # A key within a message's part or call says nothing of the whole row.
    if field.place == "template variable" or field.name.startswith("messages.") or _is_bookkeeping(field):
        return None
    if field.place == "message key":
        on_replies = kinds & _ON_REPLIES
        flag = on_replies == _ON_REPLIES and not kinds & {"number on a reply", "label"} and not words & _DESCRIPTIVE
        weighs = words & _ABOUT_LOSS and ("number on a reply" in kinds or len(on_replies) > 1)
        if flag or weighs or (on_replies and words & _BAD_IF_TRUE and "true on a reply" in kinds):
            return (
                "flags some replies, but nothing reads it, so all replies would be trained alike. To obey it, pass a "
                "transform that sets each message's 'train' to true or false."
            )
        return None
    bad = "true" if words & _BAD_IF_TRUE else "false" if words & _GOOD_IF_TRUE else None
    if bad in kinds and kinds <= _FLAGS:
        return (
            "looks like a verdict on each row, and the rows that it turns down would be trained too. To leave them "
            "out, pass a transform that returns None for them."
        )
    if "weight" in words and kinds & {"number", "false"}:
        return "gives rows different weights, and all would be trained alike. Rows cannot be weighted."
    if words & _TARGETS and "unanswered" in traits and kinds - {"repeated"}:
        return (
            "looks like the reply to a conversation that ends without one, and would not be trained. Pass a transform "
            "that appends it as an assistant message."
        )
    return None


def _warning(fields: Sequence[UnusedField], formats: Sequence[str]) -> Problem:
    listed = ", ".join(f"the {each.place} {each.name[:60]!r} ({each.rows:,} rows)" for each in fields[:_SHOWN])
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
