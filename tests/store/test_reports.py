"""Reports stay small however many rows are dropped, and are right for a joined dataset or say that they are not."""

import numpy as np
import pytest
from datasets import Dataset, concatenate_datasets, load_from_disk
from hypothesis import given
from hypothesis import strategies as st

from nemo_sft import SFTDataError, make_sft_dataset, read_report
from nemo_sft.core.errors import Origin, Problem
from nemo_sft.core.examples import Origins
from nemo_sft.pipeline.report import Drops, Report
from tests.training import toy

numbers = st.none() | st.integers(0, 2**40)
origins = st.builds(Origin, st.sampled_from(["a", "b\n\ud800"]), numbers, numbers)
problems = st.lists(st.builds(Problem, origins, st.sampled_from(["empty", "bad_json"]), st.text(max_size=3)))


def prepared(count, first=0):
    return make_sft_dataset([*toy.rows(count, first=first), {"odd": 1}], toy.tokenizer(), on_invalid="drop")


def counts(dataset):
    report = read_report(dataset)
    return report.rows_read, report.examples, report.rows_dropped


@given(problems, problems)
def test_drops_survive_merging_and_storing(first, second):
    merged = Report.merge(Report(drops=Drops.of(each)) for each in (first, second))
    stored = Report.from_json(merged.to_json())
    assert stored.dropped == first + second
    assert stored.reasons == {why: [each.reason for each in first + second].count(why) for why in stored.reasons}


def test_a_million_drops_take_about_a_megabyte_and_keep_their_origins():
    rows = np.cumsum(np.random.default_rng(0).integers(1, 4, 1_000_000))
    places = np.column_stack([np.zeros_like(rows), rows, rows + 1])
    drops = Drops(Origins(["big.jsonl"], places), [("empty", "why"), ("too_long", "how")], rows % 2)
    text = Report(drops=drops).to_json()
    report = Report.from_json(text)
    assert len(text) < 2_500_000
    last = int(rows[-1])
    assert report.dropped[-1] == (("big.jsonl", last, last + 1), *[("empty", "why"), ("too_long", "how")][last % 2])
    assert [each.origin.row for each in report.dropped[::1000]] == rows[::1000].tolist()
    assert report.reasons == {"empty": np.count_nonzero(rows % 2 == 0), "too_long": np.count_nonzero(rows % 2)}


def test_details_that_quote_their_rows_are_bounded(tmp_path):
    bad = [{f"column {number}": 1} for number in range(5000)]
    make_sft_dataset([*toy.rows(1), *bad], toy.tokenizer(), on_invalid="drop").save_to_disk(tmp_path)
    dataset = load_from_disk(tmp_path)
    dropped = read_report(dataset).dropped
    assert len(dataset.info.description) < 80_000
    assert [each[:2] for each in dropped] == [(("list", row, None), "missing_column") for row in range(1, 5001)]
    assert [number for number, each in enumerate(dropped) if f"'column {number}'" in each.detail] == list(range(100))


def test_joined_datasets_add_up_even_when_their_reports_are_alike(tmp_path):
    one, alike = prepared(5), prepared(5, first=5)
    assert counts(concatenate_datasets([one, alike])) == (12, 10, 2)
    assert counts(concatenate_datasets([one, one.shuffle(seed=0), alike])) == (18, 15, 3)
    assert counts(concatenate_datasets([one, prepared(5)])) == (12, 10, 2)
    assert counts(concatenate_datasets(list(one.train_test_split(0.4).values()))) == (6, 5, 1)
    concatenate_datasets([one, alike]).save_to_disk(tmp_path)
    assert counts(load_from_disk(tmp_path)) == (12, 10, 2)


def test_a_subset_has_the_whole_preparation_s_report():
    one = prepared(5)
    assert counts(one.select([3, 1])) == counts(one.select([0] * 10)) == counts(one.map(dict)) == (6, 5, 1)
    with pytest.warns(UserWarning, match="holds 7 rows.* 2 preparations whole, with 11 examples"):
        assert counts(concatenate_datasets([one.select([0]), prepared(6)])) == (13, 11, 2)


def test_rows_that_no_report_covers_are_an_error():
    one = prepared(5)
    foreign = Dataset.from_list(one.select([0]).to_list(), one.features)
    joins = [[one.select([0]), foreign], [one, one.select([0])], [one.map(dict), one.map(dict)]]
    for parts in joins:
        with pytest.raises(SFTDataError, match="before joining them"):
            read_report(concatenate_datasets(parts))
