"""`check --val` finds what a user would call a leak, and nothing else."""

import json
import unicodedata
from functools import cache
from itertools import chain

import pytest

from nemo_sft import check_dataset, make_sft_dataset
from nemo_sft.tokenization.loading import adapt
from tests import resources
from tests.audit.rows import chat

SAME, SIMILAR, PASSAGE = "validation_overlap", "similar_prompt", "shared_passage"
ASKED = "A café sells 12 rolls an hour, at $1.50 each. How much does the well-known café take in 3 hours?"


@cache
def gsm8k():
    return [json.loads(line) for line in resources.shared("data/gsm8k_train.jsonl").read_text().splitlines()[:160]]


def questions(start, end):
    return [row["question"] for row in gsm8k()[start:end]]


def with_system(text, row):
    return {"messages": [{"role": "system", "content": text}, *row["messages"]]}


def preamble():
    return "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in gsm8k()[:3])


@pytest.fixture(scope="module")
def matches():
    """For each kind, the numbers of each training row and its validation row."""
    tokenizer = adapt(resources.tokenizer("smol"))

    def matches(train, val, **options):
        findings = check_dataset(train, tokenizer, val=val, fast=False, **options).findings
        return {
            each.kind: [(origin.row, twin.row) for origin, twin in zip(each.origins, each.twins, strict=True)]
            for each in findings
            if each.overlap
        }

    return matches


def test_a_test_set_of_training_questions_fails_in_every_output(run, write, tmp_path):
    test = [{"question": text} for text in questions(40, 60) + questions(100, 110)]
    arguments = (write(gsm8k()[:100]), "--val", write(test, "test.jsonl"))
    result = run("check", *arguments, "--json")
    leak, note = json.loads(result.stdout)["findings"]
    assert (result.exit_code, leak["kind"], note["kind"], note["severity"]) == (1, SAME, "no_answers", "note")
    assert [leak[name] for name in ("validation_rows", "validation_rows_searched", "training_rows")] == [20, 30, 20]
    assert [(row["line"], row["matches"]) for row in leak["rows"]] == [
        (41 + number, {"source": "test.jsonl", "row": number, "line": number + 1}) for number in range(20)
    ]
    for text in (run("check", *arguments, "--html", "page.html").stdout, (tmp_path / "page.html").read_text()):
        assert "20 of 30 validation rows, in 20 training rows" in text
        assert "train.jsonl, row 40, line 41" in text
        assert "same as test.jsonl, row 0, line 1" in text
    assert run("check", arguments[0], "--val", write(test[20:], "clean.jsonl"), "--strict").exit_code == 0


def test_a_row_without_an_answer_among_others_is_an_error_and_is_searched(run, write):
    val = write([chat("Is it far to the station?", "No."), chat(ASKED)], "val.jsonl")
    findings = json.loads(run("check", write([chat(ASKED, "54")]), "--val", val, "--json").stdout)["findings"]
    assert {each["kind"]: each["severity"] for each in findings} == {"no_supervision": "error", SAME: "error"}


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (chat(ASKED, "54"), with_system("Be brief.", chat(ASKED, "No idea."))),
        (chat(ASKED, "54"), {"prompt": f" {ASKED.upper().replace(' ', '  ')}\n"}),
        (chat(ASKED, "54"), {"instruction": unicodedata.normalize("NFD", ASKED).replace("12", "１２\u200b")}),
        (chat(ASKED, "54"), {"question": "".join(each for each in ASKED if each not in ",.$?-")}),
        (chat(ASKED, "54"), chat(f"Solve this: {ASKED} Think step by step.")),
        (chat(ASKED, "54"), chat(f"{'You are a careful tutor who explains each step. ' * 5}{ASKED}\nAnswer:")),
        (chat(f"Solve this: {ASKED}", "54"), chat(ASKED)),
        (chat("Who painted this room?", "I did.", ASKED, "54"), chat(ASKED)),
        (chat(ASKED, "54"), chat("Who painted this room?", "I did.", ASKED, "54")),
        ({"text": f"From an old exam. {ASKED} The answer is 54."}, chat(ASKED)),
        (chat("What is the capital of France?", "Paris."), chat("Answer this: what is the capital of France")),
        (chat("黑豹队的防守丢了多少分？", "308"), chat("请回答：黑豹队的防守 丢了多少分?")),
        (chat("12+3?", "15"), chat("12 + 3")),
        (chat("hi", "Hello."), chat("hi", "Hello.")),
    ],
)
def test_the_same_prompt_is_found(matches, trained, held_out):
    assert matches([*gsm8k()[:12], trained], [held_out]) == {SAME: [(12, 0)]}


