"""Whether a model can train on the data."""

import os
from typing import Any, NamedTuple

from nemo_sft.audit.findings import Finding
from nemo_sft.core.errors import OptionError, PackingLeakError, import_extra
from nemo_sft.serving.stops import embeddings_problem, stops_of, stored_settings
from nemo_sft.tokenization.loading import loading


class ModelFacts(NamedTuple):
    """All that a check needs from a model, which need not stay in memory while the rows are read."""

    name: str
    # Why the model cannot train on packs, if it cannot.
    leak: str | None
    vocabulary_size: int | None
    context: int | None
    # The ids at which it stops generating.
    stops: list[int] | None = None
    # Why it cannot share prefixes, if it cannot.
    no_trees: str | None = None

    def findings(self, highest_id: int, longest: int) -> list[Finding]:
        findings = [Finding.about(self.name, "packing_leak", self.leak)] if self.leak else []
        if self.vocabulary_size and highest_id >= self.vocabulary_size:
            detail = f"The data {embeddings_problem(highest_id, self.vocabulary_size)}"
            findings.append(Finding.about(self.name, "outside_vocabulary", detail))
        if self.context and longest > self.context:
            detail = f"An example has {longest:,} tokens, but the model has {self.context:,} positions."
            findings.append(Finding.about(self.name, "beyond_context", f"{detail} Lower seq_length.", "warning"))
        return findings


def examine(model: Any, trust_remote_code: bool, seq_length: int | None) -> ModelFacts:
    """`model` is loaded already, or is a hub name or a folder."""
    # Imported here because a check without a model needs no torch.
    import torch

    from nemo_sft.modeling.isolation import check_isolation
    from nemo_sft.modeling.new_tokens import embedding_count
    from nemo_sft.modeling.tree_check import why_no_trees

    if isinstance(model, str | os.PathLike):
        with loading("model", path := os.path.expanduser(model)):
            model = _load(path, trust_remote_code)
        # Whether a model can pack may depend on kernels that run on a GPU only.
        model = model.cuda() if torch.cuda.is_available() else model
    leak = None
    try:
        check_isolation(model)
    except PackingLeakError as error:
        leak = str(error)
    except ValueError as error:
        raise OptionError(str(error)) from error
    config = model.config.get_text_config() if hasattr(model, "config") else None
    name = getattr(model, "name_or_path", None) or type(model).__name__
    embeddings = embedding_count(model) or getattr(config, "vocab_size", None)
    context = getattr(config, "max_position_embeddings", None)
    return ModelFacts(name, leak, embeddings, context, stops_of(model), why_no_trees(model, seq_length or 1))


def _load(name: str, trust_remote_code: bool) -> Any:
    from nemo_sft.modeling.models import load_model

    settings = {"dtype": "auto", "trust_remote_code": trust_remote_code}
    if stored_settings(name, "config.json") or not stored_settings(name, "adapter_config.json"):
        return load_model(name, **settings)
    # Only PEFT's own loader grows the base model's embeddings for an adapter's new tokens.
    return import_extra("peft", "lora").AutoPeftModelForCausalLM.from_pretrained(name, **settings)
