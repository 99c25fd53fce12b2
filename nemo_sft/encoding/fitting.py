"""From candidates to examples: dividing or cutting to `seq_length`, the check for a target, and scaling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation, Message
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example, PlacedImage
from nemo_sft.encoding.chat import ChatDrafter
from nemo_sft.encoding.drafts import CONTEXT, Authored, Draft
from nemo_sft.encoding.encoder import Candidate, Encoder
from nemo_sft.encoding.long_rows import ChatWindow, chat_windows, pieces_of
from nemo_sft.encoding.truncation import Removed, cut_prompt, is_kept, keep_end_of_prompt, truncate
from nemo_sft.encoding.weights import excluded_tokens, is_trained, scaled, trained_replies, weightless
from nemo_sft.images.marks import numbers_in

_DIVIDING = ("fit", "windows")
# Characters by which the end of a text is known again.
_ENDING = 20


class Cut(NamedTuple):
    whole: Candidate
    # The same, or drafted again without some messages or context. The example is this less the removed tokens.
    shorter: Candidate
    removed: Sequence[Removed]


@dataclass(slots=True)
class Fitted:
    """What became of a candidate."""

    example: Example
    # What the example would be with no `seq_length`.
    uncut: Example
    notes: Sequence[str]
    cut: Cut | None = None
    # Why it cannot be trained on, if it cannot.
    error: RowError | None = None
    # What it was made from.
    draft: Draft | None = None
    # What the cut cost the row. History that another example holds is no loss.
    tokens_cut: int = 0
    targets_cut: int = 0
    # On the first of the windows or pieces that a row is divided into: the examples that it gives with no `seq_length`.
    undivided: Sequence[Example] = ()


class Fitter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._options = encoder, encoder.options
        self._tokenizer, self._weigher = encoder.tokenizer, encoder.weigher
        self._reweighs, self._overflow = encoder.options.reweighs, encoder.options.overflow_rule

    def fit_row(self, candidates: Sequence[Candidate], conversation: Conversation | None) -> list[Fitted]:
        """As `fit` for each of a row's candidates, unless one is too long and the row can be divided."""
        limit = self._options.seq_length
        if limit and self._overflow in _DIVIDING:
            for each in candidates:
                if len(each.example.ids) > limit:
                    return self._divided(candidates, conversation, limit)
        return [self.fit(each) for each in candidates]

    def _divided(self, candidates: Sequence[Candidate], conversation: Conversation | None, limit: int) -> list[Fitted]:
        first = candidates[0].authored
        if self._encoder.chat and first and first.draft.chat and conversation and not conversation.passage:
            fitted = self._in_windows(self._encoder.chat, conversation, limit, candidates[0].example)
        else:
            fitted = [self.fit(piece) for each in candidates for piece in self._in_pieces(each, limit)]
        if not fitted:
            return list(map(self.fit, candidates))
        return [replace(fitted[0], undivided=[self._weigher.skip(each.example) for each in candidates]), *fitted[1:]]

    def fit(self, candidate: Candidate) -> Fitted:
        """Apply `overflow` and `skipped_tokens`, find whether a target is left, and scale the weights."""
        example, notes, authored, weight = candidate.example, candidate.notes, candidate.authored, candidate.row_weight
        options, cut, tokens_cut, targets_cut = self._options, None, 0, 0
        trained = uncut = self._weigher.skip(example)
        if not weight:
            nothing = Example(example.ids, np.zeros(len(example.ids), bool))
            return Fitted(nothing, nothing, notes, None, weightless())
        if options.seq_length and len(example.ids) > options.seq_length and options.overflow != "keep":
            try:
                example, notes, cut = self._cut(candidate, options.seq_length)
            except RowError as error:
                return Fitted(uncut, uncut, notes, None, error.with_traceback(None))
            trained = self._weigher.skip(example)
            repeats = authored is not None and authored.draft.repeats_context
            # An example that repeats its history loses nothing with the exchanges that it leaves out.
            needed = len((cut.shorter if repeats else candidate).example.ids)
            targets_cut = _targets(uncut) - _targets(trained)
            tokens_cut = max(needed - len(example.ids), targets_cut)
        if has_target(trained):
            source = cut.shorter.authored if cut else authored
            if weight is not True or self._reweighs or uncut.weights.dtype != bool or trained.weights.dtype != bool:
                try:
                    trained = self._scaled(trained, weight, source, cut.removed if cut else ())
                    uncut = self._scaled(uncut, weight, authored, ()) if cut else trained
                except RowError as error:
                    return Fitted(trained, uncut, notes, None, error.with_traceback(None))
            return Fitted(trained, uncut, notes, cut, None, source.draft if source else None, tokens_cut, targets_cut)
        if authored and self._weigher.may_be_empty(authored.draft):
            return Fitted(trained, uncut, notes, cut, RowError("it is empty, so there is nothing to train.", "empty"))
        if has_target(example):
            cause = "every target is in skipped_tokens. Skip fewer tokens"
        elif cut:
            cause = f"no target is left when it is cut to seq_length={options.seq_length}. Raise it to {needed}"
            if authored and self._overflow not in _DIVIDING and _has_earlier_reply(authored.draft.conversation):
                cause += ', pass overflow="fit"'
        else:
            cause = "nothing after its first token is marked for training. Give it a reply to train"
        detail = f'it has no supervised token: {cause}, or pass on_unsupervised="drop".'
        return Fitted(trained, uncut, notes, cut, RowError(detail, "no_supervision"))

    def _in_pieces(self, whole: Candidate, limit: int) -> list[Candidate]:
        """Running text is whatever trains all of its tokens, and has no prompt."""
        example, notes, authored, weight = whole.example, whole.notes, whole.authored, whole.row_weight
        prefix, plain = self._prefix_of(example), authored and authored.draft.conversation.plain
        is_text = example.trained[max(len(prefix), 1) :].all() and (authored is None or (plain and not plain.prompt))
        if self._overflow != "fit" or not is_text or not 1 < limit < len(example.ids):
            return [whole]
        return [Candidate(piece, [*notes, "continued"], None, weight) for piece in pieces_of(example, limit, prefix)]

    def _in_windows(self, chat: ChatDrafter, conversation: Conversation, limit: int, whole: Example) -> list[Fitted]:
        def encode(window: ChatWindow) -> Iterator[Authored]:
            return self._encoder.tokenize(chat.drafts(window.conversation, window.repeats_context))

        def fits(window: ChatWindow) -> bool:
            return all(len(each.ids) <= limit for each in encode(window))

        fitted, settled = [], chat.settled(conversation)
        try:
            for window in chat_windows(settled, fits, trains_context=self._weigher.chat_context(False)):
                is_whole = len(window.conversation.messages) == len(settled.messages) and not window.repeats_context
                notes = ["windowed"] * (not is_whole) + ["cut_tool_result"] * bool(window.with_whole_results)
                if settled.images and _lacks_latest_image(settled.messages, window.start, window.conversation):
                    notes.append("lost_image")
                for candidate in map(self._encoder.weigh, encode(window)):
                    each = self.fit(replace(candidate, notes=[*candidate.notes, *notes]))
                    has_others = each.error and each.cut and _has_earlier_reply(settled)
                    fitted.append(
                        replace(each, error=_no_room(window, limit, len(each.uncut.ids))) if has_others else each
                    )
                if window.with_whole_results:
                    needed = max(len(each.ids) for each in encode(window.with_whole_results))
                    fitted[-1] = replace(fitted[-1], tokens_cut=needed - len(fitted[-1].example.ids))
        except RowError as error:
            return [Fitted(whole, whole, (), None, error.with_traceback(None))]
        return fitted

    def _cut(self, whole: Candidate, limit: int) -> tuple[Example, Sequence[str], Cut]:
        if self._options.overflow in ("drop", "error"):
            raise RowError(
                f"it has {len(whole.example.ids)} tokens, more than seq_length={limit}. "
                'Raise seq_length, or pass overflow="fit".',
                "too_long",
            )
        shorter, removed = self._truncate(whole, limit)
        (ids, weights, images), notes, authored = shorter.example, shorter.notes, shorter.authored
        reach = limit + 1 + sum(end - start for unit, start, end in removed if unit == "tokens")
        (left,) = is_kept(min(len(ids), reach), removed).nonzero()
        for start, end, _ in reversed(images):
            # An image goes whole, with the token that opens it. No example ends in a slot, which a shift would lose.
            if len(left) > limit and start - 1 <= left[limit - 1] < end:
                limit = max(int(left.searchsorted(start - 1)), 1)
        if authored and len(left) > limit:
            lost = next((number for number, image in enumerate(images) if image.end > left[limit]), None)
            if lost is not None and not _has_reply_before_image(authored.draft.conversation.messages, lost):
                raise RowError(
                    "its request's image does not fit in seq_length, so no reply would be left. Raise it to "
                    f'{len(ids)}, give the processor a smaller size, or pass on_unsupervised="drop". In an SFTConfig, '
                    "that setting is max_length.",
                    "no_supervision",
                )
        notes = [*notes, "truncated"]
        if whole.authored and authored and _loses_replies(whole.authored, authored, int(left[:limit][-1])):
            notes.append("replies_cut_off")
        if whole.authored and authored and whole.example.images:
            messages = whole.authored.draft.conversation.messages
            skipped = [end for unit, _, end in removed if unit == "messages" and end < len(messages)]
            notes += [
                "lost_image" for end in skipped if _lacks_latest_image(messages, end, authored.draft.conversation)
            ]
        if len(left) > limit:
            removed.append(Removed("tokens", int(left[limit]), len(ids)))
            around = left[limit - 1 : limit + 1]
            # A plain prompt is no answer, even where it is trained.
            plain = authored is not None and not authored.draft.chat and not authored.draft.joining
            if weights[around].all() and not (authored and plain and around[0] < authored.completion_start):
                notes.append("cut_inside_answer")
                notes += ["cut_inside_reasoning"] * (authored is not None and self._cuts_reasoning(authored, around[1]))
        return shorter.example.only(left[:limit]), notes, Cut(whole, shorter, removed)

    def _cuts_reasoning(self, authored: Authored, first_lost: int) -> bool:
        """Whether the tail that is cut holds the end of a reply's reasoning."""
        messages = authored.draft.conversation.messages if authored.draft.chat else ()
        thoughts = (m.reasoning or m.content.rpartition("</think>")[0] for m in messages if is_trained(m))
        endings = [thought.strip()[-_ENDING:] for thought in thoughts if thought.strip()]
        tail = self._tokenizer.decode(authored.ids[first_lost:].tolist()) if endings else ""
        return any(ending in tail for ending in endings)

    def _truncate(self, whole: Candidate, limit: int) -> tuple[Candidate, list[Removed]]:
        if self._overflow == "cut" or whole.authored is None:
            return whole, []
        draft = whole.authored.draft

        def encode(conversation: Conversation) -> Authored:
            chat = (
                [self._encoder.chat.draft(conversation, draft.repeats_context)]
                if self._encoder.chat and draft.chat
                else None
            )
            return next(self._encoder.tokenize(chat or self._encoder.draft(conversation)))

        found, removed = truncate(whole.authored, limit, encode)
        shorter = whole if found is whole.authored else self._encoder.weigh(found)
        if draft.joining or len(found.ids) <= limit:
            return shorter, removed
        if self._overflow == "fit":
            return shorter, removed + cut_prompt(
                found, limit, lambda own: next(self._encoder.tokenize([own])), self._tokenizer
            )
        if draft.chat or draft.conversation.passage:
            return shorter, removed
        return shorter, keep_end_of_prompt(found, limit, len(self._prefix_of(whole.example)))

    def _prefix_of(self, example: Example) -> tuple[int, ...]:
        """The tokenizer's usual BOS, if the example opens with it."""
        prefix = self._tokenizer.vocabulary.prefix_ids
        return prefix if tuple(example.ids[: len(prefix)].tolist()) == prefix else ()

    def _scaled(self, example: Example, weight: float, source: Authored | None, removed: Sequence[Removed]) -> Example:
        spared = None
        if self._options.prompt_weight and source and any(m.excluded for m in source.draft.conversation.messages):
            spared = excluded_tokens(self._encoder.with_every_author(source.draft), source.ids)[
                is_kept(len(source.ids), removed)
            ]
        return scaled(example, weight, self._options, spared)


