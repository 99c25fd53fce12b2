"""A shortcut for the commonest rows, which leave nothing to detect and no column unused."""

from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Conversation, require_requests
from nemo_sft.core.options import Options
from nemo_sft.formats.detection import OPENAI
from nemo_sft.formats.tags import lists_tools
from nemo_sft.formats.tools import are_usual_tools
from nemo_sft.formats.turn_order import order_results
from nemo_sft.formats.usual_messages import usual_messages
from nemo_sft.formats.values import MAX_ROW_SIZE


def usual_row(row: Mapping[str, Any], options: Options) -> Conversation | None:
    """The conversation, if the row has usual messages, perhaps usual tools, and no other column."""
    if options.columns or options.roles or options.ignore or options.system:
        return None
    items, tools = row.get("messages"), row.get("tools")
    if type(items) is not list or len(row) != (1 if tools is None else 2):
        return None
    if not ((tools is None or are_usual_tools(tools)) and (messages := usual_messages(items, options))):
        return None
    first, size, results = messages[0], 0, 0
    for message in messages:
        size += len(message.content)
        if message.reasoning:
            size += len(message.reasoning)
        if message.role == "tool":
            results += 1
        elif message.role == "system" and message is not first:
            return None
    if size > MAX_ROW_SIZE or (tools and first.role == "system" and lists_tools(first.content, tools)):
        return None
    if results > 1:
        order_results(messages)
    require_requests(messages)
    return Conversation(messages, tools, format=OPENAI.name)
