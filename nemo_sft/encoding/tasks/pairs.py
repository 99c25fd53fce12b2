"""Preference pairs: a row gives two examples with one prompt, the chosen one first, or none.

Each side is drafted, weighed and cut as any example is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nemo_sft.core.conversation import Pair
from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.labels import ID_KEYS, PROMPT_KEY, SIDE_KEYS, SIDE_MASK_KEYS
from nemo_sft.core.options import Options, defaults_of
from nemo_sft.encoding.drafts import Authored, Draft
from nemo_sft.encoding.encoder import Candidate, Encoder
from nemo_sft.encoding.fitting import Fitted, Fitter
from nemo_sft.encoding.tasks.base import TOKEN_IDS, Drafted, Reading, Row, Task
from nemo_sft.encoding.token_rows import in_vocabulary, read_integers
from nemo_sft.encoding.truncation import Removed, is_kept
from nemo_sft.encoding.weights import untrained
from nemo_sft.formats import read_pair, row_weight
from nemo_sft.formats.detection import KNOWN_COLUMNS
from nemo_sft.formats.pairs import identical_sides

_NAMES = ("chosen", "rejected")
# Accepted, so that one set of options serves both stages. They describe rows with labels.
_ONLY_FOR_LABELS = ("mask_alignment", "shift_labels", "pad")
# Tokenising with `map` leaves the text beside its ids.
_BESIDE_TOKEN_IDS = {*ID_KEYS, *SIDE_MASK_KEYS, *KNOWN_COLUMNS} - {"label"}
# These notes say what the model learns to write, and it learns not to write a rejected side.
_WHEN_REJECTED = {"empty_reply": "empty_rejected", "escaped_in_reply": "escaped_control_token", "empty_reasoning": ""}


class _Sides(NamedTuple):
    """A pair's two examples. Each ends with its last scored token."""

    examples: Sequence[Example]
    prompt_length: int
    notes: Sequence[str]

    @property
    def longest(self) -> int:
        return max(len(example.ids) for example in self.examples)


def prompt_length(chosen: Example, rejected: Example) -> int:
    """The tokens that two examples start with, and that neither scores."""
    most = min(int(example.trained.argmax()) for example in (chosen, rejected))
    return int(np.append(chosen.ids[:most] != rejected.ids[:most], True).argmax())


def _read_tokens(row: Mapping[str, Any]) -> list[Example]:
    prompt, *sides = (read_integers(row, key) for key in ID_KEYS)
    examples = []
    for side, key, mask_key in zip(sides, SIDE_KEYS, SIDE_MASK_KEYS, strict=True):
        if prompt is None or side is None:
            raise RowError(f"it has {PROMPT_KEY}, but its {key} are missing or null.", "missing_column")
        ids, mask = np.concatenate([prompt, side]), read_integers(row, mask_key)
        if ids.min(initial=0) < 0:
            raise RowError(f"its {PROMPT_KEY} or {key} hold a negative id. Leave out any padding.")
        if mask is not None and (len(mask) != len(side) or not np.isin(mask, (0, 1)).all()):
            raise RowError(f"its {mask_key} must have a 0 or a 1 for each of its {len(side):,} {key}.")
        scored = np.ones(len(side), bool) if mask is None else mask == 1
        examples.append(Example(ids, np.concatenate([np.zeros(len(prompt), bool), scored])))
    return examples


def pair_options(options: Options) -> Options:
    """Refuse the options that pairs cannot obey."""
    refused = {
        "streaming=True": options.streaming and "they are not streamed, and `limit` reads only a source's start",
        'loss_on="full"': options.loss_on == "full" and "only their replies are scored",
        'overflow="windows"': options.overflow == "windows" and "each is kept, cut or dropped whole",
        "preprocessing": options.preprocessing is not None and "it reads one prompt and one completion",
        "prompt_weight": options.prompt_weight and "only their replies are scored",
        "weigh_by": options.weigh_by != "token" and "a side's log-probability is a plain sum",
    }
    for option, cause in refused.items():
        if cause:
            raise OptionError(f"{option} does not apply to preference pairs: {cause}. Leave it out.")
    if taken := [name for name in options.keep_columns or () if name in (*ID_KEYS, *SIDE_MASK_KEYS)]:
        raise OptionError(f"keep_columns cannot carry {taken[0]!r}, which describes the tokens. Rename the column.")
    return options.but(preference="chosen", **defaults_of(*_ONLY_FOR_LABELS))


