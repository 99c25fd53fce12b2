"""Every column and message key is used, quietly listed, warned of, or an error; alike in all ways in."""

import json
import re
import warnings

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataError, check_dataset, make_sft_dataset, read_report
from tests import resources
from tests.command import main
from tests.encoding.encoded import snapshot
from tests.training import toy

SHOWS_MOOD = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'user' %}{{ m.mood }}{% endif %}{{ m.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    return snapshot("smol")


def chat(reply="Twice a week.", asked=None, said=None, **columns):
    request = {"role": "user", "content": "How often do I water basil?", **(asked or {})}
    return {"messages": [request, {"role": "assistant", "content": reply, **(said or {})}], **columns}


def told(rows, tokenizer, **options):
    """The error or the warnings, which `check` and a stream must agree with."""
    results = []
    for streaming in (False, True):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                list(make_sft_dataset(rows, tokenizer, streaming=streaming, **options))
                results.append(("warning" if caught else "quiet", [str(each.message) for each in caught]))
            except SFTDataError as error:
                results.append(("error", [str(error)]))
    severities = {finding.severity for finding in check_dataset(rows, tokenizer, **options).findings}
    checked = next((level for level in ("error", "warning") if level in severities), "quiet")
    assert results[0][0] == results[1][0] == checked
    return results[0]


@pytest.mark.parametrize(
    ("name", "values", "level"),
    [
        ("id", [0, 1], "quiet"),
        ("prompt_id", ["a", "b"], "quiet"),
        ("sourceName", ["forum", "wiki"], "quiet"),
        ("reward_model", ["large", "small"], "quiet"),
        ("Unnamed: 0", [0, 1], "quiet"),
        ("whence", ["https://example.com/a", "https://example.com/b"], "quiet"),
        ("language", ["en", "no"], "quiet"),
        ("metadata", [{"source": "x", "num_turns": 2}] * 2, "quiet"),
        ("final", ["Twice a week.", "Daily."], "quiet"),
        ("previous_response_id", ["r1", "r2"], "warning"),
        ("score", [3.5, 4], "warning"),
        ("hint", ["Think of the soil.", "Think of the sun."], "warning"),
        ("source", ["a long text that is no name of a source but the very thing to be translated"] * 2, "warning"),
        ("is_short", [True, False], "warning"),
        ("is_correct", [True, True], "warning"),
        ("num_passed", [0, 5], "warning"),
        ("error_type", ["wrong_answer", None], "warning"),
        ("tags", [["rejected"], ["fine"]], "warning"),
        ("image_id", ["coco/1", "coco/2"], "warning"),
        ("image_name", ["coco/1.jpg", "coco/2.jpg"], "error"),
        ("herb", ["basil", "basil"], "warning"),
        ("type", ["rejected", "chosen"], "error"),
        ("solution_is_valid", ["No", "Incomplete"], "error"),
        ("is_correct", [True, False], "error"),
        ("reward", [1.0, 0.0], "error"),
        ("verdict", ["good", "bad"], "error"),
        ("discard", ["no", "yes"], "error"),
        ("quality_weight", [1, 0.5], "error"),
        ("loss_weights", [[1, 0.5], [0, 1]], "error"),
    ],
)
def test_columns(tokenizer, name, values, level):
    rows = [chat(reply, **{name: value}) for reply, value in zip(["Twice a week.", "Daily."], values, strict=True)]
    found, messages = told(rows, tokenizer)
    assert found == level
    assert all(f"'{name}'" in message and f'ignore=["{name}"]' in message for message in messages)
    assert len(messages) == (level != "quiet")
    assert told(rows, tokenizer, ignore=[name]) == ("quiet", [])


@pytest.mark.parametrize(
    ("name", "values", "level"),
    [
        ("message_id", [0, 1], "quiet"),
        ("turn", [0, 1], "quiet"),
        ("round", [0, 1], "quiet"),
        ("mood", ["calm", "glad"], "warning"),
        ("glorp", [True, True], "warning"),
        ("redacted", [True, False], "warning"),
        ("glorp", [1, 0], "error"),
        ("good_turn", [1, 0], "error"),
        ("type", ["right", "wrong"], "error"),
        ("skip", [None, True], "error"),
        ("token_weight", [0.2, 3], "error"),
    ],
)
def test_keys_of_replies(tokenizer, name, values, level):
    rows = [chat(f"Reply {number}.", said={name: value}) for number, value in enumerate(values)]
    assert told(rows, tokenizer)[0] == level
    assert told(rows, tokenizer, ignore=[name]) == ("quiet", [])


@settings(max_examples=15)
@given(st.from_regex("z[a-y]{4,8}", fullmatch=True), st.sampled_from([(True, False), (0, 1), ("no", "yes")]))
def test_a_flag_that_nobody_has_heard_of_is_noticed_across_files(tmp_path_factory, tokenizer, name, values):
    rows = [chat(f"Reply {number}.", said={name: value}) for number, value in enumerate(values)]
    level, [message] = told(
        toy.write_files(tmp_path_factory.mktemp("rows"), rows, [1, 1]), tokenizer, on_invalid="drop"
    )
    assert level == "error"
    assert f"00.jsonl, row 0, line 1: the message key '{name}' flags some replies" in message


def test_a_key_counts_as_used_where_the_template_reads_it(tokenizer):
    assert told([chat(asked={"mood": "calm"})], tokenizer, chat_template=SHOWS_MOOD)[0] == "quiet"
    assert told([chat(said={"mood": "calm"})], tokenizer, chat_template=SHOWS_MOOD)[0] == "warning"
    variables = chat(chat_template_kwargs={"tone": "dry"})
    assert told([variables], tokenizer, chat_template="{{ tone }}" + SHOWS_MOOD)[0] == "quiet"
    assert "template variable 'tone'" in told([variables], tokenizer)[1][0]


def test_fields_that_other_ways_of_reading_leave(tokenizer):
    tool = {"name": "water", "parameters": {}}
    assert "'tools'" in told([{"prompt": "a", "completion": " b", "tools": [tool]}], tokenizer, chat=False)[1][0]
    assert told([row | {"text": "kept by map"} for row in toy.rows(2)], tokenizer)[0] == "quiet"
    assert told([row | {"label": False} for row in toy.rows(2)], tokenizer)[0] == "error"
    assert told([chat(hint="Think of the soil.")], tokenizer, keep_columns=["hint"])[0] == "quiet"
    assert "'meta.passed'" in told([chat(meta={"id": 1, "passed": False})], tokenizer)[1][0]
    assert told([chat(meta='{"passed": false}')], tokenizer)[0] == "error"


def test_a_failed_tool_call_is_no_verdict_on_its_row():
    call = {"type": "tool_use", "id": "t", "name": "water", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "Dry tap.", "status": "failed"}
    row = chat([call])
    row["messages"] += [{"role": "user", "content": [result]}, {"role": "assistant", "content": "The tap is dry."}]
    level, [message] = told([row], snapshot("qwen3"), history="split", chat_template_kwargs={"enable_thinking": False})
    assert (level, "'messages.status'" in message) == ("warning", True)


@pytest.mark.parametrize("name", ["gold_reply", "ground_truth", "answer_key"])
def test_a_reply_left_in_a_column_is_an_error(tokenizer, name):
    row = chat(**{name: "Morning"})
    row["messages"].append({"role": "user", "content": "Morning or evening?"})
    level, [message] = told([row], tokenizer)
    assert (level, f"'{name}' looks like the reply" in message) == ("error", True)
    assert f"unused columns ['{name}']" in told([row | {"messages": row["messages"][:1]}], tokenizer)[1][0]


FERNS = "Ferns root widely, and so they like a shallow pot."
ASKED = {"question": "Do ferns like a shallow pot?", "answer": "Yes"}
LETTERED = {"question": "Which suits a fern?", "answer": "B"}


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({**ASKED, "passage": FERNS}, "passage"),
        ({**ASKED, "contexts": [FERNS, FERNS]}, "contexts"),
        ({"leaflet": FERNS, **ASKED}, "leaflet"),
        ({"instruction": "Shorten the memo.", "output": "Pot it low.", "memo": FERNS}, "memo"),
        ({"instruction": "Answer.", **ASKED}, "question"),
        ({**LETTERED, "choices": {"text": ["Tin", "Clay"], "label": ["A", "B"]}}, "choices"),
        ({**LETTERED, "option_a": "Tin", "option_b": "Clay"}, "option_b"),
        (chat("Ferns like it shallow.", context=FERNS), "context"),
        (chat(documents=[{"text": FERNS}]), "documents"),
        (chat(said={"function_calls": "water(bed=1)"}), "function_calls"),
    ],
)
def test_a_field_that_the_reply_rests_on_is_an_error(tokenizer, row, name):
    for _ in range(2):  # The second start is warm.
        level, [message] = told([row], tokenizer)
        assert (level, f'ignore=["{name}"]' in message) == ("error", True)


