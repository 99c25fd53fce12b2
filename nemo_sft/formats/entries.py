"""Who speaks in each entry of a list of messages.

An entry usually has a role. It may also be an item of OpenAI's Responses API, or a whole exchange such as
`{"human": ..., "assistant": ...}`. To read a new kind of item, add a function to `_ITEMS`.

The items are `message`, `reasoning` (its content, or else its summary), `function_call` and `function_call_output`.
The roles `observation`, `function` and `ipython` are a tool's, and `gpt`, `model` and `bot` the assistant's.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.content import Keys, read_text
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.tools import custom_call_error
from nemo_sft.formats.values import ClassIndex, describe, fold_name, has_value, outline

# The role of an entry whose whole content is a tool call.
CALL = "function_call"
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
}
ROLE_KEYS = ("role", "from", "speaker")
# Only for the example in the error about an unknown role.
_GUESSES = {"tool": "env|tool|result|observ|output|exec", "user": "user|customer|client|patient|student|caller"}
_OUR_ROLES = "system, developer, user, assistant or tool"
RESPONSES = "OpenAI Responses"
_CALL_KEYS = ("call_id", "name", "arguments", "namespace", "caller", "async", "async_")
_EXCHANGE_KEYS = {
    **dict.fromkeys(("input", "question", "prompt", "instruction", "query"), "user"),
    **dict.fromkeys(("output", "answer", "response", "completion"), "assistant"),
}


def role_of(name: Any, options: Options) -> str | None:
    """Our role for a speaker's name, by the option `roles` or else by `ROLES`. None for an unknown name."""
    if not isinstance(name, str | int):
        return None
    folded = fold_name(name)
    if isinstance(name, ClassIndex) and folded not in map(fold_name, options.roles or ()):
        folded = fold_name(name.name)
    for theirs, ours in (options.roles or {}).items():
        if fold_name(theirs) == folded:
            return ROLES.get(fold_name(ours))
    return ROLES.get(folded)


def require_role(name: Any, where: str, options: Options) -> str:
    if role := role_of(name, options):
        return role
    if isinstance(name, ClassIndex):
        name = name.name
    if not isinstance(name, str | int):
        raise RowError(f"{where} has the unknown role {describe(name)}. Use {_OUR_ROLES}.", "bad_role")
    shown = repr(str(name)[:50])
    guess = next((role for role, pattern in _GUESSES.items() if re.search(pattern, fold_name(name))), "assistant")
    raise RowError(
        f"{where} has the unknown role {shown}. Say whether it is {_OUR_ROLES}, as in roles={{{shown}: {guess!r}}}. "
        "Only an assistant is trained.",
        "bad_role",
    )


def check_roles(roles: Mapping[str, str]) -> None:
    """Raise `OptionError` unless the option `roles` maps each name to one known role."""
    meanings: dict[str, str] = {}
    for theirs, ours in roles.items():
        if not (isinstance(theirs, str | int) and isinstance(ours, str) and fold_name(ours) in ROLES):
            raise OptionError(
                f'roles maps your name to {_OUR_ROLES}, as in roles={{"gardener": "assistant"}}; '
                f"it cannot map {theirs!r} to {ours!r}."
            )
        if meanings.setdefault(fold_name(theirs), ROLES[fold_name(ours)]) != ROLES[fold_name(ours)]:
            raise OptionError(f"roles gives {theirs!r} two meanings; names match in any letter case. Keep one.")


# Entries that have no role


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
    if exchange := _exchange(keys, fields):
        return exchange
    raise RowError(
        f"{where} has no 'role', and is no known item or exchange. It is {outline(item)}. If its keys are the "
        "speakers, name them in `roles`; otherwise give it a role and content with `transform`.",
        "bad_role",
    )


def _exchange(keys: Keys, fields: Fields) -> list[Keys]:
    """The messages of an entry that has a request and its reply under their speakers' names, or else none."""
    roles = {key: role_of(key, fields.options) or _EXCHANGE_KEYS.get(key) for key in keys if key != "model"}
    turns = []
    for role in ("system", "user", "assistant"):
        speakers = [key for key, each in roles.items() if each == role]
        if len(speakers) != 1 and (speakers or role != "system"):
            return []
        turns += [{"role": role, "content": keys.pop(key)} for key in speakers if role != "system" or keys[key] != ""]
    if not has_value(keys.get("system")):
        keys.pop("system", None)
    return [*turns[:-1], {**keys, **turns[-1]}]


def _reasoning_item(keys: Keys, where: str, fields: Fields) -> list[Keys]:
    whole = keys.pop("content", "")
    text = read_text(whole if has_value(whole) else keys.pop("summary", ""), f"{where}: the reasoning", fields)
    fields.leave(keys, {"summary"} if text else keys)
    rest = {key: value for key, value in keys.items() if key not in ("summary", "encrypted_content")}
    return [{**rest, "role": "assistant", "reasoning": text, "eot": False}] if text else []


def _call_item(keys: Keys, where: str, fields: Fields) -> list[Keys]:
    call = {key: keys.pop(key) for key in _CALL_KEYS if key in keys}
    return [{**keys, "role": CALL, "content": call}]


def _result_item(keys: Keys, where: str, fields: Fields) -> list[Keys]:
    names = {"call_id": "tool_call_id", "output": "content"}
    return [{"role": "tool", **{names.get(key, key): value for key, value in keys.items()}}]


_ITEMS: dict[str, Callable[[Keys, str, Fields], list[Keys]]] = {
    "message": lambda keys, where, fields: [keys],
    "reasoning": _reasoning_item,
    "function_call": _call_item,
    "function_call_output": _result_item,
}
