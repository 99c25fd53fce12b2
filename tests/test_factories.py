"""SQuAD, prompt/completion and plain text, through the public factories."""

import copy
import json

import pytest
from datasets import Dataset, concatenate_datasets, load_from_disk

from nemo_sft import NoSupervisionError, SFTDataError, make_sft_dataset, make_squad_dataset, read_report
from tests import resources
from tests.chats import assistant, ids_and_labels, ids_of, row_of, template_ids, trained_texts, user

ROW = {
    "id": "1",
    "title": "t",
    "context": "Tea grows in Assam.",
    "question": "Where?",
    "answers": {"text": [" Assam "], "answer_start": [12]},
}
PROMPT = "Context: Tea grows in Assam.\nQuestion: Where?\nAnswer:"
CHAT = [user("Tea grows in Assam. Where?"), assistant("Assam")]
EOS = "<|endoftext|>"


def test_the_nemo_row(gpt2):
    zero_pad = copy.deepcopy(gpt2)
    zero_pad.pad_token = "!"
    ids, labels = row_of(gpt2, PROMPT, " Assam" + EOS)
    padding = 25 - len(ids)
    dataset = make_squad_dataset(zero_pad, 24, dataset_name=Dataset.from_list([ROW]))
    assert isinstance(dataset, Dataset)
    assert dataset[0] == {
        "input_ids": ids[:-1] + [0] * padding,
        "labels": labels[1:] + [-100] * padding,
        "attention_mask": [1] * (len(ids) - 1) + [0] * padding,
        "___PAD_TOKEN_IDS___": {"input_ids": 0, "labels": -100, "attention_mask": 0},
    }


def test_without_a_pad_token_eos_pads_and_the_tokenizer_gains_none(gpt2):
    assert make_squad_dataset(gpt2, 24, dataset_name=[ROW])[0]["input_ids"][-1] == 50256
    assert gpt2.pad_token is None


def test_a_tokenizer_that_appends_eos(gpt2):
    from tokenizers.processors import TemplateProcessing

    appending = copy.deepcopy(gpt2)
    appending.backend_tokenizer.post_processor = TemplateProcessing(f"$A {EOS}", special_tokens=[(EOS, 50256)])
    row = make_squad_dataset(appending, dataset_name=[ROW], shift_labels=False)[0]
    assert ids_and_labels(row) == row_of(gpt2, PROMPT, " Assam" + EOS)


def test_a_chat_tokenizer_trains_the_answer_only(smol):
    row = make_squad_dataset(smol, dataset_name=[ROW], shift_labels=False)[0]
    prompt = template_ids(smol, CHAT[:1], add_generation_prompt=True)
    assert ids_and_labels(row) == row_of(smol, prompt, "Assam<|im_end|>", "\n")


def test_start_of_turn_token_after_an_injected_system_turn(smol):
    row = make_squad_dataset(smol, start_of_turn_token="<|im_start|>", dataset_name=[ROW], shift_labels=False)[0]
    assert ids_and_labels(row) == row_of(smol, template_ids(smol, CHAT[:1]), "<|im_start|>assistant\nAssam<|im_end|>\n")
    with pytest.raises(SFTDataError, match="start_of_turn_token"):
        make_squad_dataset(smol, start_of_turn_token="<start_of_turn>", dataset_name=[ROW])


def test_automodel_arguments(gpt2, tmp_path):
    def length(seq_length, **arguments):
        return len(make_squad_dataset(gpt2, seq_length, dataset_name=[ROW], **arguments)[0]["input_ids"])

    natural = length(None)
    assert (length(40, padding=False), length(40, padding="max_length")) == (natural, 40)
    assert length(16, padding=False, truncation=False) == natural
    assert length(16, padding=False, truncation=True) <= 15
    source = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "t.jinja").write_text(source)
    for given in (source, str(tmp_path / "t.jinja")):
        row = make_squad_dataset(gpt2, dataset_name=[ROW], chat_template=given, shift_labels=False)[0]
        assert ids_and_labels(row) == row_of(gpt2, f"user:\n{CHAT[0]['content']}{EOS}", "assistant:\nAssam" + EOS)
    assert gpt2.chat_template is None


