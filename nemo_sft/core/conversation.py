"""The one shape that every data format is read into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nemo_sft.core.errors import RowError

INSTRUCTING_ROLES = ("system", "developer")
_ANSWERING = ("assistant", "tool")
# What a text's tokens weigh in the loss. 0 and 1 are always False and True, so a float marks weighted data.
Weight = bool | float


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


class FlaggedSpan(NamedTuple):
    """Characters of a text whose own flag overrides that of the whole. Spans are sorted and do not overlap."""

    start: int
    end: int
    train: Weight


@dataclass(slots=True)
class Message:
    """`role` is system, developer, user, assistant or tool. `train` overrides `loss_on` unless it is None."""

    role: str
    content: str
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    train: Weight | None = None
    # Fields handed to the template untouched, such as `name` and `tool_call_id`.
    extra: Mapping[str, Any] | None = None
    # Within `content`.
    flagged_spans: Sequence[FlaggedSpan] = ()
    # The data itself flags it, or a part of it, 0. `train` is also False for what is merely another reply's context.
    excluded: bool = field(default=False, compare=False)

    @property
    def shape(self) -> tuple[object, ...]:
        """What a template may write a message differently for, its wording aside."""
        return self.role, bool(self.content), bool(self.reasoning), "</think>" in self.content, len(self.tool_calls)


def require_requests(messages: Sequence[Message]) -> None:
    """Raise for a reply whose request is empty. It would teach a model to say that reply unasked."""
    empty, is_asked = None, False
    for index, message in enumerate(messages):
        if message.role == "assistant":
            # An exchange that is empty on both sides is dealt with as an empty reply.
            if empty is not None and not is_asked and message.train is not False and any(message.shape[1:]):
                raise RowError(
                    f"Its request (message {empty}) is empty or null, so the reply to it answers nothing. Fill in the "
                    "request, or remove that exchange, with `transform`.",
                    "empty_request",
                )
            empty, is_asked = None, False
        elif message.role == "user" and (not message.content or message.content.isspace()):
            empty = index
        elif message.role not in INSTRUCTING_ROLES:
            is_asked = True


class PlainText(NamedTuple):
    """A row as written without a chat template. The completion carries its own separator."""

    # None for running text, which is trained whole.
    prompt: str | None
    completion: str


# Writes a plain prompt from exchanges, each a request and its reply. The last reply is no part of it.
PromptWriter = Callable[[Sequence[tuple[str, str]]], str]


class Passage(NamedTuple):
    """An extractive question, whose context may be cut to a window around the answer."""

    context: str
    question: str
    answer: str
    answer_start: int | None
    system: str = ""


@dataclass(slots=True)
class Conversation:
    """A row in each form that its format allows: `messages` for a chat template, `plain` for none."""

    messages: Sequence[Message] = ()
    tools: Sequence[Any] | None = None
    template_kwargs: Mapping[str, Any] | None = None
    # Whether the template's thinking was switched on in `template_kwargs` for the user.
    thinking_on: bool = field(default=False, kw_only=True)
    plain: PlainText | None = None
    # False where the row has worded its own prompt, which may then be in the template's form already.
    prefers_chat: bool = True
    passage: Passage | None = None
    # The end of the last request that is only what its instruction is about, such as Alpaca's input.
    material: str = field(default="", compare=False)
    # Within the text of `plain`, prompt and completion joined.
    flagged_spans: Sequence[FlaggedSpan] = ()
    # The name of the format that the row was read in, and the fields with a value that its reader had no use for.
    format: str = ""
    unused: Mapping[str, Any] | None = None
    # Columns with no value, without which it was read although they may have been meant to hold some of it.
    blanks: Sequence[str] = ()
    # The index and the key of the message that `tools` came from. A template that reads that key needs no `tools`.
    tools_key: tuple[int, str] | None = field(default=None, compare=False)
    # For a row of strings: its column that holds the request, or "" if it has none, and then its other columns.
    columns: tuple[str, ...] = field(default=(), compare=False)
    # What wrote `plain.prompt` after any system text, where the format has a wording of its own.
    write_prompt: PromptWriter | None = field(default=None, compare=False)
    # What a generated reply is to be compared with. Only a row that is read as a prompt has any.
    references: Sequence[str] = ()
    # The row's own, which multiplies all others.
    weight: Weight = True
    # What the marks in its messages stand for (see images/marks.py): as the row gives them, and later their files.
    images: Sequence[Any] = ()

    @classmethod
    def from_passage(cls, passage: Passage) -> "Conversation":
        """NeMo's SQuAD prompts."""
        context, question, answer, _, system = passage
        messages = [Message("user", f"{context} {question}"), Message("assistant", answer)]
        prompt = f"Context: {context}\nQuestion: {question}\nAnswer:"
        return cls(
            messages=[Message("system", system), *messages] if system else messages,
            plain=PlainText(f"{system}\n\n{prompt}" if system else prompt, f" {answer}"),
            passage=passage,
        )


class Pair(NamedTuple):
    """A preference pair."""

    chosen: Conversation
    rejected: Conversation
    # The messages that both start with, and that neither is scored for.
    prompt_length: int


def exchange_starts(messages: Sequence[Message]) -> list[int]:
    """The index at which each exchange starts. An exchange is a request, the replies to it and their tool results.

    Leading system messages come before the first exchange. Later ones go with the request that follows them.
    """
    first = next((i for i, m in enumerate(messages) if m.role not in INSTRUCTING_ROLES), len(messages))
    starts, asked = [first], False
    for index in range(first, len(messages)):
        role = messages[index].role
        if asked and role not in _ANSWERING and messages[index - 1].role in _ANSWERING:
            starts.append(index)
        asked = asked or role == "user"
    return starts


def likely_characters(message: Message) -> int:
    """A guess at a message's length in a render. It decides only which cut is tried first."""
    return len(message.content) + 25
