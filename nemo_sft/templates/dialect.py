"""The form in which a template expects messages, found by trying each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.templates.boundaries import shared_length
from nemo_sft.templates.rendering import ChatTemplate, to_json

_ABSENT = object()


def probe_tools(name: str = "lookup") -> list[dict[str, Any]]:
    word = {"type": "string", "description": "The word."}
    parameters = {"type": "object", "properties": {"word": word}, "required": ["word"]}
    function = {"name": name, "description": "Looks a word up.", "parameters": parameters}
    return [{"type": "function", "function": function}]


@dataclass(frozen=True)
class Dialect:
    content_as_parts: bool = False
    # Recent releases of `apply_chat_template` fill these two from whichever a message has; we do on every release.
    reasoning_keys: tuple[str, ...] = ("reasoning_content", "thinking")
    arguments_as_text: bool = False
    # Whether a call's name and arguments stand beside its id, not under "function".
    flat_calls: bool = False
    content_beside_calls: Any = ""
    # Whether calls need ids, and results the id and name of their call.
    links_results: bool = False
    # Whether a call is written by its id, with no name.
    shows_only_ids: bool = False
    shows_arguments: bool = True

    @classmethod
    def learn(cls, template: ChatTemplate, tools: Any) -> "Dialect":
        probe = template.probe_word("probe")

        def shown(dialect: Dialect, *messages: Message) -> str:
            try:
                return template.render(dialect.express([Message("user", f"{probe}ask"), *messages]), tools).lower()
            except RowError:
                return ""

        def shows_text(dialect: Dialect) -> bool:
            text = shown(dialect, Message("assistant", f"{probe}reply"))
            return f"{probe}ask" in text and f"{probe}reply" in text

        dialect = next(filter(shows_text, (cls(), cls(content_as_parts=True))), cls())
        thought = Message("assistant", f"{probe}reply", reasoning=f"{probe}thought")
        renamed = replace(dialect, reasoning_keys=(*dialect.reasoning_keys, "reasoning"))
        if f"{probe}thought" not in shown(dialect, thought) and f"{probe}thought" in shown(renamed, thought):
            dialect = renamed

        call = Message("assistant", "", tool_calls=[ToolCall(f"{probe}call", {"word": f"{probe}value"})])
        for flat, links, as_text, empty in product((False, True), (False, True), (False, True), ("", None, _ABSENT)):
            candidate = replace(
                dialect, flat_calls=flat, links_results=links, arguments_as_text=as_text, content_beside_calls=empty
            )
            result = Message("tool", f"{probe}result")
            text = shown(candidate, call, result) or (shown(candidate, call) if links else "")
            # A template that prints a mapping as Python does wants JSON text.
            if f"{probe}value" in text and f"{{'word': '{probe}" not in text:
                bare = replace(candidate, content_beside_calls=None)
                if _adds_a_turn(
                    shown(candidate, call), shown(bare, call), shown(candidate, replace(call, tool_calls=()))
                ):
                    candidate = bare
                return replace(candidate, shows_only_ids=f"{probe}call" not in text)
        return replace(dialect, shows_arguments=False)

    def express(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """The messages as the template's dictionaries."""
        expressed = []
        for message in messages:
            fields: dict[str, Any] = {"role": message.role, "content": message.content}
            if self.content_as_parts:
                fields["content"] = [{"type": "text", "text": message.content}]
            if message.reasoning is not None:
                for key in self.reasoning_keys:
                    fields[key] = message.reasoning
            if message.tool_calls:
                fields["tool_calls"] = list(map(self._express_call, message.tool_calls))
                if not message.content and self.content_beside_calls is None:
                    fields["content"] = None
                elif not message.content and self.content_beside_calls is _ABSENT:
                    del fields["content"]
            if message.extra:
                for key, value in message.extra.items():
                    if value is not None:
                        fields[key] = value
            expressed.append(fields)
        if self.links_results:
            _link_results(expressed)
        return expressed

    def _express_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = to_json(call.arguments) if self.arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        fields = function if self.flat_calls else {"type": "function", "function": function}
        return fields if call.id is None else {"id": call.id, **fields}


def _adds_a_turn(with_empty_text: str, with_none: str, empty_reply: str) -> bool:
    """Whether an empty text beside a call is written as a reply of its own, with header and stop token."""
    extra = len(with_empty_text) - len(with_none)
    if not with_none or extra <= 0:
        return False
    start = shared_length(with_empty_text, with_none)
    turn = empty_reply[-extra:]
    return bool(turn.strip()) and any(
        with_empty_text == with_none[:at] + turn + with_none[at:] for at in range(max(0, start - extra), start + 1)
    )


def _link_results(messages: list[dict[str, Any]]) -> None:
    """Number the calls that have no id, and pair results with calls in order."""
    taken = {call.get("id") for message in messages for call in message.get("tool_calls", ())}
    # Nine letters and digits suit the strictest templates.
    free = (id_ for id_ in map("call{:05d}".format, count(1)) if id_ not in taken)
    calls: list[dict[str, Any]] = []
    answered = 0
    for message in messages:
        if "tool_calls" in message:
            calls, answered = message["tool_calls"], 0
            for call in calls:
                call.setdefault("id", next(free))
        elif message["role"] == "tool" and answered < len(calls):
            message.setdefault("tool_call_id", calls[answered]["id"])
            call = next((call for call in calls if call["id"] == message["tool_call_id"]), calls[answered])
            message.setdefault("name", call.get("function", call)["name"])
            answered += 1
