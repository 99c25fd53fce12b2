"""From the weights that data and options ask for to the weight of each token."""

import json
import math
from decimal import Decimal
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import (
    NoSupervisionError,
    PromptCompletionSFTPreprocessingConfig,
    SFTDataError,
    check_dataset,
    inspect_row,
    make_preference_dataset,
    make_prompt_dataset,
    make_sft_dataset,
    read_report,
)
from tests import resources
from tests.chats import assistant, call, ids_of, system, user

END = "<|im_end|>"
POWERS = {"token": 0, "sqrt": 0.5, "example": 1}


def prepared(tokenizer, *rows, **options):
    rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
    return make_sft_dataset(rows, tokenizer, **{"shift_labels": False} | options)


def weights_of(row):
    return row.get("loss_weights") or [float(label != -100) for label in row["labels"]]


def weighed(tokenizer, row, **options):
    """(text, weight) for each trained stretch of the row's first example."""
    made = prepared(tokenizer, row, **options)[0]
    assert [weight != 0 for weight in weights_of(made)] == [label != -100 for label in made["labels"]]
    runs = groupby(zip(made["input_ids"], weights_of(made), strict=True), lambda cell: cell[1])
    return [(tokenizer.decode([id_ for id_, _ in run]), round(weight, 6)) for weight, run in runs if weight]


def text(words, **keys):
    return {"type": "text", "text": words, **keys}


@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss_scale", "train", "training", "loss_mask", "Weight"])
def test_a_message_and_a_part_take_a_weight_under_any_name(smol, key):
    reply = assistant([text("dos", **{key: 3}), text(" tres"), text(" no", **{key: 0})], **{key: 0.5})
    messages = [user("one"), assistant("uno", **{key: "0.25"}), user("two"), reply]
    assert weighed(smol, messages) == [(f"uno{END}", 0.25), ("dos", 1.5), (" tres", 0.5)]