class PairTask(Task):
    stored_name = "read_pair"

    @classmethod
    def settled(cls, options: Options) -> Options:
        return pair_options(options)

    @cached_property
    def _as_served(self) -> "_SideEncoder":
        return _SideEncoder(self.encoder)

    def draft(self, row: Row, *, with_uncut: bool) -> Drafted:
        weight, taken = row_weight(row, self.options)
        if weight not in (0, 1):
            raise RowError(
                "it has a weight other than 0 and 1, which a pair cannot carry. Name that column in `ignore`.",
                "bad_weight",
            )
        sides = self._as_served
        if row.get(PROMPT_KEY) is not None:
            examples = in_vocabulary(_read_tokens(row), self.encoder.tokenizer.vocabulary)
            reading = Reading.of_columns(row, TOKEN_IDS, _BESIDE_TOKEN_IDS | taken)
            candidates = [Candidate(example, row_weight=weight) for example in examples]
            return Drafted([reading], candidates=candidates, state=(sides, None))
        pair = read_pair(row, self.options)
        try:
            drafts = sides.draft(pair)
        except RowError as error:
            if error.reason != "split_side" or self.options.history:
                raise
            sides = _SideEncoder(self.encoder.rendering_whole)  # A side must be one example.
            drafts = sides.draft(pair)
        readings = [Reading(row, side, draft.chat) for side, draft in zip(pair[:2], drafts, strict=True)]
        return Drafted(readings, drafts, state=(sides, pair))

    def fit(self, drafted: Drafted, tokens: Sequence[Authored]) -> Sequence[Fitted]:
        sides, pair = drafted.state
        return sides.fit(drafted.candidates or list(map(self.encoder.weigh, tokens)), pair)


class _SideEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._tokenizer, self._options = encoder, encoder.tokenizer, encoder.options
        self._fit = Fitter(encoder).fit

    def draft(self, pair: Pair) -> list[Draft]:
        drafts = []
        sides = self._encoder.with_thinking([untrained(side, range(pair.prompt_length)) for side in pair[:2]])
        for name, side in zip(_NAMES, sides, strict=True):
            own = self._encoder.draft(side)
            if len(own) > 1:
                raise RowError(
                    f'history="split" makes {len(own)} examples of its {name} side, since the chat template rewrites '
                    'its earlier replies, and a side is one. Pass history="template", or end each side with its first '
                    "reply, with a transform.",
                    "split_side",
                )
            drafts += own
        return drafts

    def fit(self, candidates: Sequence[Candidate], pair: Pair | None) -> list[Fitted]:
        """Both examples, or a `RowError` for the whole pair. There is no `pair` for a row that came as tokens."""
        earlier = sum(m.role == "assistant" for m in pair.chosen.messages[: pair.prompt_length]) if pair else 0
        alone = list(map(self._fit, candidates))
        whole = sides = self._joined(candidates, alone, earlier)
        if _score_the_same(whole.examples):
            raise identical_sides("its chosen and rejected sides have the same scored tokens")
        limit = self._options.seq_length
        if limit and whole.longest > limit and self._options.overflow != "keep":
            sides = self._cut(self._with_shorter_prompt(whole, candidates, alone, earlier), limit)
        masked = not all(example.trained[sides.prompt_length :].all() for example in sides.examples)
        notes = [*sides.notes, *["masked_side"] * masked]
        return [
            Fitted(
                example,
                uncut,
                notes,
                tokens_cut=len(uncut.ids) - len(example.ids),
                targets_cut=int(uncut.trained.sum() - example.trained.sum()),
            )
            for example, uncut in zip(sides.examples, whole.examples, strict=True)
        ]

    def _joined(self, candidates: Sequence[Candidate], alone: Sequence[Fitted], earlier: int) -> _Sides:
        """The two examples with one prompt. `earlier` counts the replies within that prompt."""
        examples = [_scored(fitted.uncut, name) for fitted, name in zip(alone, _NAMES, strict=True)]
        notes = [*candidates[0].notes, *filter(None, (_WHEN_REJECTED.get(note, note) for note in candidates[1].notes))]
        starts = [_reply_start(each.authored, earlier) for each in candidates if each.authored]
        if not (length := prompt_length(*examples)):
            raise RowError("its sides have no token of a prompt in common. Give it a prompt.", "empty_prompt")
        if max(starts, default=0) > length:
            notes += ["uneven_opening"] * self._opens_unevenly(examples, starts)
            # Or the two sums would be probabilities after different tokens.
            for example, start in zip(examples, starts, strict=True):
                example.weights[length:start] = True
        return _Sides(examples, length, notes)

    def _opens_unevenly(self, examples: Sequence[Example], starts: Sequence[int]) -> bool:
        """Whether the sides' prompts differ by more than a token that reaches across the end. Only their ends may."""

        def text(ids: np.ndarray) -> str:
            return self._tokenizer.decode(ids.tolist()).rstrip("\ufffd")

        sides = list(zip(examples, starts, strict=True))
        shorter, longer = sorted((text(example.ids[:start]) for example, start in sides), key=len)
        if not longer.startswith(shorter):
            remedy = 'Pass history="split" to give both the prompt that is served, or end'
            raise RowError(
                "the chat template writes its prompt differently before each side. "
                f"{'End' if self._options.history_rule == 'split' else remedy} each side with its first reply, with a "
                "transform.",
                "different_prompts",
            )
        return not all(text(example.ids[: start + 1]).startswith(longer) for example, start in sides)

    def _with_shorter_prompt(
        self, sides: _Sides, candidates: Sequence[Candidate], alone: Sequence[Fitted], earlier: int
    ) -> _Sides:
        """Both sides lose what the longer one would lose of its prompt if it were alone."""
        longer = int(np.argmax([len(example.ids) for example in sides.examples]))
        cut, error = alone[longer].cut, alone[longer].error
        if cut is None:
            raise RowError(
                f"its prompt and {_NAMES[longer]} side have {sides.longest} tokens, more than "
                f'seq_length={self._options.seq_length}. Raise seq_length, or pass overflow="fit".',
                "too_long",
            ) from error
        drafts = [each.authored.draft for each in candidates if each.authored]
        gone = []
        for unit, start, end in cut.removed:
            if unit == "messages" and end <= _reply_index(drafts[longer], earlier):
                return self._without_messages(drafts, start, end, earlier)
            if unit == "tokens" and end < len(cut.shorter.example.ids):
                gone.append(Removed(unit, start, min(end, sides.prompt_length - 1)))
        if not gone:
            return sides
        kept = [is_kept(len(example.ids), gone) for example in sides.examples]
        examples = [Example(ids[own], scored[own]) for (ids, scored, _), own in zip(sides.examples, kept, strict=True)]
        return _Sides(examples, prompt_length(*examples), sides.notes)

    def _without_messages(self, drafts: Sequence[Draft], start: int, end: int, earlier: int) -> _Sides:
        sides = [draft.conversation for draft in drafts]
        earlier -= sum(message.role == "assistant" for message in sides[0].messages[start:end])
        chosen, rejected = (replace(side, messages=[*side.messages[:start], *side.messages[end:]]) for side in sides)
        # Their prompts are flagged as untrained already.
        candidates = list(map(self._encoder.weigh, self._encoder.tokenize(self.draft(Pair(chosen, rejected, 0)))))
        alone = list(map(self._fit, candidates))
        shorter = self._joined(candidates, alone, earlier)
        is_too_long = shorter.longest > (self._options.seq_length or 0)
        return self._with_shorter_prompt(shorter, candidates, alone, earlier) if is_too_long else shorter

    def _cut(self, sides: _Sides, limit: int) -> _Sides:
        examples = [example.cut(limit) for example in sides.examples]
        if not all(example.trained.any() for example in examples):
            raise RowError(
                f"a side has no supervised token: none is left when the pair is cut to seq_length={limit}. Raise "
                'seq_length, or pass on_unsupervised="drop".',
                "no_supervision",
            )
        examples = list(map(_scored, examples, _NAMES))
        if _score_the_same(examples):
            raise identical_sides(f"its sides are the same once they are cut to seq_length={limit}", "Raise seq_length")
        notes = [*sides.notes, "truncated", *["cut_inside_answer"] * (sides.longest > limit)]
        return _Sides(examples, sides.prompt_length, notes)


