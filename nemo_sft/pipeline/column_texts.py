"""How an unused column's text stands to its row's conversation: it repeats that, or the request seems to need it."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Conversation
from nemo_sft.formats.values import fold_name, parsed_if_possible
from nemo_sft.pipeline.field_rules import is_about_the_row, name_words
from nemo_sft.pipeline.outcomes import Reading

_WORD = re.compile(r"\w+")
# Characters that a prompt's wording may add: Alpaca's preamble or a default system message, and each turn's tags.
_PREAMBLE, _TAGS_OF_A_TURN = 300, 80
_OPENING, _SENTENCE, _SHORTEST_TOPIC_WORD = 40, 20, 4
_MOST_TEXTS, _DEEPEST = 1000, 4
# Last words of names, in the singular. Structure alone cannot tell a passage from an explanation.
_MATERIAL = {"passage", "paragraph", "article", "document", "story", "context", "background", "premise", "evidence"}
_MATERIAL |= {"schema", "table", "text"}
_REQUESTS = {"question", "query", "problem", "instruction", "input"}
_CHOICES = {"choice", "option"}


def is_rendering(value: object, conversation: Conversation) -> bool:
    """Whether it holds every word of the conversation, and no more beside them than a prompt's wording adds."""
    if isinstance(value, str):
        text = value
    else:
        leaves = list(_leaves(value))
        if not all(isinstance(leaf, str) for leaf in leaves):  # It may be the copy that has the flags.
            return False
        text = "\n".join(map(str, leaves))
    messages, plain = conversation.messages, conversation.plain
    spoken = [m.content for m in messages if m.role not in INSTRUCTING_ROLES] or list(filter(None, plain or ()))
    if not (size := sum(map(len, spoken))) or len(text) < size // 2:
        return False
    size += _PREAMBLE + (len(repr(conversation.tools)) + _PREAMBLE if conversation.tools else 0)
    for m in messages:
        size += _TAGS_OF_A_TURN + len(m.reasoning or "") + len(m.content) * (m.role in INSTRUCTING_ROLES)
        size += len(repr(m.tool_calls))
    if len(text) > size:
        return False
    words = set(_WORD.findall(text))
    return all(each in text or words.issuperset(_WORD.findall(each)) for each in spoken)


def seems_needed(name: str, value: object, reading: Reading) -> bool:
    """Whether the reply seems to rest on this column, which the model is not shown. One row is only a hint of that."""
    conversation, words = reading.conversation, name_words(name)
    messages = conversation.messages
    if not messages or is_about_the_row(words):
        return False
    texts = [leaf.strip() for leaf in _leaves(parsed_if_possible(value)) if isinstance(leaf, str)]
    if not (text := max(texts, key=len, default="")):
        return False
    reply = messages[-1].content.strip() if messages[-1].role == "assistant" else ""
    request = next((m.content.strip() for m in reversed(messages) if m.role == "user"), "")
    noun = words[-1].removesuffix("s") or words[-1]
    # Choices are one list, or columns such as `A` and `option_b` beside an answer that is a letter.
    is_choice = (noun in _CHOICES and len(texts) > 1) or (len(noun) == len(reply) == 1 and reply.isalpha())
    if is_choice:
        return not any(text[:_OPENING] in message.content for message in messages if message.role != "assistant")
    if noun in _REQUESTS:
        is_suspect = conversation.plain is not None and len(words) == 1
    elif name == "documents":
        is_suspect = " " in text
    elif len(text) < _SENTENCE or (text.count(" ") < 3 and text.isascii()):
        return False
    elif noun in _MATERIAL:
        # A chat is written as it is served, so a text beside it may only say where it came from.
        is_suspect = conversation.plain is not None or len(_topic(f"{request} {reply}") & _topic(text)) > 1
    else:
        is_suspect = (noun in request and noun in _topic(request)) or _introduces(name, text, request, reading)
    if not is_suspect or request.partition("\n")[0][:_OPENING] in text:  # It may be the request in other wording.
        return False
    return not any(text[:_OPENING] in message.content for message in messages)


def _introduces(name: str, text: str, request: str, reading: Reading) -> bool:
    """Whether a longer text comes before all of a row's own strings, and the request is about it."""
    own = reading.conversation.columns
    if not own or len(text) <= len(request):
        return False
    if next((key for key in reading.row if key == name or fold_name(key) in own), None) != name:
        return False
    shared = (asked := _topic(request)) & _topic(text)
    return len(shared) > 1 and 2 * len(shared) >= len(asked)


def _topic(text: str) -> set[str]:
    return {word for word in _WORD.findall(text.lower()) if len(word) >= _SHORTEST_TOPIC_WORD}


def _leaves(value: object, depth: int = _DEEPEST) -> Iterator[object]:
    if depth and isinstance(value, Mapping | list | tuple):
        for item in islice(value.values() if isinstance(value, Mapping) else value, _MOST_TEXTS):
            yield from _leaves(item, depth - 1)
    elif value is not None:
        yield value
