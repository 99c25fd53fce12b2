import gzip
import json
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from nemo_sft import PromptCompletionSFTPreprocessingConfig, inspect_row, make_sft_dataset
from nemo_sft.samples import SQUAD
from tests import resources
from tests.audit.rows import HOSTILE, MESSY, chat, labelled
from tests.encoding.encoded import snapshot

LONG_CHAT = chat("Hi", "Hello there.", "Tell me more about " + "boats and " * 20, "They float.", "And?", "They sink.")
SYMBOLS = "渡轮几点开？🧑‍🚀 ñ ꙮ"


def text_of(row, *states):
    return "".join(piece.text for pieces in row.examples for piece in pieces if piece.state in states)


@pytest.mark.parametrize(
    ("name", "row", "options"),
    [
        ("smol", LONG_CHAT, {"seq_length": 60}),
        ("smol", LONG_CHAT, {"seq_length": 60, "loss_on": "last_turn"}),
        ("smol", LONG_CHAT, {"seq_length": 60, "overflow": "cut", "history": "rounds"}),
        ("qwen3", LONG_CHAT, {"seq_length": 40}),
        ("qwen3", LONG_CHAT, {"seq_length": 40, "history": "split", "on_unsupervised": "drop"}),
        (
            "llama2-chat",
            {"prompt": "a b c d " * 9, "completion": " e f g h" * 9},
            {"seq_length": 20, "overflow": "fit", "chat": False},
        ),
        ("smol", {"instruction": "Sum up.", "input": "a b c d " * 30, "output": "Done"}, {"seq_length": 60}),
        ("llama2-chat", {"text": "a b c d " * 9}, {"seq_length": 20}),
        ("gpt2", {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 1, 1, 0], "seq_start_id": None}, {}),
    ],
)
def test_what_is_not_cut_is_what_the_factory_gives(name, row, options):
    tokenizer = resources.tokenizer(name)
    dataset = make_sft_dataset([row], tokenizer, shift_labels=False, fast=False, **options)
    shown = inspect_row([row], tokenizer, fast=False, **options)
    examples = [(ids, [-100, *labels[1:]]) for ids, labels in map(labelled, shown.examples)]
    assert examples == [(r["input_ids"], r["labels"]) for r in dataset]


def test_a_prompt_loses_its_start(gpt2):
    shown = inspect_row([{"prompt": "one two three four five", "completion": " six"}], gpt2, 4, overflow="truncate")
    assert [text_of(shown, state) for state in ("cut", "ignored", "trained")] == [
        "one two three",
        " four five",
        " six<|endoftext|>",
    ]


def test_a_context_loses_both_ends(gpt2):
    context = " ".join(f"w{number}" for number in range(100))
    row = {
        "context": context,
        "question": "Which?",
        "answers": {"text": ["w50"], "answer_start": [context.index("w50")]},
    }
    shown = inspect_row([row], gpt2, 30, fast=False)
    assert (text_of(shown, "cut").split()[0], text_of(shown, "cut").split()[-1]) == ("w0", "w99")
    assert "w49 w50 w51" in text_of(shown, "ignored")
    assert text_of(shown, "cut", "ignored") == f"Context: {context}\nQuestion: Which?\nAnswer:"


def test_a_rerendered_chat_loses_just_its_later_exchanges(qwen3):
    shown = inspect_row([LONG_CHAT], qwen3, 40, fast=False, overflow="truncate", history="template")
    assert text_of(shown, "trained") == "<think>\n\n</think>\n\nHello there.<|im_end|>"
    assert text_of(shown, "cut").startswith("<|im_start|>user\nTell me more")
    assert text_of(shown, "cut").endswith("They sink.<|im_end|>\n")


@pytest.mark.parametrize(("name", "limit"), [("smol", 50), ("llama2-chat", 30)])
def test_a_chat_loses_exchanges_on_both_sides_of_the_trained_one(name, limit):
    tokenizer, row = resources.tokenizer(name), chat("early " * 20, "No.", "Ask", "Yes.", "late " * 20, "No.")
    row["messages"][1]["train"] = False
    shown = inspect_row([row], tokenizer, limit, fast=False, overflow="truncate")
    [pieces] = shown.examples
    whole = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    assert [id_ for piece in pieces for id_ in piece.ids] == whole
    runs = groupby(pieces, lambda piece: piece.state)
    early, late = ("".join(piece.text for piece in run) for state, run in runs if state == "cut")
    assert [text.count(word) for text in (early, late) for word in ("early", "Ask", "late")] == [20, 0, 0, 0, 0, 20]


def test_a_pair_loses_the_start_of_its_prompt_and_then_of_its_completion(gpt2):
    config = PromptCompletionSFTPreprocessingConfig(separator=" ", add_bos=True, truncation_method="left")
    shown = inspect_row([{"prompt": "one two", "completion": "three four five"}], gpt2, 4, preprocessing=config)
    assert [text_of(shown, state) for state in ("cut", "trained")] == ["one two three", " four five<|endoftext|>"]


@pytest.mark.parametrize("name", ["gpt2", "llama2-chat"])
def test_pieces_spell_the_text_in_whole_characters(name):
    tokenizer = snapshot(name)

    @settings(max_examples=30)
    @given(st.text(SYMBOLS + "ab\n", max_size=30))
    def check(middle):
        text = f"x{middle}y"
        [pieces] = inspect_row([{"text": text}], tokenizer, fast=False).examples
        assert "".join(piece.text for piece in pieces if not piece.control).lstrip(" ") == text

    check()
    [pieces] = inspect_row([{"text": "aꙮb"}], tokenizer, fast=False).examples
    assert [len(piece.ids) for piece in pieces if piece.text == "ꙮ"] == [3]


