"""What the user is told about a source before any row is read: files left out, and choices that may be wrong."""

import re
from collections.abc import Collection

from nemo_sft.core.errors import Origin, Problem
from nemo_sft.sources.splits import standard_name

_MOST_FOR_A_REASON = 8
_NUMBERS = re.compile(r"\d+")


class Ledger:
    """Filled while a source's parts are found. One term of `train+test` may read what another leaves out."""

    def __init__(self) -> None:
        self._left_out: dict[str, str] = {}
        self._if_unread: dict[str, Problem] = {}
        self._notices: list[Problem] = []

    def notice(self, name: str, reason: str, detail: str) -> None:
        self._notices.append(Problem(Origin(name), reason, detail))

    def leave_out(self, name: str, why: str, reason: str = "", remedy: str = "") -> None:
        """With a reason, it deserves a notice too."""
        self._left_out.setdefault(name, why)
        if reason:
            self._if_unread.setdefault(name, Problem(Origin(name), reason, f"It is left out: {why}. {remedy}"))

    def split_unused(self, name: str, split: str | None) -> None:
        """`train` is exempt, since some factories ask for it by default."""
        if split and standard_name(split) != "train":
            detail = (
                f"It has no splits to choose from, so the name {split!r} in split= selects nothing and its rows are "
                "read whatever split they are. Leave the name out, take a slice such as split='[90%:]', or pass a "
                "folder or DatasetDict that has that split."
            )
            self.notice(name, "split_unused", detail)

    def left_out(self, read: Collection[str]) -> list[tuple[str, str]]:
        return sorted(item for item in self._left_out.items() if item[0] not in read)

    def notices(self, read: Collection[str]) -> list[Problem]:
        """A few for each reason, however many files there are. Numbered shards count as one."""
        unread = (notice for name, notice in self._if_unread.items() if name not in read)
        by_reason: dict[str, dict[str, list[Problem]]] = {}
        for notice in dict.fromkeys([*self._notices, *unread]):
            groups = by_reason.setdefault(notice.reason, {})
            shape = _NUMBERS.sub("0", notice.origin.source)
            is_room = shape in groups or len(groups) < _MOST_FOR_A_REASON
            groups.setdefault(shape if is_room else "", []).append(notice)
        return [_merged(group) for groups in by_reason.values() for group in groups.values()]


def _merged(group: list[Problem]) -> Problem:
    first = group[0]
    others = list(dict.fromkeys(each.origin.source for each in group))[1:]
    if not others:
        return first
    names = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
    return first._replace(detail=f"{first.detail} Likewise: {names}.")
