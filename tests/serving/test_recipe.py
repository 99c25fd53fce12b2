"""The base-to-chat recipe, in small."""

import json
import runpy
import sys

from tests.resources import ROOT
from tests.serving import base


def test_a_base_model_comes_to_answer_and_stop(tmp_path, monkeypatch, capsys):
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, base.CHATS)))
    lender = base.tokenizer()
    lender.chat_template = base.CHATML
    lender.save_pretrained(tmp_path / "lender")
    arguments = {"model": base.stored(tmp_path / "base"), "template": tmp_path / "lender", "lr": 0.03, "epochs": 50}
    arguments |= {"data": tmp_path / "chats.jsonl", "output": tmp_path / "chat", "ask": "grass"}
    monkeypatch.setattr(sys, "argv", ["", *(f"--{name}={value}" for name, value in arguments.items())])
    runpy.run_path(str(ROOT / "recipes/base_to_chat.py"), run_name="__main__")
    count = len(base.tokenizer().encode("green and soft")) + 1
    assert f"> grass\ngreen and soft<|im_end|>\n(stopped after {count} tokens)" in capsys.readouterr().out
    assert base.answers(tmp_path / "chat") == base.ANSWERS
