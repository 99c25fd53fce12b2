import json

import numpy as np
import pytest

from nemo_sft import SFTDataModule, check_dataset, make_sft_dataset
from nemo_sft.samples import CHAT
from tests.audit.rows import MESSY, chat
from tests.models import tiny_model

NO_STOP = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def found(result):
    findings = json.loads(result.stdout)["findings"]
    return {each["kind"]: (each["severity"], [row["line"] for row in each["rows"]]) for each in findings}


def test_every_problem_is_listed_with_its_line(run, write):
    held_out = write(
        [{"conversations": [{"from": "human", "value": "Held out?"}, {"from": "gpt", "value": "Yes."}]}], "v.jsonl"
    )
    arguments = (write(MESSY), "--seq-length", 64, "--val", held_out)
    result = run("check", *arguments, "--json")
    assert found(result) == {
        "bad_json": ("error", [3]),
        "no_supervision": ("error", [4]),
        "escaped_control_token": ("note", [5]),
        "duplicate": ("warning", [6]),
        "missing_column": ("error", [7]),
        "truncated": ("warning", [8]),
        "cut_inside_answer": ("warning", [8]),
        "targets_cut": ("error", [None]),
        "validation_overlap": ("error", [9]),
    }
    assert (result.exit_code, json.loads(result.stdout)["format_version"]) == (1, 1)
    text = run("check", *arguments).stdout
    assert "train.jsonl, row 4, line 6  same as train.jsonl, row 0, line 1" in text
    assert "train.jsonl, row 7, line 9  same as v.jsonl, row 0, line 1" in text
    assert "--on-unsupervised drop" in " ".join(text.split())
    assert text.endswith("Not fit to train: 5 errors and 3 warnings.\n")


def test_warnings_fail_only_a_strict_check(run, write):
    arguments = (write(MESSY), "--on-invalid", "drop", "--on-unsupervised", "drop")
    assert [run("check", *arguments, *flags).exit_code for flags in ([], ["--strict"])] == [0, 1]
    assert run("check", CHAT, "--strict").stdout.endswith("Fit to train: no problems found.\n")


def test_what_the_template_loses_is_found(run, write):
    row = chat("Why?", "Because.")
    row["messages"][1]["reasoning_content"] = "Let me think."
    result = run("check", write([row]), "--chat-template", NO_STOP, "--history", "template", "--json")
    assert found(result) == {"no_stop_token": ("warning", [1]), "lost_reasoning": ("error", [1])}


def test_lengths_and_fill_are_those_of_training(run, smol):
    report = json.loads(run("check", CHAT, "--seq-length", 64, "--candidates", "50,200", "--json").stdout)
    rows = [json.loads(line)["messages"] for line in CHAT.read_text().splitlines()]
    lengths = np.sort([len(smol.apply_chat_template(row, return_dict=False)) for row in rows])
    assert [report["lengths"][name] for name in ("min", "p50", "p90", "max")] == lengths[[0, 14, 26, 29]].tolist()
    assert [(each["seq_length"], each["rows_cut"]) for each in report["packing"]] == [
        (limit, np.count_nonzero(lengths > limit)) for limit in (50, 64, 200)
    ]
    assert report["packing"][0]["tokens_cut"] == np.maximum(lengths - 50, 0).sum()
    for packing in report["packing"][1:]:
        data = SFTDataModule(CHAT, tokenizer=smol, seq_length=packing["seq_length"])
        assert len(data.train_dataloader()) == packing["packs"]
        cells = sum(
            len(row["input_ids"]) - (row["labels"][-1] == -100)
            for row in make_sft_dataset(CHAT, smol, packing["seq_length"])
        )
        assert packing["fill"] == cells / (packing["packs"] * packing["seq_length"])


def test_rows_that_only_truncation_makes_alike_are_not_duplicates(gpt2):
    rows = [{"text": f"one two three four five {last}"} for last in ("six", "seven")]
    assert [
        finding.kind for finding in check_dataset(rows, gpt2, 4, fast=False).findings if finding.kind == "duplicate"
    ] == []
    assert "duplicate" in [finding.kind for finding in check_dataset(rows * 2, gpt2, 4, fast=False).findings]


def test_workers_list_every_row_of_every_chunk(run, write):
    rows = ["{" if number % 1000 == 7 else {"text": f"{number % 4500} and then more"} for number in range(5000)]
    arguments = (write(rows), "--seq-length", 4, "--overflow", "truncate", "--json")
    result = run("check", *arguments, "--num-proc", 2)
    assert found(result)["bad_json"] == ("error", [8, 1008, 2008, 3008, 4008])
    assert found(result)["duplicate"] == ("warning", [line for line in range(4501, 5001) if line != 4508])
    assert len(found(result)["truncated"][1]) == 4995
    assert "… and 4,993 more" in run("check", *arguments[:-1], "--show", 2).stdout


def test_each_source_has_a_line_and_a_verdict(run, write, smol):
    sources = (
        write([chat("a", "b")], "one.jsonl"),
        write([chat("a", "b"), chat("c", "d")], "two.jsonl"),
        write([], "none.jsonl"),
    )
    result = run("check", *sources, "--json")
    report = json.loads(result.stdout)
    assert [(source["name"], source["rows_kept"]) for source in report["sources"]] == list(
        zip(sources, (1, 2, 0), strict=True)
    )
    assert [(each["kind"], each["rows"][0]["source"]) for each in report["findings"]] == [
        ("unusable_source", "none.jsonl"),
        ("duplicate", "two.jsonl"),
    ]
    assert result.exit_code == 1
    wide, narrow = (run("check", *sources[:2], env={"COLUMNS": width}).stdout for width in ("100", "36"))
    tokens = 2 * len(smol.apply_chat_template(chat("a", "b")["messages"], return_dict=False))
    assert f"two.jsonl 2 0 0 {tokens} {4 / tokens:.1%} 66.7%" in " ".join(wide.split())
    assert f"two.jsonl: rows 2, bad 0, cut 0, tokens {tokens}" in " ".join(narrow.split())


def test_validation_may_be_a_split_of_the_source(run):
    apart = run("check", CHAT, "--split", "train[:20]", "--val-split", "train[20:]")
    overlapping = run("check", CHAT, "--split", "train[:20]", "--val-split", "train[18:]", "--json")
    assert (apart.exit_code, found(overlapping)) == (0, {"validation_overlap": ("error", [19, 20])})


def test_a_bad_validation_row_fails_too(run, write):
    assert found(run("check", CHAT, "--val", write(["{"]), "--json")) == {"bad_json": ("error", [1])}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("llama", {"vocab_size": 49152}, {}),
        ("bloom", {"vocab_size": 49152}, {"packing_leak": "warning"}),
        ("llama", {"max_position_embeddings": 32}, {"outside_vocabulary": "error", "beyond_context": "warning"}),
    ],
)
def test_a_model_is_checked(run, tmp_path, kind, settings, expected):
    tiny_model(kind, **settings).save_pretrained(tmp_path)
    result = run("check", CHAT, "--model", tmp_path, "--json")
    assert {kind: severity for kind, (severity, _) in found(result).items()} == expected
    assert json.loads(result.stdout)["model"]["isolated"] == ("packing_leak" not in expected)
    assert json.loads(result.stdout)["training"]["form"] == ("padded rows" if "packing_leak" in expected else "packs")
    assert result.exit_code == ("error" in expected.values())
