"""The readers of formats whose columns hold strings. An exchange is a request and its reply.

A reader takes a row's `Fields` and returns a `Conversation`. The table in detection.py says which rows it gets. Most
of these formats also have a wording of their own, `Conversation.plain`, for a tokenizer with no chat template.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from nemo_sft.core.conversation import Conversation, Message, Passage, PlainText, PromptWriter
from nemo_sft.core.errors import RowError
from nemo_sft.formats.chats import context_and_reply, holds_messages, holds_objects, make_conversation
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.values import (
    ClassIndex,
    describe,
    fold_keys,
    is_bare_text,
    parse_cell,
    require_answer,
    require_list,
    require_mapping,
    require_text,
)
from nemo_sft.formats.weights import as_bool, multiply_weights, refuse_nan, require_weight, spans_of, take_flag


def prompt_completion(fields: Fields) -> Conversation:
    if holds_messages(fields, "prompt") or _is_structured(fields, "completion"):
        return context_and_reply(fields, "prompt", "completion")
    prompt, completion = fields.text("prompt"), fields.answer("completion")
    return _from_exchanges([(prompt, completion)], PlainText(prompt, completion), fields)


def input_output(fields: Fields) -> Conversation:
    if holds_messages(fields, "input") or _is_structured(fields, "output"):
        return context_and_reply(fields, "input", "output")
    prompt, output = fields.text("input"), fields.answer("output")
    return _from_exchanges([(prompt, output)], PlainText(prompt, _spaced(output)), fields)


def human_assistant(fields: Fields) -> Conversation:
    fields.bind({"question": fields.column("human"), "answer": fields.column("assistant")})
    return question_answer(fields)


def question_answer(fields: Fields) -> Conversation:
    mapped = fields.options.columns or ()
    if fields.column("answer") in ("answer", "answers") and "answer" not in mapped:
        # Beside a worked solution, which is the longer, the answer is only its result.
        solution = fields.peek("solution")
        if "solution" in fields.nulls or (isinstance(solution, str) and not solution):
            fields.do_without("solution")
        elif isinstance(solution, str) and len(solution) >= len(str(fields.peek("answer"))):
            fields.bind({"answer": fields.column("solution")})
    if holds_messages(fields, "question"):
        return context_and_reply(fields, "question", "answer")
    history, question, answer = _history(fields), fields.text("question"), fields.answer("answer")
    has_input = isinstance(fields.peek("input"), str | ClassIndex) and ("input" in mapped or "question" not in mapped)
    material = ""
    if has_input and (detail := fields.text("input")) and detail != question:
        question, material = f"{question}\n{detail}", question and detail
    _require_request(question, answer, "question", fields)
    exchanges = [*history, (question, answer)]
    return _from_exchanges(
        exchanges, PlainText(_question_prompt(exchanges), _spaced(answer)), fields, _question_prompt, material
    )


def _question_prompt(exchanges: Sequence[tuple[str, str]]) -> str:
    prompt = ""
    for asked, said in exchanges[:-1]:
        prompt += f"Question: {asked}\nAnswer: {said}\n"
    return f"{prompt}Question: {exchanges[-1][0]}\nAnswer:"


def alpaca(fields: Fields) -> Conversation:
    history = _history(fields)
    instruction, detail, output = fields.text("instruction"), fields.text("input"), fields.answer("output")
    _require_request(instruction + detail, output, "instruction", fields)
    request = f"{instruction}\n{detail}" if instruction and detail else instruction or detail
    exchanges = [*history, (request, output)]
    write = partial(_alpaca_prompt, before_input=instruction and f"{instruction}\n") if detail else _alpaca_prompt
    return _from_exchanges(exchanges, PlainText(write(exchanges), output), fields, write, instruction and detail)


def _alpaca_prompt(exchanges: Sequence[tuple[str, str]], before_input: str | None = None) -> str:
    """Alpaca's prompt for the last reply. What follows `before_input` in the last request is the input section."""
    prompt, request = "", exchanges[-1][0]
    for asked, said in exchanges[:-1]:
        prompt += f"### Instruction:\n{asked}\n\n### Response:\n{said}\n\n"
    if before_input is not None and request.startswith(before_input):
        request = f"{before_input[:-1]}\n\n### Input:\n{request[len(before_input) :]}"
    return f"{prompt}### Instruction:\n{request}\n\n### Response:\n"


def squad(fields: Fields) -> Conversation:
    written, start = _first_answer(fields.take("answers"))
    if "is_impossible" in fields and as_bool(fields.peek("is_impossible")) == (written == ""):
        # SQuAD v2 says twice that there is no answer, and lists wrong ones that may tempt a model.
        fields.take("is_impossible")
        fields.take("plausible_answers")
    return _passage(fields, require_answer(written, "The answer"), start)


