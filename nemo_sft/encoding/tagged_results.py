"""Tool results that the data wraps in Hermes's tags, for a template that writes those tags itself."""

from dataclasses import replace

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.formats.tags import split_tagged

RESULT_TAG = "<tool_response>"


def without_result_tags(conversation: Conversation) -> Conversation:
    """Each tagged result as a tool message of its own. Some data gives them to the user."""
    for message in conversation.messages:
        # One character is found much more quickly than several.
        if "<" in message.content and RESULT_TAG in message.content:
            return _unwrapped(conversation)
    return conversation


def _unwrapped(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for message in conversation.messages:
        follows_call = bool(messages) and (bool(messages[-1].tool_calls) or "<tool_call>" in messages[-1].content)
        results, rest = split_tagged("tool_response", message.content)
        may_hold_results = message.role == "tool" or (message.role == "user" and follows_call)
        if may_hold_results and results and not rest and not message.flagged_spans:
            messages += [replace(message, role="tool", content=result.strip("\n")) for result in results]
        else:
            messages.append(message)
    return replace(conversation, messages=messages)
