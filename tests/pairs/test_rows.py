"""make_preference_dataset's rows, against the tokenizer's own template and against SFT."""

import copy
import json

import pytest
from datasets import concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import (
    NoSupervisionError,
    SFTDataError,
    SFTDataModule,
    check_dataset,
    inspect_row,
    make_preference_dataset,
    make_sft_dataset,
    read_report,
)
from tests import resources
from tests.chats import TOOLS, assistant, call, ids_of, system, template_ids, tool, user

Q, GOOD, BAD = "Which pot suits a fern?", "A shallow clay one.", "Any old boot will do."
U, A, R = user(Q), assistant(GOOD), assistant(BAD)
EARLIER = [user("Hello."), assistant("Good day.")]
CALL = assistant("", tool_calls=[call({"item": "pot"})])


def pair_of(tokenizer, row, seq_length=None, **options):
    (found,) = make_preference_dataset([row], tokenizer, seq_length, **options)
    return found


def served(tokenizer, prompt, **arguments):
    sides = {
        f"{name}_ids": ids_of(tokenizer, f"{text}<|im_end|>") for name, text in (("chosen", GOOD), ("rejected", BAD))
    }
    return {"prompt_ids": template_ids(tokenizer, prompt, add_generation_prompt=True, **arguments), **sides}


def texts(tokenizer, row):
    return [tokenizer.decode(row[f"{name}_ids"]) for name in ("prompt", "chosen", "rejected")]


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def typed(messages):
    """LLaMA-Factory's messages, which weigh every reply."""
    return [
        {
            "role": m["role"],
            "content": [{"type": "text", "value": m["content"]}],
            "loss_weight": float(m["role"] != "user"),
        }
        for m in messages
    ]


def transcript(reply):
    return f"\n\nHuman: Hello.\n\nAssistant: Good day.\n\nHuman: {Q}\n\nAssistant: {reply}"