def test_limits_and_slices(gpt2):
    assert len(make_squad_dataset(gpt2, limit_dataset_samples=2, dataset_name=[ROW] * 5)) == 2
    with pytest.warns(UserWarning, match="already sliced"):
        assert len(make_squad_dataset(gpt2, limit_dataset_samples=2, split="train[:3]", dataset_name=[ROW] * 5)) == 3


def test_an_unanswerable_question_trains_the_stop(smol, tmp_path):
    question = {"id": "1", "question": "Who?", "answers": [], "is_impossible": True}
    (tmp_path / "v2.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": "c", "qas": [question]}]}]}))
    row = make_squad_dataset(smol, dataset_name=str(tmp_path / "v2.json"), shift_labels=False)[0]
    assert trained_texts(smol, row) == ["<|im_end|>"]


@pytest.mark.parametrize(("name", "language"), [("gpt2", "en"), ("smol", "en"), ("llama2-chat", "en"), ("qwen3", "zh")])
def test_the_window_keeps_question_and_answer(name, language):
    tokenizer, path = resources.tokenizer(name), resources.shared(f"data/xquad.{language}.json")
    paragraphs = [p for article in json.loads(path.read_text("utf-8"))["data"] for p in article["paragraphs"]]
    questions = [qa for paragraph in paragraphs for qa in paragraph["qas"]][:300]
    options = {"limit_dataset_samples": 300, "dataset_name": path, "shift_labels": False, "pad": False}
    whole, cut = make_squad_dataset(tokenizer, **options), make_squad_dataset(tokenizer, 128, **options)
    assert read_report(cut).rows_truncated == sum(len(ids) > 128 for ids in whole["input_ids"]) > 100
    for qa, uncut, row in zip(questions, whole, cut, strict=True):
        assert min(112, len(uncut["input_ids"])) <= len(row["input_ids"]) <= 128
        assert trained_texts(tokenizer, row) == trained_texts(tokenizer, uncut)
        prompt = tokenizer.decode([id_ for id_, label in zip(*ids_and_labels(row), strict=True) if label == -100])
        assert qa["question"].strip() in prompt
        assert qa["answers"][0]["text"].strip() in prompt


def test_the_window_is_at_the_answer_s_own_position(gpt2):
    context = "Assam first." + " filler" * 200 + " Tea grows in Assam today." + " more" * 200
    row = {**ROW, "context": context, "answers": {"text": ["Assam"], "answer_start": [context.rindex("Assam")]}}
    assert "in Assam today" in gpt2.decode(make_squad_dataset(gpt2, 40, dataset_name=[row])[0]["input_ids"])
    with pytest.raises(NoSupervisionError, match=r"row 0.*supervised token"):
        make_squad_dataset(gpt2, 5, dataset_name=[row])


def test_truncation_cuts_the_prompt_first_and_from_its_start(gpt2):
    def row(completion):
        return make_sft_dataset([{"prompt": "a b c d e f", "completion": completion}], gpt2, 8, overflow="truncate")[0]

    assert ids_and_labels(row(" x y z")) == row_of(gpt2, " c d e f", " x y z" + EOS)
    assert ids_and_labels(row(" x" * 20)) == row_of(gpt2, " e f", " x" * 6)


def test_bos_survives_a_cut_prompt(llama2):
    row = make_sft_dataset([{"prompt": "a b c d e f", "completion": " x"}], llama2, 5, chat=False)[0]
    assert llama2.convert_ids_to_tokens(row["input_ids"]) == ["<s>", "▁a", "▁f", "▁x", "</s>"]


