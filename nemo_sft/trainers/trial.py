"""The model's side of choosing a split's form: the quickest of trees, packs and padded rows that is exact for it."""

import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from nemo_sft.batching.layouts import BatchView
from nemo_sft.core.errors import OptionError, PackingLeakError
from nemo_sft.core.options import require_choice
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.loading.data import Split
from nemo_sft.loading.form import Form, SplitFacts
from nemo_sft.modeling.attention import prefer_packed_attention, switch_attention
from nemo_sft.modeling.isolation import (
    CannotTry,
    IsolationGuard,
    most_tokens_together,
    require_pieces,
    why_no_images,
    why_no_packs,
    why_no_trees,
)
from nemo_sft.modeling.models import is_sharded, pretrained_part
from nemo_sft.modeling.towers import has_towers
from nemo_sft.trainers.waiting import with_all_ranks

_log = logging.getLogger("nemo_sft")
_log.setLevel(_log.level or logging.INFO)

# A smaller saving is not worth batches that other code cannot read.
_SAVING_WORTH_TREES = 1.05
_SAVING_WORTH_A_HINT = 1.5


class ModelTrial:
    """What a trainer has found out about its model. `packed_attention` is the trainer's argument of that name."""

    def __init__(self, model: nn.Module, packed_attention: bool | None) -> None:
        require_choice("packed_attention", packed_attention, (None, True, False))
        if packed_attention:
            prefer_packed_attention(model)
        self._packed_attention = packed_attention
        self._guard = IsolationGuard()
        # The id of the model that was last offered packed attention.
        self._offered: int | None = None
        # For each question that the model was asked: the sizes that it was about, and the answer.
        self._answers: dict[str, tuple[tuple[int, ...], Any]] = {}
        # For each form that the model was tried on with images: why it would be inexact.
        self._with_images: dict[str, str | None] = {}

    @torch.compiler.disable
    def before_batch(self, model: nn.Module, batch: BatchView) -> None:
        """Call it within each step: there the model is on its device, in its precision, and gathered if sharded."""
        if self._packed_attention is not False and self._offered != id(model) and "position_ids" in batch:
            self._offered = id(model)
            switch_attention(model)
        self._guard(model, batch)

    def choose(
        self, model: nn.Module, facts: SplitFacts, batch_size: int, *, no_trees: str | None, hints: bool, ranks: int
    ) -> Form:
        """The form of one split. Every rank must call, and gets the first's choice: others may hold no weights yet.

        Args:
            no_trees: Why the trainer's step could not read a tree, if it could not.
            hints: Whether the reason also says what sharing between rows would save.
        """
        grouped = ranks > 1 and dist.is_initialized()
        if self._packed_attention is False:
            no_trees = "they need packed attention"
        self._guard.processor = self._guard.processor or facts.processor or _for_later_images(model, facts, ranks)
        outcome: list[Any] = [None]
        with with_all_ranks(ranks):
            try:
                if not grouped or dist.get_rank() == 0 or is_sharded(model):
                    outcome[0] = self._quickest(model, facts, batch_size, no_trees, hints)
            except CannotTry as error:
                reason = f"The model cannot be tried until its first batch: {error}."
                limit, _ = self._ask(most_tokens_together, model) or (None, "")
                outcome[0] = replace(facts.plain_form, length_limit=limit, reason=reason)
        if grouped:
            # Once the model is sharded, every rank runs it for a later split, so all must have the same left to ask.
            outcome += [self._answers, self._with_images]
            dist.broadcast_object_list(outcome)
            _, self._answers, self._with_images = outcome
        return outcome[0]

    def _quickest(
        self, model: nn.Module, facts: SplitFacts, batch_size: int, no_trees: str | None, hints: bool
    ) -> Form:
        name = type(pretrained_part(model) or model).__name__
        if facts.layout.sequence_parallel > 1:
            switches = self._packed_attention is not False
            require_pieces(model, has_images=facts.processor is not None, packed_attention=switches)
        limit, cause = self._ask(most_tokens_together, model) or (None, "")

        def with_images(tried: Any) -> str | None:
            if (processor := facts.processor) is None:
                return None
            if tried not in self._with_images:
                switches = self._packed_attention is not False
                self._with_images[tried] = why_no_images(model, tried, processor, packed_attention=switches)
            return self._with_images[tried]

        def obstacle(question: Callable, tried: Form, *more: int) -> str | None:
            sizes = facts.widest_row(tried, batch_size), facts.longest or 0
            return self._ask(question, model, *sizes, *more) or with_images(str(tried))

        def padded_limit() -> int | None:
            return 0 if with_images("padded rows") else limit

        form = replace(facts.plain_form, length_limit=padded_limit() if facts.packing == "by_length" else limit)
        if facts.packing is not None:
            meet = facts.packing != "by_length" and (facts.packing or batch_size > 1)
            if limit is not None and meet and facts.has_examples_on_both_sides_of(limit):
                raise PackingLeakError(
                    f"This {name} cannot train on these examples in {form}: {cause}.\nPass the trainer "
                    'packing="by_length" and no share_prefixes, which gives each longer example a batch to itself.'
                )
            given = "share_prefixes" if facts.share_prefixes else "packing"
            reason = f"{given}={getattr(facts, given)!r} asks for them."
            form = replace(form, reason=reason if facts.layout.sequence_parallel == 1 else "")
        elif (no_packs := obstacle(self._why_no_packs, form, min(batch_size, 2))) is not None:
            reason = f"Packs would be wrong for this {name}: {no_packs}."
            return replace(form, packing="by_length", length_limit=padded_limit(), reason=reason)
        else:
            form = replace(form, reason=f"In this {name}, packed examples cannot see each other.")
        if form.packing is not True or facts.share_prefixes is not None:
            return form

        if (saving := facts.saving_within_rows) >= _SAVING_WORTH_TREES:
            trees, gain = replace(form, share_prefixes="rows"), f"{saving:.1f} times fewer tokens"
            if (no_trees := no_trees or obstacle(why_no_trees, trees)) is not None:
                return replace(form, reason=f"{form.reason} Trees would compute {gain}, but {no_trees}.")
            form = replace(trees, reason=f"The examples of a row share their prefix, which computes {gain}.")
        more = _gain_between_rows(facts, form) if hints and not no_trees else None
        if more is None or obstacle(why_no_trees, Form(True, True)) is not None:
            return form
        hint = f"Rows share prefixes too: share_prefixes=True would {more}, in fewer steps."
        return replace(form, reason=f"{form.reason} {hint}")

    def _why_no_packs(self, model: nn.Module, width: int, longest: int, rows: int) -> str | None:
        return why_no_packs(
            model, width, longest, one_row=rows == 1, packed_attention=self._packed_attention is not False
        )

    def _ask(self, question: Callable, model: nn.Module, *sizes: int) -> Any:
        """The model runs again only if an earlier answer does not settle these sizes."""
        if (known := self._answers.get(name := question.__name__)) is not None:
            asked, answer = known
            if all(now <= then if answer is None else now >= then for now, then in zip(sizes, asked, strict=True)):
                return answer
        try:
            self._answers[name] = sizes, question(model, *sizes)
        except CannotTry:  # As once FSDP has wrapped it.
            if known is None:
                raise
        return self._answers[name][1]


