"""The names that roles go by."""

import re
from collections.abc import Mapping
from typing import Any

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.values import ClassIndex, describe, fold_name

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
_GUESSES = {"tool": "env|tool|result|observ|output|exec", "user": "user|customer|client|patient|student|caller"}
_CHOICES = "system, developer, user, assistant or tool"


def role_of(name: Any, options: Options) -> str | None:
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
        raise RowError(f"{where} has the unknown role {describe(name)}. Use {_CHOICES}.", "bad_role")
    shown = repr(str(name)[:50])
    guess = next((role for role, pattern in _GUESSES.items() if re.search(pattern, fold_name(name))), "assistant")
    raise RowError(
        f"{where} has the unknown role {shown}. Say whether it is {_CHOICES}, as in roles={{{shown}: {guess!r}}}. "
        "Only an assistant is trained.",
        "bad_role",
    )


def check_roles(roles: Mapping[str, str]) -> None:
    meanings: dict[str, str] = {}
    for theirs, ours in roles.items():
        if not (isinstance(theirs, str | int) and isinstance(ours, str) and fold_name(ours) in ROLES):
            raise OptionError(
                f'roles maps your name to {_CHOICES}, as in roles={{"gardener": "assistant"}}; '
                f"it cannot map {theirs!r} to {ours!r}."
            )
        if meanings.setdefault(fold_name(theirs), ROLES[fold_name(ours)]) != ROLES[fold_name(ours)]:
            raise OptionError(f"roles gives {theirs!r} two meanings; names match in any letter case. Keep one.")
