"""Accounting for fields as for rows: which columns and message keys had a value that nothing used."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import Origin
from nemo_sft.core.options import Options
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.formats.roles import ROLES
from nemo_sft.formats.settings import tools_on_messages
from nemo_sft.formats.usual_messages import OTHER_CALL_KEYS
from nemo_sft.formats.values import fold_name, is_missing, parsed_if_possible
from nemo_sft.pipeline.column_texts import is_rendering, seems_needed
from nemo_sft.pipeline.outcomes import Outcome, Reading
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.unused import MOST_FIELDS, Place, RowShape, UnusedField

_TURNED_DOWN = re.compile(r"(?<![a-z])(bad|incorrect|wrong|fail|failed|failure|rejected|invalid)(?![a-z])")
_YES = re.compile(r"true|1(\.0)?|y|yes|good|correct|right|pass|passed|ok|success|accepted|chosen|valid|up")
_NO = re.compile(rf"false|0(\.0)?|-1|n|no|down|{_TURNED_DOWN.pattern}")
# A URL, a UUID or hash, a date.
_IDENTIFIER = re.compile(r"[a-z][a-z0-9+]*://\S+|[0-9a-f-]{16,}|\d{4}-\d\d-\d\d[\d:.+tz -]*", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+\.?\d*")
# Most names and ids, in lower case: one word in which `_traits` would find nothing else.
_MERE_LABEL = re.compile(
    rf"(?=.{{1,64}}$)(?!(?:{_YES.pattern}|{_NO.pattern}|{_NUMBER.pattern}|{_IDENTIFIER.pattern})$)"
    rf"[0-9_-]*(?:(?!{_TURNED_DOWN.pattern})[a-z]+(?:[0-9_-]+|$))*",
    re.ASCII,
)
_LONGEST_LABEL, _MOST_WORDS, _FEW_CHARACTERS = 200, 10, 30
_PROBES_OF_A_KEY = 4
# Each of these objects is a bag of separate facts, which are judged one by one.
_BAGS = {"meta", "metadata", "info", "extra", "extra_info", "extras", "annotations", "attributes", "labels"}


@dataclass(slots=True)
class _Tally:
    first: Origin
    # The last row that was counted, since several of a row's messages may have the field.
    latest: Outcome
    rows: int = 1
    traits: set[str] = field(default_factory=set)
    needed: int = 0


class FieldAccountant:
    def __init__(self, encoder: Encoder, options: Options) -> None:
        self._encoder = encoder
        self._wanted = {fold_name(name) for name in (*(options.ignore or ()), *(options.keep_columns or ()))}
        # For each role and key, how often the template has been seen not to read it; None once it has read it.
        self._unread: dict[tuple[str, str, bool], int | None] = {}

    def account(self, outcomes: Iterable[Outcome], report: Report) -> None:
        """Give the report the kept rows' formats and unused fields, and how many of them hold reasoning."""
        formats, suspects = [], []
        shapes: dict[tuple[str, tuple[str, ...]], list[Origin]] = {}
        for outcome in outcomes:
            if not (readings := outcome.readings):
                continue
            formats.append(readings[0].conversation.format)
            if columns := readings[0].conversation.columns:
                shapes.setdefault((outcome.origin.source, columns), []).append(outcome.origin)
            reasons = has_more = False
            for _, conversation, uses_template in _distinct(readings):
                if conversation.unused or conversation.template_kwargs or (conversation.tools and not uses_template):
                    has_more = True
                for message in conversation.messages:
                    if message.extra:
                        has_more = True
                    if not reasons and message.role == "assistant" and (message.reasoning or "<" in message.content):
                        reasons = _reasons(message)
            report.rows_of_strings += readings[0].uses_template and not readings[0].conversation.prefers_chat
            if reasons:
                report.rows_with_reasoning += 1
            if has_more:
                suspects.append(outcome)
        report.formats, report.unused = dict(Counter(formats)), self._unused(suspects)
        report.shapes = [RowShape(columns, len(origins), origins[0]) for (_, columns), origins in shapes.items()]

    def _unused(self, outcomes: Iterable[Outcome]) -> list[UnusedField]:
        tallies: dict[tuple[str, Place], _Tally] = {}
        for outcome in outcomes:
            needed = set()
            for reading in _distinct(outcome.readings):
                _, conversation, uses_template = reading
                is_answered = bool(conversation.messages) and conversation.messages[-1].role == "assistant"
                for name, place, value, on_reply in self._leftovers(conversation, uses_template):
                    if (tally := tallies.get((name, place))) is None:
                        if len(tallies) >= MOST_FIELDS:
                            continue
                        tally = tallies[name, place] = _Tally(outcome.origin, outcome)
                    if tally.latest is not outcome:
                        tally.latest, tally.rows = outcome, tally.rows + 1
                    if (name, place) not in needed and _is_needed(name, place, value, reading):
                        needed.add((name, place))
                        tally.needed += 1
                    traits = tally.traits
                    has_labels = is_answered and "label" in traits
                    if not (has_labels and type(value) is str and _MERE_LABEL.fullmatch(value.lower())):
                        traits.update(list(_traits(value, conversation, on_reply, traits)))
        return [
            UnusedField(*key, each.rows, each.first, tuple(sorted(each.traits)), each.needed)
            for key, each in tallies.items()
        ]

    def _leftovers(self, conversation: Conversation, uses_template: bool) -> Iterator[tuple[str, Place, object, bool]]:
        if conversation.unused:
            yield from ((name, "column", value, False) for name, value in self._with_values(conversation.unused))
        if conversation.tools and not uses_template:
            yield from (
                (name, "column", value, False) for name, value in self._with_values({"tools": conversation.tools})
            )
        for name, value in self._with_values(conversation.template_kwargs) if conversation.template_kwargs else ():
            if not (uses_template and self._encoder.template_has_variable(name)):
                yield name, "template variable", value, False
        tool_keys = [each[:2] for each in tools_on_messages(conversation.messages)]
        for index, message in enumerate(conversation.messages):
            if not message.extra:
                continue
            on_reply = message.role == "assistant"
            for key, value in message.extra.items():
                # A result's name repeats that of the call that it answers.
                is_used = (key == "name" and message.role == "tool") or (index, key) in tool_keys
                if is_used or self._read(conversation, index, key):
                    continue
                if type(value) is not str or key in _BAGS:
                    yield from ((name, "message key", each, on_reply) for name, each in self._with_values({key: value}))
                elif value and key not in self._wanted:
                    yield key, "message key", value, on_reply

    def _with_values(self, fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
        for key, value in fields.items():
            name, folded = f"{prefix}{key}", f"{prefix}{key}".strip().lower()
            if folded in self._wanted or is_missing(value) or (isinstance(value, str | list | dict) and not value):
                continue
            if folded in _BAGS and isinstance(bag := parsed_if_possible(value), Mapping):
                yield from self._with_values(bag, f"{name}.")
            else:
                yield name, value

    def _read(self, conversation: Conversation, index: int, key: str) -> bool:
        """A template may read a key of some messages only, so a few are tried."""
        kind = (conversation.messages[index].role, key, bool(conversation.tools))
        misses = self._unread.get(kind, 0)
        if misses is not None and misses < _PROBES_OF_A_KEY and len(self._unread) < MOST_FIELDS:
            misses = self._unread[kind] = None if self._encoder.template_reads(conversation, index, key) else misses + 1
        return misses is None


def _distinct(readings: Sequence[Reading]) -> Iterable[Reading]:
    return readings if len(readings) == 1 else {id(reading): reading for reading in readings}.values()


def _is_needed(name: str, place: Place, value: object, reading: Reading) -> bool:
    if place == "message key":
        return name in OTHER_CALL_KEYS and isinstance(value, str) and "(" in value
    # A key within a message's part or call says nothing of the request.
    return not name.startswith("messages.") and seems_needed(name, value, reading)


def _reasons(reply: Message) -> bool:
    if reply.reasoning:
        return True
    inline, closed, _ = reply.content.partition("</think>")
    return bool(closed and inline.replace("<think>", "").strip())


def _traits(value: object, conversation: Conversation, on_reply: bool, known: set[str]) -> Iterator[str]:
    """Its kind, and whatever else field_rules.py goes by.

    The kinds are true, false and number, each apart for replies; identifier, label, prose and object; and repeated,
    for text that the conversation holds anyway.
    """
    messages = conversation.messages
    if messages and messages[-1].role != "assistant":
        yield "unanswered"
    if hasattr(value, "__len__") and not isinstance(value, str):
        items = value if isinstance(value, list | tuple) else [None]
        short = all(isinstance(item, str | Real) and len(str(item)) < _LONGEST_LABEL for item in items)
        yield "label" if short else "repeated" if is_rendering(value, conversation) else "object"
        if short and _TURNED_DOWN.search(str(items).lower()):
            yield "turns down"
        return
    written = str(value).strip()
    if len(written) > _LONGEST_LABEL or written.count(" ") >= _MOST_WORDS:
        yield "prose" if "prose" in known or not _is_repeated(written, conversation) else "repeated"
        return
    text = written.lower()
    if (
        flag := "true"
        if _YES.fullmatch(text)
        else "false"
        if _NO.fullmatch(text)
        else _NUMBER.fullmatch(text) and "number"
    ):
        yield f"{flag} on a reply" if on_reply else flag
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
    """A few words turn up in a request by chance, as an answer does among the choices. So they must be in a reply."""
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
    return is_held or is_rendering(text, conversation)