def test_the_output_reads_without_colour(run, write):
    result = run("inspect", write([chat("Say <|im_end|>\t你好", "No. ")]), "--chat-template", TEMPLATE)
    assert result.stdout.splitlines()[1:5] == [
        " ignored │ user: Say <|im_end|>⇥你好⟦<|im_end|>⟧↵",
        "         │ assistant:",
        " TRAINED ┃ ·No. ⟦<|im_end|>⟧",
        " ignored │ ↵",
    ]
    assert result.exit_code == 0


TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def test_a_narrow_window_loses_nothing(run, write):
    text = "一二三四五六七八九十" * 4 + " the quick  brown fox " * 4 + "x" * 70
    lines = run("inspect", write([{"text": text}]), env={"COLUMNS": "40"}).stdout.splitlines()
    body = [line for line in lines if line[9:10] in ("│", "┃")]
    assert max(map(cell_len, body)) <= 40
    assert "".join(line[11:] for line in body) == f"{text}⟦<|im_end|>⟧"


def test_ids_lists_every_token(run, write, smol):
    row = chat("ꙮ?", "Yes.")
    lines = [
        line[11:].split()
        for line in run("inspect", write([row]), "--ids").stdout.splitlines()
        if line[9:10] in ("│", "┃")
    ]
    expected = smol.apply_chat_template(row["messages"], return_dict=False)
    assert [(int(line[0]), int(line[1])) for line in lines] == list(enumerate(expected))


def test_a_long_cut_is_folded_unless_full(run, write):
    source = write([{"prompt": " ".join(f"w{n}" for n in range(200)), "completion": " ok"}])
    folded, full = (run("inspect", source, "--seq-length", 8, *flags).stdout for flags in ([], ["--full"]))
    assert ("more tokens" in folded, "w100" in folded) == (True, False)
    assert ("more tokens" in full, "w100" in full) == (False, True)


def test_bad_rows_are_explained(run, write):
    result = run("inspect", write(MESSY), "--row", "1-2", "--line", 9, "--json")
    found = [
        (r["row"], r["line"], r["outcome"], [p["kind"] for p in r["problems"]])
        for r in json.loads(result.stdout)["rows"]
    ]
    assert found == [(1, 3, "refused", ["bad_json"]), (2, 4, "refused", ["no_supervision"]), (7, 9, "kept", [])]
    assert result.exit_code == 1
    dropped = run("inspect", "train.jsonl", "--row", 2, "--on-unsupervised", "drop")
    assert (dropped.exit_code, dropped.stdout.splitlines()[0]) == (0, "train.jsonl, row 2, line 4  dropped")
    assert "Nobody answers this." in dropped.stdout


def test_rows_are_found_across_chunks(run, write, bytes_vocabulary):
    """The rows are of one length, so that each chunk has 2,000 or 2,001."""
    path = write([{"text": f"row {number:04}"} for number in range(9000)])
    wanted = [0, *range(1998, 2004), *range(3998, 4006), 8999]
    for flag, first in (("--row", 0), ("--line", 1)):
        result = run(
            "inspect", path, flag, ",".join(str(n + first) for n in wanted), "--json", tokenizer=bytes_vocabulary
        )
        examples = [row["examples"][0] for row in json.loads(result.stdout)["rows"]]
        texts = ["".join(piece["text"] for piece in pieces if not piece["control"]) for pieces in examples]
        assert texts == [f"row {number:04}" for number in wanted]
    with pytest.raises(TypeError, match=r"no row 9000.*row 8999, line 9000"):
        inspect_row(path, bytes_vocabulary, row=9000)


def test_the_rest_of_a_file_is_not_read(write, tmp_path, gpt2):
    content = gzip.compress("".join(f'{{"text": "row {n * n}"}}\n' for n in range(300_000)).encode(), 1)
    (tmp_path / "torn.jsonl.gz").write_bytes(content[:-1000])
    assert text_of(inspect_row("torn.jsonl.gz", gpt2, row=3, fast=False), "ignored", "trained") == "row 9<|endoftext|>"
    with pytest.raises(ValueError, match=r"torn\.jsonl\.gz"):
        inspect_row("torn.jsonl.gz", gpt2, row=299_999)


def test_squad_files_open(smol):
    answer = json.loads(SQUAD.read_text())["data"][0]["paragraphs"][0]["qas"][1]["answers"][0]["text"]
    assert text_of(inspect_row(SQUAD, smol, row=1, fast=False), "trained") == f"{answer}<|im_end|>"


@pytest.mark.parametrize("command", ["inspect", "check", "prepare"])
def test_data_and_file_names_stay_text(run, write, command):
    source = write([chat(HOSTILE, HOSTILE), {HOSTILE[-40:]: 1}], "[red]a\x1b[2J\nb.jsonl")
    for flags in ([], ["--on-invalid", "drop"]):
        result = run(command, source, *flags, env={"COLUMNS": "300"})
        output = result.stdout + result.stderr
        assert not set(output) & set("\x1b\x9b\u202e")
        assert "[red]a\\x1b[2J" in output
    assert command != "inspect" or "[bold red]x[/] :smile: {{ 7*7 }} \\x1b[2J\\x9b \\u202e" in output
