"""Where a reply starts and stops within a gap. Text in, offsets out.

A gap is what the template writes between the texts of two messages, such as `<|im_end|>\\n<|im_start|>assistant\\n`.
It holds the closing of one turn and the header of the next.
"""

import re
import string
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

# Looks like a control token, whether or not this tokenizer has it as one.
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]|\[\|\w+\|\]|◁/?\w+▷"
_NO_WHITESPACE = dict.fromkeys(map(ord, string.whitespace))
_WHITESPACE = string.whitespace.encode()


def squeezed(text: str) -> str:
    return text.translate(_NO_WHITESPACE)


def differ_beyond_spacing(left: str, right: str) -> bool:
    # Bytes lose their whitespace many times quicker than text does.
    return left != right and _squeezed_bytes(left) != _squeezed_bytes(right)


def _squeezed_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, _WHITESPACE)


def shared_length(left: str, right: str) -> int:
    """The length of the start that the two texts have in common."""
    if left == right:
        return len(left)
    return bisect_left(range(len(left)), True, key=lambda last: not right.startswith(left[: last + 1]))


class TagMatcher:
    """Compares texts by atoms, which are whole tags and words, so that `<think>` and `</think>` share nothing."""

    def __init__(self, control_tokens: Iterable[str]) -> None:
        self._control_tokens = frozenset(control_tokens)
        tag = "|".join([*map(re.escape, sorted(self._control_tokens, key=len, reverse=True)), _TAG])
        self._atom = re.compile(rf"{tag}|\w+|\S")
        self.tags_in = re.compile(tag).findall
        self._leading_tag = re.compile(rf"\s*(?:{tag})")

    def agree(self, left: str, right: str) -> tuple[int, int]:
        """How far into each text the two agree. Whitespace counts only after the last shared atom."""
        at_left = at_right = 0
        for ours, theirs in zip(self._atom.finditer(left), self._atom.finditer(right), strict=False):
            if ours[0] != theirs[0]:
                break
            at_left, at_right = ours.end(), theirs.end()
        while left[at_left : at_left + 1].isspace() and left[at_left] == right[at_right : at_right + 1]:
            at_left, at_right = at_left + 1, at_right + 1
        return at_left, at_right

    def first(self, text: str) -> str:
        """The first atom of `text`."""
        match = self._atom.search(text)
        return match[0] if match else ""

    def control_tokens_in(self, text: str) -> list[str]:
        return [atom for atom in self._atom.findall(text) if atom in self._control_tokens]

    def leading_tag(self, text: str) -> str:
        """The tag that opens `text`, with the whitespace before it."""
        match = self._leading_tag.match(text)
        return match[0] if match else ""

    def last_tag(self, text: str, *, anywhere: bool = False) -> str:
        """The tag that ends `text`, whitespace aside; or the last one `anywhere` in it."""
        atoms = self._atom.findall(text)[::-1]
        return next(filter(self.leading_tag, atoms if anywhere else atoms[:1]), "")

    def ends_in_tag(self, text: str) -> bool:
        return bool(self.last_tag(text))

    def through_stop(self, closing: str) -> str:
        """`closing`, cut after its first control token if words follow: those are the template's, not the model's."""
        end = 0
        for atom in self._atom.finditer(closing):
            if atom[0] in self._control_tokens:
                end = end or atom.end()
            elif end and atom[0].isalnum():
                return closing[:end]
        return closing


def after_header(matcher: TagMatcher, gap: str, header: str, start: int = 0) -> int | None:
    """The end of as much of `header` as stands in `gap`, if any does."""
    found = gap.find(matcher.first(header), start) if header.strip() else -1
    return None if found < 0 else found + matcher.agree(gap[found:], header)[0]


def after_last_header(matcher: TagMatcher, gap: str, header: str) -> int | None:
    """As `after_header`, where the most of `header` stands: its first atom may repeat, as in `### Response:`."""
    openings = [match.start() for match in re.finditer(re.escape(matcher.first(header)), gap)]
    best = max(reversed(openings), key=lambda at: matcher.agree(gap[at : at + 2 * len(header)], header)[1], default=0)
    return after_header(matcher, gap, header, best)


def _after_whole_header(gap: str, header: str) -> int | None:
    found = gap.rfind(header.lstrip())
    return None if found < 0 else found + len(header.lstrip())


