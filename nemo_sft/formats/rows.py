"""A whole row, read: its format is detected, that format's reader is run, and the columns of any format are applied."""

import re
from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Conversation, Pair, require_requests
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.content import AUDIO_AND_VIDEO, listed_images, refuse_media, split_reasoning
from nemo_sft.formats.detection import (
    OF_ANY_FORMAT,
    PREFERENCE,
    RUNNING_TEXT,
    Match,
    detect,
    unrecognised,
    without_foreign_nulls,
)
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.pairs import REJECTED, read_both_sides
from nemo_sft.formats.values import (
    MAX_ROW_SIZE,
    copy_json,
    fold_name,
    has_value,
    parsed_if_possible,
    require_mapping,
    too_large,
)
from nemo_sft.formats.weights import ROW_WEIGHTS, VERDICTS, as_bool, check_verdict, take_row_weight
from nemo_sft.images.reading import IMAGE_COLUMNS, place_images

# Beside one of these, a reasoning column may be a judge's.
_SCORE_COLUMNS = ("score", "rating", "grade", "verdict")
# A reasoning column that holds one of these is a switch or a level.
_NOT_REASONING = {"on", "off", "true", "false", "yes", "no", "none", "minimal", "low", "medium", "high", "0", "1"}
_BESIDE_A_REQUEST = ("input", "output", "answer", "completion", "chosen")
_NO_IMAGES_IN_PAIRS = (
    "it has an image, which a preference pair cannot hold. Leave such rows out; or, for SFT on the chosen sides, pass "
    'them to make_sft_dataset with a processor and preference="chosen".'
)
_IMAGE_COLUMNS = frozenset(IMAGE_COLUMNS)
_TEMPLATE_COLUMNS = frozenset({"chat_template_kwargs", "documents", "enable_thinking"})


def read_conversation(row: Mapping[str, Any] | list[Any], options: Options) -> Conversation:
    """Detect a row's format and read it, or raise `RowError`. A list is a row of messages."""
    return _read({"messages": row} if isinstance(row, list) else row, options, passages_only=False)


def read_passage(row: Mapping[str, Any], options: Options) -> Conversation:
    """Read a SQuAD row, or raise `RowError` for a row of any other format."""
    return _read(row, options, passages_only=True)


def read_pair(row: Mapping[str, Any], options: Options) -> Pair:
    """Read both sides of a preference row. Raise `RowError` if it has only one, or they answer different prompts."""
    return read_both_sides(row, options, _read_side)


def _read_side(fields: Fields) -> Conversation:
    side = read_fields(fields)
    if side.images:
        raise RowError(_NO_IMAGES_IN_PAIRS, "media")
    return side


def _read(row: Mapping[str, Any], options: Options, passages_only: bool) -> Conversation:
    conversation = read_fields(Fields(row, options), passages_only)
    if conversation.passage and conversation.messages[-1].reasoning:
        # A passage is rebuilt from its own fields when it is cut, which would lose the reasoning.
        conversation.passage = None
    return conversation


def read_fields(fields: Fields, passages_only: bool = False) -> Conversation:
    """Read a row from its fields, which a caller may have adapted. The conversation lists the fields left unused."""
    refuse_media(fields.values, "The row", AUDIO_AND_VIDEO)
    match = _match(fields, passages_only)
    fields.bind(match.names)
    if not fields.values.keys().isdisjoint(VERDICTS) and match.format not in (PREFERENCE, RUNNING_TEXT):
        check_verdict(fields)
    if (conversation := match.format.read(fields)) is None:
        raise unrecognised(fields, passages_only)
    if conversation.plain and conversation.plain.completion:
        conversation.columns = _string_columns(match, fields)
    if fields.images or not (_IMAGE_COLUMNS.isdisjoint(fields.values) and _IMAGE_COLUMNS.isdisjoint(fields.nulls)):
        _add_images(conversation, fields)
    if conversation.messages:
        if conversation.prefers_chat:  # Without a template, a completion may stand alone.
            require_requests(conversation.messages)
        if "reasoning" in match.names:
            is_judged = (
                match.format is PREFERENCE or any(map(fields.is_taken, VERDICTS)) or fields.first(_SCORE_COLUMNS)
            )
            if not is_judged or "reasoning" in (fields.options.columns or ()):
                _add_reasoning(conversation, fields)
        if not _TEMPLATE_COLUMNS.isdisjoint(fields.values):
            _add_template_kwargs(conversation, fields)
    if fields.options.preference == "chosen":
        for name in REJECTED:
            fields.take(name)
    if not (ROW_WEIGHTS.isdisjoint(fields.values) and ROW_WEIGHTS.isdisjoint(fields.nulls)):
        conversation.weight = take_row_weight(fields)
    _check_size(conversation)
    conversation.format, conversation.unused = fields.format or match.format.name, fields.unused()
    conversation.blanks = fields.blanks
    return conversation