@pytest.mark.parametrize(
    "row",
    [
        {**ASKED, "passage": FERNS},
        {"instruction": "Shorten the memo.", "output": "Pot it low.", "memo": FERNS},
        {"prompt": "Shorten the memo.", "completion": "Pot it low.", "memo": FERNS},
    ],
)
def test_the_remedy_for_a_needed_column_works(tokenizer, row):
    columns = json.loads(re.search(r"columns=(\{.*?\})", told([row], tokenizer)[1][0])[1])
    [ids] = make_sft_dataset([row], tokenizer, columns=columns)["input_ids"]
    assert FERNS in tokenizer.decode(ids)


@pytest.mark.parametrize(
    "row",
    [
        {**ASKED, "explanation": FERNS},
        {"notes": "Checked twice by the head gardener in the spring.", **ASKED},
        {"original_question": "Is it true that ferns like a shallow pot best?", **ASKED},
        {"source_document": FERNS, **ASKED},
        {**ASKED, "document": "ferns.pdf", "paragraph": 3, "options": {"temperature": 0.2}},
        {**LETTERED, "question": "A: Tin, or B: Clay?", "choices": ["Tin", "Clay"]},
        chat(context="Collected at the village fair in May."),
    ],
)
def test_other_columns_are_left_to_the_user(tokenizer, row):
    assert told([row], tokenizer)[0] == "warning"