def test_text_full_loss_and_empty_rows(smol):
    rows = [{"text": "a b"}, {"text": ""}, {"prompt": "a b", "completion": ""}, {"prompt": "", "completion": ""}]
    dataset = make_sft_dataset(rows, smol, chat=False)
    a, b, eos = ids_of(smol, "a b<|im_end|>")
    assert [ids_and_labels(row) for row in dataset] == [([a, b, eos], [-100, b, eos]), ([a, b, eos], [-100, -100, eos])]
    report = read_report(dataset)
    assert (report.rows_read, report.rows_kept, report.reasons) == (4, 2, {"empty": 2})
    assert (report.tokens, report.supervised_tokens) == (6, 3)
    full = make_sft_dataset([{"prompt": "a", "completion": " b"}], smol, loss_on="full", chat=False)
    assert full[0]["labels"] == [-100, b, eos]


def test_the_chat_option(smol, gpt2):
    pair = [{"prompt": "q", "completion": "a"}]
    row = make_sft_dataset(pair, smol, chat=True, shift_labels=False)[0]
    assert row["input_ids"] == template_ids(smol, [user("q"), assistant("a")])
    row = make_squad_dataset(smol, dataset_name=[ROW], chat=False, shift_labels=False)[0]
    assert ids_and_labels(row) == row_of(smol, PROMPT, " Assam<|im_end|>")
    with pytest.raises(SFTDataError, match="chat_template"):
        make_sft_dataset([{"messages": CHAT}], gpt2)


def test_the_dataset_and_its_report_survive_ordinary_use(gpt2, tmp_path):
    dataset = make_squad_dataset(gpt2, dataset_name=[ROW] * 10)
    dataset.train_test_split(2, seed=0)["train"].select([0, 3]).save_to_disk(tmp_path / "saved")
    loaded = load_from_disk(tmp_path / "saved")
    assert (list(loaded), read_report(loaded)) == ([dataset[0]] * 2, read_report(dataset))
    other = make_squad_dataset(gpt2, dataset_name=[ROW] * 3)
    assert read_report(concatenate_datasets([dataset, other])).rows_read == 13


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seq_length": 0}, "seq_length must be a positive integer"),
        ({"seq_length": 2.5}, "seq_length must be a positive integer"),
        ({"overfow": "cut"}, "Unknown option 'overfow'. Did you mean 'overflow'"),
        ({"loss_on": "answer"}, "loss_on must be one of"),
        ({"limit_dataset_samples": "3"}, "limit_dataset_samples"),
        ({"limit_dataset_samples": 3, "limit": 2}, "either limit_dataset_samples or limit"),
        ({"chat_template": "no/such.jinja"}, "neither Jinja text nor a template file"),
        ({"chat_template": "{% for %}"}, "not valid Jinja"),
        ({"dataset_name": "./missing.json"}, "missing.json"),
        ({"dataset_name": []}, "empty"),
        ({"dataset_name": [ROW, {"context": "c", "answers": ROW["answers"]}]}, "row 1.*question"),
        ({"tokenizer": object()}, "Expected a tokenizer"),
    ],
)
def test_bad_input(gpt2, arguments, message):
    with pytest.raises(SFTDataError, match=message):
        make_squad_dataset(**{"tokenizer": gpt2, "dataset_name": [ROW], **arguments})


def test_an_error_lists_several_rows_and_prints_no_escape_code(gpt2, tmp_path):
    good = json.dumps({"text": "a b"})
    lines = [good, "{broken", good, json.dumps({"\x1b[31m": 1}), *[good] * 5000, "{broken"]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    with pytest.raises(SFTDataError) as caught:
        make_sft_dataset(tmp_path / "rows.jsonl", gpt2)
    assert [problem.origin.line for problem in caught.value.problems] == [2, 4, 5005]
    assert "rows.jsonl, row 3, line 4" in str(caught.value)
    assert "\x1b" not in str(caught.value)


def test_text_and_token_rows_in_one_table(gpt2):
    table = Dataset.from_dict({"text": ["a b", None], "input_ids": [None, [5, 6]], "labels": [None, [-100, 6]]})
    assert list(make_sft_dataset(table, gpt2)["labels"]) == [[-100, 275, 50256], [-100, 6]]
