"""Accounting for fields as for rows: which columns and message keys had a value that nothing used."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import Origin
from nemo_sft.core.options import Options
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.pipeline.outcomes import Outcome, Reading
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.unused import MOST_FIELDS, Place, UnusedField
from nemo_sft.reading.values import fold_name, is_missing

_YES = ("true", "1", "1.0", "yes", "y", "good", "correct", "right", "pass", "passed", "ok", "success", "accepted", "up")
_NO = (
    "false",
    "0",
    "0.0",
    "-1",
    "no",
    "n",
    "bad",
    "incorrect",
    "wrong",
    "fail",
    "failed",
    "failure",
    "rejected",
    "down",
)
_FLAG_WORDS = dict.fromkeys(_YES, "true") | dict.fromkeys(_NO, "false")
# A URL, a UUID or hash, a date.
_IDENTIFIER = re.compile(r"[a-z][a-z0-9+]*://\S+|[0-9a-f-]{16,}|\d{4}-\d\d-\d\d[\d:.+tz -]*", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+\.?\d*")
_LONGEST_LABEL, _MOST_WORDS = 200, 10
_PROBES_OF_A_KEY = 4
# Each of these objects is a bag of separate facts, which are judged one by one.
_BAGS = {"meta", "metadata", "info", "extra", "extra_info", "extras", "annotations", "attributes", "labels"}


class FieldAccountant:
    def __init__(self, encoder: Encoder, options: Options) -> None:
        self._encoder = encoder
        self._wanted = {fold_name(name) for name in (*(options.ignore or ()), *(options.keep_columns or ()))}
        # For each role and key, how often the template has been seen not to read it; None once it has read it.
        self._unread: dict[tuple[str, str, bool], int | None] = {}

    def account(self, outcomes: Iterable[Outcome], report: Report) -> None:
        """Give the report the kept rows' formats and unused fields, and how many of them hold reasoning."""
        formats, suspects = [], []
        for outcome in outcomes:
            if not (readings := outcome.readings):
                continue
            formats.append(readings[0].conversation.format)
            reasons = has_more = False
            for _, conversation, uses_template in readings if len(readings) == 1 else _distinct(readings):
                if conversation.unused or conversation.template_kwargs or (conversation.tools and not uses_template):
                    has_more = True
                for message in conversation.messages:
                    if message.extra:
                        has_more = True
                    if message.role == "assistant" and (message.reasoning or "<" in message.content):
                        reasons = reasons or _reasons(message)
            if reasons:
                report.rows_with_reasoning += 1
            if has_more:
                suspects.append(outcome)
        report.formats, report.unused = dict(Counter(formats)), self._unused(suspects)

    def _unused(self, outcomes: Iterable[Outcome]) -> list[UnusedField]:
        rows: Counter[tuple[str, Place]] = Counter()
        seen: dict[tuple[str, Place], tuple[Origin, set[str]]] = {}
        for outcome in outcomes:
            found = set()
            for _, conversation, uses_template in _distinct(outcome.readings):
                for name, place, value, on_reply in self._leftovers(conversation, uses_template):
                    if len(seen) < MOST_FIELDS or (name, place) in seen:
                        found.add((name, place))
                        traits = seen.setdefault((name, place), (outcome.origin, set()))[1]
                        traits.update(list(_traits(value, conversation, on_reply, traits)))
            for key in found:
                rows[key] += 1
        return [UnusedField(*key, rows[key], first, tuple(sorted(traits))) for key, (first, traits) in seen.items()]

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
        for index, message in enumerate(conversation.messages):
            if message.extra:
                unread = {
                    key: value for key, value in message.extra.items() if not self._read(conversation, index, key)
                }
                if message.role == "tool":  # It repeats the name of the call that it answers.
                    unread.pop("name", None)
                for name, value in self._with_values(unread):
                    yield name, "message key", value, message.role == "assistant"

    def _with_values(self, fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
        for key, value in fields.items():
            name, folded = f"{prefix}{key}", f"{prefix}{key}".strip().lower()
            if folded in self._wanted or is_missing(value) or (isinstance(value, str | list | dict) and not value):
                continue
            if isinstance(value, Mapping) and folded in _BAGS:
                yield from self._with_values(value, f"{name}.")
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
    return {id(reading): reading for reading in readings}.values()


def _reasons(reply: Message) -> bool:
    inline, closed, _ = reply.content.partition("</think>")
    return bool(reply.reasoning or (closed and inline.replace("<think>", "").strip()))


def _traits(value: object, conversation: Conversation, on_reply: bool, known: set[str]) -> Iterator[str]:
    """One of true, false, number, identifier, label, prose and object; the first three apart for replies.

    Text that the conversation holds anyway is "repeated". A row that ends with no reply adds "unanswered", and
    a flag that is no digit adds "spelt out".
    """
    text = str(value).strip().lower() if isinstance(value, str | Real) or not hasattr(value, "__len__") else None
    if text is None:
        items = value if isinstance(value, list | tuple) else [None]
        yield (
            "label"
            if all(isinstance(item, str | Real) and len(str(item)) < _LONGEST_LABEL for item in items)
            else "object"
        )
    elif flag := _FLAG_WORDS.get(text) or (_NUMBER.fullmatch(text) and "number"):
        yield f"{flag} on a reply" if on_reply else flag
        if text.isalpha():
            yield "spelt out"
    elif _IDENTIFIER.fullmatch(text):
        yield "identifier"
    else:
        kind = "prose" if len(text) > _LONGEST_LABEL or text.count(" ") >= _MOST_WORDS else "label"
        yield kind if kind in known or not _is_repeated(str(value).strip(), conversation) else "repeated"
    if conversation.messages and conversation.messages[-1].role != "assistant":
        yield "unanswered"


def _is_repeated(text: str, conversation: Conversation) -> bool:
    texts = [part for message in conversation.messages for part in (message.content, message.reasoning or "")]
    return any(text in part for part in (*texts, *filter(None, conversation.plain or ())))