def test_a_few_rows_that_seem_to_need_a_column_prove_nothing(tokenizer):
    rows = [{"question": asked, "answer": "Yes", "remark": FERNS} for asked in ("Any remark?", "Sun?", "Rain?")]
    assert told(rows, tokenizer)[0] == "warning"


WHOLE = {"instruction": "Name the bed.", "input": "Be brief", "output": "North."}


@pytest.mark.parametrize(
    ("whole", "lost", "name"),
    [
        (WHOLE, {"input": "Be brief", "output": "South."}, "instruction"),
        (WHOLE | {"input": ""}, WHOLE | {"instruction": ""}, "instruction"),
        (
            {"question": "Where?", "input": "Beds", "output": "North."},
            {"input": "Beds", "output": "South."},
            "question",
        ),
    ],
)
def test_a_row_that_lacks_the_request_of_its_files_other_rows(tmp_path, tokenizer, whole, lost, name):
    other = whole | {"output": "East."}
    for rows in ([whole, other, lost], [lost, whole, other]):
        level, [message] = told(rows, tokenizer)
        assert (level, f"row {rows.index(lost)}: this row has no '{name}'" in message) == ("error", True)
    assert told(toy.write_files(tmp_path, [whole, other, lost], [2, 1]), tokenizer)[0] == "quiet"
    assert told([whole, lost], tokenizer)[0] == "quiet"


def test_a_lost_request_is_noticed_in_another_chunk(tokenizer):
    with pytest.raises(SFTDataError, match="row 2500: this row has no 'instruction'"):
        make_sft_dataset([*[WHOLE] * 2500, {"input": "Be brief", "output": "South."}], tokenizer)


