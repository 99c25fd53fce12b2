"""The one road from a conversation to examples: draft, tokenise, weigh, fit, check."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation, Weight, require_requests
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.options import Options
from nemo_sft.encoding.assembly import tokenize
from nemo_sft.encoding.chat import ChatDrafter
from nemo_sft.encoding.drafts import Authored, Draft
from nemo_sft.encoding.long_chats import ChatWindow, chat_windows
from nemo_sft.encoding.long_texts import pieces_of
from nemo_sft.encoding.plain import PlainDrafter
from nemo_sft.encoding.requests import cut_prompt
from nemo_sft.encoding.scaling import excluded_tokens, scaled, weightless
from nemo_sft.encoding.truncation import Removed, is_kept, keep_end_of_prompt, truncate
from nemo_sft.encoding.weights import Weigher, is_lesson, lesson_replies
from nemo_sft.templates.rendering import Templates, variables_of
from nemo_sft.tokenization.interface import Tokenizer

_DIVIDING = ("fit", "windows")
# Characters by which the end of a text is known again.
_ENDING = 20


class Candidate(NamedTuple):
    """An example that has yet to be fitted and checked."""

    example: Example
    notes: Sequence[str] = ()
    # None for a row that came as tokens.
    authored: Authored | None = None
    row_weight: Weight = True


class Cut(NamedTuple):
    whole: Candidate
    # The same, or drafted again without some messages or context. The example is this less the removed tokens.
    shorter: Candidate
    removed: Sequence[Removed]


class Fitted(NamedTuple):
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


class Encoder:
    def __init__(self, tokenizer: Tokenizer, templates: Templates, options: Options, date: datetime) -> None:
        self._tokenizer = tokenizer
        self._templates = templates
        self._options = options
        self._weigher = Weigher(options.loss_on, options.skipped_tokens)
        self._reweighs, self._overflow = options.reweighs, options.overflow_rule
        self.paths: Counter[str] = Counter()
        self._chat = ChatDrafter(tokenizer, templates, options, date, self.paths) if templates else None
        literal = tokenizer.vocabulary.names_are_text and options.special_tokens_in_text != "keep"
        self._plain = PlainDrafter(tokenizer.vocabulary, literal, self._chat.stop_tokens if self._chat else tuple)

    @property
    def fast_path_failed(self) -> bool:
        return self._chat is not None and self._chat.fast_path_failed

    def template_reads(self, conversation: Conversation, index: int, key: str) -> bool:
        """Whether the chat template reads this key of `conversation.messages[index].extra`."""
        return self._chat is not None and self._chat.reads(conversation, index, key)

    def template_has_variable(self, name: str) -> bool:
        return any(name in variables_of(source) for source in self._templates.values())

    def wants_template(self, conversation: Conversation) -> bool:
        if not conversation.messages or self._options.chat is not None:
            return bool(conversation.messages and self._options.chat)
        if self._chat is None or conversation.prefers_chat or self._options.chat_template is not None:
            return self._chat is not None
        return not any(m.role == "user" and self._chat.is_templated(m.content) for m in conversation.messages)

    def with_thinking(self, conversations: Sequence[Conversation]) -> Sequence[Conversation]:
        """Conversations that must share one prompt, with the template's thinking on if any of them reasons."""
        if self._chat is None or not all(map(self.wants_template, conversations)):
            return conversations
        return self._chat.with_thinking(conversations)

    def draft(self, conversation: Conversation, *, with_uncut: bool = True) -> list[Draft]:
        """Without `with_uncut`, the drafts need only be right once they are cut to `seq_length`."""
        if self._chat and self.wants_template(conversation):
            if not conversation.prefers_chat:  # The readers check the others.
                require_requests(conversation.messages)
            return self._chat.drafts(self._chat.settled(conversation), cuts_early=self._options.fast and not with_uncut)
        if conversation.plain is None:
            raise RowError(
                "it is a conversation, which needs a chat template. "
                + ("Leave out chat=False." if self._chat else "The tokenizer has none: pass chat_template."),
                "no_chat_template",
            )
        is_templated = bool(self._chat and conversation.messages and self._options.chat is None)
        if conversation.messages and conversation.messages[-1].reasoning:
            why = (
                "its prompt holds control tokens. Remove them" if is_templated else "there is none. Pass chat_template"
            )
            raise RowError(
                f"it has reasoning, which only a chat template can write, and {why}, or name the reasoning column in "
                "`ignore`.",
                "no_chat_template",
            )
        draft = self._plain.draft(conversation, conversation.plain, has_control_tokens=is_templated)
        return [draft._replace(notes=[*draft.notes, (None, "already_templated")]) if is_templated else draft]

    def draft_prompt(self, conversation: Conversation) -> Draft:
        """The chat template's serving prompt after all of the messages."""
        if self._chat is None:
            raise RowError(
                "it is a conversation, and the tokenizer has no chat template: pass chat_template.", "no_chat_template"
            )
        return self._chat.prompt(conversation)

    def stop_texts(self) -> list[str]:
        return self._chat.stop_texts() if self._chat else []

    def tokenize(self, drafts: Sequence[Draft]) -> Iterator[Authored]:
        authored, texts = tokenize(drafts, self._tokenizer)
        self.paths["reference tokenizer"] += texts
        return authored

    def with_every_author(self, draft: Draft) -> Authored:
        """A draft's tokens, with every message told apart from the context."""
        if self._chat and draft.chat:
            draft = self._chat.draft(draft.conversation, draft.repeats_context, every_author=True)
        return next(self.tokenize([draft]))

    def weigh(self, authored: Authored) -> Candidate:
        example, notes = self._weigher.weigh(authored)
        return Candidate(example, notes, authored, authored.draft.conversation.weight)

    def fit_row(self, candidates: Sequence[Candidate], conversation: Conversation | None) -> list[Fitted]:
        """As `fit` for each of a row's candidates, unless one is too long and the row can be divided."""
        limit = self._options.seq_length
        if not (limit and self._overflow in _DIVIDING and any(len(each.example.ids) > limit for each in candidates)):
            return list(map(self.fit, candidates))
        first = candidates[0].authored
        if self._chat and first and first.draft.chat and conversation and not conversation.passage:
            fitted = self._in_windows(self._chat, conversation, limit, candidates[0].example)
        else:
            fitted = [self.fit(piece) for each in candidates for piece in self._in_pieces(each, limit)]
        if not fitted:
            return list(map(self.fit, candidates))
        return [fitted[0]._replace(undivided=[self._weigher.skip(each.example) for each in candidates]), *fitted[1:]]

    def _in_pieces(self, whole: Candidate, limit: int) -> list[Candidate]:
        """Running text is whatever trains all of its tokens, and has no prompt."""
        example, notes, authored, weight = whole
        prefix, plain = self._prefix_of(example), authored and authored.draft.conversation.plain
        is_text = example.trained[max(len(prefix), 1) :].all() and (authored is None or (plain and not plain.prompt))
        if self._overflow != "fit" or not is_text or not 1 < limit < len(example.ids):
            return [whole]
        return [Candidate(piece, [*notes, "continued"], None, weight) for piece in pieces_of(example, limit, prefix)]

    def _in_windows(self, chat: ChatDrafter, conversation: Conversation, limit: int, whole: Example) -> list[Fitted]:
        def encode(window: ChatWindow) -> Iterator[Authored]:
            return self.tokenize(chat.drafts(window.conversation, window.repeats_context))

        def fits(window: ChatWindow) -> bool:
            return all(len(each.ids) <= limit for each in encode(window))

        fitted, settled = [], chat.settled(conversation)
        try:
            for window in chat_windows(settled, fits, trains_context=self._weigher.chat_context(False)):
                is_whole = len(window.conversation.messages) == len(settled.messages) and not window.repeats_context
                notes = ["windowed"] * (not is_whole) + ["cut_tool_result"] * bool(window.with_whole_results)
                for candidate in map(self.weigh, encode(window)):
                    each = self.fit(candidate._replace(notes=[*candidate.notes, *notes]))
                    has_others = each.error and each.cut and _has_earlier_reply(settled)
                    fitted.append(
                        each._replace(error=_no_room(window, limit, len(each.uncut.ids))) if has_others else each
                    )
                if window.with_whole_results:
                    needed = max(len(each.ids) for each in encode(window.with_whole_results))
                    fitted[-1] = fitted[-1]._replace(tokens_cut=needed - len(fitted[-1].example.ids))
        except RowError as error:
            return [Fitted(whole, whole, (), None, error.with_traceback(None))]
        return fitted

    def beside_serving(self, draft: Draft) -> tuple[int, str, str] | None:
        """The first trained reply that differs from serving, with the text through it as trained and as served."""
        messages = draft.conversation.messages
        noted = [by for by, note in draft.notes if note == "differs_from_serving" and by is not None]
        reply = min((index for index in noted if is_lesson(messages[index])), default=None)
        if self._chat is None or reply is None:
            return None
        return reply, *self._chat.beside_serving(draft.conversation, reply)

    def fit(self, candidate: Candidate) -> Fitted:
        """Apply `overflow` and `skipped_tokens`, find whether a target is left, and scale the weights."""
        example, notes, authored, weight = candidate
        options, cut, lost = self._options, None, (0, 0)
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
            tokens_cut = len((cut.shorter if repeats else candidate).example.ids) - len(example.ids)
            targets_cut = _targets(uncut) - _targets(trained)
            lost = max(tokens_cut, targets_cut), targets_cut
        if has_target(trained):
            source = cut.shorter.authored if cut else authored
            if weight is not True or self._reweighs or uncut.weights.dtype != bool or trained.weights.dtype != bool:
                try:
                    trained = self._scaled(trained, weight, source, cut.removed if cut else ())
                    uncut = self._scaled(uncut, weight, authored, ()) if cut else trained
                except RowError as error:
                    return Fitted(trained, uncut, notes, None, error.with_traceback(None))
            return Fitted(trained, uncut, notes, cut, None, source.draft if source else None, *lost)
        if authored and self._weigher.may_be_empty(authored.draft):
            return Fitted(trained, uncut, notes, cut, RowError("it is empty, so there is nothing to train.", "empty"))
        if has_target(example):
            cause = "every target is in skipped_tokens. Skip fewer tokens"
        elif cut:
            cause = f"no target is left when it is cut to seq_length={options.seq_length}. Raise it to {len(uncut.ids)}"
            if authored and self._overflow not in _DIVIDING and _has_earlier_reply(authored.draft.conversation):
                cause += ', pass overflow="fit"'
        else:
            cause = "nothing after its first token is marked for training. Give it a reply to train"
        detail = f'it has no supervised token: {cause}, or pass on_unsupervised="drop".'
        return Fitted(trained, uncut, notes, cut, RowError(detail, "no_supervision"))

    def _scaled(self, example: Example, weight: float, source: Authored | None, removed: Sequence[Removed]) -> Example:
        spared = None
        if self._options.prompt_weight and source and any(m.excluded for m in source.draft.conversation.messages):
            spared = excluded_tokens(self.with_every_author(source.draft), source.ids)[
                is_kept(len(source.ids), removed)
            ]
        return scaled(example, weight, self._options, spared)

    def _cut(self, whole: Candidate, limit: int) -> tuple[Example, Sequence[str], Cut]:
        if self._options.overflow in ("drop", "error"):
            raise RowError(
                f"it has {len(whole.example.ids)} tokens, more than seq_length={limit}. "
                'Raise seq_length, or pass overflow="fit".',
                "too_long",
            )
        shorter, removed = self._truncate(whole, limit)
        (ids, weights), notes, authored, _ = shorter
        reach = limit + 1 + sum(end - start for unit, start, end in removed if unit == "tokens")
        (left,) = is_kept(min(len(ids), reach), removed).nonzero()
        notes = [*notes, "truncated"]
        if whole.authored and authored and _loses_replies(whole.authored, authored, int(left[:limit][-1])):
            notes.append("replies_cut_off")
        if len(left) > limit:
            removed.append(Removed("tokens", int(left[limit]), len(ids)))
            around = left[limit - 1 : limit + 1]
            # A plain prompt is no answer, even where it is trained.
            plain = authored is not None and not authored.draft.chat and not authored.draft.pairing
            if weights[around].all() and not (authored and plain and around[0] < authored.completion_start):
                notes.append("cut_inside_answer")
                notes += ["cut_inside_reasoning"] * (authored is not None and self._cuts_reasoning(authored, around[1]))
        return Example(ids[left[:limit]], weights[left[:limit]]), notes, Cut(whole, shorter, removed)

    def _cuts_reasoning(self, authored: Authored, first_lost: int) -> bool:
        """Whether the tail that is cut holds the end of a reply's reasoning."""
        messages = authored.draft.conversation.messages if authored.draft.chat else ()
        thoughts = (m.reasoning or m.content.rpartition("</think>")[0] for m in messages if is_lesson(m))
        endings = [thought.strip()[-_ENDING:] for thought in thoughts if thought.strip()]
        tail = self._tokenizer.decode(authored.ids[first_lost:].tolist()) if endings else ""
        return any(ending in tail for ending in endings)

    def _truncate(self, whole: Candidate, limit: int) -> tuple[Candidate, list[Removed]]:
        if self._overflow == "cut" or whole.authored is None:
            return whole, []
        draft = whole.authored.draft

        def encode(conversation: Conversation) -> Authored:
            chat = [self._chat.draft(conversation, draft.repeats_context)] if self._chat and draft.chat else None
            return next(self.tokenize(chat or self.draft(conversation)))

        found, removed = truncate(whole.authored, limit, encode)
        shorter = whole if found is whole.authored else self.weigh(found)
        if draft.pairing or len(found.ids) <= limit:
            return shorter, removed
        if self._overflow == "fit":
            return shorter, removed + cut_prompt(found, limit, lambda own: next(self.tokenize([own])), self._tokenizer)
        if draft.chat or draft.conversation.passage:
            return shorter, removed
        return shorter, keep_end_of_prompt(found, limit, len(self._prefix_of(whole.example)))

    def _prefix_of(self, example: Example) -> tuple[int, ...]:
        """The tokenizer's usual BOS, if the example opens with it."""
        prefix = self._tokenizer.vocabulary.prefix_ids
        return prefix if tuple(example.ids[: len(prefix)].tolist()) == prefix else ()


def _no_room(window: ChatWindow, limit: int, needed: int) -> RowError:
    return RowError(
        f"no window has room for the turn at message {window.start}: its request, with the system message and tools, "
        f'fills seq_length={limit}. Raise it to {needed}, or pass on_unsupervised="drop" to train the other replies.',
        "no_supervision",
    )


def _has_earlier_reply(conversation: Conversation) -> bool:
    return sum(message.role == "assistant" for message in conversation.messages) > 1


def _loses_replies(whole: Authored, shorter: Authored, last_token: int) -> bool:
    """Whether a trained reply is left out whole."""
    wanted = len(lesson_replies(whole.draft.conversation.messages)) if whole.draft.chat else 0
    if wanted < 2:
        return False
    begun = {by for by, (first, _, _) in zip(shorter.authors, shorter.ranges, strict=True) if first <= last_token}
    return len(begun.intersection(lesson_replies(shorter.draft.conversation.messages))) < wanted


def _targets(example: Example) -> int:
    return int(np.count_nonzero(example.weights[1:]))


def has_target(example: Example) -> bool:
    return bool(_targets(example))