ROWS = {
    "chat": {"messages": [user("one"), assistant("uno")]},
    "ShareGPT": {"conversations": [{"from": "human", "value": "one"}, {"from": "gpt", "value": "uno"}]},
    "Alpaca": {"instruction": "one", "output": "uno"},
    "plain": {"prompt": "one", "completion": " uno"},
    "text": {"text": "one uno"},
    "passage": {"context": "one uno " * 40, "question": "Which?", "answer": "uno"},
    "segments": {"segments": [{"text": "one", "label": False}, {"text": f" uno{END}", "label": True}]},
    "labels": {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
    "mask": {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]},
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_of_any_format_takes_a_weight(smol, name):
    row = ROWS[name]
    columns = [{"weight": 0.5}, {"sample_weight": "2"}, {"Loss_Weight": Decimal("0.25")}, {"weight": None}, {}]
    plain, made = prepared(smol, row, seq_length=64)[0], prepared(smol, *(row | own for own in columns), seq_length=64)
    assert list(made["input_ids"]) == [plain["input_ids"]] * 5
    assert list(made["labels"]) == [plain["labels"]] * 5
    assert list(made["loss_weights"]) == [[each * by for each in weights_of(plain)] for by in (0.5, 2, 0.25, 1, 1)]


@pytest.mark.parametrize("row", [ROWS["passage"], ROWS["labels"]], ids=["text", "tokens"])
def test_a_row_weight_may_be_mapped_or_ignored_and_0_and_1_are_no_fractions(smol, row):
    plain = prepared(smol, row, seq_length=64)[0]
    mapped = prepared(smol, row | {"meta": {"score": 0.5}}, seq_length=64, columns={"weight": "meta.score"})
    assert mapped[0]["loss_weights"] == [each / 2 for each in weights_of(plain)]
    assert prepared(smol, row | {"weight": 0.5}, seq_length=64, ignore=["weight"])[0] == plain
    assert prepared(smol, row | {"weight": 1.0}, seq_length=64)[0] == plain
    with pytest.raises(NoSupervisionError, match=r"row 1.*weight is 0"):
        prepared(smol, row, row | {"weight": 0})


def test_bridges_pairs_take_a_row_weight(gpt2):
    config = PromptCompletionSFTPreprocessingConfig(prompt_column="q", completion_column="a")
    assert weighed(gpt2, {"q": "one", "a": "two", "weight": 0.5}, preprocessing=config) == [("two<|endoftext|>", 0.5)]


def test_a_weight_on_a_request_trains_it_and_overrides_loss_on(smol):
    messages = [user("one", weight=0.1), assistant("uno", weight=2), user("two"), assistant("dos")]
    expected = [(f"one{END}", 0.1), (f"uno{END}", 2), (f"dos{END}", 1)]
    assert weighed(smol, messages) == weighed(smol, messages, loss_on="last_turn") == expected
    assert [each for each in weighed(smol, messages, loss_on="full") if each[1] != 1] == expected[:2]


def test_ranges_segments_and_switches(smol):
    detail = [{"begin_offset": 0, "end_offset": 2, "train": True}, {"begin_offset": 7, "end_offset": 11, "weight": 4}]
    reply = assistant("uno dos tres", weight=0.5, train=True, train_detail=detail)
    assert weighed(smol, [user("one"), reply]) == [("uno", 0.5), (f" tres{END}", 2)]
    pieces = [{"text": "a", "label": False}, {"text": " b", "label": True, "weight": 0.5}, {"text": END, "weight": 2}]
    assert weighed(smol, {"segments": pieces, "weight": 3}) == [(" b", 1.5), (END, 6)]


def test_a_token_of_two_parts_takes_the_greater_weight(smol):
    for first, second in ((0.5, 2), (2, 0.5), (1, 0.5), (0.5, 1)):
        reply = assistant([text("hel", weight=first), text("lo world", weight=second)])
        assert dict(weighed(smol, [user("one"), reply])).get("hello", second) == max(first, second)


def test_reasoning_and_calls_may_weigh_otherwise_than_the_text(qwen3):
    reply = assistant([{"type": "reasoning", "text": "Hm", "weight": 0.25}, text("Yes")])
    assert weighed(qwen3, [user("one"), reply]) == [("<think>\nHm\n</think>\n\n", 0.25), (f"Yes{END}", 1)]
    entry = {"role": "function_call", "content": json.dumps(call({"item": "fig"})["function"])}
    turn, plain = ([user("one"), assistant("Wait", weight=1), entry | {"weight": weight}] for weight in (2, 1))
    assert prepared(qwen3, turn)[0]["labels"] == prepared(qwen3, plain)[0]["labels"]
    (said, one), (called, two) = weighed(qwen3, turn)
    assert (said.endswith("Wait"), one, called.lstrip().startswith("<tool_call>"), two) == (True, 1, True, 2)


@pytest.mark.parametrize("key", ["loss_mask", "loss_weights", "weights", "loss_scale"])
def test_token_rows_take_a_weight_for_each_token(gpt2, key):
    row = {"input_ids": [5, 6, 7, 8, 9], key: [0.5, 0.25, 0, 2, 1]}
    assert prepared(gpt2, row)[0]["loss_weights"] == [0, 0.25, 0, 2, 1]
    assert prepared(gpt2, row, shift_labels=True, pad=True, seq_length=6)[0]["loss_weights"] == [0.25, 0, 2, 1, 0, 0]
    assert prepared(gpt2, row | {"labels": [6, 7, 8, -100, 3]})[0]["loss_weights"] == [0, 0.5, 0.25, 0, 0, 1]
    assert list(prepared(gpt2, row | {"seq_start_id": [0, 3]})["loss_weights"]) == [[0, 0.5, 0.25], [0, 2]]
    assert prepared(gpt2, row | {"completion_mask": [0, 0, 0, 1, 1], "weight": 2})[0]["loss_weights"] == [0, 0, 0, 4, 2]


@pytest.mark.parametrize("bad", [-0.5, math.inf, math.nan, "nan", "heavy", [0.5], 1e300, 1e-60])
def test_a_bad_weight_is_refused_with_its_file_and_row(smol, tmp_path, bad):
    rows = [
        ROWS["chat"] | {"weight": bad},
        ROWS["labels"] | {"weight": bad},
        {"messages": [user("one"), assistant("uno", weight=bad)]},
        {"messages": [user("one"), assistant([text("uno", loss_weight=bad), text(" dos")])]},
        {"segments": [{"text": "a b", "label": True, "weight": bad}]},
        {"input_ids": [5, 6], "loss_mask": [0, bad]},
    ]
    (tmp_path / "bad.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [ROWS["chat"], *rows]))
    with pytest.raises(SFTDataError, match=r"bad\.jsonl") as caught:
        make_sft_dataset(tmp_path / "bad.jsonl", smol)
    assert [problem.origin.row for problem in caught.value.problems] == [1, 2, 3, 4, 5, 6]
    assert read_report(prepared(smol, ROWS["chat"], *rows, on_invalid="drop")).rows_dropped == 6


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ([user("a"), assistant("b", loss=2.3)], {}, "0 or 1"),
        ([user("a", loss_scale=0.5), assistant("b")], {}, "only to a reply"),
        ([user("a"), assistant("b", weight=0.5, loss_weight=1)], {}, "disagree"),
        ([user("a"), assistant("b", weight=0.5, train=False)], {}, "disagree"),
        (ROWS["chat"] | {"weight": 2, "sample_weight": 3}, {}, "disagree"),
        (ROWS["chat"] | {"quality_weight": 2}, {}, 'columns={"weight": "quality_weight"}'),
        (ROWS["chat"] | {"loss_weights": [0, 2]}, {}, "nothing reads"),
        (ROWS["chat"] | {"weight": 2}, {"keep_columns": ["weight"]}, "cannot carry"),
        (ROWS["chat"], {"prompt_weight": -1}, "at least 0"),
        (ROWS["chat"], {"prompt_weight": 0.1, "loss_on": "full"}, "nothing to apply to"),
        ([user("a"), assistant("b", weight=0)], {"prompt_weight": 0.1}, "no supervised token"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(smol, row, options, words):
    with pytest.raises(SFTDataError, match=words):
        prepared(smol, row, **options)


WEIGHT = st.sampled_from([None, 0, 1, 0.25, 3])


@settings(max_examples=20)
@given(
    turns=st.lists(st.tuples(WEIGHT, WEIGHT, st.integers(1, 4)), max_size=3),
    row_weight=st.sampled_from([1, 0.5]),
    prompt_weight=st.sampled_from([0, 0.125]),
    weigh_by=st.sampled_from(list(POWERS)),
    lost=st.integers(0, 2),
    shifted=st.booleans(),
)
def test_weights_multiply_as_written_out_by_hand(turns, row_weight, prompt_weight, weigh_by, lost, shifted):
    smol = resources.tokenizer("smol")
    messages = [system("Be brief.")]
    for asked, said, words in [*turns, (None, 2, 3)]:
        messages += [user("Go on", weight=asked), assistant("yes" + " yes" * words, weight=said)]
    ids, weights = [], []
    for message in messages:
        own = message.get("weight")
        own = own if own is not None else 1 if message["role"] == "assistant" else prompt_weight
        header = "\n" * bool(ids) + f"<|im_start|>{message['role']}\n"
        for piece, weight in ((header, prompt_weight), (message["content"] + END, own)):
            ids += ids_of(smol, piece)
            weights += [weight] * len(ids_of(smol, piece))
    weights = np.array([0, *weights[1 : len(ids) - lost]])
    expected = weights * row_weight / np.count_nonzero(weights) ** POWERS[weigh_by]
    options = {"prompt_weight": prompt_weight, "weigh_by": weigh_by, "shift_labels": shifted, "overflow": "cut"}
    made = prepared(smol, {"messages": messages, "weight": row_weight}, seq_length=len(weights), **options)[0]
    assert made["input_ids"] == ids[: len(weights) - shifted]
    assert weights_of(made) == pytest.approx(expected[int(shifted) :].tolist())


@pytest.mark.parametrize(
    "options",
    [
        {"history": "split"},
        {"history": "rounds"},
        {"overflow": "windows", "seq_length": 60},
        {"seq_length": 60},
        {"loss_on": "last_turn"},
    ],
    ids=str,
)
def test_weights_change_no_token_and_each_example_is_scaled_alone(qwen3, options):
    def conversation(weight):
        turns = [(user(f"Count to {n}"), assistant(f"Up to {n}", reasoning_content="Easy")) for n in range(4)]
        turns[1] = (user("secret", weight=0), assistant("wrong", weight=0))
        return [message for turn in turns for message in turn] + [user("End"), assistant("Bye", weight=weight)]

    plain = prepared(qwen3, conversation(1), **options)
    made = prepared(qwen3, conversation(4), prompt_weight=0.5, weigh_by="example", **options)
    assert list(made["input_ids"]) == list(plain["input_ids"])
    for before, after in zip(plain, made, strict=True):
        ids, was_trained = np.array(after["input_ids"]), np.array(before["labels"]) != -100
        weights = (np.array(after["loss_weights"]) * np.count_nonzero(after["loss_weights"])).round(4)
        assert set(weights[was_trained]) <= {1, 4}
        assert set(weights[~was_trained]) == {0, 0.5}
        assert ("Bye" in qwen3.decode(ids[weights == 4])) == ("Bye" in qwen3.decode(ids))
        prompt, untrained = qwen3.decode(ids[weights == 0.5]), qwen3.decode(ids[weights == 0])
        assert "secret" not in prompt
        assert "wrong" not in prompt
        assert "Count" not in untrained
        assert "Up to" not in untrained


def test_the_prompt_of_plain_text_and_of_token_rows(gpt2):
    row = {"prompt": "one two three", "completion": " four"}
    assert weighed(gpt2, row, prompt_weight=0.1) == [(" two three", 0.1), (" four<|endoftext|>", 1)]
    assert weighed(gpt2, row, prompt_weight=0.1, skipped_tokens=ids_of(gpt2, " two"))[0] == (" three", 0.1)
    row = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, -100]}
    assert prepared(gpt2, row, prompt_weight=0.5)[0]["loss_weights"] == [0, 0.5, 1, 0]
    assert prepared(gpt2, row | {"weight": 4}, prompt_weight=0.5)[0]["loss_weights"] == [0, 2, 4, 0]


def test_prompts_for_generation_ignore_weights(smol):
    rows = [ROWS["chat"] | {"weight": weight} for weight in (0, 0.5)]
    made = make_prompt_dataset(rows, smol, weigh_by="sqrt", prompt_weight=0.1)
    assert made.to_list() == make_prompt_dataset([ROWS["chat"]] * 2, smol).to_list()


def test_pairs_refuse_weights(smol):
    pair = {"prompt": "one " * 20, "chosen": " uno", "rejected": " dos"}
    for row, options in (
        ({"weight": 0.5}, {}),
        ({"weight": 0}, {}),
        ({}, {"weigh_by": "sqrt"}),
        ({}, {"prompt_weight": 1}),
    ):
        with pytest.raises(SFTDataError, match=r"weigh|no supervised"):
            make_preference_dataset([pair | row], smol, 16, **options)


def test_check_tells_repeats_by_weight_but_finds_a_leak_whatever_its_weight(smol):
    rows = [ROWS["chat"] | {"weight": weight} for weight in (0.5, 2, 0.5, 1)]
    report = check_dataset(rows, smol, val=[ROWS["chat"]])
    assert {each.kind: len(each) for each in report.findings} == {"duplicate": 1, "validation_overlap": 4}
    assert report.totals.supervised_tokens == read_report(prepared(smol, *rows)).supervised_tokens
    assert len(prepared(smol, *rows, dedupe=True)) == 3


def test_inspect_and_the_page_show_weights(smol):
    row = {"messages": [user("one"), assistant([text("uno", weight=0.1), text(" dos")])], "weight": 2}
    shown = inspect_row([row], smol)
    weights = [piece.weight for piece in shown.examples[0] for _ in piece.ids]
    assert weights == pytest.approx(prepared(smol, row)[0]["loss_weights"])
    lines = [line.split() for line in repr(shown).splitlines() if "┃" in line]
    assert lines == [["TRAINED", "×0.2", "┃", "uno"], ["TRAINED", "×2", "┃", f"·dos⟦{END}⟧"]]
    for page in (shown._repr_html_(), check_dataset([row], smol)._repr_html_()):
        assert ">×0.2</small>" in page
        assert ">×2</small>" in page
    assert "×" not in repr(inspect_row([ROWS["chat"]], smol)) + inspect_row([ROWS["chat"]], smol)._repr_html_()
