"""Whether a model trained on the data will stop. Where none is given, the one stored with the tokenizer is meant."""

import os
from collections.abc import Iterator, Sequence

from nemo_sft.audit.findings import Finding
from nemo_sft.audit.model import ModelFacts
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.serving import stops

_SAVERS = "PackedTrainer.save_model or SFTModule.save_pretrained"


def serving_findings(
    needs: Sequence[ServingNeeds], highest_id: int, pipeline: Pipeline, model: ModelFacts | None, tokenizer: object
) -> Iterator[Finding]:
    """`tokenizer` is as the caller gave it."""
    name = pipeline.tokenizer_name
    for problem in stops.split_stop_problems(needs):
        yield Finding.about(name, "split_stop_token", problem, "warning")
    if model is not None:
        if model.stops is not None and (missed := stops.missed_stop_problem(needs, model.stops, _SAVERS)):
            yield Finding.about(model.name, "will_not_stop", missed, "warning")
        return
    named = isinstance(tokenizer, str | os.PathLike)
    yield from _missed_by_stored_model(needs, pipeline, name if named else getattr(tokenizer, "name_or_path", None))
    # A loaded tokenizer may have been given tokens along with a loaded model.
    config = (stops.stored_settings(name, "config.json", download=False) if named else None) or {}
    count = (config.get("text_config") or config).get("vocab_size")
    if isinstance(count, int) and highest_id >= count:
        yield Finding.about(
            name, "outside_vocabulary", f"The data {stops.embeddings_problem(highest_id, count)}", "warning"
        )


def _missed_by_stored_model(needs: Sequence[ServingNeeds], pipeline: Pipeline, stored: str | None) -> Iterator[Finding]:
    eos = stops.id_list(pipeline.tokenizer.vocabulary.eos_id)
    if stops.trained_stops(needs).keys() <= set(eos):
        return
    known = stops.stored_stops(stored)
    if missed := stops.missed_stop_problem(needs, list(dict.fromkeys([*eos, *(known or ())])), _SAVERS):
        if known is None:
            missed += " This goes by the tokenizer's EOS alone: pass the model to check its own stop tokens."
        # Many chat models stop on more than their tokenizer's EOS, but hardly on a stranger's template.
        sure = known is not None or pipeline.options.chat_template is not None
        yield Finding.about(pipeline.tokenizer_name, "will_not_stop", missed, "warning" if sure else "note")
