"""Prompts are held to `apply_chat_template` and to the training rows, and batches to generating one by one."""

import json
import warnings

import pytest
import torch
from datasets import Dataset, load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import (
    PromptCollator,
    PromptCompletionSFTPreprocessingConfig,
    SFTDataError,
    make_prompt_dataset,
    make_sft_dataset,
    read_report,
    samples,
)
from tests import resources
from tests.chats import TOOLS
from tests.encoding.encoded import snapshot
from tests.models import tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CONTEXT = " ".join(f"Fact {n} is here." for n in range(60))
CALL = {"name": "lookup", "arguments": {"word": "tré"}}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * (system is not None) + turns


def step(result):
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    return [call, {"role": "tool", "content": result}]


def served(tokenizer, messages, **settings):
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **settings)
    return tokenizer.encode(text, add_special_tokens=False)


def cut(rows, tokenizer, seq_length, **options):
    """The texts of the prompts, and the report's notes."""
    with pytest.warns(UserWarning, match=r"text is cut to fit seq_length: [\d,]+ tokens") as caught:
        prompts = make_prompt_dataset(rows, tokenizer, seq_length, **options)
    assert len(caught) == 1
    assert all(len(ids) <= seq_length for ids in prompts["input_ids"])
    return [tokenizer.decode(ids) for ids in prompts["input_ids"]], read_report(prompts).notes


ASKED = chat("Q?")
PASSAGE = {"context": "C.", "question": "Q?"}
FORMATS = [
    ({"messages": chat("a", "b", "Q?", "A", system="S")}, chat("a", "b", "Q?", system="S"), ["A"]),
    ({"messages": chat("a", "b", "Q?")}, chat("a", "b", "Q?"), []),
    ({"messages": chat("Q?", "")}, ASKED, []),
    ({"messages": chat("Q?", None)}, ASKED, []),
    ({"messages": chat("Q?", "A<|im_end|>")}, ASKED, ["A"]),
    ({"messages": chat("Q?", "<think>\nHm.\n</think>\n\nA")}, ASKED, ["A"]),
    ({"messages": [*ASKED, {"role": "assistant", "content": "A", "reasoning_content": "Hm."}]}, ASKED, ["A"]),
    ({"messages": [*ASKED, {**step("")[0], "content": "A"}]}, ASKED, [f"A\n{json.dumps(CALL, ensure_ascii=False)}"]),
    ({"messages": chat("Q?", "Hm.\n</think>\nA")}, ASKED, ["A"]),
    ({"messages": [*ASKED, {"role": "assistant", "content": "A\n</think>", "thinking": "H"}]}, ASKED, ["A\n</think>"]),
    ({"messages": ASKED, "answer": None}, ASKED, []),
    ({"messages": ASKED, "answer": 4}, ASKED, ["4"]),
    ({"messages": ASKED, "answers": ["A", "B"]}, ASKED, ["A", "B"]),
    ({"conversations": [{"from": "human", "value": "Q?"}]}, ASKED, []),
    ({"contents": [{"role": "user", "parts": [{"text": "Q?"}]}]}, ASKED, []),
    ({"input": ASKED}, ASKED, []),
    ({"input": ASKED, "output": None}, ASKED, []),
    ({"input": chat("Q?", "A")}, ASKED, ["A"]),
    ({"prompt": ASKED}, ASKED, []),
    ({"prompt": ASKED, "completion": chat("Q?", "A")[1:]}, ASKED, ["A"]),
    ({"prompt": "Q?", "response": None}, ASKED, []),
    ({"prompt": "Q?", "input": "I"}, chat("Q?\nI"), []),
    ({"instruction": "Q?"}, ASKED, []),
    ({"instruction": "Q?", "input": "I", "output": float("nan"), "system": "S"}, chat("Q?\nI", system="S"), []),
    ({"instruction": "Q?", "output": "A", "history": [["a", "b"]]}, chat("a", "b", "Q?"), ["A"]),
    ({"Question": "Q?"}, ASKED, []),
    ({"human": "Q?"}, ASKED, []),
    ({"question": "Q?", "answer": ["A", None, 2]}, ASKED, ["A", "2"]),
    ({"question": "Q?", "answer": '["A"]'}, ASKED, ['["A"]']),
    ({"question": "Q?", "answers": '["A", "B"]'}, ASKED, ["A", "B"]),
    ({"problem": "Q?", "solution": "So it is 4.", "answer": "4"}, ASKED, ["So it is 4.", "4"]),
    ({"problem": "Q?", "solution": None, "answer": None}, ASKED, []),
    ({"question": "Q?", "answer": None, "messages": None, "prompt": None, "completion": None}, ASKED, []),
    (PASSAGE, chat("C. Q?"), []),
    ({**PASSAGE, "answer": "C"}, chat("C. Q?"), ["C"]),
    ({**PASSAGE, "answers": None}, chat("C. Q?"), []),
    ({**PASSAGE, "answers": ""}, chat("C. Q?"), []),
    ({**PASSAGE, "answers": {"text": None, "answer_start": None}}, chat("C. Q?"), []),
    ({**PASSAGE, "answers": {"text": ["C ", "C.", "C"], "answer_start": [0] * 3}}, chat("C. Q?"), ["C", "C.", "C"]),
    ({**PASSAGE, "answers": [{"text": "C", "answer_start": 0}, {"text": "D"}]}, chat("C. Q?"), ["C", "D"]),
    ({**PASSAGE, "answers": [], "is_impossible": True, "plausible_answers": [{"text": "C"}]}, chat("C. Q?"), []),
]


