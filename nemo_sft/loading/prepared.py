"""One source of a split, once nothing is left to encode ahead of training."""

from functools import partial
from typing import NamedTuple

from datasets import Dataset

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.origins import Origins
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream
from nemo_sft.store.dataset_view import table_of
from nemo_sft.store.pairs import PairTable, indexed_pairs
from nemo_sft.store.reports import read_report
from nemo_sft.store.stored import StoredTable
from nemo_sft.store.tables import ExampleTable, Relabelled

# What errors call sources that have no name of their own.
_UNNAMED = ("list", "dataset")


class PreparedSource(NamedTuple):
    content: StoredTable | Dataset | Stream
    # The prepared dataset that was put through the pipeline again to make it, if one was.
    made_from: ExampleTable | None = None
    holds_pairs: bool = False

    def report(self) -> Report:
        if isinstance(self.content, Stream):
            raise SFTDataError("A stream has no report. It warns of each kind of loss as it meets it.")
        return self.content.report if isinstance(self.content, StoredTable) else read_report(self.content)

    def table(self, name: str, *, in_mixture: bool, keep_last: bool) -> ExampleTable:
        table: ExampleTable
        if isinstance(self.content, StoredTable):
            table = self.content
        else:
            pairs = self.holds_pairs and indexed_pairs(self.content)
            table = pairs or table_of(self.content, name, keep_last=keep_last)
        if self.made_from is not None:
            table = Relabelled(table, partial(_traced_through, self.made_from, 2 if self.holds_pairs else 1))
        table = PairTable(table) if self.holds_pairs else table
        return Relabelled(table, partial(_named, name)) if in_mixture else table


def _traced_through(earlier: ExampleTable, per_row: int, origins: Origins) -> Origins:
    return earlier.origins_of(origins.places[:, 1] * per_row)


def _named(name: str, origins: Origins) -> Origins:
    return Origins([name if each in _UNNAMED else each for each in origins.names], origins.places)