def _match(fields: Fields, passages_only: bool) -> Match:
    """The row's format. Raise if it has none, or if a column that the format needs is null."""
    columns = fields.options.columns
    mapped = tuple(name for name in columns if name not in OF_ANY_FORMAT) if columns else ()
    if fields.nulls:
        if "chosen" in fields.nulls and has_value(fields.peek("rejected")):
            raise fields.null_error("chosen")
        fields.nulls = without_foreign_nulls(fields.nulls)
    match = detect(tuple(fields.values), mapped, passages_only, fields.nulls)
    if match and match.lacks == "context" and "answer" in match.names and not passages_only:
        fields.do_without("context")  # Many sets of questions give only some of them one.
        match = detect(tuple(fields.values), mapped, False, fields.nulls)
    if match is None:
        raise unrecognised(fields, passages_only)
    for name in match.plurals:
        if isinstance(parsed_if_possible(fields.peek(name)), list | dict):
            raise unrecognised(fields, passages_only)
    if match.lacks:
        raise fields.null_error(match.lacks)
    return match


def _add_images(conversation: Conversation, fields: Fields) -> None:
    present = [name for name in IMAGE_COLUMNS if name in fields.values or name in fields.nulls]
    column = next((name for name in present if has_value(fields.peek(name))), present[0] if present else "")
    spelt = column and fields.spelling(column)
    listed = listed_images(fields.take(column), repr(spelt)) if has_value(fields.peek(column)) else []
    place_images(conversation, fields.images, listed, spelt)


def _add_reasoning(conversation: Conversation, fields: Fields) -> None:
    """Give the reasoning column to the last reply. The column stays unused unless it surely belongs there."""
    text, options = fields.peek("reasoning"), fields.options
    if not isinstance(text, str) or not text.strip() or fold_name(text) in _NOT_REASONING:
        return
    if re.fullmatch("[a-z_-]{1,30}", text) and "reasoning" not in (options.columns or ()):
        return  # One word names a kind of reasoning, such as "multi-hop".
    if options.chat is False:
        return
    *earlier, reply = conversation.messages
    if reply.role != "assistant" or reply.reasoning or "</think>" in reply.content or text.strip() in reply.content:
        return
    if not conversation.plain and any(each.role == "assistant" and each.train is not False for each in earlier):
        return
    inside, rest = split_reasoning(fields.text("reasoning"))
    reply.reasoning = (text if rest.strip() else inside) or None


def _add_template_kwargs(conversation: Conversation, fields: Fields) -> None:
    """Collect the template's variables for this row, from `chat_template_kwargs` and from columns of their own."""
    given: dict[str, Any] = {}
    if has_value(kwargs := fields.take("chat_template_kwargs")):
        written = require_mapping(kwargs, "'chat_template_kwargs'")
        given = {name: value for name, value in written.items() if value is not None}
    documents = parsed_if_possible(fields.peek("documents"))
    columns = {
        "enable_thinking": as_bool(fields.peek("enable_thinking")),
        "documents": documents if isinstance(documents, list | tuple) and documents else None,
    }
    for name, value in columns.items():
        if value is not None and given.setdefault(name, value) == value:
            fields.take(name)
    conversation.template_kwargs = copy_json(given, "The template's variables") or None


def _string_columns(match: Match, fields: Fields) -> tuple[str, ...]:
    """The columns of a row of strings, the request's first. That is "" if the request is missing or empty."""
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