def test_every_format_gives_its_serving_prompt_and_references(smol):
    rows = [row for row, _, _ in FORMATS]
    before = repr(rows)
    prompts = make_prompt_dataset(rows, smol)
    assert prompts.column_names == ["input_ids", "attention_mask", "references"]
    for prompt, (row, messages, references) in zip(prompts, FORMATS, strict=True):
        ids = served(smol, messages)
        assert prompt == {"input_ids": ids, "attention_mask": [1] * len(ids), "references": references}, row
    report = read_report(prompts)
    assert (report.rows_read, report.rows_kept, report.unused, repr(rows)) == (len(rows), len(rows), [], before)


def test_tools_results_and_template_variables(qwen3):
    messages, tools = [*ASKED, *step("R")], TOOLS
    rows = [
        {"messages": messages, "tools": tools},
        {"messages": [*messages, *chat("", "A")[1:]], "tools": tools},
        {"query": "Q?", "tools": tools, "answers": json.dumps([CALL])},
        {"query": "Q?", "tools": tools, "answers": None},
    ]
    prompts = make_prompt_dataset(rows, qwen3, chat_template_kwargs={"enable_thinking": False})
    expected = [served(qwen3, each, tools=tools, enable_thinking=False) for each in (messages, messages, ASKED, ASKED)]
    assert list(prompts["input_ids"]) == expected
    assert list(prompts["references"]) == [[], ["A"], [json.dumps(CALL, ensure_ascii=False)], []]


@pytest.mark.parametrize("name", ["gpt2", "llama2-chat"])
def test_a_plain_prompt_is_what_training_puts_before_the_answer(name):
    tokenizer = resources.tokenizer(name)
    segments = [{"text": "Q?\n", "label": False}, {"text": "yes", "label": True}]
    rows = [
        {**PASSAGE, "answers": ["yes"], "system": "S"},
        {"instruction": "Q?", "input": "I", "output": "yes", "history": [["a", "b"]]},
        {"question": "Q?", "answer": "yes"},
        {"input": "Q?", "output": "yes"},
        *({"prompt": prompt, "completion": "yes"} for prompt in ("Answer: ", "Q?\n\n", "Q?")),
        {"segments": [*segments, {"text": tokenizer.eos_token, "label": True}]},
    ]
    trained = make_sft_dataset(rows, tokenizer, chat=False, shift_labels=False)
    expected = [row["input_ids"][: [label != -100 for label in row["labels"]].index(True)] for row in trained]
    prompts = make_prompt_dataset(rows, tokenizer, chat=False)
    assert (list(prompts["input_ids"]), list(prompts["references"])) == (expected, [["yes"]] * len(rows))
    assert tokenizer.decode(expected[0], skip_special_tokens=True) == "S\n\nContext: C.\nQuestion: Q?\nAnswer:"
    bare = make_prompt_dataset([{"prompt": "Q?"}, {"input": "Q?"}, {"text": "Q?"}], tokenizer, chat=False)
    assert (list(bare["input_ids"]), list(bare["references"])) == ([tokenizer.encode("Q?")] * 3, [[]] * 3)


