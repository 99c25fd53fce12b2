"""A dataset of pairs that an earlier release saved."""

import datasets
import pytest

from nemo_sft import SFTDataModule, read_report
from tests.resources import ROOT

FOLDER = ROOT / "tests/store/saved_pairs_v1"


@pytest.mark.skipif(
    not hasattr(datasets, "List"), reason="load_from_disk needs datasets 4.0 for what 4.0 or later saved"
)
def test_a_stored_copy_of_the_first_format_opens():
    report = read_report(datasets.load_from_disk(FOLDER))
    assert (report.rows_kept, report.examples) == (2, 4)


def test_a_stored_copy_of_the_first_format_is_a_source(gpt2):
    [batch] = SFTDataModule(str(FOLDER), tokenizer=gpt2, seq_length=32).train_dataloader()
    labels, examples = batch["labels"], batch["seq_idx"]
    sides = [labels[(examples == side) & (labels != -100)].tolist() for side in range(4)]
    assert sorted([sides[:2], sides[2:]]) == [[[3, 4], [5]], [[7, 9], [10]]]