def has_target(example: Example) -> bool:
    weights = example.weights
    # A search of the bytes takes a fraction of the time of any call to NumPy.
    return weights.tobytes().find(1, 1) > 0 if weights.dtype == bool else bool(_targets(example))


def _targets(example: Example) -> int:
    return int(np.count_nonzero(example.weights[1:]))


def _no_room(window: ChatWindow, limit: int, needed: int) -> RowError:
    return RowError(
        f"no window has room for the turn at message {window.start}: its request, with the system message and tools, "
        f'fills seq_length={limit}. Raise it to {needed}, or pass on_unsupervised="drop" to train the other replies.',
        "no_supervision",
    )


def _lacks_latest_image(messages: Sequence[Message], start: int, kept: Conversation) -> bool:
    """Whether what is kept lacks the last image before the first reply from `start` on, which may be about it."""
    reply = next((at for at in range(start, len(messages)) if messages[at].role == "assistant"), len(messages))
    return not set(numbers_in(messages[:reply])[-1:]).issubset(numbers_in(kept.messages))


def _has_reply_before_image(messages: Sequence[Message], image: int) -> bool:
    """`image` counts the messages' images from 0."""
    first_reply = next((at for at, message in enumerate(messages) if message.role == "assistant"), len(messages))
    return len(numbers_in(messages[:first_reply])) <= image