def test_each_side_may_have_its_own_wrapper(matches):
    train = [chat(f"{preamble()}Question: {text}\nAnswer:", "7") for text in questions(3, 60)]
    val = [chat(f"Solve this: {text} Put the result in a box.") for text in questions(58, 70)]
    assert matches(train, val) == {SAME: [(55, 0), (56, 1)]}


def test_every_copy_on_both_sides_is_named(matches):
    train = [chat(f"Solve this: {ASKED}", str(number)) for number in range(30)]
    assert matches(train, [chat(ASKED)] * 2) == {SAME: [(0, 0), (0, 1), *((row, 0) for row in range(1, 30))]}


def test_rows_of_token_ids_are_searched(matches, smol):
    tokenised = make_sft_dataset(gsm8k()[:12], smol, fast=False).select_columns(["input_ids", "labels"]).to_list()
    assert matches(tokenised, [chat(text) for text in questions(11, 14)]) == {SAME: [(11, 0)]}


def test_a_typo_is_nearly_the_same(matches):
    val = [chat(ASKED.replace("rolls", "rols")), *map(chat, questions(20, 30))]
    assert matches([*gsm8k()[:12], chat(ASKED, "54")], val) == {SIMILAR: [(12, 0)]}


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (chat(ASKED, "54"), chat(ASKED.replace("12", "14"))),
        (chat("What is 12 + 3?", "15"), chat("What is 12 - 3?")),
        (chat("What is 12 + 3?", "15"), chat("What is 1 + 23?")),
        (chat("Give the square root of 144", "12"), chat("Give the square root of 14")),
        (chat("What is the capital of Austria?", "Vienna."), chat("What is the capital of Australia?")),
        (chat("Convert 1.5 km to miles.", "0.9"), chat("Convert 15 km to miles.")),
        (chat("hi", "Hello."), chat("Hi!", "Good day.")),
        (
            chat("Who is Bob Dylan?", "A singer.", "Can you tell me more about him?", "No."),
            chat("Who is Al Gore?", "A politician.", "Can you tell me more about him?", "No."),
        ),
        (
            {"instruction": "Translate the sentence into French.", "input": "It rains.", "output": "Il pleut."},
            {"instruction": "Translate the sentence into French.", "input": "I am cold.", "output": "J'ai froid."},
        ),
    ],
)
def test_another_question_is_no_leak(matches, trained, held_out):
    assert matches([*gsm8k()[:12], trained], [held_out]) == {}


@pytest.mark.parametrize("count", [2, 30])
@pytest.mark.parametrize(
    "form",
    [
        lambda text: with_system(preamble(), chat(text, "7")),
        lambda text: with_system(text, chat("Solve the problem above, step by step.", "7")),
        lambda text: chat(f"{preamble()}Question: {text}\nAnswer:", "7"),
        lambda text: chat(*(each for row in gsm8k()[:3] for each in row.values()), text, "7"),
        lambda text: chat("hi", "Hello.", text, "Shall I?", "yes", "7"),
        lambda text: chat(text, "7") | {"tools": [{"name": "add", "description": preamble(), "parameters": {}}]},
    ],
    ids=["system", "question in the system text", "preamble", "worked turns", "hi and yes", "tools"],
)
def test_what_all_rows_share_is_no_leak_and_hides_none(matches, form, count):
    train, val = list(map(form, questions(3, 3 + 4 * count))), list(map(form, questions(130, 130 + count)))
    assert matches(train, val) == {}
    assert matches(train, [*val, form(questions(4, 5)[0])]) == {SAME: [(1, count)]}


def test_one_validation_row_may_have_the_template_of_the_training_rows(matches):
    rows = [chat(f"{preamble()}Question: {text}", "7") for text in questions(3, 8)]
    assert matches(rows[:4], rows[4:]) == {}


def test_a_template_does_not_make_short_requests_alike(matches):
    rows = [chat(f"{preamble()}Define {word}", "No.") for word in ("category", "run", "pot", "cat", "running", "spot")]
    assert matches(rows[:3], rows[3:]) == {}


@pytest.mark.parametrize("options", [{}, {"seq_length": 16, "overflow": "drop"}, {"streaming": True, "dedupe": False}])
@pytest.mark.parametrize("blank", [{}, {"answer": None}, {"answer": ""}])
def test_a_test_set_is_read_whole_under_any_options(gpt2, blank, options):
    train, test = (
        [{"question": "Who painted this room?", "answer": "I."}],
        [{"question": f"{ASKED} Who painted this room?"}],
    )
    test.append({"question": "WHO painted this room?"})
    report = check_dataset(train, gpt2, val=[row | blank for row in test], fast=False, **options)
    assert [(each.kind, each.severity) for each in report.findings] == [(SAME, "error"), ("no_answers", "note")]


