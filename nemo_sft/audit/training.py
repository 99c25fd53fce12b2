"""What the trainers will do with the checked examples: the form of their batches, and the steps of an epoch.

The answers come from the trainers' own trial and planner. So this imports torch, and is imported only when needed.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from nemo_sft.audit.findings import Finding
from nemo_sft.audit.packing import Spooled
from nemo_sft.audit.result import WORTH_SHARING, Batching, Training
from nemo_sft.batching.layouts import layout_named
from nemo_sft.core.errors import PackingLeakError, SFTDataError, amount
from nemo_sft.core.examples import Examples, Origins
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.loading.form import Form, SplitFacts
from nemo_sft.loading.units import unit_type
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.store.tables import ExampleTable

_FEW_STEPS = 10


class CheckedTable(ExampleTable):
    """The examples that a check has kept. Their ids are read only to find what the examples of a row share."""

    def __init__(self, ids: memoryview, kept: np.ndarray, origins: Origins) -> None:
        self.lengths, self.known_lengths, self.target_counts = kept["length"], kept["slots"], kept["targets"]
        self.image_slots = kept["image_slots"] if kept["image_slots"].any() else None
        self._ids, self._origins = Spooled(ids, kept["start"], kept["length"]), origins

    def take(self, indices: np.ndarray, *, known_only: bool = False) -> Examples:
        if (self._ids.starts[indices] < 0).any():
            raise OSError("Planning a run needs room for its tokens in the temporary folder. Set TMPDIR to another.")
        return self._ids.take(indices)

    def origins_of(self, indices: np.ndarray) -> Origins:
        return self._origins.take(indices)

    def digests(self) -> np.ndarray:
        raise NotImplementedError("A check is never resumed.")


def plan_training(
    table: CheckedTable, seq_length: int | None, processor: ImageProcessor | None, model: Any, batching: Batching | None
) -> Training:
    """The run that a trainer makes with its defaults. With no model, it is that of a model that can take any form."""
    layout = layout_named("hf")(pad_id=0, processor=processor)
    sizes = batching or Batching()
    rules = PackingRules(capacity=seq_length, batch_size=sizes.batch_size, seed=sizes.seed)
    facts = SplitFacts({"train": table}, {}, False, layout, rules, None, None)
    try:
        form = _form(facts, model)
    except PackingLeakError as error:
        return Training(None, str(error), batching, None)
    steps = None
    if batching:
        rules, layout = facts.rules_and_layout(form)
        # A row that no pack can hold is a finding already.
        with suppress(SFTDataError):
            rows = unit_type(rules)(table, rules, layout).schedule(None).rows
            steps = -(-rows // (batching.batch_size * batching.accumulation * batching.ranks))
    return Training(str(form), form.reason, batching, steps)


def _form(facts: SplitFacts, model: Any) -> Form:
    if model is None:
        return Form(True, "rows" if facts.saving_within_rows >= WORTH_SHARING else False)
    from nemo_sft.trainers.trial import ModelTrial

    return ModelTrial(model, None).choose(model, facts, facts.rules.batch_size, no_trees=None, hints=False, ranks=1)


def training_findings(training: Training, data_name: str, model_name: str) -> Iterator[Finding]:
    if training.form is None:
        yield Finding.about(model_name, "model_refused", training.reason)
    if training.steps is not None and training.steps < _FEW_STEPS:
        detail = (
            f"An epoch has only {amount(training.steps, 'optimiser step')}, since a step takes many packed examples. A "
            "model learns little in so few. Lower the batch size, the accumulation or seq_length, or train more epochs."
        )
        yield Finding.about(data_name, "few_steps", detail, "warning")
