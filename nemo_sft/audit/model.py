"""Whether a model can train on the data."""

from typing import Any, NamedTuple

from nemo_sft.audit.findings import Finding
from nemo_sft.core.errors import OptionError, PackingLeakError


class ModelFacts(NamedTuple):
    """All that a check needs from a model, which need not stay in memory while the rows are read."""

    name: str
    # Why the model cannot train on packs, if it cannot.
    leak: str | None
    vocabulary_size: int | None
    context: int | None

    def findings(self, highest_id: int, longest: int) -> list[Finding]:
        findings = [Finding.about(self.name, "packing_leak", self.leak)] if self.leak else []
        if self.vocabulary_size and highest_id >= self.vocabulary_size:
            detail = (
                f"The data holds token id {highest_id:,}, but the model has {self.vocabulary_size:,} embeddings. "
                "Use the model's own tokenizer, or resize its embeddings."
            )
            findings.append(Finding.about(self.name, "outside_vocabulary", detail))
        if self.context and longest > self.context:
            detail = f"An example has {longest:,} tokens, but the model has {self.context:,} positions."
            findings.append(Finding.about(self.name, "beyond_context", f"{detail} Lower seq_length.", "warning"))
        return findings


def examine(model: Any) -> ModelFacts:
    from nemo_sft.modeling.isolation import check_isolation

    leak = None
    try:
        check_isolation(model)
    except PackingLeakError as error:
        leak = str(error)
    except ValueError as error:
        raise OptionError(str(error)) from error
    config = model.config.get_text_config() if hasattr(model, "config") else None
    name = getattr(model, "name_or_path", None) or type(model).__name__
    return ModelFacts(name, leak, getattr(config, "vocab_size", None), getattr(config, "max_position_embeddings", None))
