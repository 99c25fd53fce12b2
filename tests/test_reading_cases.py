"""The small inputs of ../shared/cases, each of which stands for a kind of silent misreading or wrong default."""

import copy
import json
import warnings
from itertools import groupby

import pytest

from nemo_sft import SFTDataError, check_dataset, make_sft_dataset
from tests import resources

_PATHS = [resources.ROOT.parent / "shared" / "cases" / name for name in ("reading.jsonl", "defaults.jsonl")]
_LINES = [line for path in _PATHS if path.exists() for line in path.read_text().splitlines()]
CASES = {case["name"]: case for case in map(json.loads, _LINES)}


def tokenizer_of(case):
    wanted = case["tokenizer"] if isinstance(case["tokenizer"], dict) else {"base": case["tokenizer"]}
    tokenizer = resources.tokenizer({"smollm2": "smol"}.get(wanted["base"], wanted["base"]))
    if "add_special" in wanted:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens(wanted["add_special"], special_tokens=True)
    return tokenizer


def runs_of(dataset, tokenizer):
    """Whole texts, and the texts of trained and of untrained stretches."""
    runs = {True: [], False: []}
    for row in dataset:
        # Nothing predicts a first token. In running text with no BOS, it counts with the text that follows.
        labels = [row["labels"][1], *row["labels"][1:]]
        for trained, cells in groupby(zip(row["input_ids"], labels, strict=True), lambda cell: cell[1] != -100):
            runs[trained].append(tokenizer.decode([token for token, _ in cells]))
    return [tokenizer.decode(row["input_ids"]) for row in dataset], runs[True], runs[False]


@pytest.mark.parametrize("name", CASES or ["none"])
def test_a_case_is_read_rightly_or_the_user_is_told(name, tmp_path, monkeypatch):
    resources.shared("cases/reading.jsonl")
    case = CASES[name]
    monkeypatch.chdir(tmp_path)
    for path, text in case.get("files", {}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    source, tokenizer, options = case.get("source") or case["rows"], tokenizer_of(case), case.get("options", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            dataset, told = make_sft_dataset(source, tokenizer, shift_labels=False, **options), []
        except SFTDataError as error:
            dataset, told = None, [str(error)]
    told += [str(warning.message) for warning in caught]
    if "told" in case and any(case["told"] in text for text in told):
        assert not check_dataset(source, tokenizer, strict=True, **options).ok
        return
    if dataset is None and ("never_advised" in case or "refused" in case):
        assert case.get("refused", "") in told[0]
        assert "never_advised" not in case or case["never_advised"] not in told[0]
        return
    assert dataset is not None, told
    assert case.keys() & {"trained", "context", "absent"}, f"it was accepted, with the warnings {told}"
    texts, trained, context = runs_of(dataset, tokenizer)
    for wanted, found in ((case.get("trained", ()), trained), (case.get("context", ()), context)):
        assert all(any(text in run for run in found) for text in wanted), (wanted, found)
    assert not any(text in whole for text in case.get("absent", ()) for whole in texts), texts
    labels = {label for row in dataset for label in row["labels"]}
    assert all(tokenizer.convert_tokens_to_ids(token) in labels for token in case.get("trained_tokens", ()))
    for token in case.get("whole_tokens", ()):
        as_one = sum(row["input_ids"].count(tokenizer.convert_tokens_to_ids(token)) for row in dataset)
        assert as_one == sum(text.count(token) for text in texts) > 0