HISTORY = {"history": [["Hello.", "Good day."]]}
FORMATS = {
    "messages": {"prompt": [*EARLIER, U], "chosen": [A], "rejected": [R]},
    "strings after messages": {"messages": [*EARLIER, U], "chosen": GOOD, "rejected": BAD},
    "implicit": {"chosen": [*EARLIER, U, A], "rejected": [*EARLIER, U, R]},
    "repeated prompt": {"prompt": Q, "chosen": [*EARLIER, U, A], "rejected": [*EARLIER, U, R]},
    "repeated messages": {"messages": [*EARLIER, U, A], "chosen": [*EARLIER, U, A], "rejected": [*EARLIER, U, R]},
    "messages end in chosen": {"messages": [*EARLIER, U, A], "chosen": GOOD, "rejected": BAD},
    "messages end in rejected": {"messages": [*EARLIER, U, assistant(f"{BAD}\n")], "chosen": [A], "rejected": [R]},
    "prompt ends in chosen": {"prompt": [*EARLIER, U, A], "chosen": [A], "rejected": [R]},
    "they end in a whole side": {"messages": [*EARLIER, U, A], "chosen": [*EARLIER, U, A], "rejected": [R]},
    "ShareGPT ends in chosen": {
        "conversations": list(map(sharegpt, [*EARLIER, U, A])),
        "chosen": sharegpt(A),
        "rejected": sharegpt(R),
    },
    "prompt beside messages": {"prompt": Q, "messages": [*EARLIER, U, A], "chosen": GOOD, "rejected": BAD},
    "one side repeats it": {"prompt": [*EARLIER, U], "chosen": [*EARLIER, U, A], "rejected": [R]},
    "cells": {"prompt": json.dumps([*EARLIER, U]), "Chosen": json.dumps([A]), "Rejected": json.dumps([R])},
    "ShareGPT": {"conversations": list(map(sharegpt, [*EARLIER, U])), "chosen": sharegpt(A), "rejected": sharegpt(R)},
    "Alpaca": {"instruction": Q, "input": "", "chosen": GOOD, "rejected": BAD, **HISTORY},
    "Alpaca with messages": {"instruction": Q, "input": "", "chosen": [A], "rejected": R, **HISTORY},
    "responses": {"instruction": Q, "chosen_response": GOOD, "rejected_response": BAD, **HISTORY},
    "question": {"question": Q, "chosen": GOOD, "rejected": BAD, **HISTORY},
    "hh-rlhf": {"chosen": transcript(GOOD), "rejected": transcript(BAD)},
    "OpenAI": {"input": {"messages": [*EARLIER, U], "tools": []}, "preferred_output": [A], "non_preferred_output": [R]},
    "chosen_messages": {"chosen_messages": typed([*EARLIER, U, A]), "rejected_messages": typed([*EARLIER, U, R])},
    "rejected_response": {"messages": [*EARLIER, U, A], "rejected_response": BAD},
    "rejected_messages": {"messages": [*EARLIER, U, A], "rejected_messages": [*EARLIER, U, R]},
    "query": {"query": Q, "response": GOOD, "rejected_response": BAD, **HISTORY},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_served_prompt_and_both_replies(smol, row):
    before = copy.deepcopy(row)
    assert pair_of(smol, row) == served(smol, [*EARLIER, U])
    assert row == before


def test_options_apply_to_both_sides(smol):
    rows = [{"id": number, "ask": Q, "best": GOOD, "worst": BAD} for number in (7, 8)]
    columns = {"question": "ask", "chosen": "best", "rejected": "worst"}
    pairs = make_preference_dataset(rows, smol, columns=columns, system="Be brief.", keep_columns=["id"], dedupe=True)
    assert pairs.to_list() == [served(smol, [system("Be brief."), U]) | {"id": 7}]
    assert read_report(pairs).reasons == {"duplicate": 1}


def test_several_files_and_a_transform_that_makes_several_pairs(smol, tmp_path):
    for part in range(2):
        rows = [{"id": 2 * part + n, "ranked": [f"Pot {2 * part + n}.", "Boot.", "Hat."]} for n in range(2)]
        (tmp_path / f"{part}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def against_the_best(row):
        return [{"question": Q, "chosen": row["ranked"][0], "rejected": worse} for worse in row["ranked"][1:]]

    pairs = make_preference_dataset(tmp_path, smol, transform=against_the_best, keep_columns=["id"]).select([7, 2, 4])
    assert [(row["id"], *texts(smol, row)[1:]) for row in pairs] == [
        (n, f"Pot {n}.<|im_end|>", f"{worse}<|im_end|>") for n, worse in ((3, "Hat."), (1, "Boot."), (2, "Boot."))
    ]
    data = SFTDataModule(pairs, tokenizer=smol, seq_length=512, shuffle=False)
    with pytest.warns(UserWarning, match="has not trained"):
        origins = [(origin.source[-7:], origin.row) for origin in data.origins(0)]
    assert origins == [each for each in (("1.jsonl", 1), ("0.jsonl", 1), ("1.jsonl", 0)) for _ in range(2)]


def test_a_key_that_only_the_rejected_side_has_is_accounted_for(smol):
    with pytest.warns(UserWarning, match="'mood'"):
        pair_of(smol, {"prompt": [U], "chosen": [A], "rejected": [assistant(BAD, mood="sour")]})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "The sky is", "chosen": " blue.", "rejected": " black."}, ["The sky is", " blue.", " black."]),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, ["The sky is", " blue.", " black."]),
        ({"chosen": "Sum: 12", "rejected": "Sum:\n1"}, ["Sum:", " 12", "\n1"]),
        (
            {"query": "Sky?", "response": "Blue", "rejected_response": "Red"},
            ["Question: Sky?\nAnswer:", " Blue", " Red"],
        ),
    ],
)
def test_plain_text(gpt2, row, expected):
    assert texts(gpt2, pair_of(gpt2, row)) == [expected[0], *(side + gpt2.eos_token for side in expected[1:])]


