"""Flags and YAML, as people type them."""

from pathlib import Path

import pytest

from nemo_sft.cli.train import yaml_file
from nemo_sft.cli.train.settings import read_settings, without_secrets
from nemo_sft.core.errors import OptionError

REQUIRED = {"data": ["chats.jsonl"], "model": "tiny", "output": "out"}


def read(text, encoding="utf-8", **flags):
    Path("run.yaml").write_bytes(text.encode(encoding))
    return read_settings(
        "run.yaml", {name: value for name, value in REQUIRED.items() if f"{name}:" not in text} | flags
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("learning_rate: 2e-5", {"learning_rate": 2e-5}),
        ("learning-rate: '2E-5'", {"learning_rate": 2e-5}),
        ("max_steps: 10_000\nseed: 010", {"max_steps": 10_000, "seed": 10}),
        ("save_strategy: no\nbf16: no\ndedupe: Yes", {"save_strategy": "no", "bf16": False, "dedupe": True}),
        ("revision: 0123\nsystem: 1:30\nrun_name: 1e5", {"revision": "0123", "system": "1:30", "run_name": "1e5"}),
        ("template_date: 2026-01-31\nsplit: train[:10%]", {"template_date": "2026-01-31", "split": "train[:10%]"}),
        ("seq_length: None\nlimit:\nreport_to: none", {"seq_length": None, "limit": None, "report_to": "none"}),
        ("chat_template_kwargs: {a: no, b: 'no', c: 1e3}", {"chat_template_kwargs": {"a": False, "b": "no", "c": 1e3}}),
        ("roles: {0: user, yes: assistant}", {"roles": {"0": "user", "yes": "assistant"}}),
        ("warmup_ratio: .1\nactivation_checkpointing: on", {"warmup_steps": 0.1, "gradient_checkpointing": True}),
        ("packing: by_length\nshare_prefixes: false", {"packing": "by_length", "share_prefixes": False}),
        ("lora: true", {"lora": {}}),
        ("lora_r: 4\nlora_alpha: 8", {"lora": {"r": 4, "lora_alpha": 8}}),
        (
            "lora: {target_modules: q_proj, dropout: 1e-1}",
            {"lora": {"target_modules": ["q_proj"], "lora_dropout": 0.1}},
        ),
        (
            "val:\n  a: &a {source: x/y, limit: 2}\n  b: {<<: *a, limit: 3}\n  chat: x/z",
            {
                "val": {
                    "a": {"source": "x/y", "limit": 2},
                    "b": {"source": "x/y", "limit": 3},
                    "chat": {"source": "x/z"},
                }
            },
        ),
    ],
)
def test_values_are_read_by_their_types_and_survive_being_written(here, text, expected):
    settings = read(text)
    assert repr({name: settings[name] for name in expected}) == repr(expected)
    assert read(yaml_file.dump(settings)) == settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(here, encoding):
    assert read("system: Grüß dich\r\nseed: 3\r\n", encoding) == read("system: Grüß dich\nseed: 3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "run.yaml: There is no setting 'learning_rat'. Did you mean 'learning_rate'?"),
        ("max_length: 1", "Did you mean 'seq_length'?"),
        ("data: {sourc: a, split: train}", "data has no setting 'sourc'. Did you mean 'source'?"),
        ("data: {a: {source: a, wieght: 1}}", "data.a has no setting 'wieght'. Did you mean 'weight'?"),
        ("data: [{path: a}]", "Did you mean 'source'?"),
        ("base_model: a\nsequence_len: 8", "Did you mean 'model'?\nrun.yaml: There is no setting 'sequence_len'."),
        ("lora: {rank: 8}", "Did you mean 'r'?"),
        ("lora: {target_module: [a]}", "lora has no setting 'target_module'. Did you mean 'target_modules'?"),
        ("lora_alpa: 1", "Did you mean 'lora_alpha'?"),
        ("lr_scheduler_kwargs: {num_cycle: 1}", "Did you mean 'num_cycles'?"),
        ("quantization_config: {load_in_4bits: true}", "Did you mean 'load_in_4bit'?"),
        ("accelerator_config: {non_bloking: true}", "Did you mean 'non_blocking'?"),
        ("gradient_checkpointing_kwargs: {use_rentrant: true}", "Did you mean 'use_reentrant'?"),
        ("fsdp_config: {cpu_ofload: true}", "Did you mean 'cpu_offload'?"),
        ("seed: 1\nbf16: no\nseed: 2", "run.yaml, line 3: 'seed' is set twice"),
        ("lora:\n  r: 1\n  r: 2", "line 3: 'r' is set twice"),
        ("max_steps: 1\nmax-steps: 2", "max_steps is set twice"),
        ("learning_rate: 0,001", "learning_rate must be a valid number, not '0,001'"),
        ("learning_rate: nan", "learning_rate must be"),
        ("max_steps: true", "max_steps must be"),
        ("per_device_train_batch_size: 0", "must be greater than 0"),
        ("lora: {r: -1}", "lora.r must be greater than 0"),
        ("lora:\n\tr: 1", "run.yaml, line 2"),
        ("seed=1", "one `key: value` a line"),
        ("system: !!python/name:os.getcwd ''", "run.yaml, line 1"),
        ("resume_from_checkpoint: out", "The same command resumes"),
        ("push_to_hub: true", "hf upload"),
    ],
)
def test_a_mistake_is_named(here, text, message):
    with pytest.raises(OptionError) as refusal:
        read(text)
    assert message in str(refusal.value)


def test_flags_go_over_the_file(here):
    text = "learning_rate: 1e-3\nseed: 3\ndedupe: true\nmax_steps: 5\nlora: {r: 4, lora_alpha: 2}"
    settings = read(text, learning_rate="2e-5", dedupe=False, num_train_epochs="2", lora_r="8")
    expected = {"learning_rate": 2e-5, "seed": 3, "dedupe": False, "num_train_epochs": 2}
    assert {name: settings[name] for name in settings.keys() - REQUIRED} == expected | {
        "lora": {"r": 8, "lora_alpha": 2}
    }
    assert "lora" not in read(text, lora=False)


def test_a_path_starts_at_the_working_folder_and_then_at_the_files(here):
    (here / "configs").mkdir()
    for name in ("chats.jsonl", "beside.jsonl"):
        (here / "configs" / name).touch()
    (here / "configs/run.yaml").write_text("data: [chats.jsonl, besid*.jsonl, owner/name]\nmodel: tiny\noutput: out")
    assert read_settings("configs/run.yaml", {}) == {
        "data": [
            {"source": f"{here}/chats.jsonl"},
            {"source": f"{here}/configs/besid*.jsonl"},
            {"source": "owner/name"},
        ],
        "model": f"{here}/tiny",
        "output": f"{here}/out",
    }


def test_secrets_are_left_out_and_other_text_is_kept(here):
    text = """
token: SECRET
hub_token: SECRET
model_init_kwargs: {token: SECRET, revision: main}
system: See https://example.com/?page=2
val:
  a: {source: "https://me:SECRET@example.com/a.jsonl?key=SECRET", token: SECRET}
  b: {source: json, data_files: {test: ["s3://me:SECRET@bucket/b.jsonl"]}}
"""
    kept = without_secrets(settings := read(text))
    assert "SECRET" not in yaml_file.dump(kept)
    assert kept["val"]["a"] == {"source": "https://example.com/a.jsonl"}
    assert kept["system"] == "See https://example.com/?page=2"
    assert settings["val"]["a"]["token"] == "SECRET"