def test_worked_examples_may_be_training_rows(matches):
    assert matches(gsm8k()[:50], [chat(f"{preamble()}Question: {text}") for text in questions(50, 60)]) == {}


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("as_chats", [False, True])
def test_xquad_leaks_if_it_is_split_by_question(matches, language, as_chats):
    articles = json.loads(resources.shared(f"data/xquad.{language}.json").read_text())["data"][4:8]

    def row(context, question):
        columns = {"context": context, "question": question, "answer": "Yes."}
        return chat(f"{context}\n\n{question}", "Yes.") if as_chats else columns

    passages = [each for article in articles for each in article["paragraphs"]]
    del passages[14]  # One sentence, which is no long passage.
    rows = [[row(each["context"], asked["question"]) for asked in each["qas"][:2]] for each in passages]
    by_question = matches(*map(list, zip(*rows, strict=True)))
    assert sorted(chain(*by_question.values())) == [(number, number) for number in range(19)]
    assert SAME not in by_question
    assert len(by_question[PASSAGE]) >= 17
    assert matches([*chain(*rows[:15])], [*chain(*rows[15:])]) == {}


@pytest.mark.parametrize("trained", [3, 25, 60])
@pytest.mark.parametrize("held_out", [1, 4, 30])
@pytest.mark.parametrize(
    "form",
    [
        lambda passage, asked: chat(f"{passage}\n\n{asked}", "Yes."),
        lambda passage, asked: chat(f"{asked}\n\n{passage}", "Yes."),
        lambda passage, asked: chat(f"{preamble()}{passage}\n\n{asked}", "Yes."),
        lambda passage, asked: chat(passage, "I have read it.", asked, "Yes."),
    ],
    ids=["before", "after", "with a preamble", "a turn"],
)
def test_a_passage_is_found_however_many_questions_it_has(matches, form, trained, held_out):
    articles = json.loads(resources.shared("data/xquad.en.json").read_text())["data"]
    passages = [article["paragraphs"][0]["context"] for article in articles[:10]]
    asked = iter({each["question"]: 0 for one in articles[10:] for text in one["paragraphs"] for each in text["qas"]})
    train = [form(passage, next(asked)) for passage in passages[:8] for _ in range(trained)]
    val = [form(passage, next(asked)) for passage in passages[7:] for _ in range(held_out)]
    found = list(chain(*matches(train, val).values()))
    assert {twin for _, twin in found} == set(range(held_out))
    assert {row for row, _ in found} == set(range(7 * trained, 8 * trained))
    assert matches(train, val[held_out:]) == {}


@pytest.mark.parametrize(
    ("flags", "searched"),
    [("", True), ("--val data", True), ("--val data --split train[:9]", True), ("--split train", False)],
)
def test_a_folders_own_validation_split_is_searched_for(run, write, tmp_path, flags, searched):
    (tmp_path / "data").mkdir()
    write(gsm8k()[:20], "data/train.jsonl")
    write([gsm8k()[3], *gsm8k()[30:34]], "data/val.jsonl")
    result = run("check", "data", *flags.split(), "--json")
    leaks = [each for each in json.loads(result.stdout)["findings"] if each["kind"] == SAME]
    assert [(each["validation_rows"], each["validation_rows_searched"]) for each in leaks] == [(1, 5)] * searched
    assert result.exit_code == searched


def test_rows_keep_their_origins_across_files_and_chunks(run, write):
    rows = ["{" if number == 7 else chat(f"What follows {number}?", "More.") for number in range(2100)]
    sources = (write(rows[:10], "one.jsonl"), write(rows[10:], "two.jsonl"))
    val = [write([chat(f"what follows {number}")], f"{number}.jsonl") for number in (8, 2090)]
    result = run("check", *sources, "--val", val[0], "--val", val[1], "--json")
    (leak,) = (each for each in json.loads(result.stdout)["findings"] if each["kind"] == SAME)
    found = [(row["source"], row["row"], row["matches"]["source"]) for row in leak["rows"]]
    assert found == [("one.jsonl", 8, "8.jsonl"), ("two.jsonl", 2080, "2090.jsonl")]


def test_a_question_about_another_image_is_no_leak():
    from PIL import Image

    from tests.images.families import tiny_processor

    def row(colour, question):
        return {"image": Image.new("RGB", (32, 32), colour), "question": question, "answer": "Clay."}

    asked = "Describe this picture in as much detail as you can."
    val = [row("blue", asked), row("red", asked.upper()), row("red", "Which pot?"), row("red", "?")]
    findings = check_dataset([row("red", asked)], tiny_processor("llava"), val=val).findings
    assert {each.kind: [twin.row for twin in each.twins] for each in findings if each.overlap} == {
        SAME: [1],
        PASSAGE: [2, 3],
    }
