"""What the providers' APIs do to a list of messages before a model sees it, and a chat template does not."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from nemo_sft.core.conversation import FlaggedSpan, Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.formats.content import LINE, PARAGRAPH, gap
from nemo_sft.formats.training_flags import product

_RESULT_IDS = ("tool_call_id", "call_id", "tool_use_id", "toolcallid", "id")


def order_results(messages: list[Message]) -> None:
    """Put each run of tool results in the order of its calls. An API ties them by id, and most templates by place."""
    calls: list[ToolCall] = []
    start = 0
    for role, group in groupby(messages[:], lambda message: message.role):
        run = list(group)
        if role == "tool" and len(run) > 1 and (places := _places(run, calls)):
            messages[start : start + len(run)] = [
                run[index] for index in sorted(range(len(run)), key=places.__getitem__)
            ]
        calls = [call for message in run for call in message.tool_calls]
        start += len(run)


def _places(results: Sequence[Message], calls: Sequence[ToolCall]) -> list[int] | None:
    """The place of each result's call, found by id or else by name. None unless that is sure for every result."""
    extras = [result.extra or {} for result in results]
    ids = [next((str(extra[key]) for key in _RESULT_IDS if key in extra), None) for extra in extras]
    names = [str(extra.get("name")) for extra in extras]
    for asked, answered in (([call.id for call in calls], ids), ([call.name for call in calls], names)):
        # Calls that share a name are answered in their own order.
        waiting: dict[str | None, list[int]] = {}
        for place in reversed(range(len(asked))):
            waiting.setdefault(asked[place], []).append(place)
        places = [waiting[key].pop() for key in answered if waiting.get(key)]
        if len(places) == len(results) and any(answered):
            return places
    return None


def join_turns(messages: Sequence[Message]) -> list[Message]:
    """Anthropic's rule: consecutive messages of one role are one turn. A user's turn starts with its tool results."""
    joined: list[Message] = []
    for _, run in groupby(messages, lambda message: "user" if message.role == "tool" else message.role):
        ordered = sorted(run, key=lambda message: message.role != "tool")
        for (role, _), group in groupby(ordered, lambda message: (message.role, (message.extra or {}).get("name"))):
            turn = list(group)
            joined += [_one_turn(turn)] if len(turn) > 1 and role in ("user", "assistant") else turn
    return joined


def _one_turn(pieces: Sequence[Message]) -> Message:
    # Only text has spans, so the reasoning and the calls decide the flag of the whole.
    flags = {piece.train for piece in pieces if piece.reasoning or piece.tool_calls} or {pieces[-1].train}
    if len(flags) > 1:
        raise RowError(
            "Consecutive assistant messages are one turn in this format, but their reasoning and calls are flagged "
            "differently, which only text can be. Give them the same flag.",
            "bad_flag",
        )
    whole = flags.pop()
    texts, thoughts, spans, length = [""], [""], [], 0
    for piece in pieces:
        if piece.reasoning:
            thoughts.append(gap(thoughts[-1], piece.reasoning, PARAGRAPH) + piece.reasoning)
        if piece.content:
            texts.append(gap(texts[-1], piece.content, LINE) + piece.content)
            start, length = length, length + len(texts[-1])
            shift = length - len(piece.content)
            if piece.flagged_spans:
                spans += [FlaggedSpan(a + shift, b + shift, flag) for a, b, flag in piece.flagged_spans]
            elif piece.train != whole:
                unflagged = piece.role == "assistant"
                spans.append(FlaggedSpan(start, length, unflagged if piece.train is None else product(piece.train)))
    return replace(
        pieces[-1],
        content="".join(texts),
        reasoning="".join(thoughts) or None,
        tool_calls=[call for piece in pieces for call in piece.tool_calls] or (),
        train=whole,
        extra={key: value for piece in pieces for key, value in (piece.extra or {}).items()} or None,
        flagged_spans=spans or (),
        excluded=any(piece.excluded for piece in pieces),
    )
