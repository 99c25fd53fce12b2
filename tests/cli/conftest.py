import shutil

import pytest

from nemo_sft import samples
from tests import resources
from tests.models import tiny_model


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory):
    """A tiny Llama with dropout, and SmolLM2's template and tokenizer cut down to the samples' vocabulary."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = resources.tokenizer("smol").train_new_from_iterator(
        [samples.CHAT.read_text()], 700, show_progress=False
    )
    tokenizer.save_pretrained(folder)
    settings = {"num_hidden_layers": 1, "attention_dropout": 0.1, "max_position_embeddings": 512}
    tiny_model("llama", len(tokenizer), **settings).save_pretrained(folder)
    return folder


@pytest.fixture
def here(tiny_chat_model, tmp_path, monkeypatch):
    """A working folder with the model `tiny`, `chats.jsonl`, and other chats in `val.jsonl`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_chat_model, "tiny")
    rows = samples.CHAT.read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "chats.jsonl").write_text("".join(rows[:24]), "utf-8")
    (tmp_path / "val.jsonl").write_text("".join(rows[24:]), "utf-8")
    return tmp_path