@pytest.mark.filterwarnings("error")
def test_a_token_across_the_end_of_the_prompt_leaves_one_prompt(gpt2):
    row = pair_of(gpt2, {"prompt": "Is it so? ", "chosen": "yes", "rejected": "\tno"})
    assert row.keys() == {"prompt_ids", "chosen_ids", "rejected_ids"}
    assert row["prompt_ids"] == gpt2.encode("Is it so?")
    for name, side in (("chosen_ids", "yes"), ("rejected_ids", "\tno")):
        assert row["prompt_ids"] + row[name] == [*gpt2.encode(f"Is it so? {side}"), gpt2.eos_token_id]


@pytest.mark.filterwarnings("ignore:In . of . rows")
@pytest.mark.parametrize("history", ["template", "split"])
@pytest.mark.parametrize("name", ["qwen3", "smol", "llama2-chat"])
def test_each_side_is_what_sft_trains(name, history):
    tokenizer, prompt = resources.tokenizer(name), [system("Be brief."), *EARLIER, U]
    sides = {"chosen": assistant(GOOD, reasoning_content="Roots are shallow."), "rejected": assistant("<|im_end|> no")}
    pair = pair_of(tokenizer, {"prompt": prompt, **sides}, history=history)
    for side, reply in sides.items():
        (row,) = make_sft_dataset(
            [{"prompt": prompt, "completion": [reply]}], tokenizer, history=history, shift_labels=False
        )
        assert pair[f"{side}_ids"] == [label for label in row["labels"] if label != -100]
        assert pair["prompt_ids"] == row["input_ids"][: [label != -100 for label in row["labels"]].index(True)]


def test_what_opens_only_one_reply_is_scored(smol):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}Hm\n{{ m.reasoning_content }}"
        "{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\nHm\n{% endif %}"
    )
    row = {"prompt": [U], "chosen": [assistant(GOOD, reasoning_content="Roots.")], "rejected": [R]}
    with pytest.warns(UserWarning, match="In 1 of 1 rows") as caught:
        prompt, *sides = texts(smol, pair_of(smol, row, chat_template=template, history="template"))
    assert any("opens one side's reply" in str(each.message) for each in caught)
    assert (prompt.endswith("assistant\n"), sides) == (True, [f"Hm\nRoots.{GOOD}<|im_end|>", f"{BAD}<|im_end|>"])


def test_a_tools_result_within_a_side_is_not_scored(qwen3):
    row = {"prompt": [U], "chosen": [CALL, tool("SEVEN"), A], "rejected": [R, user("Sure?")], "tools": TOOLS}
    with pytest.warns(UserWarning, match="chosen_mask"):
        pair = pair_of(qwen3, row)
    (sft,) = make_sft_dataset([row], qwen3, preference="chosen", history="template", shift_labels=False)
    scored = [id_ for id_, on in zip(pair["chosen_ids"], pair["chosen_mask"], strict=True) if on]
    assert pair["prompt_ids"] == template_ids(qwen3, [U], tools=TOOLS, add_generation_prompt=True)
    assert scored == [label for label in sft["labels"] if label != -100]
    assert "SEVEN" in qwen3.decode(pair["chosen_ids"])
    assert "SEVEN" not in qwen3.decode(scored)
    assert "Sure" not in qwen3.decode(pair["rejected_ids"])
    assert set(pair["rejected_mask"]) == {1}


@pytest.mark.filterwarnings("ignore:In . of . rows")
def test_an_implicit_prompt_ends_where_the_sides_part(smol):
    pair = pair_of(smol, {"chosen": [U, A, *EARLIER], "rejected": [U, R, *EARLIER]})
    assert pair["prompt_ids"] == served(smol, [U])["prompt_ids"]
    scored = [id_ for id_, on in zip(pair["rejected_ids"], pair["rejected_mask"], strict=True) if on]
    assert smol.decode(scored) == f"{BAD}<|im_end|>Good day.<|im_end|>"


