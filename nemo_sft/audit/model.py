"""Findings about the model: whether it keeps packed examples apart, has the data's tokens, and stops where replies end.

Where no model is given, the configuration that is stored with the tokenizer stands for it.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from nemo_sft.audit.findings import Finding
from nemo_sft.core.errors import OptionError, PackingLeakError
from nemo_sft.images.processor import ImageProcessor
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.serving.stops import (
    embeddings_problem,
    id_list,
    missed_stop_problem,
    split_stop_problems,
    stops_of,
    stored_settings,
    stored_stops,
    stored_vocabulary,
    trained_stops,
)
from nemo_sft.tokenization.loading import loading


class ModelFacts(NamedTuple):
    """What a check finds out about a model before the rows are read."""

    name: str
    # Why packs are wrong for the model as it is, if they are. A trainer may still find a way to pack.
    leak: str | None
    vocabulary_size: int | None
    context: int | None
    # The ids at which it stops generating.
    stops: list[int] | None = None
    # Why it cannot share prefixes, if it cannot.
    no_trees: str | None = None
    # Why its packs are wrong once they hold images, if they are.
    image_leak: str | None = None

    def with_images(self) -> "ModelFacts":
        return self._replace(leak=self.leak or self.image_leak)

    def findings(self, highest_id: int, longest: int, form: str | None) -> list[Finding]:
        """`form` is the one that the trainers choose, if they take the model."""
        findings = []
        if self.leak and form:
            detail = f"PackedTrainer and SFTModule need no change: they train it exactly, on {form}. {self.leak}"
            findings.append(Finding.about(self.name, "packing_leak", detail, "warning"))
        if self.vocabulary_size and highest_id >= self.vocabulary_size:
            detail = f"The data {embeddings_problem(highest_id, self.vocabulary_size)}"
            findings.append(Finding.about(self.name, "outside_vocabulary", detail))
        if self.context and longest > self.context:
            detail = f"An example has {longest:,} tokens, but the model has {self.context:,} positions."
            findings.append(Finding.about(self.name, "beyond_context", f"{detail} Lower seq_length.", "warning"))
        return findings


def examine(
    model: Any, trust_remote_code: bool, seq_length: int | None, processor: ImageProcessor | None
) -> ModelFacts:
    """Probe a model, which is loaded already, or is a hub name or a folder."""
    from nemo_sft.modeling.isolation import CannotTry, check_isolation, why_no_images, why_no_trees
    from nemo_sft.modeling.models import embedding_count
    from nemo_sft.modeling.towers import has_towers

    model, leak = loaded(model, trust_remote_code), None
    try:
        check_isolation(model, seq_length or 1)
    except PackingLeakError as error:
        leak = str(error)
    except ValueError as error:
        raise OptionError(str(error)) from error
    config = model.config.get_text_config() if hasattr(model, "config") else None
    name = getattr(model, "name_or_path", None) or type(model).__name__
    embeddings = embedding_count(model) or getattr(config, "vocab_size", None)
    context = getattr(config, "max_position_embeddings", None)
    cause = why_no_trees(model, seq_length or 1, seq_length or 1)
    no_trees = cause and f"This {type(model).__name__} cannot share prefixes: {cause}."
    image_leak = None
    if processor is not None and leak is None and has_towers(model):
        with suppress(
            CannotTry, OptionError
        ):  # A processor that cannot give images is named with the rows that have one.
            if cause := why_no_images(model, "packs", processor, packed_attention=True):
                image_leak = f"This {type(model).__name__} cannot train on packed batches: {cause}."
    return ModelFacts(name, leak, embeddings, context, stops_of(model), no_trees, image_leak)


def loaded(model: Any, trust_remote_code: bool) -> Any:
    if not isinstance(model, str | os.PathLike):
        return model
    # Imported here because a check without a model needs no torch.
    import torch

    with loading("model", path := os.path.expanduser(model)):
        model = _load(path, trust_remote_code)
    # Whether a model can pack may depend on kernels that run on a GPU only.
    return model.cuda() if torch.cuda.is_available() else model


def _load(name: str, trust_remote_code: bool) -> Any:
    from nemo_sft.modeling.models import load_adapter, load_model

    settings: dict[str, Any] = {"dtype": "auto", "trust_remote_code": trust_remote_code}
    if stored_settings(name, "config.json") or not stored_settings(name, "adapter_config.json"):
        return load_model(name, **settings)
    return load_adapter(name, **settings)


def serving_findings(
    needs: Sequence[ServingNeeds], highest_id: int, pipeline: Pipeline, model: ModelFacts | None, tokenizer: object
) -> Iterator[Finding]:
    """The findings about stop tokens and embeddings. `tokenizer` is as the caller gave it."""
    name = pipeline.tokenizer_name
    for problem in split_stop_problems(needs):
        yield Finding.about(name, "split_stop_token", problem, "warning")
    if model is not None:
        if model.stops is not None and (missed := missed_stop_problem(needs, model.stops)):
            yield Finding.about(model.name, "will_not_stop", missed, "warning")
        return
    named = isinstance(tokenizer, str | os.PathLike)
    yield from _missed_by_stored_model(needs, pipeline, name if named else getattr(tokenizer, "name_or_path", None))
    # A loaded tokenizer may have been given tokens along with a loaded model.
    count = stored_vocabulary(name) if named else None
    if isinstance(count, int) and highest_id >= count:
        yield Finding.about(name, "outside_vocabulary", f"The data {embeddings_problem(highest_id, count)}", "warning")


def _missed_by_stored_model(needs: Sequence[ServingNeeds], pipeline: Pipeline, stored: str | None) -> Iterator[Finding]:
    eos = id_list(pipeline.tokenizer.vocabulary.eos_id)
    if trained_stops(needs).keys() <= set(eos):
        return
    known = stored_stops(stored)
    if missed := missed_stop_problem(needs, list(dict.fromkeys([*eos, *(known or ())]))):
        if known is None:
            missed += " This goes by the tokenizer's EOS alone: pass the model to check its own stop tokens."
        # Many chat models stop on more than their tokenizer's EOS, but hardly on a stranger's template.
        sure = known is not None or pipeline.options.chat_template is not None
        yield Finding.about(pipeline.tokenizer_name, "will_not_stop", missed, "warning" if sure else "note")
