"""Calling `nemo-sft train`, and independent views of what it leaves."""

import json
import shlex
from pathlib import Path

import torch
import yaml
from click.testing import CliRunner
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_sft.cli import main


def train(line, exit_code=0):
    """What it printed."""
    result = CliRunner().invoke(main, ["train", *shlex.split(line)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def settings_of(folder):
    return yaml.safe_load(Path(folder, "settings.yaml").read_text("utf-8"))


def logged(folder, name):
    history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return {logs["step"]: logs[name] for logs in history if name in logs}


def reply_loss(folder, data, model=None):
    """The mean loss of the last replies with their stop tokens, one chat at a time, by transformers alone."""
    model, tokenizer = model or AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = targets = 0
    for line in Path(data).read_text("utf-8").splitlines():
        messages = json.loads(line)["messages"]
        for end in (number for number, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:end], add_generation_prompt=True, tokenize=False)
            ids = torch.tensor([tokenizer.encode(f"{prompt}{messages[end]['content']}<|im_end|>")])
            labels = ids.clone()
            labels[:, : len(tokenizer.encode(prompt))] = -100
            with torch.no_grad():
                total += (count := int((labels != -100).sum())) * model.eval()(ids, labels=labels).loss.item()
            targets += count
    return total / targets
