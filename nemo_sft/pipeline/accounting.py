"""Counting, for a report, the formats of the kept rows and the fields that nothing used.

formats/unused.py says what a value is like and judges the totals. Only this step knows what the template reads.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import Origin
from nemo_sft.core.options import Options
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.encoding.tasks.base import Reading
from nemo_sft.formats.tools import tools_on_messages
from nemo_sft.formats.unused import MOST_FIELDS, Place, RowShape, UnusedField, is_needed, traits_of
from nemo_sft.formats.values import fold_name, is_missing, parsed_if_possible
from nemo_sft.pipeline.outcomes import Outcome
from nemo_sft.pipeline.report import Report

_PROBES_OF_A_KEY = 4
# Objects of these names hold separate facts, which are judged one by one.
_METADATA = {"meta", "metadata", "info", "extra", "extra_info", "extras", "annotations", "attributes", "labels"}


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
        formats, with_leftovers = [], []
        shapes: dict[tuple[str, tuple[str, ...]], list[Origin]] = {}
        for outcome in outcomes:
            if not (readings := outcome.readings):
                continue
            formats.append(readings[0].conversation.format)
            if columns := readings[0].conversation.columns:
                shapes.setdefault((outcome.origin.source, columns), []).append(outcome.origin)
            reasons = has_leftovers = False
            for reading in _distinct(readings):
                conversation, uses_template = reading.conversation, reading.uses_template
                if conversation.unused or conversation.template_kwargs or (conversation.tools and not uses_template):
                    has_leftovers = True
                for message in conversation.messages:
                    if message.extra:
                        has_leftovers = True
                    if not reasons and message.role == "assistant" and (message.reasoning or "<" in message.content):
                        reasons = _has_reasoning(message)
            report.rows_of_strings += readings[0].uses_template and not readings[0].conversation.prefers_chat
            if reasons:
                report.rows_with_reasoning += 1
            if has_leftovers:
                with_leftovers.append(outcome)
        report.formats, report.unused = dict(Counter(formats)), self._unused(with_leftovers)
        report.shapes = [RowShape(columns, len(origins), origins[0]) for (_, columns), origins in shapes.items()]

    def _unused(self, outcomes: Iterable[Outcome]) -> list[UnusedField]:
        tallies: dict[tuple[str, Place], _Tally] = {}
        for outcome in outcomes:
            needed = set()
            for reading in _distinct(outcome.readings):
                row, conversation = reading.row, reading.conversation
                for name, place, value, on_reply in self._leftovers(conversation, reading.uses_template):
                    if (tally := tallies.get((name, place))) is None:
                        if len(tallies) >= MOST_FIELDS:
                            continue
                        tally = tallies[name, place] = _Tally(outcome.origin, outcome)
                    if tally.latest is not outcome:
                        tally.latest, tally.rows = outcome, tally.rows + 1
                    if (name, place) not in needed and is_needed(name, place, value, row, conversation):
                        needed.add((name, place))
                        tally.needed += 1
                    tally.traits.update(list(traits_of(value, conversation, on_reply, tally.traits)))
        for tally in tallies.values() if self._encoder.tokenizer.images else ():
            # With a processor, a column such as imagefolder's `file_name` was surely meant, whatever it is called.
            tally.traits.update(["image"] * ("image's name" in tally.traits))
        return [
            UnusedField(*key, each.rows, each.first, tuple(sorted(each.traits)), each.needed)
            for key, each in tallies.items()
        ]

    def _leftovers(self, conversation: Conversation, uses_template: bool) -> Iterator[tuple[str, Place, object, bool]]:
        """The name, place and value of each unused field, and whether it stands on a reply."""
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
                if is_used or self._template_reads(conversation, index, key):
                    continue
                if type(value) is not str or key in _METADATA:
                    yield from ((name, "message key", each, on_reply) for name, each in self._with_values({key: value}))
                elif value and key not in self._wanted:
                    yield key, "message key", value, on_reply

    def _with_values(self, fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
        """The fields that have a value and are not ignored or kept. A metadata object gives its keys, as "meta.KEY"."""
        for key, value in fields.items():
            folded = fold_name(name := f"{prefix}{key}")
            if folded in self._wanted or is_missing(value) or (isinstance(value, str | list | dict) and not value):
                continue
            if folded in _METADATA and isinstance(facts := parsed_if_possible(value), Mapping):
                yield from self._with_values(facts, f"{name}.")
            else:
                yield name, value

    def _template_reads(self, conversation: Conversation, index: int, key: str) -> bool:
        """Whether the template reads a key of messages of this role. It may do so only for some, so a few are tried."""
        kind = (conversation.messages[index].role, key, bool(conversation.tools))
        misses = self._unread.get(kind, 0)
        if misses is not None and misses < _PROBES_OF_A_KEY and len(self._unread) < MOST_FIELDS:
            misses = self._unread[kind] = None if self._encoder.template_reads(conversation, index, key) else misses + 1
        return misses is None


def _distinct(readings: Sequence[Reading]) -> Iterable[Reading]:
    return readings if len(readings) == 1 else {id(reading): reading for reading in readings}.values()


def _has_reasoning(reply: Message) -> bool:
    if reply.reasoning:
        return True
    inline, closed, _ = reply.content.partition("</think>")
    return bool(closed and inline.replace("<think>", "").strip())
