"""The shared minimal templates, each with a habit of a real one."""

import copy
import json
import warnings

import pytest

from nemo_sft import make_sft_dataset, read_report
from tests import resources
from tests.chats import runs


def squeezed(texts):
    return ["".join(text.split()) for text in texts]


def prepared(case, tokenizer, **options):
    row = {name: case[name] for name in ("messages", "tools") if name in case}
    options = {"history": "template"} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make_sft_dataset([row], tokenizer, chat_template=case["template"], shift_labels=False, **options)


@pytest.fixture(scope="module")
def cases():
    return [json.loads(line) for line in resources.shared("cases/templates.jsonl").read_text("utf-8").splitlines()]


@pytest.fixture(scope="module")
def tokenizer(cases):
    tagged = copy.deepcopy(resources.tokenizer("gpt2"))
    tagged.add_tokens(sorted({token for case in cases for token in case["special_tokens"]}), special_tokens=True)
    return tagged


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("number", range(16))
def test_case(cases, tokenizer, number, fast):
    assert len(cases) == 16
    case = cases[number]
    tokenizer.eos_token = case["eos"]
    prompts, spans = [], []
    for row in prepared(case, tokenizer, fast=fast, **case.get("options", {})):
        before = []
        for trained, ids in runs(row):
            if trained:
                prompts.append(tokenizer.decode(before))
                spans.append(tokenizer.decode(ids))
            before += ids
    assert squeezed(spans) == squeezed(case["spans"])
    if "prompts" in case:
        assert squeezed(prompts) == squeezed(case["prompts"])
    if finding := case.get("finding_by_default"):
        assert any(note.startswith(finding) for note in read_report(prepared(case, tokenizer, fast=fast)).notes)
