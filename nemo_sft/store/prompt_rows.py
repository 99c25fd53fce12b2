"""Prompts as an Arrow table of public rows."""

import pyarrow as pa

from nemo_sft.core.examples import Examples
from nemo_sft.core.labels import PAD_KEY
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.store.public_rows import RowFormat


class PromptFormat(RowFormat):
    """Every token, with no labels and no padding."""

    __slots__ = ()

    @classmethod
    def of(cls, pipeline: Pipeline) -> "PromptFormat":
        return cls(False, 0, pipeline.tokenizer.vocabulary.pad_id)

    @property
    def name(self) -> str:
        return "prompts"

    def table(self, examples: Examples, kept_columns: pa.Table | None = None) -> pa.Table:
        return super().table(examples, kept_columns).drop_columns(["labels", PAD_KEY])