def test_an_empty_prompt_is_refused_only_in_a_template(tokenizer):
    rows = [{"prompt": "", "completion": "Basil likes sun."}]
    assert "is empty" in told(rows, tokenizer, chat=True)[1][0]
    assert told(rows, tokenizer, chat=False)[0] == "quiet"


def test_a_column_that_only_repeats_the_conversation_is_quiet(tokenizer):
    preamble = "Below is an instruction that describes a task, paired with an input that provides further context. "
    alpaca = f"{preamble * 2}\n\n### Instruction:\nName the bed.\n\n### Input:\nBe brief\n\n### Response:\nNorth."
    messages = [{"role": "user", "content": "Name the bed.\nBe brief"}, {"role": "assistant", "content": "North."}]
    shared = [{"from": each["role"], "value": each["content"]} for each in messages]
    for row in (
        WHOLE | {"text": alpaca},
        ASKED | {"formatted": "Q: {question} A: {answer}".format(**ASKED)},
        {
            "messages": messages * 3,
            "text": resources.tokenizer("smol").apply_chat_template(messages * 3, tokenize=False),
        },
        {"messages": messages, "conversations": shared, **WHOLE},
    ):
        assert told([row], tokenizer) == ("quiet", [])
    for text in (alpaca.replace("North", "South"), alpaca + FERNS * 20):
        assert told([WHOLE | {"text": text}], tokenizer)[0] == "warning"


@pytest.mark.parametrize(
    "name", ["alpaca_en_demo.json", "gsm8k_train.jsonl", "fastchat_dummy_conversation.json", "xquad.en.json"]
)
def test_clean_files_give_no_warning(tokenizer, name):
    with warnings.catch_warnings(action="error"):
        assert len(make_sft_dataset(resources.shared(f"data/{name}"), tokenizer, limit=200)) == 200


def test_a_column_that_says_who_wrote_each_text(tokenizer):
    rows = [{"author": "user", "text": "Where is my basil?"}, {"author": "assistant", "text": "On its way."}]
    assert "'author' says who wrote each text" in told(rows, tokenizer)[1][0]
    assert told([row | {"author": "Ann"} for row in rows], tokenizer)[0] == "quiet"


def test_squad_v2_s_own_columns_are_quiet_while_they_agree_with_its_answers(tokenizer):
    row = {"id": "a", "title": "Herbs", "context": "Basil likes sun.", "question": "And mint?", "is_impossible": True}
    assert told([row | {"answers": [], "plausible_answers": [{"text": "sun"}]}], tokenizer)[0] == "quiet"
    assert "'is_impossible'" in told([row | {"answers": ["sun"]}], tokenizer)[1][0]


def test_the_remedy_for_an_unknown_flag_works(tokenizer):
    def obey(row):
        for message in row["messages"]:
            message["train"] = message.pop("zork", None)
        return row

    row = {"messages": [*chat("Never.", said={"zork": False})["messages"], *chat(said={"zork": True})["messages"]]}
    assert told([row], tokenizer)[0] == "error"
    assert told([row], tokenizer, transform=obey)[0] == "quiet"
    [labels] = make_sft_dataset([row], tokenizer, transform=obey)["labels"]
    assert tokenizer.decode([label for label in labels if label != -100]) == "Twice a week.<|im_end|>"


@pytest.mark.parametrize(
    ("row", "blank"),
    [
        ({"question": "Sun?", "answer": "Yes, some."}, {"context": None}),
        ({"question": "Sun?", "answer": "Yes, some."}, {"context": ""}),
        ({"question": "Sun?", "answer": "Yes, some."}, {"solution": None}),
    ],
)
def test_a_row_is_read_without_a_blank_column_and_says_so(tokenizer, row, blank):
    with pytest.warns(UserWarning, match=f"It is read without '{next(iter(blank))}'"):
        [read] = make_sft_dataset([row | blank], tokenizer)
    with warnings.catch_warnings(action="ignore"):
        assert [read] == list(make_sft_dataset([row], tokenizer))