def _scored(example: Example, name: str) -> Example:
    """A copy of the example that ends with its last scored token."""
    (scored,) = example.trained.nonzero()
    if not len(scored):
        raise RowError(
            f"its {name} side has no supervised token: nothing in it is marked for training. Give it a reply to train, "
            'or pass on_unsupervised="drop".',
            "no_supervision",
        )
    if (example.weights[scored] != 1).any():
        raise RowError(
            f"its {name} side has weights other than 0 and 1, and a side's log-probability is a plain sum. Name the "
            "weight's column or key in `ignore`.",
            "bad_weight",
        )
    return Example(example.ids[: scored[-1] + 1], example.trained[: scored[-1] + 1].copy())


def _score_the_same(examples: Sequence[Example]) -> bool:
    return np.array_equal(*(example.ids[example.trained] for example in examples))


def _reply_index(draft: Draft, earlier: int) -> int:
    """Drafting may divide a tool's message, so a side's first reply is found by counting replies."""
    return [index for index, message in enumerate(draft.conversation.messages) if message.role == "assistant"][earlier]


def _reply_start(authored: Authored, earlier: int) -> int:
    """The first token that holds text of the side, or 0 if its first reply was not told apart from the prompt."""
    if not authored.draft.chat:
        return authored.completion_start
    reply = _reply_index(authored.draft, earlier)
    return min(
        (found[0] for by, found in zip(authored.authors, authored.ranges, strict=True) if by == reply), default=0
    )