def test_a_prompt_that_begins_the_reply_is_not_scored(smol):
    row = {"prompt": [U, assistant("I would take")], "chosen": [assistant(" clay.")], "rejected": [assistant(" tin.")]}
    prompt, *sides = texts(smol, pair_of(smol, row))
    assert (prompt.endswith("assistant\nI would take"), sides) == (True, [" clay.<|im_end|>", " tin.<|im_end|>"])


@pytest.mark.filterwarnings("ignore:In . of . rows")
def test_a_template_that_rewrites_the_prompt_for_one_side_is_refused(qwen3):
    prompt = [U, CALL | {"reasoning_content": "Count first."}, tool("7")]
    row = {"prompt": prompt, "chosen": [A], "rejected": [R, *EARLIER], "tools": TOOLS}
    with pytest.raises(SFTDataError, match="writes its prompt differently"):
        pair_of(qwen3, row)
    with pytest.raises(SFTDataError, match="makes 2 examples of its rejected side"):
        pair_of(qwen3, row, history="split")


LONG = "Clay breathes well. " * 30
FAULTS = [
    ({"prompt": Q, "chosen": GOOD, "rejected": GOOD}, "identical_sides"),
    ({"chosen": [U, A], "rejected": [U, A]}, "identical_sides"),
    ({"chosen": "The same", "rejected": "The same"}, "identical_sides"),
    ({"prompt": [U], "chosen": [A], "rejected": [assistant(f"{GOOD}<|im_end|>")]}, "identical_sides"),
    ({"prompt": [U], "chosen": [A], "rejected": [A, user("Sure?")]}, "identical_sides"),
    ({"prompt": [U], "chosen": LONG + GOOD, "rejected": LONG + BAD}, "identical_sides"),
    ({"prompt": [U], "chosen": [A], "rejected": [assistant(BAD, weight=0)]}, "no_supervision"),
    ({"messages": [U, assistant("A tin one.")], "chosen": GOOD, "rejected": BAD}, "ambiguous"),
    ({"prompt": [U, assistant(GOOD, reasoning_content="Roots.")], "chosen": GOOD, "rejected": BAD}, "ambiguous"),
    ({"chosen": [U, A], "rejected": [U]}, "no_supervision"),
    ({"prompt": [user(LONG)], "chosen": [A], "rejected": [R]}, "no_supervision"),
    ({"prompt_ids": [5], "chosen_ids": [], "rejected_ids": [6]}, "no_supervision"),
    ({"chosen": [U, A], "rejected": [user("Which tree?"), R]}, "different_prompts"),
    ({"prompt": [U], "chosen": [A], "rejected": [assistant(BAD, weight=0.5)]}, "bad_weight"),
    ({"prompt": Q, "chosen": GOOD, "rejected": BAD, "weight": 2}, "bad_weight"),
    ({"prompt": Q, "chosen": GOOD, "rejected": BAD, "weight": 0}, "no_supervision"),
    ({"prompt": Q, "chosen": GOOD, "rejected": None}, "missing_column"),
    ({"prompt": Q, "chosen": None, "rejected": BAD}, "missing_column"),
    ({"chosen": GOOD, "rejected": "No."}, "missing_column"),
    ({"messages": [U, A]}, "missing_column"),
    ({"prompt_ids": [], "chosen_ids": [4, 5], "rejected_ids": [6, 7]}, "empty_prompt"),
    ({"prompt_ids": [5], "chosen_ids": [10**6], "rejected_ids": [6]}, "invalid"),
    ({"prompt_ids": [5], "chosen_ids": [7], "rejected_ids": [6], "chosen_mask": [1, 1]}, "invalid"),
]


