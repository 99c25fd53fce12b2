"""A dataset of pairs that an earlier release saved."""

from datasets import load_from_disk

from nemo_sft import SFTDataModule, read_report
from nemo_sft.modeling.terms import terms_of
from tests.resources import ROOT

FOLDER = ROOT / "tests/store/saved_pairs_v1"


def test_a_stored_copy_of_the_first_format_opens(gpt2):
    assert (read_report(load_from_disk(FOLDER)).rows_kept, read_report(load_from_disk(FOLDER)).examples) == (2, 4)
    [batch] = SFTDataModule(str(FOLDER), tokenizer=gpt2, seq_length=32).train_dataloader()
    terms = terms_of(batch)
    sides = [terms.targets[terms.examples == side].tolist() for side in range(4)]
    assert sorted([sides[:2], sides[2:]]) == [[[3, 4], [5]], [[7, 9], [10]]]