def _for_later_images(model: nn.Module, facts: SplitFacts, ranks: int) -> ImageProcessor | None:
    """A stream's first image may reach one rank alone, and the ranks of a sharded model must try it together."""
    if ranks > 1 and facts.streams and (processor := facts.layout.processor) is not None and has_towers(model):
        with suppress(OptionError):  # With this processor, a row with an image is refused.
            return processor if processor.token else None
    return None


def _gain_between_rows(facts: SplitFacts, form: Form) -> str | None:
    """What `share_prefixes=True` would save, if that is worth a hint. An image may cost far more than its tokens."""
    gains = []
    if (tokens := facts.saving_between_rows(form, _SAVING_WORTH_A_HINT)) is not None:
        gains.append(f"compute {tokens:.1f} times fewer tokens")
    if (images := facts.tower_saving_between_rows(form)) >= _SAVING_WORTH_A_HINT:
        gains.append(f"encode {images:.1f} times fewer images")
    return " and ".join(gains) or None


def announce(split: Split) -> None:
    """Say what form the training batches have, and why; and what is held out."""
    if split.form is None or split.plan is None:
        return
    rules = split.plan.rules
    size = f" of up to {rules.capacity:,} tokens, {rules.batch_size} in a batch" if not rules.pads else ""
    if rules.packing == "by_length":
        size = f" of like length, up to {rules.batch_size * (rules.capacity or 0):,} tokens a batch"
    if (ranks := split.plan.layout.sequence_parallel) > 1:
        size += f", each shared by {ranks} ranks"
    line = " ".join(f"Training on {split.form}{size}. {split.form.reason}".split())
    say(f"{line}\n{split.division}" if split.division else line)
    if split.division and split.division.doubt:
        warnings.warn(split.division.doubt, stacklevel=2)


def say(line: str) -> None:
    # With no handler, logging shows only warnings.
    if _log.hasHandlers():
        _log.info(line)
    elif _log.isEnabledFor(logging.INFO):
        print(line, file=sys.stderr)


def own_method(instance: object, base: type, *names: str) -> str | None:
    """Why a subclass that overrides one of these methods of `base` is given no trees, if it overrides any."""
    kind = type(instance)
    name = next((name for name in names if getattr(kind, name) is not getattr(base, name)), None)
    return name and f'{kind.__name__} has a {name} of its own. If that can read them, pass share_prefixes="rows"'