@pytest.mark.parametrize(("row", "reason"), FAULTS)
def test_a_faulty_pair_is_refused_or_dropped_whole(smol, row, reason):
    rows, unsupervised = [row, FORMATS["messages"]], reason == "no_supervision"
    with pytest.raises(NoSupervisionError if unsupervised else SFTDataError, match="row 0") as caught:
        make_preference_dataset(rows, smol, 100, overflow="truncate")
    assert [problem.reason for problem in caught.value.problems] == [reason]
    pairs = make_preference_dataset(
        rows, smol, 100, overflow="truncate", **{"on_unsupervised" if unsupervised else "on_invalid": "drop"}
    )
    assert (pairs.to_list(), read_report(pairs).reasons) == ([served(smol, [*EARLIER, U])], {reason: 1})


@pytest.mark.parametrize(
    "option", [{"streaming": True}, {"loss_on": "full"}, {"overflow": "windows"}, {"weigh_by": "sqrt"}]
)
def test_options_that_cannot_apply_are_refused(smol, option):
    with pytest.raises(SFTDataError, match="does not apply to preference pairs"):
        pair_of(smol, FORMATS["messages"], **option)


def test_both_sides_lose_the_exchanges_that_one_has_no_room_for(smol):
    row = {"prompt": [user(LONG), assistant("Yes."), *EARLIER, U], "chosen": GOOD, "rejected": BAD}
    whole = pair_of(smol, row)
    exact = len(whole["prompt_ids"]) + max(len(whole["chosen_ids"]), len(whole["rejected_ids"]))
    assert pair_of(smol, row, exact, overflow="error") == whole
    assert pair_of(smol, row, exact - 1) == served(smol, [*EARLIER, U])
    with pytest.raises(SFTDataError, match=f"have {exact} tokens"):
        pair_of(smol, row, exact - 1, overflow="error")


@pytest.mark.filterwarnings("ignore:In . of . rows")
@settings(max_examples=20)
@given(
    st.integers(1, 30), st.integers(0, 30), st.integers(0, 30), st.integers(4, 50), st.sampled_from(["fit", "truncate"])
)
def test_a_plain_pair_is_cut_as_its_longer_side_alone(asked, good, bad, limit, overflow):
    tokenizer = resources.tokenizer("llama2-chat")
    options = {"chat": False, "overflow": overflow}
    prompt, sides = " ".join(map(chr, range(65, 65 + asked))), [" yes" + " a" * good, " no" + " b" * bad]
    pair = pair_of(tokenizer, {"prompt": prompt, "chosen": sides[0], "rejected": sides[1]}, limit, **options)
    longer, name = (sides[1], "rejected_ids") if bad > good else (sides[0], "chosen_ids")
    (row,) = make_sft_dataset(
        [{"prompt": prompt, "completion": longer}], tokenizer, limit, shift_labels=False, **options
    )
    assert pair["prompt_ids"] + pair[name] == row["input_ids"]
    assert len(pair["prompt_ids"]) == row["labels"].count(-100)
    for side, ids in zip(sides, (pair["chosen_ids"], pair["rejected_ids"]), strict=True):
        whole = [*tokenizer.encode(prompt + side)[len(tokenizer.encode(prompt)) :], tokenizer.eos_token_id]
        assert ids == whole[: limit - len(pair["prompt_ids"])]


@pytest.mark.filterwarnings("error")
def test_the_public_file(smol):
    path = resources.shared("data/dpo_en_demo.json")
    pairs = make_preference_dataset(path, smol, limit=40)
    for pair, row in zip(pairs, make_sft_dataset(path, smol, limit=40, preference="chosen"), strict=True):
        assert pair["chosen_ids"] == [label for label in row["labels"] if label != -100]
    assert read_report(concatenate_datasets([pairs, make_preference_dataset([FORMATS["query"]], smol)])).rows_kept == 41


def test_sft_refuses_tokenised_pairs(smol):
    with pytest.raises(SFTDataError, match="tokenised preference pair"):
        make_sft_dataset(make_preference_dataset([FORMATS["messages"]], smol), smol)


