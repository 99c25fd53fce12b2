"""Rows of any known format, read into conversations."""

from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Conversation, require_requests
from nemo_sft.core.options import Options
from nemo_sft.formats.detection import PREFERENCE, REJECTED, RUNNING_TEXT, Match, detect, own_nulls
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.media import refuse_media
from nemo_sft.formats.refusals import unrecognised
from nemo_sft.formats.row_weights import ROW_WEIGHTS, take_row_weight
from nemo_sft.formats.settings import add_reasoning, add_template_kwargs
from nemo_sft.formats.training_flags import VERDICTS, check_verdict
from nemo_sft.formats.usual_rows import usual_row
from nemo_sft.formats.values import MAX_ROW_SIZE, has_value, parsed_if_possible, too_large

_MARKS = ("score", "rating", "grade", "verdict")
_BESIDE_A_REQUEST = ("input", "output", "answer", "completion", "chosen")
_TEMPLATE_COLUMNS = frozenset({"chat_template_kwargs", "documents", "enable_thinking"})


def read_conversation(row: Mapping[str, Any] | list[Any], options: Options) -> Conversation:
    """Detect the row's format and read it, or raise `RowError`. A list is a row of messages."""
    if isinstance(row, list):
        row = {"messages": row}
    return usual_row(row, options) or _read(row, options, passages_only=False)


def read_passage(row: Mapping[str, Any], options: Options) -> Conversation:
    """As `read_conversation`, for SQuAD rows only."""
    return _read(row, options, passages_only=True)


def _read(row: Mapping[str, Any], options: Options, passages_only: bool) -> Conversation:
    conversation = read_fields(row, Fields(row, options), passages_only)
    if conversation.passage and conversation.messages[-1].reasoning:
        # A passage is rebuilt from its own fields when it is cut, which would lose the reasoning.
        conversation.passage = None
    return conversation


def read_fields(row: Mapping[str, Any], fields: Fields, passages_only: bool = False) -> Conversation:
    options = fields.options
    refuse_media(fields.values, "The row")
    mapped = tuple(name for name in options.columns if name != "weight") if options.columns else ()
    if fields.nulls:
        if "chosen" in fields.nulls and has_value(fields.peek("rejected")):
            raise fields.null_error("chosen")
        fields.nulls = own_nulls(fields.nulls)
    match = detect(tuple(fields.values), mapped, passages_only, fields.nulls)
    if match and match.lacks == "context" and "answer" in match.names and not passages_only:
        fields.do_without("context")  # Many sets of questions give only some of them one.
        match = detect(tuple(fields.values), mapped, False, fields.nulls)
    if match is None or any(isinstance(parsed_if_possible(fields.peek(name)), list | dict) for name in match.plurals):
        raise unrecognised(row, fields, passages_only)
    if match.lacks:
        raise fields.null_error(match.lacks)
    fields.bind(match.names)
    if not fields.values.keys().isdisjoint(VERDICTS) and match.format not in (PREFERENCE, RUNNING_TEXT):
        check_verdict(fields)
    if (conversation := match.format.read(fields)) is None:
        raise unrecognised(row, fields, passages_only)
    if conversation.plain and conversation.plain.completion:
        conversation.columns = _string_columns(match, fields)
    if conversation.messages:
        if conversation.prefers_chat:  # Without a template, a completion may stand alone.
            require_requests(conversation.messages)
        if "reasoning" in match.names:
            # Beside a verdict, a reasoning column may be the judge's.
            is_judged = match.format is PREFERENCE or any(map(fields.is_taken, VERDICTS))
            if not (is_judged or fields.first(_MARKS)) or "reasoning" in mapped:
                add_reasoning(conversation, fields)
        if not _TEMPLATE_COLUMNS.isdisjoint(fields.values):
            add_template_kwargs(conversation, fields)
    if options.preference == "chosen":
        for name in REJECTED:
            fields.take(name)
    if not (ROW_WEIGHTS.isdisjoint(fields.values) and ROW_WEIGHTS.isdisjoint(fields.nulls)):
        conversation.weight = take_row_weight(fields)
    _check_size(conversation)
    conversation.format, conversation.unused = fields.format or match.format.name, fields.unused()
    conversation.blanks = fields.blanks
    return conversation


def _string_columns(match: Match, fields: Fields) -> tuple[str, ...]:
    names = match.names
    request = names.get("instruction") or names.get("question") or names.get("prompt") or ""
    if isinstance(asked := fields.values.get(request), str) and (not asked or asked.isspace()):
        request = ""
    others = [names[name] for name in _BESIDE_A_REQUEST if name in names]
    return (request, *others) if others else ()


def _check_size(conversation: Conversation) -> None:
    plain = conversation.plain
    size = len(plain.prompt or "") + len(plain.completion) if plain and not conversation.messages else 0
    for message in conversation.messages:
        size += len(message.content) + len(message.reasoning or "")
    if size > MAX_ROW_SIZE:
        raise too_large()