def _has_earlier_reply(conversation: Conversation) -> bool:
    return sum(message.role == "assistant" for message in conversation.messages) > 1


def _loses_replies(whole: Authored, shorter: Authored, last_token: int) -> bool:
    """Whether a trained reply is left out whole."""
    wanted = len(trained_replies(whole.draft.conversation.messages)) if whole.draft.chat else 0
    if wanted < 2:
        return False
    begun = {by for by, (first, _, _) in zip(shorter.authors, shorter.ranges, strict=True) if first <= last_token}
    return len(begun.intersection(trained_replies(shorter.draft.conversation.messages))) < wanted


class Restored(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray
    # The tokens that are not cut are exactly the example.
    cut: np.ndarray
    # In order, also those that are cut.
    images: Sequence[PlacedImage] = ()


def restore_cuts(fitted: Fitted, encoder: Encoder) -> Restored:
    """The example with the tokens that were cut put back in their places, for `inspect` to show."""
    if fitted.cut is None:
        ids, weights, images = fitted.example
        return Restored(ids, weights, np.zeros(len(ids), bool), images)
    whole, shorter, removed = fitted.cut
    ids, _, images = shorter.example
    cut = ~is_kept(len(ids), removed)
    weights = np.zeros(len(ids), fitted.example.weights.dtype)
    weights[~cut] = fitted.example.weights
    if whole.authored and shorter.authored:
        passage = whole.authored.draft.conversation.passage
        place = _context_tokens if passage else _message_tokens
        redrafted = [each for each in removed if each.unit != "tokens"]
        for at, start, end in sorted(place(whole.authored, shorter.authored, redrafted, encoder), reverse=True):
            gone, at = whole.example.ids[start:end], min(max(at, 0), len(shorter.example.ids))
            ids = np.insert(ids, at, gone)
            images = [each.moved(len(gone) * (each.start >= at)) for each in images]
            images += [each.moved(at - start) for each in whole.example.images if start <= each.start < end]
            weights, cut = np.insert(weights, [at] * len(gone), 0), np.insert(cut, [at] * len(gone), True)
    return Restored(ids, weights, cut, sorted(images))


def _context_tokens(
    whole: Authored, shorter: Authored, removed: list[Removed], encoder: Encoder
) -> Iterator[tuple[int, int, int]]:
    """(place in `shorter`, start and end in `whole`) for each end that a passage's context lost."""
    passage, text = whole.draft.conversation.passage, whole.draft.texts[0]
    if passage is None:
        return
    context = passage.context
    # A template may trim the context.
    offset = text.text.find(context.strip()) - (len(context) - len(context.lstrip()))
    for _, start, end in removed:
        # The space before a kept word is in that word's token.
        span = (max(offset + start, 0), max(offset + start + len(context[start:end].rstrip()), 0))
        if span[0] < span[1]:
            [found] = encoder.tokenize([replace(whole.draft, texts=[text._replace(spans=[span])], authors=[CONTEXT])])
            first, last, _ = found.ranges[0]
            yield (len(shorter.ids) - (len(whole.ids) - last) if start else first), first, last


def _message_tokens(
    whole: Authored, shorter: Authored, removed: list[Removed], encoder: Encoder
) -> Iterator[tuple[int, int, int]]:
    """The same for the earliest and the latest exchanges that a conversation lost."""
    if not removed:
        return
    before, after = (_places(encoder.with_every_author(each.draft)) for each in (whole, shorter))
    skipped = 0
    for _, start, end in removed:
        if end < len(whole.draft.conversation.messages):
            skipped = end - start
            yield _start_of(after, start), _start_of(before, start), _start_of(before, end)
            continue
        last = max(after, default=CONTEXT)
        kept_end, whole_end = (places.get(i, (0, 0))[1] for places, i in ((after, last), (before, last + skipped)))
        # What the template writes after the last kept message is not cut.
        trailer = takewhile(bool, map(eq, shorter.ids[kept_end:], whole.ids[whole_end:]))
        yield len(shorter.ids), whole_end + len(list(trailer)), len(whole.ids)


def _places(authored: Authored) -> dict[int, tuple[int, int]]:
    places: dict[int, tuple[int, int]] = {}
    for author, (first, last, _) in zip(authored.authors, authored.ranges, strict=True):
        if author != CONTEXT:
            places[author] = (places.get(author, (first,))[0], last)
    return places


def _start_of(places: dict[int, tuple[int, int]], message: int) -> int:
    """Where this message starts, or the next one that has any text."""
    return min((first for index, (first, _) in places.items() if index >= message), default=0)