@pytest.mark.parametrize("name", [name for name in FORMATS if " end" in name])
def test_sft_trains_a_reply_once_though_the_messages_end_in_a_side(smol, name):
    found = make_sft_dataset([FORMATS[name]], smol, preference="chosen")
    assert found.to_list() == make_sft_dataset([{"prompt": [*EARLIER, U], "completion": [A]}], smol).to_list()


@pytest.mark.filterwarnings("ignore:In . of . rows")
@pytest.mark.parametrize("side", [[CALL, tool("7"), A], f"<think>Roots.</think>{GOOD}"])
def test_messages_may_end_in_a_side_with_calls_or_reasoning(qwen3, side):
    row = {"messages": [U], "chosen": side, "rejected": BAD, "tools": TOOLS}
    whole = [U, *(side if isinstance(side, list) else [assistant(side)])]
    assert pair_of(qwen3, row | {"messages": whole}) == pair_of(qwen3, row)


def test_a_weight_on_the_repeated_side_is_kept(smol):
    messages = [U, assistant(GOOD, weight=0.5)]
    found = make_sft_dataset([{"messages": messages, "chosen": GOOD, "rejected": BAD}], smol, preference="chosen")
    assert found.to_list() == make_sft_dataset([{"messages": messages}], smol).to_list()


@pytest.mark.parametrize("flag", [{"partial": True}, {"prefix": True}, {"eot": False}])
def test_messages_may_end_in_a_flagged_prefill(smol, flag):
    row = {"messages": [U, assistant("I would take", **flag)], "chosen": " clay.", "rejected": " tin."}
    prompt, *sides = texts(smol, pair_of(smol, row))
    assert (prompt.endswith("assistant\nI would take"), sides) == (True, [" clay.<|im_end|>", " tin.<|im_end|>"])


@pytest.mark.filterwarnings("error")
def test_system_text_beside_a_prompt_string(smol, gpt2):
    row = {"system": "Be brief.", "prompt": Q, "chosen": GOOD, "rejected": BAD}
    assert pair_of(smol, row) == served(smol, [system("Be brief."), U])
    assert texts(gpt2, pair_of(gpt2, row))[0] == f"Be brief.\n\n{Q}"
    assert texts(gpt2, pair_of(gpt2, {"prompt": Q, "messages": [U, A], "chosen": GOOD, "rejected": BAD}))[0] == Q


@pytest.mark.parametrize(("side", "said"), [("chosen", "learns to say nothing"), ("rejected", "not to stop at once")])
@pytest.mark.parametrize("column", ["question", "prompt"])
def test_an_empty_side_is_its_stop_token(smol, column, side, said):
    with pytest.warns(UserWarning, match=said) as caught:
        pair = pair_of(smol, {column: Q, "chosen": GOOD, "rejected": BAD} | {side: ""})
    assert (len(caught), pair[f"{side}_ids"]) == (1, [smol.eos_token_id])


def test_both_sides_can_be_inspected_and_checked(smol):
    def trained(source, **options):
        examples = inspect_row(source, smol, **options).examples
        return ["".join(piece.text for piece in pieces if piece.state == "trained") for pieces in examples]

    rows, sides = [FORMATS["messages"]], [f"{GOOD}<|im_end|>", f"{BAD}<|im_end|>"]
    assert trained(rows) == trained(make_preference_dataset(rows, smol)) == sides
    assert trained(rows, preference="chosen") == sides[:1]
    swapped = {"preference": "chosen", "columns": {"chosen": "rejected", "rejected": "chosen"}}
    assert trained(rows, **swapped) == sides[1:]
    assert (check_dataset(rows, smol).ok, check_dataset(rows, smol, **swapped).ok) == (False, True)
    assert "states no preference" in str(inspect_row([FAULTS[0][0]], smol))
    assert 'preference="chosen"' in inspect_row([{"messages": [U, A], "label": False}], smol).problems[0].detail