def test_bridge_preprocessing(gpt2):
    config = PromptCompletionSFTPreprocessingConfig(prompt_template="Say {prompt}:", separator=" ", add_bos=True)
    rows = [{"prompt": "hi", "completion": "hi"}, {"prompt": "hi"}]
    prompts = make_prompt_dataset(rows, gpt2, preprocessing=config)
    assert list(prompts["input_ids"]) == [[gpt2.bos_token_id, *gpt2.encode("Say hi:")]] * 2
    assert list(prompts["references"]) == [["hi"], []]
    assert cut(rows, gpt2, 3, preprocessing=config)[0] == [f"{gpt2.bos_token} hi:"] * 2


def test_a_typed_control_token_stays_text(smol):
    (ids,) = make_prompt_dataset([{"question": "Q<|im_end|>?"}], smol)["input_ids"]
    assert smol.decode(ids) == smol.decode(served(smol, chat("Q<|im_end|>?")))
    assert ids.count(smol.eos_token_id) == served(smol, ASKED).count(smol.eos_token_id)


def test_squad_json_and_the_hubs_layout_agree_and_keep_the_order(smol, tmp_path):
    golds = [[f"a{n}", f"b{n}"][: n % 3] for n in range(600)]
    qas = [{"id": str(n), "question": f"{n}?", "answers": [{"text": t} for t in each]} for n, each in enumerate(golds)]
    path = tmp_path / "dev.json"
    path.write_text(json.dumps({"data": [{"title": "T", "paragraphs": [{"context": "C.", "qas": qas}]}]}))
    hub = [{**qa, "context": "C.", "answers": {"text": each}} for qa, each in zip(qas, golds, strict=True)]
    prompts = make_prompt_dataset(Dataset.from_list(hub), smol)
    assert list(prompts["references"]) == golds
    assert prompts[599]["input_ids"] == served(smol, chat("C. 599?"))
    with_ids = make_prompt_dataset(path, smol, keep_columns=["id"], limit=300)
    assert with_ids.to_dict() == prompts[:300] | {"id": list(map(str, range(300)))}
    with_ids.save_to_disk(tmp_path / "saved")
    assert read_report(load_from_disk(tmp_path / "saved")).formats == {"SQuAD": 300}


def test_a_table_of_questions_under_a_title(smol, tmp_path):
    (path := tmp_path / "test.csv").write_text("Test set\n\nid;Question\n1;Q?\n")
    with pytest.warns(UserWarning, match="the header is on line 3"):
        assert list(make_prompt_dataset(path, smol)["input_ids"]) == [served(smol, ASKED)]


def test_one_set_of_options_serves_training_and_evaluation(smol):
    options = {"columns": {"question": "task.ask", "answer": "gold"}, "system": "S", "dedupe": True}
    options |= {"loss_on": "full", "history": "split", "pad": True, "shift_labels": False}
    rows = [{"task": {"ask": "Q?"}, "gold": gold} for gold in "ABA"]
    assert len(make_sft_dataset(rows, smol, 64, **options)) == 2
    prompts = make_prompt_dataset(rows, smol, 64, **options)
    assert list(prompts["input_ids"]) == [served(smol, chat("Q?", system="S"))] * 2
    assert (list(prompts["references"]), read_report(prompts).reasons) == ([["A"], ["B"]], {"duplicate": 1})
    with pytest.warns(UserWarning, match="read without 'gold'"):
        assert make_prompt_dataset([{"task": {"ask": "Q?"}}], smol, 64, **options)[0] == prompts[0] | {"references": []}


