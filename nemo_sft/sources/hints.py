"""Telling the names of a row's columns from other names, such as a title's words or a wrapper's keys."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from nemo_sft.core.options import Options
from nemo_sft.formats.detection import KNOWN_COLUMNS, detect
from nemo_sft.formats.values import fold_name
from nemo_sft.formats.weights import ROW_WEIGHTS, VERDICTS

_MESSAGE_KEYS = ({"role", "content"}, {"role", "parts"}, {"role", "tool_calls"}, {"from", "value"})
# Alone, these words are as likely a heading or a note as a column.
_ONLY_AS_LISTS = (("input",), ("contents",), ("segments",))
_SWITCHES = {*VERDICTS, "is_impossible", "enable_thinking"}
_REQUESTS = {"question", "query", "problem", "prompt", "instruction"}
_CONVERSATION_IDS = {
    f"{word}{joint}id"
    for word in ("conversation", "conv", "chat", "thread", "session", "dialog", "dialogue", "message_tree")
    for joint in ("", "_")
}


class ColumnHints(NamedTuple):
    """What the options say about columns, with names folded by `fold_name`."""

    # The user's columns that the `columns` option names.
    mapped: tuple[str, ...]
    # The columns that every row must have: the mapped ones, or those of Megatron-Bridge's `preprocessing`.
    wanted: tuple[str, ...]
    has_transform: bool
    # The columns that are read as numbers: weights, and switches of 0 or 1.
    numeric: tuple[str, ...]
    ignored: tuple[str, ...]

    @classmethod
    def of(cls, options: Options) -> "ColumnHints":
        wanted = mapped = tuple(map(fold_name, (options.columns or {}).values()))
        if not mapped and options.preprocessing is not None:
            names = (getattr(options.preprocessing, name, None) for name in ("prompt_column", "completion_column"))
            wanted = tuple(map(fold_name, names))
        own = {ours for ours in options.columns or () if ours == "weight" or ours in _SWITCHES}
        usual = _SWITCHES if "weight" in own else _SWITCHES | ROW_WEIGHTS
        numeric = usual.difference(wanted) | {fold_name((options.columns or {})[ours]) for ours in own}
        ignored = tuple(map(fold_name, options.ignore or ()))
        return cls(mapped, wanted, options.transform is not None, tuple(sorted(numeric)), ignored)

    def make_a_row(self, names: Iterable[str], *, are_lists: bool = False) -> bool:
        """Whether the names are the columns that the caller asked for, or else those of a format."""
        folded = tuple(map(fold_name, names))
        if self.wanted:
            return all(column in folded or column.partition(".")[0] in folded for column in self.wanted)
        match = None if KNOWN_COLUMNS.isdisjoint(folded) else detect(folded)
        return "text" in folded or (match is not None and (are_lists or match.format.needs not in _ONLY_AS_LISTS))

    def make_a_request(self, names: Iterable[str]) -> bool:
        """Whether the names are those of a test set, which has questions and no answers."""
        return not (self.wanted or self.has_transform or _REQUESTS.isdisjoint(map(fold_name, names)))

    def is_used(self, name: str) -> bool:
        name = fold_name(name)
        return name in self.mapped or (name not in self.ignored and (name in KNOWN_COLUMNS or name in self.numeric))

    def may_be_used(self, name: str) -> bool:
        """Whether a column is used, or could be read by a transform."""
        return self.is_used(name) or (self.has_transform and fold_name(name) not in self.ignored)

    def is_message(self, value: Any) -> bool:
        """Whether a value is a chat message. One with a conversation's id is a table's row, and is not joined."""
        if not isinstance(value, Mapping):
            return False
        keys = set(map(fold_name, value))
        is_shaped = any(needed <= keys for needed in _MESSAGE_KEYS)
        return is_shaped and keys.isdisjoint(_CONVERSATION_IDS) and not self.make_a_row(value)