def reply_start(matcher: TagMatcher, gap: str, prompt: str, header: str, *, plain: bool) -> int | None:
    """Where the model takes over in `gap`, given the generation prompt from the same anchor on; None if unclear.

    `header` is the end of `prompt` that asking for a generation prompt adds. A prompt may go on to open or close
    a reasoning block that the finished turn lacks; the reply then starts where the two part.
    `plain` says that the turn is text after a user's message, which always has a header.
    """
    if gap.startswith(prompt):
        return len(prompt)
    in_gap, in_prompt = matcher.agree(gap, prompt)
    written, prompted = gap[in_gap:], prompt[in_prompt:]
    if not written.strip() or not prompted.strip():
        return in_gap
    if len(prompted.strip()) > len(header.strip()):  # The previous turn closes differently when it is the last.
        if not header.strip():
            return in_gap
        return after_header(matcher, gap, header, in_gap) or _after_whole_header(gap, header)
    tag = matcher.leading_tag(written).strip()
    if tag and tag in prompted and written.lstrip().startswith(ending := prompted[prompted.rindex(tag) :]):
        return gap.index(ending, in_gap) + len(ending)  # Only the newest turn has something before its header.
    if not tag and not matcher.leading_tag(prompted):
        # The prompt may have a whole turn of instructions ahead of the header.
        resumed = prompted.rfind(matcher.first(written))
        shared = matcher.agree(written, prompted[resumed:])[0] if resumed > 0 else 0
        return in_gap + shared if shared else None
    no_header = prompted.strip() == header.strip()
    same_block = matcher.first(written).replace("/", "") == matcher.first(prompted).replace("/", "")
    return None if plain and no_header and not same_block else in_gap


@dataclass(frozen=True)
class Closing:
    """How a template ends a reply."""

    matcher: TagMatcher
    eos: str
    # The text that closes a plain reply in mid-conversation, through its stop token.
    stop: str
    # Nothing closes a reply: the model stops by writing the tag that opens the next turn.
    open_ended: bool
    # That tag, with the whitespace that the last turn lacks before it.
    next_opening: str
    # A generation prompt that the template adds even when none is asked for.
    unasked_prompt: str
    # What follows the stop token when the conversation ends.
    trailer: str

    @classmethod
    def learn(
        cls, matcher: TagMatcher, eos: str, opener: str, last: str, followed: str, after_request: str
    ) -> "Closing":
        """From the text after a plain reply when it is `last` and when `followed` by a request.

        `opener` is the tag that opens the first turn. `after_request` is the text that follows a request whether
        or not a reply does: its closing, and any generation prompt that the template adds unasked.
        """
        in_followed, in_last = matcher.agree(followed, last)
        shared = followed[:in_followed]
        unasked = last[in_last:] if after_request.endswith(last[in_last:]) else ""
        # A tag that opens every turn is shared by that prompt and the next request, but closes nothing.
        if opener and opener != eos and opener in shared and not shared.lstrip().startswith(opener):
            shared, unasked = shared[: shared.index(opener)], last[last.index(opener) :]
        shared = shared[: shared.index(eos) + len(eos)] if eos and eos in shared else matcher.through_stop(shared)
        open_ended = not last.removesuffix(unasked).strip()
        stop = shared.strip() or ("" if open_ended else matcher.leading_tag(followed).strip())
        trailer = last.partition(stop)[2] if stop else ""
        return cls(matcher, eos, stop, open_ended, matcher.leading_tag(followed[len(shared) :]), unasked, trailer)

    def _without_ending(self, last: str) -> str:
        if self.trailer.strip() and last.endswith(self.trailer):
            turn = last.removesuffix(self.trailer)
            if turn.endswith(self.stop) or self.matcher.ends_in_tag(turn):
                return turn
        return last.removesuffix(self.unasked_prompt)

    def plain_end(self, gap: str) -> int | None:
        """The end of the usual closing, if `gap` starts with it."""
        text = gap.lstrip()
        return len(gap) - len(text) + len(self.stop) if self.stop and text.startswith(self.stop) else None

    def end_before(self, gap: str, last: str) -> tuple[int, bool]:
        """The end of a turn that another follows, and whether it has a stop token.

        `last` is what stands in place of `gap` when the conversation ends with this turn.
        """
        last = self._without_ending(last)
        in_gap, in_last = self.matcher.agree(gap, last)
        shared = gap[:in_gap]
        if self.stop and self.stop in shared:
            return shared.rindex(self.stop) + len(self.stop), True
        if self.open_ended or last[in_last:].strip():
            return self._end_after_parting(gap, in_gap, last[in_last:].strip())
        if not self.matcher.ends_in_tag(shared) and (tag := self.matcher.leading_tag(gap[in_gap:])):
            return in_gap + len(tag), True  # Nothing closes a call, so the tag that opens its result hands over.
        return len(shared.rstrip()), bool(shared.strip())

    def _end_after_parting(self, gap: str, parted: int, rest_of_last: str) -> tuple[int, bool]:
        """The two forms of a turn may part at its stop token, or earlier, as where only history has a call's id."""
        usual = self.stop or self.next_opening.strip()
        tag = self.matcher.leading_tag(gap[parted:])
        swaps_stop = tag and rest_of_last not in ("", usual) and rest_of_last == self.matcher.leading_tag(rest_of_last)
        if usual and not swaps_stop and (found := gap.find(usual, parted)) >= 0:
            return found + len(usual), True
        if not tag and (later := self.matcher.control_tokens_in(gap[parted:])):
            return gap.index(later[0], parted) + len(later[0]), True
        return (parted + len(tag), True) if tag else (len(gap[:parted].rstrip()), False)

    def end_of_last(self, gap: str) -> int:
        """The end of the conversation's last turn."""
        gap = self._without_ending(gap)
        for stop in (self.stop, self.eos):
            if stop and stop in gap:
                return gap.rindex(stop) + len(stop)
        return len(gap.rstrip())
