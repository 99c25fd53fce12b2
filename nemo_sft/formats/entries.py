"""Entries of a conversation that have no role: OpenAI's Responses items, and pairs of turns."""

from collections.abc import Callable, Mapping
from typing import Any

from nemo_sft.core.errors import RowError
from nemo_sft.formats.content import Keys, read_text
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.roles import CALL, ROLE_KEYS, role_of
from nemo_sft.formats.shapes import outline
from nemo_sft.formats.tools import custom_call_error
from nemo_sft.formats.values import fold_name, has_value

RESPONSES = "OpenAI Responses"
_CALL_KEYS = ("call_id", "name", "arguments", "namespace", "caller", "async", "async_")
_PAIR_KEYS = {
    **dict.fromkeys(("input", "question", "prompt", "instruction", "query"), "user"),
    **dict.fromkeys(("output", "answer", "response", "completion"), "assistant"),
}


def as_messages(keys: Keys, item: Mapping[str, Any], where: str, fields: Fields) -> list[Keys]:
    """The keys of each message that an entry stands for."""
    kind = fold_name(keys["type"]) if "type" in keys else ""
    has_role = not keys.keys().isdisjoint(ROLE_KEYS)
    if kind in _ITEMS and has_role == (kind == "message"):
        fields.format = fields.format or RESPONSES
        if str(keys.get("status")) != "completed":
            fields.leave(item, keys.keys() & {"status"})
        rest = {key: value for key, value in keys.items() if key not in ("type", "id", "status")}
        return _ITEMS[kind](rest, where, fields)
    if has_role:
        return [keys]
    if kind in ("custom_tool_call", "custom_tool_call_output"):
        raise custom_call_error(where)
    if "parts" in keys:
        return [{"role": "user", **keys}]
    if role_of(kind, fields.options):
        return [{"role": keys.pop("type"), **keys}]
    if pair := _pair(keys, fields):
        return pair
    raise RowError(
        f"{where} has no 'role', and is no known item or pair of turns. It is {outline(item)}. If its keys are the "
        "speakers, name them in `roles`; otherwise give it a role and content with `transform`.",
        "bad_role",
    )


def _reasoning(keys: Keys, where: str, fields: Fields) -> list[Keys]:
    whole = keys.pop("content", "")
    text = read_text(whole if has_value(whole) else keys.pop("summary", ""), f"{where}: the reasoning", fields)
    fields.leave(keys, {"summary"} if text else keys)
    rest = {key: value for key, value in keys.items() if key not in ("summary", "encrypted_content")}
    return [{**rest, "role": "assistant", "reasoning": text, "eot": False}] if text else []


def _call(keys: Keys, where: str, fields: Fields) -> list[Keys]:
    call = {key: keys.pop(key) for key in _CALL_KEYS if key in keys}
    return [{**keys, "role": CALL, "content": call}]


def _result(keys: Keys, where: str, fields: Fields) -> list[Keys]:
    names = {"call_id": "tool_call_id", "output": "content"}
    return [{"role": "tool", **{names.get(key, key): value for key, value in keys.items()}}]


def _pair(keys: Keys, fields: Fields) -> list[Keys]:
    """A request and its reply under their speakers' names. Any other keys go with the reply."""
    roles = {key: role_of(key, fields.options) or _PAIR_KEYS.get(key) for key in keys if key != "model"}
    turns = []
    for role in ("system", "user", "assistant"):
        speakers = [key for key, each in roles.items() if each == role]
        if len(speakers) != 1 and (speakers or role != "system"):
            return []
        turns += [{"role": role, "content": keys.pop(key)} for key in speakers if role != "system" or keys[key] != ""]
    if not has_value(keys.get("system")):
        keys.pop("system", None)
    return [*turns[:-1], {**keys, **turns[-1]}]


_ITEMS: dict[str, Callable[[Keys, str, Fields], list[Keys]]] = {
    "message": lambda keys, where, fields: [keys],
    "reasoning": _reasoning,
    "function_call": _call,
    "function_call_output": _result,
}