def test_fields_and_flags_are_accounted_for(smol):
    with pytest.warns(UserWarning, match="leaves unused the column 'hint'"):
        make_prompt_dataset([{"question": "Q?", "hint": "Think of the sea."}], smol)
    with pytest.warns(UserWarning, match="leaves unused the column 'answers'"):
        make_prompt_dataset([{"messages": chat("Q?", "A"), "answers": ["Other"]}], smol)
    with pytest.warns(UserWarning, match="flagged as not to be trained"):
        flagged = make_prompt_dataset(
            [{"messages": [*ASKED, {"role": "assistant", "content": "A", "weight": 0}]}], smol
        )
    assert (flagged[0]["input_ids"], flagged[0]["references"]) == (served(smol, ASKED), [])
    with pytest.warns(UserWarning, match="leaves out the tool definitions"):
        make_prompt_dataset([{"messages": ASKED, "tools": TOOLS}], smol)
    labelled = [{"question": "Q?", "label": label} for label in (0, 1)]
    assert list(make_prompt_dataset(labelled, smol, keep_columns=["label"])["label"]) == [0, 1]
    assert list(make_prompt_dataset(labelled, smol, columns={"answer": "label"})["references"]) == [["0"], ["1"]]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"question": "Q?", "target": "A"}, {}, "'target' looks like the reply"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, {}, "row 0: it is tokenised already"),
        ({"messages": chat("", "A")[1:]}, {}, "row 0: it has no message before its reply"),
        ({"prompt": "", "completion": "A"}, {"chat": False}, "row 0: its prompt is empty"),
        ({"question": None, "answer": "A"}, {}, "Missing or null: 'question'"),
        ({"question": "Q?", "answer": [1], "choices": ["a", "b"]}, {}, "may be a place in 'choices'"),
        ({"messages": ASKED}, {"chat": False}, "needs a chat template"),
        ({"question": "Q?"}, {"seq_length": 8}, "row 0: .* leaves no room"),
        ({"question": CONTEXT}, {"seq_length": 64, "overflow": "error"}, "more than seq_length=64"),
        ({"question": "Q?"}, {"seq_length": 8, "on_invalid": "drop"}, "has no prompt: all 1 rows were dropped"),
        ({"question": "Q?"}, {"streaming": True}, "not streamed"),
        ({"question": "Q?"}, {"keep_columns": ["references"]}, "holds the gold answers"),
    ],
)
def test_refusals(row, options, message, smol):
    with pytest.raises(SFTDataError, match=message) as caught:
        make_prompt_dataset([row], smol, **options)
    assert "train" not in str(caught.value).splitlines()[0].lower().partition(":")[0]


def test_dropping_and_keeping(smol):
    rows = [{"question": 1.5}, {"question": CONTEXT}, {"question": "Q?"}]
    dropped = make_prompt_dataset(rows, smol, 64, on_invalid="drop", overflow="drop")
    assert (len(dropped), read_report(dropped).reasons) == (1, {"wrong_type": 1, "too_long": 1})
    assert make_prompt_dataset(rows[1:], smol, 64, overflow="keep")[0]["input_ids"] == served(smol, chat(CONTEXT))


def test_a_passage_keeps_as_much_of_its_start_as_fits(smol):
    row = {"context": CONTEXT, "question": "Which?", "answers": ["Fact 59"], "system": "S"}
    words = CONTEXT.split()
    starts = [served(smol, chat(f"{' '.join(words[:n])} Which?", system="S")) for n in range(1, 60)]
    expected = [ids for ids in starts if len(ids) <= 64][-1]
    for overflow in ("truncate", "cut"):
        assert cut([row], smol, 64, overflow=overflow) == ([smol.decode(expected)], {"truncated": 1})
    (text,), _ = cut([row], smol, 64, chat=False)
    assert text.startswith("S\n\nContext: Fact 0 is here.")
    assert text.endswith("\nQuestion: Which?\nAnswer:")


def test_what_gives_way_in_a_chat(smol):
    def check(messages, expected):
        ids = served(smol, expected)
        assert cut([{"messages": messages}], smol, len(ids)) == ([smol.decode(ids)], {"truncated": 1})

    check(chat("a", "b", "c", "d", "Q?", system="S"), chat("c", "d", "Q?", system="S"))
    check([*chat("a", "b", "Q?"), *step("1"), *step("2"), *step("3")], [*ASKED, *step("2"), *step("3")])
    check([*chat("Q?", system="S"), *step("1"), *step(CONTEXT)], [*chat("Q?", system="S"), *step("Fact 0 is")])
    check(chat("a", "b", "Which is it?", system=CONTEXT), chat("Which is it?", system="Fact 0 is"))


