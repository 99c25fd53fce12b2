"""One function a format. Each takes a row's fields under our own names."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from nemo_sft.core.conversation import Conversation, Message, Passage, PlainText
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.reading.formats.fields import Fields
from nemo_sft.reading.formats.messages import read_messages
from nemo_sft.reading.formats.tools import read_calls, read_tools
from nemo_sft.reading.values import describe, fold_keys, parse_json, require_list, require_text


def openai(fields: Fields, options: Options) -> Conversation:
    return _chat(read_messages(fields.take("messages"), "messages", options), fields, options)


def sharegpt(fields: Fields, options: Options) -> Conversation:
    return _chat(
        read_messages(fields.take("conversations"), "conversations", options), fields, options, wrap_tools=True
    )


def xlam(fields: Fields, options: Options) -> Conversation:
    calls = read_calls(fields.take("answers"), "'answers'", options)
    messages = [Message("user", _text(fields, "query")), Message("assistant", "", tool_calls=calls)]
    return _chat(messages, fields, options, wrap_tools=True)


def prompt_completion(fields: Fields, options: Options) -> Conversation:
    if fields.peek("label") is False:
        raise RowError("'label' is false, which marks a completion as one not to imitate.", "preference")
    prompt, completion = fields.take("prompt"), fields.take("completion")
    if not (isinstance(prompt, str) and isinstance(completion, str)):
        return _context_and_reply(fields, "prompt", "completion", options)
    prompt, completion = _text(fields, "prompt"), _text(fields, "completion")
    return _exchanges([(prompt, completion)], PlainText(prompt, completion), fields, options, prefers_chat=False)


def input_output(fields: Fields, options: Options) -> Conversation:
    if not isinstance(fields.take("input"), str):
        return _context_and_reply(fields, "input", "output", options)
    prompt, output = _text(fields, "input"), _text(fields, "output")
    return _exchanges([(prompt, output)], PlainText(prompt, _spaced(output)), fields, options, prefers_chat=False)


def question_answer(fields: Fields, options: Options) -> Conversation:
    if not isinstance(fields.take("question"), str):
        return _context_and_reply(fields, "question", "answer", options)
    history, question, answer = _history(fields), _text(fields, "question"), _text(fields, "answer")
    prompt = "".join(f"Question: {asked}\nAnswer: {said}\n" for asked, said in history)
    plain = PlainText(f"{prompt}Question: {question}\nAnswer:", _spaced(answer))
    return _exchanges([*history, (question, answer)], plain, fields, options)


def alpaca(fields: Fields, options: Options) -> Conversation:
    history = _history(fields)
    instruction, detail, output = _text(fields, "instruction"), _text(fields, "input"), _text(fields, "output")
    prompt = "".join(f"### Instruction:\n{asked}\n\n### Response:\n{said}\n\n" for asked, said in history)
    prompt += f"### Instruction:\n{instruction}\n\n" + (f"### Input:\n{detail}\n\n" if detail else "")
    request = "\n".join(filter(None, (instruction, detail)))
    return _exchanges([*history, (request, output)], PlainText(f"{prompt}### Response:\n", output), fields, options)


def running_text(fields: Fields, options: Options) -> Conversation:
    return Conversation(plain=PlainText(None, _text(fields, "text")), prefers_chat=False)


def squad(fields: Fields, options: Options) -> Conversation:
    context = _text(fields, "context")
    written, start = _first_answer(fields.take("answers"))
    answer = require_text(written, "The answer").strip()
    start = int(start) + len(written) - len(written.lstrip()) if isinstance(start, Integral) else -1
    if start < 0 or not context.startswith(answer, start):
        start = context.find(answer)
    passage = Passage(context, _text(fields, "question"), answer, start if answer and start >= 0 else None)
    conversation = Conversation.from_passage(passage)
    if conversation.plain and (_text(fields, "system") or "tools" in fields):
        # A passage is rebuilt from its own fields when it is cut, which would lose these.
        return _exchanges([(conversation.messages[0].content, answer)], conversation.plain, fields, options)
    return conversation


def passage_answer(fields: Fields, options: Options) -> Conversation:
    if not _text(fields, "context"):
        return question_answer(fields, options)
    fields.values["answers"] = [fields.take("answer")]
    return squad(fields, options)


def preference(fields: Fields, options: Options) -> Conversation:
    if options.preference is None:
        raise RowError(
            "This is preference data, with a 'chosen' and a 'rejected' side. "
            'Pass preference="chosen" to train on the chosen side.',
            "preference",
        )
    chosen = fields.take("chosen")
    fields.take("rejected")
    context = next(
        (name for name in ("conversations", "prompt", "messages", "question", "input") if name in fields), None
    )
    if isinstance(chosen, str):
        if "instruction" in fields:
            fields.bind({"output": "chosen"})
            return alpaca(fields, options)
        if context is None:
            raise RowError("'chosen' is a string, and no 'prompt' says where its reply starts.", "missing_column")
        if isinstance(fields.take(context), str):
            if context == "prompt":
                fields.bind({"completion": "chosen"})
                return prompt_completion(fields, options)
            fields.bind({"question": fields.column(context), "answer": "chosen"})
            return question_answer(fields, options)
    reply = _turns(fields, "chosen", "assistant", options)
    if any(message.role == "user" for message in reply) and reply[0].role != "assistant":
        # The chosen side repeats its prompt: only what follows the last user turn was chosen.
        last = max(index for index, message in enumerate(reply) if message.role == "user")
        return _chat(_untrained(reply[:last], options) + reply[last:], fields, options)
    if context is None:
        raise RowError("'chosen' holds a reply, but the row has no 'prompt' that it answers.", "missing_column")
    return _context_and_reply(fields, context, "chosen", options)


def _context_and_reply(fields: Fields, context_column: str, reply_column: str, options: Options) -> Conversation:
    context = _turns(fields, context_column, "user", options)
    reply = _turns(fields, reply_column, "assistant", options)
    system = [message for message in context[:1] if message.role in ("system", "developer")]
    asked = context[len(system) :]
    if len(reply) > 1 and {m.role for m in reply} == {"assistant"} and {m.role for m in asked} == {"user"}:
        # MaxText's pairwise lists.
        if len(asked) != len(reply):
            raise RowError(
                f"{context_column!r} has {len(asked)} user messages and {reply_column!r} has {len(reply)} replies, "
                "so they cannot be paired. Give one reply for each, or write the row as 'messages'.",
                "ambiguous",
            )
        messages = system + [message for pair in zip(asked, reply, strict=True) for message in pair]
    else:
        messages = _untrained(context, options) + reply
    return _chat(messages, fields, options, wrap_tools=context_column == "conversations")


def _turns(fields: Fields, column: str, role: str, options: Options) -> list[Message]:
    value = fields.take(column)
    if isinstance(value, str):
        return [Message(role, _text(fields, column))]
    if not isinstance(value, Mapping | list | tuple) and getattr(value, "ndim", 0) != 1:
        raise RowError(f"{column!r} must be a string or a list of messages, not {describe(value)}.", "wrong_type")
    messages = read_messages([value] if isinstance(value, Mapping) else value, column, options)
    if not messages:
        raise RowError(f"{column!r} is an empty list.", "no_messages")
    return messages


def _untrained(context: list[Message], options: Options) -> list[Message]:
    for message in context:
        if message.role == "assistant" and message.train is None and options.loss_on != "full":
            message.train = False
    return context


def _exchanges(
    pairs: list[tuple[str, str]], plain: PlainText, fields: Fields, options: Options, prefers_chat: bool = True
) -> Conversation:
    messages = [turn for asked, said in pairs for turn in (Message("user", asked), Message("assistant", said))]
    conversation = _chat(messages, fields, options, wrap_tools=True)
    system = _text(fields, "system")
    conversation.plain = plain._replace(prompt=f"{system}\n\n{plain.prompt}") if system else plain
    conversation.prefers_chat = prefers_chat
    return conversation


def _chat(messages: list[Message], fields: Fields, options: Options, wrap_tools: bool = False) -> Conversation:
    if not messages:
        raise RowError("The conversation is empty: it has no messages, and so no supervised token.", "no_messages")
    if "system" in fields and (system := _text(fields, "system")):
        if messages[0].role != "system":
            messages.insert(0, Message("system", system))
        elif messages[0].content != system:
            raise RowError("The 'system' column and the system message differ. Keep one of them.", "ambiguous")
    if not options.allow_late_system:
        for index, message in enumerate(messages):
            if index and message.role == "system":
                raise RowError(
                    f"System messages must be at index 0, but there is one at index {index}. "
                    "Pass allow_late_system=True if the chat template renders it there.",
                    "late_system",
                )
    return Conversation(
        messages, read_tools(fields.take("tools"), options, wrap=wrap_tools) if "tools" in fields else None
    )


def _text(fields: Fields, name: str) -> str:
    return require_text(fields.take(name, ""), repr(name))


def _spaced(completion: str) -> str:
    return f" {completion}" if completion else ""


def _history(fields: Fields) -> list[tuple[str, str]]:
    history = fields.take("history", "")
    pairs = []
    for index, item in enumerate(
        () if isinstance(history, str) and not history else require_list(history, "'history'")
    ):
        what = f"'history' entry {index}"
        if isinstance(item, str) or len(pair := require_list(item, what)) != 2:
            raise RowError(f"{what} must be a pair [instruction, response], not {describe(item)}.", "wrong_type")
        pairs.append((require_text(pair[0], what), require_text(pair[1], what)))
    return pairs


def _first_answer(answers: Any) -> tuple[Any, Any]:
    """The text and offset of the first answer, from the hub's parallel lists or the original's list of objects."""
    if isinstance(answers, str):
        answers = parse_json(answers, "'answers'")
    if not isinstance(answers, Mapping):
        answers = require_list(answers, "'answers'")
        first = answers[0] if answers else ""
        if not isinstance(first, Mapping):
            return first, None
        answers = first
    answers = fold_keys(answers)
    text, start = answers.get("text"), answers.get("answer_start", ())
    if isinstance(text, str):
        return text, start
    texts, starts = require_list(text, "The 'text' of 'answers'"), require_list(start, "'answer_start'")
    return texts[0] if texts else "", starts[0] if starts else None
