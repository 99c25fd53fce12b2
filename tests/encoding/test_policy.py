"""Which turns are trained, how history is rendered, and what is cut."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import NoSupervisionError, SFTDataError, make_sft_dataset, read_report
from tests import resources
from tests.chats import TOOLS, assistant, call, chat, runs, system, template_ids, tool, trained_texts, user
from tests.encoding.encoded import snapshot

END = "<|im_end|>"
TWO = [user("one"), assistant("uno"), user("two"), assistant("dos")]


def test_loss_on(smol):
    assert trained_texts(smol, chat(smol, *TWO)[0]) == [f"uno{END}", f"dos{END}"]
    assert trained_texts(smol, chat(smol, *TWO, loss_on="last_turn")[0]) == [f"dos{END}"]
    assert chat(smol, *TWO, loss_on="full")[0]["labels"] == [-100, *template_ids(smol, TWO)[1:]]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("flag", ["train", "weight", "loss_weight"])
def test_a_flag_overrides_loss_on(smol, flag, fast):
    off, on = {flag: 0}, {flag: 1}
    assert trained_texts(smol, chat(smol, *TWO[:3], assistant("dos", **off), fast=fast)[0]) == [f"uno{END}"]
    row = chat(smol, user("one", **on), assistant("uno", **on), *TWO[2:], loss_on="last_turn", fast=fast)[0]
    assert trained_texts(smol, row) == [f"one{END}", f"uno{END}", f"dos{END}"]
    row = chat(smol, user("one", **off), assistant("uno", **off), *TWO[2:], loss_on="full", fast=fast)[0]
    assert [smol.decode(ids) for trained, ids in runs(row) if not trained] == ["<|im_start|>", f"one{END}", f"uno{END}"]
    with pytest.raises(SFTDataError, match=r"row 0.*-0\.5"):
        chat(smol, user("one"), assistant("uno", **{flag: -0.5}))


def test_a_chat_with_no_trained_turn_is_refused_but_an_empty_reply_is_not(smol):
    for messages in ([user("one")], [user("one"), assistant("uno", train=False)]):
        with pytest.raises(NoSupervisionError, match=r"row 0.*supervised token"):
            chat(smol, *messages)
    assert trained_texts(smol, chat(smol, user("one"), assistant(""))[0]) == [END]


def test_a_late_system_message(smol):
    messages = [*TWO[:2], system("now French"), *TWO[2:]]
    with pytest.raises(ValueError, match="System messages must be at index 0"):
        chat(smol, *messages)
    row = chat(smol, *messages, allow_late_system=True)[0]
    assert row["input_ids"] == template_ids(smol, messages)
    assert trained_texts(smol, row) == [f"uno{END}", f"dos{END}"]


def test_template_arguments_by_row(qwen3):
    rows = [{"messages": TWO[:2]}, {"messages": TWO[:2], "chat_template_kwargs": {"enable_thinking": True}}]
    dataset = make_sft_dataset(rows, qwen3, shift_labels=False, chat_template_kwargs={"enable_thinking": False})
    assert [trained_texts(qwen3, row) for row in dataset] == [[f"uno{END}"], [f"<think>\n\n</think>\n\nuno{END}"]]


@pytest.mark.parametrize(
    "reply", ["<think>\nhm\n</think>\n\nuno", "hm\n</think>\n\nuno", "<tool_call>\n{}\n</tool_call>"]
)
def test_a_reply_keeps_its_own_inline_tags(qwen3, reply):
    messages = [user("one"), assistant(reply)]
    assert chat(qwen3, *messages)[0]["input_ids"] == template_ids(qwen3, messages)


def test_split_adds_nothing_where_history_stands(smol):
    assert list(chat(smol, *TWO, history="split")) == list(chat(smol, *TWO))


def test_split_trains_each_reply_once_after_its_own_prompt(qwen3):
    messages = [system("be kind")]
    for n in range(3):
        messages += [user(f"q{n}"), assistant("", reasoning_content=f"r{n}", tool_calls=[call({"item": n})])]
        messages += [tool(f"t{n}"), assistant(f"a{n}", reasoning_content=f"s{n}")]
    dataset = chat(qwen3, *messages, tools=TOOLS, history="split")
    assert len(dataset) == 3
    found = []
    for row in dataset:
        context = []
        for trained, ids in runs(row):
            found += [(context, context + ids)] if trained else []
            context = context + ids
    assert found == [
        (
            template_ids(qwen3, messages[:index], tools=TOOLS, add_generation_prompt=True),
            template_ids(qwen3, messages[: index + 1], tools=TOOLS)[:-1],
        )
        for index in range(2, len(messages), 2)
    ]


def test_rounds_are_rendered_alone(qwen3):
    row = chat(qwen3, system("s"), *TWO, history="rounds")[0]
    assert row["input_ids"] == template_ids(qwen3, [system("s"), *TWO[:2]]) + template_ids(qwen3, TWO[2:])
    assert trained_texts(qwen3, row) == [f"<think>\n\n</think>\n\n{reply}{END}\n" for reply in ("uno", "dos")]


def test_normalised_and_split_characters(qwen3):
    messages = [user("cafe\u0301 🦩"), assistant("🦩e\u0301𒀀")]
    row = chat(qwen3, *messages, chat_template_kwargs={"enable_thinking": False})[0]
    assert row["input_ids"] == template_ids(qwen3, messages)
    assert trained_texts(qwen3, row) == [f"🦩é𒀀{END}"]


def test_rows_and_tokenizer_are_left_alone(smol):
    tokenizer = copy.deepcopy(smol)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=64)
    before = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template
    rows = [{"messages": [user("a <|im_end|>"), assistant("b")]}]
    original = copy.deepcopy(rows)
    assert list(make_sft_dataset(rows, tokenizer, fast=False)) == list(make_sft_dataset(rows, smol))
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, rows) == (*before, original)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("change", ["tools.clear()", "tools[0].pop('type')", "dict.clear(tools[0])"])
def test_a_template_cannot_alter_the_callers_tools(smol, change, fast):
    row = {"messages": TWO, "tools": copy.deepcopy(TOOLS)}
    template = "{% if tools %}{{ " + change + " }}{% endif %}" + smol.chat_template
    with pytest.raises(SFTDataError, match=r"clear|pop"):
        make_sft_dataset([row], smol, chat_template=template, fast=fast)
    assert row["tools"] == TOOLS


def test_overflow_modes(smol):
    rows = [{"messages": TWO[:2]}, {"messages": TWO}]
    short, whole = template_ids(smol, TWO[:2]), template_ids(smol, TWO)
    limit = len(whole) - 3

    def ids(overflow):
        return list(make_sft_dataset(rows, smol, limit, overflow=overflow, shift_labels=False)["input_ids"])

    assert [ids(mode) for mode in ("truncate", "cut", "drop", "keep")] == [
        [short, short], [short, whole[:limit]], [short], [short, whole],
    ]  # fmt: skip
    with pytest.raises(SFTDataError, match=f"row 1: it has {len(whole)} tokens"):
        ids("error")


def test_a_call_stays_with_its_result(qwen3):
    calling = [user("two"), assistant("", tool_calls=[call({"item": "a"})]), tool("1"), assistant("dos")]
    limit = len(template_ids(qwen3, TWO[:2] + calling)) - 4
    assert chat(qwen3, *TWO[:2], *calling, seq_length=limit, overflow="truncate", history="template")[0][
        "input_ids"
    ] == template_ids(qwen3, TWO[:2])


@settings(max_examples=60)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(32, 130), st.booleans())
def test_truncation_keeps_the_most_exchanges_that_fit(smol, sizes, limit, last_turn):
    exchanges = [[user(f"q{n}"), assistant(f"a{n}" + " x" * size)] for n, size in enumerate(sizes)]
    options = [exchanges[n:] if last_turn else exchanges[: len(sizes) - n] for n in range(len(sizes))]
    renders = [template_ids(smol, [system("s"), *(m for pair in kept for m in pair)]) for kept in options]
    messages = [message for pair in exchanges for message in pair]
    loss_on = "last_turn" if last_turn else "assistant"
    row = chat(snapshot("smol"), system("s"), *messages, seq_length=limit, loss_on=loss_on, overflow="truncate")[0]
    assert row["input_ids"] == next(ids for ids in renders if len(ids) <= limit)


@pytest.mark.filterwarnings("ignore:In .* rows, the chat template")
def test_every_shared_file_loads_whole():
    expected = {"xquad": 1190, "gsm8k": 7473, "alpaca": 999, "glaive": 300, "reason": 50, "dpo": 300}
    for path in sorted(resources.shared("data").iterdir()):
        report = read_report(
            make_sft_dataset(path, snapshot("qwen3"), preference="chosen" if "dpo" in path.name else None)
        )
        rows = next((count for start, count in expected.items() if path.name.startswith(start)), 500)
        assert (report.rows_read, report.rows_kept) == (rows, rows)


def test_reasoning_tags_mentioned_in_a_reply_stay_text(qwen3):
    reply = "Use <think> and </think> tags"
    dataset = chat(qwen3, user("one"), assistant(reply), chat_template_kwargs={"enable_thinking": False})
    assert trained_texts(qwen3, dataset[0]) == [reply + END]
    assert read_report(dataset).notes == {"escaped_control_token": 1, "escaped_in_reply": 1}


def test_split_keeps_flagged_requests_when_every_reply_is_rewritten(qwen3):
    dataset = chat(qwen3, *TWO[:2], user("two", train=True), history="split")
    assert [trained_texts(qwen3, row) for row in dataset] == [[f"<think>\n\n</think>\n\nuno{END}"], [f"two{END}"]]


def test_the_report_describes_what_truncation_kept(qwen3):
    first = [user("one"), assistant("uno", reasoning_content="hm")]
    dataset = chat(
        qwen3, *first, user("two " * 50), assistant("dos"), seq_length=40, overflow="truncate", history="template"
    )
    assert dataset[0]["input_ids"] == template_ids(qwen3, first)
    assert read_report(dataset).notes == {"truncated": 1, "replies_cut_off": 1}


def test_full_loss_trains_the_replies_in_a_prompt(smol):
    row = make_sft_dataset([{"prompt": TWO[:3], "completion": TWO[3:]}], smol, loss_on="full", shift_labels=False)[0]
    assert row["labels"] == [-100, *template_ids(smol, TWO)[1:]]


def test_an_empty_reply_with_no_target_left_is_counted_not_refused(smol):
    rows = [{"messages": TWO[:2]}, {"messages": [user("one " * 99), assistant("")]}]
    assert read_report(make_sft_dataset(rows, smol, 64, overflow="truncate")).reasons == {"empty": 1}


@pytest.mark.parametrize("row", [{"messages": []}, {"prompt": [], "completion": TWO[1:2]}])
def test_a_row_with_no_messages_is_dropped_only_when_asked(smol, row):
    with pytest.raises(SFTDataError, match=r"row 1.*empty"):
        make_sft_dataset([{"messages": TWO}, row], smol)
    assert read_report(make_sft_dataset([{"messages": TWO}, row], smol, on_invalid="drop")).reasons == {
        "no_messages": 1
    }


def test_results_nested_in_a_reply_are_refused(smol):
    with pytest.raises(SFTDataError, match=r"row 0.*'tool_responses'"):
        chat(smol, user("one"), assistant("uno", tool_responses=[{"name": "stock", "response": "40"}]))


def test_full_loss_never_refuses_an_extra_example_that_is_cut(qwen3):
    dataset = chat(
        qwen3, user("one " * 50), *TWO[1:], seq_length=20, history="split", loss_on="full", overflow="truncate"
    )
    assert (len(dataset), read_report(dataset).notes["example_dropped"]) == (1, 1)