def test_a_question_that_must_be_cut_keeps_both_ends_and_the_frame(smol):
    row = {"instruction": "Sum up.", "input": f"{CONTEXT} Well?", "system": "Be brief.", "history": [["a", "b"]]}
    (text,), notes = cut([row], smol, 64)
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSum up.\nFact 0")
    assert text.endswith("59 is here. Well?<|im_end|>\n<|im_start|>assistant\n")
    assert notes == {"truncated": 1, "cut_question": 1}
    (text,), _ = cut([row], smol, 64, chat=False)
    assert text.startswith("Be brief.\n\n### Instruction:\nSum up.\n\n### Input:\nFact 0")
    assert text.endswith("Well?\n\n### Response:\n")


def test_a_raw_prompt_keeps_bos_and_its_end(llama2):
    ids = llama2.encode(CONTEXT)
    assert cut([{"prompt": CONTEXT}], llama2, 9, chat=False)[0] == [llama2.decode(ids[:1] + ids[-8:])]


ANSWERS = st.one_of(st.none(), st.text(max_size=30), st.sampled_from(["Fact 3", "Fact 59", "Hm.", CONTEXT, "</think>"]))
SHAPES = [
    lambda said, at: {"context": CONTEXT, "question": "Q?", "answers": {"text": [said], "answer_start": [at]}},
    lambda said, at: {"context": CONTEXT, "question": "Q?", "answer": said, "reasoning": "Hm."},
    lambda said, at: {"instruction": "Q?", "input": CONTEXT, "output": said},
    lambda said, at: {"prompt": f"{CONTEXT} Answer: ", "completion": said},
    lambda said, at: {"question": "Q?", "answer": said, "history": [["a", CONTEXT], ["b", "c"]]},
]


@pytest.mark.parametrize("options", [{"seq_length": 48, "chat": True}, {"seq_length": 31, "chat": False}])
def test_the_answer_never_changes_the_prompt(options):
    def prompts(said, at):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dataset = make_prompt_dataset([shape(said, at) for shape in SHAPES], snapshot("smol"), **options)
        assert read_report(dataset).notes["truncated"] == len(SHAPES)
        return list(dataset["input_ids"])

    unanswered = prompts(None, None)

    @settings(max_examples=12)
    @given(ANSWERS, st.integers(-1, len(CONTEXT)))
    def check(said, at):
        assert prompts(said, at) == unanswered

    check()


@pytest.mark.parametrize(("kind", "name"), [("llama", "smol"), ("gpt2", "gpt2")])
def test_a_batch_generates_what_each_prompt_does_alone(kind, name):
    tokenizer = resources.tokenizer(name)
    before = tokenizer.pad_token, tokenizer.padding_side
    prompts = make_prompt_dataset(samples.SQUAD, tokenizer).select([0, 9, 22, 47])
    model = tiny_model(kind, len(tokenizer)).eval()

    def generate(**batch):
        with warnings.catch_warnings(action="ignore"):
            return model.generate(**batch, max_new_tokens=5, do_sample=False)[:, -5:].tolist()

    alone = [generate(input_ids=torch.tensor([ids]))[0] for ids in prompts["input_ids"]]
    batch = PromptCollator(tokenizer, pad_to_multiple_of=8)(list(prompts))
    assert generate(**batch) == alone
    assert len(set(batch["attention_mask"].sum(1).tolist())) > 2
    assert batch["input_ids"].shape[1] % 8 == 0
    for same in (prompts[:], prompts.with_format("torch")[:], batch):
        again = PromptCollator(tokenizer, pad_to_multiple_of=8)(same)
        assert again.keys() == batch.keys()
        assert all(map(torch.equal, again.values(), batch.values()))
    assert (tokenizer.pad_token, tokenizer.padding_side) == before


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "non-empty list of rows"),
        ([{"input_ids": []}], "row 0 needs input_ids"),
        ({"input_ids": [1, 2]}, "put a single row in a list"),
        ([{"input_ids": [1]}, {"input_ids": [1], "attention_mask": [1, 1]}], "row 1 needs input_ids"),
        ([{"input_ids": [1], "labels": [2]}], "holds its own answer"),
    ],
)
def test_the_collator_refuses(rows, message, gpt2):
    with pytest.raises(SFTDataError, match=message):
        PromptCollator(gpt2)(rows)
