"""The one road from a conversation to examples: draft, tokenise, weigh, fit, check."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np

from nemo_sft.core.conversation import Conversation, Weight
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.options import Options
from nemo_sft.encoding.assembly import tokenize
from nemo_sft.encoding.chat import ChatDrafter
from nemo_sft.encoding.drafts import Authored, Draft
from nemo_sft.encoding.long_chats import ChatWindow, chat_windows
from nemo_sft.encoding.plain import PlainDrafter
from nemo_sft.encoding.scaling import excluded_tokens, scaled, weightless
from nemo_sft.encoding.truncation import Removed, is_kept, truncate
from nemo_sft.encoding.weights import Weigher, is_lesson, lesson_replies
from nemo_sft.templates.rendering import Templates, variables_of
from nemo_sft.tokenization.interface import Tokenizer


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


class Encoder:
    def __init__(self, tokenizer: Tokenizer, templates: Templates, options: Options, date: datetime) -> None:
        self._tokenizer = tokenizer
        self._templates = templates
        self._options = options
        self._weigher = Weigher(options.loss_on, options.skipped_tokens)
        self._reweighs = options.reweighs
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
        wanted = self._options.chat
        if wanted is None:
            wanted = self._chat is not None and (conversation.prefers_chat or self._options.chat_template is not None)
        return wanted and bool(conversation.messages)

    def draft(self, conversation: Conversation, *, with_uncut: bool = True) -> list[Draft]:
        """Without `with_uncut`, the drafts need only be right once they are cut to `seq_length`."""
        if self._chat and self.wants_template(conversation):
            return self._chat.drafts(self._chat.settled(conversation), cuts_early=self._options.fast and not with_uncut)
        if conversation.plain is None:
            raise RowError(
                "it is a conversation, which needs a chat template. "
                + ("Leave out chat=False." if self._chat else "The tokenizer has none: pass chat_template."),
                "no_chat_template",
            )
        if conversation.messages and conversation.messages[-1].reasoning:
            raise RowError(
                "it has reasoning, which only a chat template can write, and the tokenizer has none. "
                "Pass chat_template, or name the reasoning column in `ignore`.",
                "no_chat_template",
            )
        return [self._plain.draft(conversation, conversation.plain)]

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
        """As `fit` for each, unless they are a conversation's and one is too long."""
        if self._options.overflow != "windows" or not (conversation and candidates):
            return list(map(self.fit, candidates))
        limit, chat, first = self._options.seq_length, self._chat, candidates[0].authored
        is_chat = first is not None and first.draft.chat and not conversation.passage
        if not (limit and chat and is_chat and any(len(each.example.ids) > limit for each in candidates)):
            return list(map(self.fit, candidates))

        def encode(window: ChatWindow) -> Iterator[Authored]:
            return self.tokenize(chat.drafts(window.conversation, window.repeats_context))

        def fits(window: ChatWindow) -> bool:
            return all(len(each.ids) <= limit for each in encode(window))

        fitted = []
        try:
            trains_context = self._weigher.chat_context(False)
            for window in chat_windows(chat.settled(conversation), fits, trains_context=trains_context):
                notes = ["windowed", *["cut_tool_result"] * window.cuts_results]
                for candidate in map(self.weigh, encode(window)):
                    each = self.fit(candidate._replace(notes=[*candidate.notes, *notes]))
                    fitted.append(each._replace(error=_no_room(window, limit)) if each.error and each.cut else each)
        except RowError as error:
            return [Fitted(candidates[0].example, candidates[0].example, (), None, error.with_traceback(None))]
        return fitted or list(map(self.fit, candidates))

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
        options, cut = self._options, None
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
        if has_target(trained):
            source = cut.shorter.authored if cut else authored
            if weight is not True or self._reweighs or uncut.weights.dtype != bool or trained.weights.dtype != bool:
                try:
                    trained = self._scaled(trained, weight, source, cut.removed if cut else ())
                    uncut = self._scaled(uncut, weight, authored, ()) if cut else trained
                except RowError as error:
                    return Fitted(trained, uncut, notes, None, error.with_traceback(None))
            return Fitted(trained, uncut, notes, cut, None, source.draft if source else None)
        if authored and self._weigher.may_be_empty(authored.draft):
            return Fitted(trained, uncut, notes, cut, RowError("it is empty, so there is nothing to train.", "empty"))
        if has_target(example):
            cause = "every target is in skipped_tokens. Skip fewer tokens"
        elif cut:
            cause = f"no target is left when it is cut to seq_length={options.seq_length}. Raise seq_length"
            if authored and options.overflow != "windows" and _has_earlier_reply(authored.draft):
                cause += ', pass overflow="windows"'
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
                'Raise seq_length, or pass overflow="truncate".',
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
        return Example(ids[left[:limit]], weights[left[:limit]]), notes, Cut(whole, shorter, removed)

    def _truncate(self, whole: Candidate, limit: int) -> tuple[Candidate, list[Removed]]:
        if self._options.overflow not in ("truncate", "windows") or whole.authored is None:
            return whole, []
        draft = whole.authored.draft

        def encode(conversation: Conversation) -> Authored:
            chat = [self._chat.draft(conversation, draft.repeats_context)] if self._chat and draft.chat else None
            return next(self.tokenize(chat or self.draft(conversation)))

        prefix = self._tokenizer.vocabulary.prefix_ids
        opens_with_it = tuple(whole.example.ids[: len(prefix)].tolist()) == prefix
        shorter, removed = truncate(whole.authored, limit, encode, len(prefix) if opens_with_it else 0)
        return (whole if shorter is whole.authored else self.weigh(shorter)), removed


def _no_room(window: ChatWindow, limit: int) -> RowError:
    return RowError(
        f"no window has room for the turn at message {window.start}: its request, with the system message and tools, "
        f'fills seq_length={limit}. Raise seq_length, or pass on_unsupervised="drop" to train the other replies.',
        "no_supervision",
    )


def _has_earlier_reply(draft: Draft) -> bool:
    return draft.chat and sum(message.role == "assistant" for message in draft.conversation.messages) > 1


def _loses_replies(whole: Authored, shorter: Authored, last_token: int) -> bool:
    """Whether a trained reply is left out whole."""
    wanted = len(lesson_replies(whole.draft.conversation.messages)) if whole.draft.chat else 0
    if wanted < 2:
        return False
    begun = {by for by, (first, _, _) in zip(shorter.authors, shorter.ranges, strict=True) if first <= last_token}
    return len(begun.intersection(lesson_replies(shorter.draft.conversation.messages))) < wanted


def has_target(example: Example) -> bool:
    return bool(np.count_nonzero(example.weights[1:]))
