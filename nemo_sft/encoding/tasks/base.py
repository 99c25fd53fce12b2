"""What the pipeline asks of a task. The pipeline itself batches, tokenises and handles errors for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.options import Options
from nemo_sft.encoding.drafts import Authored, Draft
from nemo_sft.encoding.encoder import Candidate, Encoder
from nemo_sft.encoding.fitting import Fitted
from nemo_sft.formats.values import fold_name

Row = Mapping[str, Any]
# The name of the format of rows that come tokenised.
TOKEN_IDS = "token ids"


@dataclass(slots=True)
class Reading:
    """A row, after any transform, and what was read from it."""

    row: Row
    conversation: Conversation
    uses_template: bool

    @classmethod
    def of_columns(cls, row: Row, format: str, used: Collection[str]) -> "Reading":
        """The reading of a row that is no conversation. `used` are the folded names of the columns that were read."""
        unused = {name: value for name, value in row.items() if fold_name(name) not in used}
        return cls(row, Conversation(format=format, unused=unused), False)


@dataclass(slots=True)
class Drafted:
    """A row that is ready to be tokenised."""

    # One for the row, or one for each of its examples.
    readings: Sequence[Reading]
    drafts: Sequence[Draft] = ()
    # In place of drafts, if the row came as tokens.
    candidates: Sequence[Candidate] = ()
    # Whatever else the task's own `fit` needs.
    state: Any = None


class Task(ABC):
    """`read`, `draft` and `fit` raise `RowError` for a row that cannot be used."""

    # Part of the fingerprint that a stream's checkpoint stores, and so frozen.
    stored_name: ClassVar[str]
    # What a source lacks if all its rows are dropped.
    product: ClassVar[str] = "supervised token"
    # Whether rows may come with labels, whose convention must be settled for the whole source.
    reads_labels: ClassVar[bool] = False

    def __init__(self, encoder: Encoder, *, shifted_labels: bool) -> None:
        self.encoder, self.options, self.shifted_labels = encoder, encoder.options, shifted_labels

    @classmethod
    def settled(cls, options: Options) -> Options:
        """The options as this task takes them. Raises `OptionError` for any that it cannot obey."""
        return options

    def read(self, row: Row) -> Any:
        """What `draft` is given. By default that is the row itself, and `draft` reads it."""
        return row

    @abstractmethod
    def draft(self, read: Any, /, *, with_uncut: bool) -> Drafted:
        """Without `with_uncut`, the drafts need only be right once they are cut to `seq_length`."""

    @abstractmethod
    def fit(self, drafted: Drafted, tokens: Sequence[Authored]) -> Sequence[Fitted]:
        """The row's examples, from the tokens of its drafts."""

    def columns(self, readings: Sequence[Reading]) -> dict[str, pa.Array]:
        """The columns of its public rows beside the tokens, given one reading for each example."""
        return {}
