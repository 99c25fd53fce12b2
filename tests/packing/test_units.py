"""Examples that form a unit always share a pack."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import Mixture
from nemo_sft.batching.layouts import HuggingFaceLayout
from nemo_sft.loading.loader import BatchLoader
from nemo_sft.loading.plans import TablePlan
from nemo_sft.packing.schedule import PackingRules
from nemo_sft.packing.units import Units
from nemo_sft.store.imported import ImportedTable
from tests.training import toy


class Pairs(ImportedTable):
    @property
    def units(self):
        return Units(len(self), np.arange(0, len(self) + 1, 2))


@settings(max_examples=20)
@given(st.integers(1, 12), st.sampled_from([True, "first_fit"]), st.booleans(), st.integers(0, 2))
def test_pairs_beside_single_examples(pairs, packing, weighted, epoch):
    tables = {"alone": ImportedTable(toy.dataset(6)), "pairs": Pairs(toy.dataset(2 * pairs, first=6))}
    mixture = Mixture(dict.fromkeys(tables), [12, pairs]) if weighted else None
    loader = BatchLoader(TablePlan(tables, PackingRules(capacity=48, packing=packing), HuggingFaceLayout(0), mixture))
    loader.set_epoch(epoch)
    packs = list(map(toy.numbers, loader))
    assert sorted(toy.flat(packs)) == sorted([*range(6)] * weighted + [*range(6 + 2 * pairs)])
    assert all(number ^ 1 in pack for pack in packs for number in pack if number >= 6)
