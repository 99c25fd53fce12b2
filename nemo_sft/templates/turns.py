"""Which characters of a rendered conversation each message wrote, found from the unmodified template."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.templates.habits import Habits
from nemo_sft.templates.marking import marked_render
from nemo_sft.templates.search import Rendered, Search


class TurnFinder(Habits):
    def find(self, messages: Sequence[Message], tools: Any) -> Rendered:
        found = self._search(messages, tools)
        ends = {index: end for index, _, end in reversed(found.spans) if messages[index].role == "assistant"}
        restopped = [
            (index, "differs_from_serving")
            for index, end in ends.items()
            if self.stops_otherwise(messages, index, found.text, end)
        ]
        return found._replace(notes=[*found.notes, *restopped]) if restopped else found

    def stops_otherwise(self, messages: Sequence[Message], index: int, text: str, end: int) -> bool:
        """Whether the reply that ends at `end` lacks the tag with which a served model would stop."""
        if text.endswith(self.serving_stop(messages[index]), 0, end):
            return False
        return index < len(messages) - 1 or bool(messages[index].tool_calls and self.missing_after_call)

    def _search(self, messages: Sequence[Message], tools: Any) -> Rendered:
        return Search(self, marked_render(self, messages, tools), tools).run()

    def with_variables(self, variables: Mapping[str, Any]) -> "TurnFinder":
        return TurnFinder(self.template.with_variables(variables), self.matcher, with_tools=bool(self.probe_tools))

    def probe_reply(self, *, text: bool = True, calls: int = 0) -> Message:
        made = [ToolCall("lookup", {"word": f"{self.probe_word}{number + 5}"}) for number in range(calls)]
        return Message("assistant", f"{self.probe_word}2" * text, tool_calls=made)

    def written(self, reply: Message, *later: Message) -> str:
        """What a model writes for this reply to a first request; "" if the template cannot show it."""
        try:
            found = self._search([*self.probe_messages(1), reply, *later], self.probe_tools)
        except RowError:
            return ""
        _, start, end = next(span for span in found.spans if span[0] == 1)
        return found.text[start:end]

    def serving_stop(self, reply: Message) -> str:
        """The tag that ends such a reply when it is the last turn, if one does."""
        if not reply.tool_calls:
            return self._stop_after_text
        return self._stop_after_text_and_call if reply.content.strip() else self._stop_after_call

    def stop_tags(self, *, calls: bool) -> list[str]:
        """The tags that end a reply as the last turn, and in history. One that also ends reasoning is no stop."""
        reply = self.probe_reply(text=not calls, calls=calls)
        following = Message("tool" if calls else "user", f"{self.probe_word}3")
        in_history = self.written(reply, following, Message("assistant", f"{self.probe_word}4"))
        tags = [
            self.serving_stop(reply),
            "" if calls and self.missing_after_call else self.matcher.last_tag(in_history),
        ]
        plain, reasoned = self.written(reply), self.written(replace(reply, reasoning=f"{self.probe_word}3"))
        return [tag for tag in tags if tag and reasoned.count(tag) <= plain.count(tag)]

    @cached_property
    def missing_after_call(self) -> str:
        """What ends a turn of calls, where the template writes it only after several, or only before their results."""
        one, two = (self.written(self.probe_reply(text=False, calls=calls)) for calls in (1, 2))
        tag = self.matcher.last_tag(one)
        if tag:
            return two.rpartition(tag)[2] if two.count(tag) > one.count(tag) else ""
        answered = self.written(self.probe_reply(text=False, calls=1), Message("tool", f"{self.probe_word}3"))
        return self.matcher.leading_tag(answered[len(one) :]) if one and answered.startswith(one) else ""

    @cached_property
    def _stop_after_text(self) -> str:
        return self.matcher.last_tag(self.written(self.probe_reply()))

    @cached_property
    def _stop_after_call(self) -> str:
        return self.matcher.last_tag(self.missing_after_call or self.written(self.probe_reply(text=False, calls=1)))

    @cached_property
    def _stop_after_text_and_call(self) -> str:
        return self.matcher.last_tag(self.missing_after_call or self.written(self.probe_reply(calls=1)))