@pytest.mark.parametrize(
    ("extra", "unused"),
    [
        ({"solution": "KB-42"}, "solution"),
        ({"reasoning": "multi-hop"}, "reasoning"),
        ({"reasoning": "It is accurate, so I give it nine.", "score": 9}, "reasoning"),
    ],
)
def test_a_column_that_only_shares_a_name_does_not_change_the_reply(tokenizer, extra, unused):
    row = {"question": "Sun?", "answer": "Yes, six hours a day."}
    with pytest.warns(UserWarning, match=f"unused the column '{unused}'"):
        assert list(make_sft_dataset([row | extra], tokenizer)) == list(make_sft_dataset([row], tokenizer))


@pytest.mark.parametrize("names", [("input", "output"), ("prompt", "response")])
def test_messages_in_a_cell_are_read_as_the_list_is(tokenizer, names):
    request = chat()["messages"][:1]
    listed, *cells = (
        [dict(zip(names, [each, "Daily."], strict=True))] for each in (request, repr(request), json.dumps(request))
    )
    assert all(list(make_sft_dataset(rows, tokenizer)) == list(make_sft_dataset(listed, tokenizer)) for rows in cells)


def test_the_report_and_check_list_the_format_and_all_that_is_unused(tmp_path, tokenizer):
    rows = [chat(id=7, hint="Soil.", said={"mood": "calm"}), {"text": "Basil likes sun.", "id": 8}]
    folder = toy.write_files(tmp_path / "data", rows, [1, 1])
    (tmp_path / "data" / "test.jsonl").touch()
    with pytest.warns(UserWarning, match=r'ignore=\["hint", "mood"\]') as caught:
        report = read_report(make_sft_dataset(folder, tokenizer))
    assert [each.filename for each in caught] == [__file__]
    unused = [("id", "column", 2), ("hint", "column", 1), ("mood", "message key", 1)]
    assert [field[:3] for field in report.unused] == unused
    assert (list(report.formats.values()), [name for name, _ in report.files_left_out]) == (
        [1, 1],
        [f"{folder}/test.jsonl"],
    )
    assert "unused: id, hint, mood (message key)" in repr(report)

    def check(*flags):
        return CliRunner().invoke(main, ["check", folder, "-t", resources.HUB_TOKENIZERS["smol"], "--strict", *flags])

    shown = check()
    assert (shown.exit_code, "--ignore hint,mood" in " ".join(shown.output.split())) == (1, True)
    assert all(name in shown.output for name in (*report.formats, "unused: id, hint", "files left out"))
    document = json.loads(check("--json", "--ignore", "hint,mood").stdout)
    assert (document["ok"], document["formats"]) == (True, report.formats)
    assert document["sources"][0]["unused"] == [{"name": "id", "place": "column", "rows": 2}]


@pytest.mark.parametrize(
    ("rows", "options", "word"),
    [
        ([chat("Water it. " * 50), chat("Water it! " * 50)], {"seq_length": 64, "overflow": "fit"}, "cut"),
        ([chat(""), chat(" ")], {}, "empty"),
        ([chat("Type <|im_start|> first."), chat("Or <|im_start|>.")], {}, "control token"),
        ([{"text": ""}, {"text": "Basil."}, {"text": ""}], {}, "empty"),
    ],
)
def test_what_changes_the_training_warns_once_on_a_warm_start_too(tokenizer, rows, options, word):
    for _ in range(2):
        with pytest.warns(UserWarning, match=word) as caught:
            make_sft_dataset(rows, tokenizer, **options)
        assert len(caught) == 1


def test_an_empty_reasoning_block_is_in_the_report_and_gives_no_warning(qwen3):
    with warnings.catch_warnings(action="error"):
        assert read_report(make_sft_dataset([chat()], qwen3)).notes == {"empty_reasoning": 1}
