"""Rows of any known format, read into conversations."""

from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.reading.formats.detection import detect, list_formats, nearest_missing
from nemo_sft.reading.formats.fields import Fields
from nemo_sft.reading.formats.messages import MEDIA_KEYS, refuse_media
from nemo_sft.reading.formats.readers import openai
from nemo_sft.reading.values import MAX_ROW_SIZE, copy_json, fold_keys, fold_name, require_mapping, too_large


def read_conversation(row: Mapping[str, Any], options: Options) -> Conversation:
    """Detect the row's format and read it, or raise `RowError`."""
    # The commonest row leaves nothing to detect.
    if len(row) == 1 and type(row.get("messages")) is list and not (options.columns or options.ignore):
        conversation = openai(Fields(row, options), options)
        conversation.format = "OpenAI messages"
        return _within_size(conversation)
    return _read(row, options, passages_only=False)


def read_passage(row: Mapping[str, Any], options: Options) -> Conversation:
    """As `read_conversation`, for SQuAD rows only."""
    return _read(row, options, passages_only=True)


def _within_size(conversation: Conversation) -> Conversation:
    size = 0 if conversation.messages or not conversation.plain else len(conversation.plain.completion)
    for message in conversation.messages:
        size += len(message.content) + len(message.reasoning or "")
    if size > MAX_ROW_SIZE:
        raise too_large()
    return conversation


def _read(row: Mapping[str, Any], options: Options, passages_only: bool) -> Conversation:
    fields = Fields(row, options)
    present = fields.values
    if not MEDIA_KEYS.isdisjoint(present):
        refuse_media(present, "The row")
    match = detect(tuple(present), tuple(options.columns or ()), passages_only)
    if match is None:
        raise _unrecognised(row, present, passages_only)
    fields.bind(dict(match.names))
    conversation = match.format.read(fields, options)
    if conversation.messages and (kwargs := fields.take("chat_template_kwargs")):
        what = "'chat_template_kwargs'"
        given = {name: value for name, value in require_mapping(kwargs, what).items() if value is not None}
        conversation.template_kwargs = copy_json(given, what) or None
    conversation.format, conversation.unused = match.format.name, fields.unused()
    return _within_size(conversation)


def _unrecognised(row: Mapping[str, Any], present: Mapping[str, Any], passages_only: bool) -> RowError:
    found = f"The row has the columns {[str(key)[:40] for key in row][:20]}."
    missing = " and ".join(map(repr, nearest_missing(present, passages_only)))
    cause = f"Missing or null: {missing}." if missing else "The format is not recognised."
    if passages_only:
        remedy = "SQuAD rows have context, question and answers; make_sft_dataset reads other formats."
    else:
        remedy = f'{list_formats()} Name others with, say, columns={{"prompt": "q", "completion": "a"}}.'
    return RowError(f"{cause} {found} {remedy}", "missing_column")
