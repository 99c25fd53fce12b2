"""What a run's training data needs of the model: its chat template, its stop tokens and embeddings for its ids."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.data import Subset

from nemo_sft.core.errors import Problem, error_for
from nemo_sft.loading.mixture import Mixture, as_source_spec
from nemo_sft.loading.plans import TablePlan
from nemo_sft.loading.preparing import PreparedSource
from nemo_sft.modeling.models import embedding_count, frozen_new_tokens
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.serving_needs import ServingNeeds, merge_needs
from nemo_sft.pipeline.stream import Stream
from nemo_sft.serving.merging import merging_problem
from nemo_sft.serving.stops import embeddings_problem, split_stop_problems, stops_of, trained_stops
from nemo_sft.store.description import description_of
from nemo_sft.store.stored import StoredTable
from nemo_sft.tokenization.text_rules import departs_from_own_rules


class TrainingData(NamedTuple):
    # By source. Token ids from elsewhere have none.
    needs_by_source: Mapping[str, Sequence[ServingNeeds]]
    # An upper bound where it is known, since a subset keeps the report of the whole. Otherwise 0.
    highest_id: int = 0

    @classmethod
    def of(cls, split: Any, prepared: Mapping[str, PreparedSource]) -> "TrainingData":
        parts = split.parts if isinstance(split, Mixture) else dict.fromkeys(prepared, as_source_spec(split))
        needs, highest = {}, 0
        for name, (content, *_) in prepared.items():
            # Prepared rows may go through the pipeline again, which then sees only their ids.
            given = cls.of_dataset(parts[name].source)
            needs[name], highest = given.needs, max(highest, given.highest_id)
            if isinstance(content, StoredTable):
                needs[name] = merge_needs([*needs[name], *content.report.serving])
                highest = max(highest, content.report.highest_id)
            elif isinstance(content, Stream) and not needs[name]:
                needs[name] = [content.pipeline.serving_needs]
        return cls(needs, highest)

    @classmethod
    def of_dataset(cls, dataset: Any) -> "TrainingData":
        """What a prepared dataset or stream, or the folder that one was saved to, says of itself."""
        description = _description(dataset)
        reports = Report.all_in(description)
        needs = [*ServingNeeds.all_in(description), *(each for report in reports for each in report.serving)]
        return cls({"train": merge_needs(needs)}, max((report.highest_id for report in reports), default=0))

    @property
    def needs(self) -> list[ServingNeeds]:
        return merge_needs(each for needs in self.needs_by_source.values() for each in needs)

    def require_embeddings(self, model: nn.Module, plan: object) -> None:
        """Before the first step, refuse data with an id that has no embedding, and name its row."""
        count = embedding_count(model)
        if count is None or self.highest_id < count or not isinstance(plan, TablePlan):
            return
        table = plan.examples
        for start, examples in table.scan():
            if len(beyond := np.flatnonzero(examples.ids >= count)):
                origin = table.origins_of(start + examples.offsets.searchsorted(beyond[:1], "right") - 1)[0]
                detail = "it " + embeddings_problem(int(examples.ids[beyond[0]]), count)
                raise error_for([Problem(origin, "outside_vocabulary", detail)])

    def teach_stops(self, model: nn.Module) -> None:
        """Make `generate` stop where the replies end, as it will in a saved folder."""
        stops, trained = stops_of(model), trained_stops(self.needs)
        if stops is not None and trained.keys() - set(stops):
            model.generation_config.eos_token_id = list(dict.fromkeys([*trained, *stops]))  # type: ignore[union-attr]

    def warn_of_serving(self, model: nn.Module, saver: str) -> None:
        """Warn of whatever would keep the trained model from answering as taught. `saver` is the call to advise."""
        merging = merging_problem(model) if hasattr(model, "merge_and_unload") else None
        for problem in (
            *split_stop_problems(self.needs),
            self._mixed_templates(saver),
            self._rebuilt_rules(model),
            frozen_new_tokens(model),
            merging,
        ):
            if problem:
                warnings.warn(problem, stacklevel=3)

    def _rebuilt_rules(self, model: nn.Module) -> str | None:
        name = getattr(model, "name_or_path", "")
        if not any(each.text_rules and departs_from_own_rules(each.text_rules, name) for each in self.needs):
            return None
        return (
            f"The training data was tokenised by other rules than those in the tokenizer.json of {name}, as happens "
            "with AutoTokenizer in transformers 5. The saved folder gives the trained ids in transformers and "
            "`tokenizers`, but llama.cpp splits some text otherwise. To serve with it, start a run whose data is "
            f"prepared with the tokenizer's name, {name!r}, in place of the object."
        )

    def _mixed_templates(self, saver: str) -> str | None:
        written = [(name, each) for name, needs in self.needs_by_source.items() for each in needs if each.templates]
        others = [name for name, each in written if each.templates != written[0][1].templates]
        if not others:
            return None
        return (
            f"The training data is written with different chat templates, and a model is served with one. {saver} "
            f"writes the first, that of {written[0][0]!r}; rows of {', '.join(map(repr, dict.fromkeys(others)))} have "
            "another. Give all sources one chat_template, or put the one to serve with first."
        )


def _description(source: Any) -> str:
    while isinstance(source, Subset):
        source = source.dataset
    if isinstance(source, str | os.PathLike) and os.path.isfile(
        info := Path(os.path.expanduser(source), "dataset_info.json")
    ):
        stored = json.loads(info.read_text("utf-8"))
        return str(stored.get("description") or "") if isinstance(stored, dict) else ""
    return description_of(source)
