"""`val_size`: what is held out, that it gives nothing away, and that both trainers evaluate on exactly that."""

import json
import logging
import random
import warnings
from collections import Counter

import pytest
from datasets import Dataset, concatenate_datasets, load_from_disk

from nemo_sft import Mixture, SFTDataError, SFTDataModule, make_preference_dataset, make_sft_dataset
from nemo_sft.core.errors import OptionError
from nemo_sft.store import groups
from tests import resources
from tests.images import families
from tests.models import tiny_model
from tests.training import runs, toy


def words(seed, count):
    """Text with no punctuation, which no other seed shares a phrase with."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 8))) for _ in range(count))


def chat(*turns, system=None, **columns):
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages, **columns}


def questions(count, first=0, **fields):
    return [chat(f"What is {number} and one?", str(number + 1), **fields) for number in range(first, first + count)]


def module(source, val_size=0.1, tokenizer="smol", **options):
    tokenizer = resources.tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return SFTDataModule(source, tokenizer=tokenizer, val_size=val_size, **{"seq_length": 2048} | options)


def held(*arguments, **options):
    return [origin.row for origin in module(*arguments, **options).held_out()]


def assert_whole_groups(rows, group_of_row, wanted):
    sizes, taken = Counter(group_of_row), Counter(group_of_row[row] for row in rows)
    assert taken == {group: sizes[group] for group in taken}
    assert wanted / 2 <= len(rows) <= 2 * wanted


def xquad(language="en"):
    articles = json.loads(resources.shared(f"data/xquad.{language}.json").read_text("utf-8"))["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [(each["context"], qa["question"], qa["answers"][0]["text"]) for each in paragraphs for qa in each["qas"]]


def tokens_only(dataset):
    return Dataset.from_dict(dataset.select_columns(["input_ids", "labels"]).to_dict())


@pytest.mark.parametrize("language", ["en", "zh"])
def test_no_passage_of_xquad_is_on_both_sides(language):
    """With half held out, a passage that is not kept together would most likely show."""
    rows = held(resources.shared(f"data/xquad.{language}.json"), 0.5, seq_length=4096)
    assert_whole_groups(rows, [context for context, _, _ in xquad(language)], 595)


PREAMBLE = words("preamble", 150)
PLACES = {
    "before": lambda context, question: chat(f"{context} {question}", "Yes."),
    "after": lambda context, question: chat(f"{question}\n{context}", "Yes."),
    "system": lambda context, question: chat(question, "Yes.", system=context),
    "amid a preamble": lambda context, question: chat(f"{PREAMBLE} {question} {context} {PREAMBLE[::-1]}", "Yes."),
    "an earlier turn": lambda context, question: chat(context, "Go on.", question, "Yes.", system=PREAMBLE),
}


@pytest.mark.parametrize("tokenised", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_context_ties_its_rows_wherever_it_stands(place, tokenised, smol):
    rows = [PLACES[place](words(number % 30, 45), words(-1 - number, 3 + number % 7)) for number in range(90)]
    source = tokens_only(make_sft_dataset(rows, smol)) if tokenised else rows
    assert_whole_groups(held(source, 0.3), [number % 30 for number in range(90)], 27)


@pytest.mark.parametrize("tokenised", [False, True])
@pytest.mark.parametrize("preambles", [1, 3])
def test_what_many_rows_share_ties_none(preambles, tokenised, smol):
    tools = [{"type": "function", "function": {"name": "look", "description": words("tool", 60), "parameters": {}}}]
    rows = [
        chat(f"{PREAMBLE} Q: What is {number}?", "That.", system=words(number % preambles, 80), tools=tools)
        for number in range(90)
    ]
    qwen = resources.tokenizer("qwen3")
    assert len(held(tokens_only(make_sft_dataset(rows, qwen)) if tokenised else rows, 7, qwen)) == 7


FEW_PASSAGES = [(words(number % 4, 80), words(-1 - number, 5)) for number in range(160)]


@pytest.mark.parametrize("columns", [("context", "question", "answer"), ("input", "instruction", "output")])
def test_a_column_of_passages_ties_however_many_rows_share_one(columns):
    rows = held([dict(zip(columns, (*each, "Yes."), strict=True)) for each in FEW_PASSAGES])
    assert rows == list(range(rows[0], 160, 4))


def test_rows_that_all_ask_about_one_passage_cannot_be_divided():
    with pytest.raises(SFTDataError, match="without a leak: 40 of its 40 rows"):
        held([{"context": context, "question": asked, "answer": "Yes."} for context, asked in FEW_PASSAGES[::4]])


@pytest.mark.parametrize("form", ["chats", "one preamble", "columns"])
def test_a_preamble_that_may_be_a_passage_is_warned_of(form, smol, recwarn):
    chats = [chat(f"{context} {asked}", "Yes.") for context, asked in FEW_PASSAGES]
    columns = [{"context": context, "question": asked, "answer": "Yes."} for context, asked in FEW_PASSAGES]
    data = module({"chats": chats, "one preamble": chats[::4], "columns": columns}[form], 4, smol)
    runs.fit(runs.sgd_module(tiny_model("llama", len(smol))), data, max_steps=1)
    assert any("held-out rows, a long text that many" in str(each.message) for each in recwarn) == (form == "chats")


def test_a_long_question_that_is_asked_of_many_passages_does_not_chain_them():
    rows = [chat(f"{words(number // 4, 150)} {words(-1 - number % 41, 25)}", "Yes.") for number in range(200)]
    assert_whole_groups(held(rows), [number // 4 for number in range(200)], 20)


def test_repeats_other_answers_and_continuations_stay_together():
    rows = questions(40) + questions(40) + [chat(f"what is  {number} and ONE?", "No idea.") for number in range(40)]
    rows += [chat(f"What is {number} and one?", str(number + 1), "Sure?", "Yes.") for number in range(40)]
    assert_whole_groups(held(rows, 0.25), list(range(40)) * 4, 40)


def test_rows_with_one_image_stay_together_and_one_request_ties_none():
    pictures = [families.picture(number) for number in range(12)]
    rows = [
        {
            "messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}, reply],
            "images": [each],
        }
        for text in ("Describe it.", "What colour?")
        for each in pictures
        for reply in [{"role": "assistant", "content": "Red."}]
    ]
    found = held(rows, 6, families.tiny_processor("idefics3"))
    assert len(found) == 6
    assert_whole_groups(found, list(range(12)) * 2, 6)


@pytest.mark.parametrize("form", ["source", "prepared", "shuffled", "mapped", "saved with ids"])
def test_the_windows_of_a_row_stay_together(form, smol, tmp_path):
    rows = [{"text": words(number, 40), "id": number} for number in range(20)]
    dataset, options = make_sft_dataset(rows, smol, 32, keep_columns=["id"]), {}
    if form == "saved with ids":
        dataset.save_to_disk(tmp_path)
        with pytest.raises(SFTDataError, match=r"became several examples.*val_groups"):
            held(load_from_disk(tmp_path))
        options = {"val_groups": "id"}
    source = {
        "source": lambda: rows,
        "prepared": lambda: dataset,
        "shuffled": lambda: dataset.shuffle(seed=0),
        "mapped": lambda: dataset.map(lambda row: {"input_ids": row["input_ids"]}),
        "saved with ids": lambda: load_from_disk(tmp_path),
    }[form]()
    data = module(source, 0.3, seq_length=32, packing=False, **options)
    row_of = {tuple(each["input_ids"]): each["id"] for each in dataset}
    sides = [
        [row_of[tuple(batch["input_ids"][0].tolist())] for batch in loader]
        for loader in (data.train_dataloader(), data.val_dataloader())
    ]
    assert sorted(toy.flat(sides)) == list(dataset["id"])
    assert sides[1]
    assert set(sides[0]).isdisjoint(sides[1])


def test_joined_datasets_and_pairs_are_counted_by_their_rows(smol):
    both = concatenate_datasets([make_sft_dataset(questions(20, first), smol) for first in (0, 20)])
    assert module(both, 5).report("val").examples == 5
    rows = [{"prompt": f"Say {n % 20}.", "chosen": f"Yes {n}", "rejected": "No", "team": n % 4} for n in range(40)]
    pairs = make_preference_dataset(rows, smol, 64, keep_columns=["team"])
    assert_whole_groups(held(pairs, 6), list(range(20)) * 2, 6)
    assert_whole_groups(held(pairs, 10, val_groups="team"), list(range(4)) * 10, 10)
    assert_whole_groups(held(pairs, 10, val_groups="team", dedupe=True), list(range(4)) * 10, 10)
    assert sum(batch["pairs_in_step"] for batch in module(pairs, 6).val_dataloader()) == 6


@pytest.mark.parametrize("form", ["source", "transformed", "prepared"])
def test_a_column_names_the_groups(form, smol):
    rows = [chat("Write a poem.", words(number, 5), author=f"a{number % 10}") for number in range(60)]
    with pytest.raises(SFTDataError, match=r"without a leak: 60 of its 60 rows.*row 0.*val_groups"):
        held(rows, ignore=["author"])
    calls = []
    options = (
        {"transform": lambda row: calls.append(1) or {"messages": row["messages"]}} if form == "transformed" else {}
    )
    source = make_sft_dataset(rows, smol, keep_columns=["author"]).shuffle(seed=1) if form == "prepared" else rows
    assert_whole_groups(held(source, 12, val_groups="author", **options), list(range(10)) * 6, 12)
    assert len(calls) == 60 * bool(options)
    with pytest.raises(OptionError, match="val_groups names 'writer'"):
        held(source, val_groups="writer")


@pytest.mark.filterwarnings("ignore:.*text is cut")
def test_a_row_keeps_its_side_whatever_else_changes(tmp_path):
    rows = [chat(f"{context} {question}", answer) for context, question, answer in xquad()[:300]] + questions(300)

    def chosen(rows, name, *arguments, **options):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return {json.dumps(rows[row]) for row in held(tmp_path / name, *arguments, **options)}

    whole, part = chosen(rows, "whole.jsonl"), random.Random(0).sample(rows, 400)
    assert chosen(part, "part.jsonl") == whole & set(map(json.dumps, part))
    assert (
        chosen(
            rows,
            "whole.jsonl",
            tokenizer="gpt2",
            chat_template="{{ messages | map(attribute='content') | join('<|endoftext|>') }}<|endoftext|>",
            seq_length=128,
            overflow="fit",
        )
        == whole
    )
    assert chosen(rows, "whole.jsonl", seed=1) != whole
    assert chosen(rows, "whole.jsonl", 0.2) > whole


def test_a_group_too_large_to_hold_out_is_trained_and_said_to_be(tmp_path, caplog):
    caplog.set_level(logging.INFO, "nemo_sft")
    rows = [row | {"team": max(number, 19)} for number, row in enumerate(toy.rows(30))]
    trainer = runs.packed_trainer(tmp_path, rows, arguments={"max_steps": 1}, val_size=3, val_groups="team")
    trainer.train()
    assert min(origin.row for origin in trainer.held_out()) >= 20
    assert "3 of 30 rows (10.0%), none of them from a group of 20 rows" in caplog.text


def test_with_a_count_new_rows_can_only_displace_held_rows():
    before, after = (set(held(questions(count), 20)) for count in (100, 200))
    assert len(before) == len(after) == 20
    assert after & set(range(100)) < before


@pytest.mark.parametrize(("count", "share"), [(2, 0.01), (2, 0.99), (9, 0.05), (30, 0.1), (30, 0.9)])
def test_neither_side_is_empty_or_far_from_its_size(count, share):
    for seed in range(8):
        size = len(toy.data(toy.rows(count), val_size=share, seed=seed).held_out())
        assert max(1, count * share / 2) <= size <= max(1, 2 * count * share)
        assert count - size >= max(1, count * (1 - share) / 2)


def test_shingles_that_do_not_fit_in_memory_give_the_same_groups(monkeypatch, tmp_path):
    rows = [chat(f"{words(-1 - number, 9)} {words(number % 20, 60)}", "Yes.") for number in range(60)]
    expected = held(rows, 0.4)
    monkeypatch.setattr(groups, "_SHINGLES_IN_MEMORY", 100)
    assert held(rows, 0.4, cache_dir=tmp_path) == expected


def test_a_warm_start_reads_no_row_again(monkeypatch):
    expected = held(questions(33))
    monkeypatch.delattr(groups, "_find_groups")
    assert held(questions(33)) == expected


def test_sources_that_overlap_agree_on_each_rows_side():
    data = module(Mixture({"all": questions(100), "some": questions(30)}), 0.2)
    rows = {name: {origin.row for origin in data.held_out() if origin.source == name} for name in ("all", "some")}
    assert rows["some"]
    assert rows["some"] == rows["all"] & set(range(30))


SOURCES = {"many": toy.rows(30), "few": toy.rows(10, 1, first=30)}


@pytest.mark.parametrize("weights", [{}, {"prompt_weight": 0.3, "weigh_by": "example"}], ids=["plain", "weighted"])
@pytest.mark.parametrize("trainer", ["lightning", "huggingface"])
def test_each_source_is_evaluated_on_just_the_rows_that_it_never_trains(trainer, weights, tmp_path, caplog):
    caplog.set_level(logging.INFO, "nemo_sft")
    if trainer == "lightning":
        sft, run = runs.sgd_module(), toy.data(Mixture(SOURCES), val_size=3, **weights)
        batches, network = runs.fit(sft, run, max_epochs=1).batches, sft.model
        logged, keys = sft.trainer.callback_metrics, ("val_loss", "val_loss/many", "val_loss/few")
    else:
        run = runs.packed_trainer(
            tmp_path, Mixture(SOURCES), arguments={"eval_strategy": "epoch"}, val_size=3, **weights
        )
        run.train()
        batches, network = run.batches, run.model
        logged, keys = run.evaluate(), ("eval_loss", "eval_many_loss", "eval_few_loss")
    rows = [SOURCES[source][row] for source, row, _ in run.held_out()]
    numbers = [row["input_ids"][0] - toy.FIRST_NUMBER for row in rows]
    assert sorted(toy.flat(batches) + numbers) == list(range(40))
    expected = [toy.token_mean(network, each).item() for each in (rows, rows[:3], rows[3:])]
    assert [float(logged[key]) for key in keys] == pytest.approx(expected, rel=1e-5)
    assert [share.examples_available for share in run.shares()] == [27, 7]
    assert sorted(
        SOURCES[source][row]["input_ids"][0] - toy.FIRST_NUMBER for source, row, _ in run.origins(0)
    ) == sorted(batches[0])
    assert caplog.text.count("Held out for validation: 3 of 30 rows (10.0%) of many; 3 of 10 rows (30.0%) of few.") == 1


def test_the_reports_count_each_side():
    rows = toy.rows(30)
    data = toy.data(rows, val_size=4)
    train, val = data.report(), data.report("val")
    assert (train.rows_read, train.rows_kept, train.rows_held_out, train.examples, val.rows_kept) == (30, 26, 4, 26, 4)
    assert val.tokens == sum(len(rows[origin.row]["input_ids"]) for origin in data.held_out())
    assert train.tokens + val.tokens == sum(len(row["input_ids"]) for row in rows)
    assert "held out: 4 rows" in str(train)


def test_a_checkpoint_resumes_only_under_its_own_val_size():
    state = toy.data(toy.rows(30), val_size=4).train_dataloader().state_dict()
    toy.data(toy.rows(30), val_size=4).load_state_dict(state)
    for other in (5, 4 / 30, None):
        with pytest.raises(SFTDataError, match=r"Cannot resume exactly(.|\n)*with val_size=4'"):
            toy.data(toy.rows(30), val_size=other).load_state_dict(state)


def test_a_new_train_dataset_gets_its_own_validation_rows(tmp_path):
    trainer = runs.packed_trainer(tmp_path, toy.rows(10), val_size=2)
    trainer.train_dataset = toy.rows(10, first=10)
    numbers = [10 + origin.row for origin in trainer.held_out()]
    assert sorted(toy.flat(map(toy.numbers, trainer.get_eval_dataloader()))) == numbers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"val_size": size}, "must be a share") for size in (0, 1.0, -1, 2.5, True, "5%", float("nan"))),
        ({"val_groups": "id"}, "needs val_size"),
        ({"val_size": 2, "val_groups": ["id"]}, "one column"),
        ({"val_size": 2, "val": toy.rows(2)}, "both say"),
        ({"val_size": 10}, "nothing of 'train' to train on"),
        ({"val_size": 2, "streaming": True}, "is a stream"),
        ({}, "No rows are held out"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(SFTDataError, match=message):
        toy.data(toy.rows(10), **options).held_out()


@pytest.mark.parametrize("weights", [{}, {"prompt_weight": 0.3, "weigh_by": "sqrt"}], ids=["plain", "weighted"])
def test_evaluation_rows_that_are_training_rows_are_named_once(weights, smol, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as said:
        data = SFTDataModule(
            questions(20), questions(5, 17), questions(5, 20), tokenizer=smol, seq_length=64, **weights
        )
        data.setup()
        data.val_dataloader()
        trainer = runs.packed_trainer(tmp_path, toy.rows(9), eval_dataset={"source": toy.rows(4)}, **weights)
        trainer.evaluate({"source": toy.rows(4)})
    first, second = (str(each.message) for each in said if "also training rows" in str(each.message))
    assert "3 of the 5 rows of the val split" in first
    assert "list, row 0 repeats list, row 17" in first
    assert "4 of the 4 rows of the eval split" in second


def test_a_source_of_one_row_is_trained_and_the_others_are_evaluated():
    data = toy.data(Mixture({"many": toy.rows(40), "one": toy.rows(1, seed=1, first=40)}), val_size=0.2)
    trained, held = (toy.flat(map(toy.numbers, each)) for each in (data.train_dataloader(), data.val_dataloader()))
    assert 40 in trained
    assert held
    assert sorted(trained + held) == list(range(41))
    assert data.report("val").rows_kept == data.report().rows_held_out == len(held)
