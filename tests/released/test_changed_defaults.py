"""A checkpoint from before the defaults changed resumes with its own batches, or names the options that give them."""

import ast
import json
import re

import pytest
import transformers

from nemo_sft import SFTDataError
from tests.released.changed_defaults import CASES, RECORD, RUNS, listed, loader


def named_options(refusal):
    call = ast.parse(f"f({re.search(r'is prepared: (.*)[.]', refusal)[1]})", mode="eval").body
    return {each.arg: ast.literal_eval(each.value) for each in call.keywords}


@pytest.mark.parametrize(("case", "way"), RUNS)
def test_the_same_batches_with_no_option_or_those_that_the_refusal_names(case, way):
    if way == "stream" and transformers.__version__.startswith("4."):
        pytest.skip("A stream knows its tokenizer by its definition, and the record has that of transformers 5.")
    state, expected = json.loads(RECORD.read_text())[f"{case}: {way}"]
    options = {}
    if not CASES[case][-1] or way == "megatron":
        with pytest.raises(SFTDataError, match="other defaults") as refusal:
            loader(case, way).load_state_dict(state)
        options = named_options(str(refusal.value))
    resumed = loader(case, way, **options)
    resumed.load_state_dict(state)
    assert expected
    assert listed(resumed) == expected