def _first_answer(answers: Any) -> tuple[Any, Any]:
    """The text and offset of the first answer, from the hub's parallel lists or the original's list of objects."""
    if is_bare_text(answers):
        return answers, None
    if isinstance(answers, str):
        answers = parse_cell(answers, "'answers'")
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


def passage_answer(fields: Fields) -> Conversation:
    if fields.text("context"):
        return _passage(fields, fields.answer("answer"), None)
    fields.do_without("context")  # As for a null. A table's merged cells leave all but their first row empty.
    return question_answer(fields)


def _passage(fields: Fields, written: str, start: Any) -> Conversation:
    """An extractive question. `start` is the answer's offset in the context, which is searched for if it is wrong."""
    context, answer = fields.text("context"), written.strip()
    start = int(start) + len(written) - len(written.lstrip()) if isinstance(start, Integral) else -1
    if start < 0 or not context.startswith(answer, start):
        start = context.find(answer)
    _require_request(fields.text("question"), answer, "question", fields)
    setting = make_conversation([Message("user", "")], fields, wrap_tools=True)
    place = start if answer and start >= 0 else None
    passage = Passage(context, fields.text("question"), answer, place, setting.messages[0].content)
    conversation = Conversation.from_passage(passage)
    conversation.tools = setting.tools
    return conversation


def running_text(fields: Fields) -> Conversation:
    return Conversation(plain=PlainText(None, fields.text("text")), prefers_chat=False)


def segments(fields: Fields) -> Conversation | None:
    """Axolotl's pieces of one text, each with its flag."""
    if not holds_objects(fields, "segments"):
        return None
    pieces = []
    for index, item in enumerate(require_list(fields.take("segments"), "'segments'")):
        what = f"Segment {index}"
        keys = fold_keys(item := require_mapping(item, what))
        text = require_text(keys.pop("text", None), f"{what}: the text")
        for key in fields.ignored_keys.difference(("label",)):
            keys.pop(key, None)
        refuse_nan(item, what, but=fields.ignored_keys)
        weight = take_flag(keys, what)
        label = require_weight(keys.pop("label", None if weight is None else True), "label", what)
        pieces.append((text, multiply_weights(label, weight)))
        fields.leave(item, keys, fields.spelling("segments"))
    text, spans = "".join(text for text, _ in pieces), spans_of(pieces)
    start = spans[0].end if spans and not spans[0].train else 0
    return Conversation(plain=PlainText(text[:start] or None, text[start:]), prefers_chat=False, flagged_spans=spans)


# What these readers share


def _from_exchanges(
    exchanges: list[tuple[str, str]],
    plain: PlainText,
    fields: Fields,
    write_prompt: PromptWriter | None = None,
    material: str = "",
) -> Conversation:
    """A conversation in both forms: messages for a chat template, and `plain` for none.

    `write_prompt` words the format's own prompt again after a cut. A format without one may hold a prompt that is in
    the template's form already, which the encoder tells by its control tokens.
    """
    messages: list[Message] = []
    for asked, said in exchanges:
        messages += Message("user", asked), Message("assistant", said)
    conversation = make_conversation(messages, fields, wrap_tools=True)
    if messages[0].role == "system":
        plain = plain._replace(prompt=f"{messages[0].content}\n\n{plain.prompt}")
    conversation.plain, conversation.prefers_chat = plain, write_prompt is not None
    conversation.write_prompt, conversation.material = write_prompt, material
    return conversation


def _history(fields: Fields) -> list[tuple[str, str]]:
    """Take the earlier exchanges, which LLaMA-Factory lists as [[instruction, response], ...]."""
    history = fields.take("history", "")
    if isinstance(history, str) and not history:
        return []
    exchanges = []
    for index, item in enumerate(require_list(history, "'history'")):
        what = f"'history' entry {index}"
        if isinstance(item, str) or len(exchange := require_list(item, what)) != 2:
            raise RowError(f"{what} must be a list [instruction, response], not {describe(item)}.", "wrong_type")
        exchanges.append((require_text(exchange[0], what), require_text(exchange[1], what)))
    return exchanges


def _require_request(request: str, reply: str, column: str, fields: Fields) -> None:
    if reply and (not request or request.isspace()):
        raise RowError(
            f"{fields.spelling(column)!r} is empty, so the row's reply answers nothing. Fill it in with `transform`.",
            "empty_request",
        )


def _is_structured(fields: Fields, column: str) -> bool:
    return not isinstance(fields.peek(column), str) and holds_messages(fields, column)


def _spaced(completion: str) -> str:
    return f" {completion}" if completion else ""
