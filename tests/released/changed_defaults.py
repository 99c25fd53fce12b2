"""Runs on rows that later defaults prepare otherwise, each stopped after two batches.

With release 0.2.0 first on the path: python tests/released/changed_defaults.py
"""

import copy
import json
import warnings
from pathlib import Path

from nemo_sft import SFTDataModule, make_sft_dataset
from tests.training import toy

RECORD = Path(__file__).parent / "0.2.0" / "changed_defaults.json"
TURNS = "{% for m in messages %}<s> {{ TEXT }} </s> w9 {% endfor %}{{ '<s> ' if add_generation_prompt }}"
KEEPS = TURNS.replace("TEXT", "m.content")
REWRITES = TURNS.replace("TEXT", "m.content ~ (' w8' if loop.last and m.role == 'assistant')")


def words(start, count):
    return " ".join(f"w{10 + (start + step) % 80}" for step in range(count))


def chats(turns):
    roles = ["user", "assistant"] * turns
    return [
        {"messages": [{"role": role, "content": words(n + at, 2)} for at, role in enumerate(roles)]} for n in range(12)
    ]


# The rows, the template, the settings, and whether today's defaults give the same rows.
CASES = {
    "short chats": (chats(2), KEEPS, {}, True),
    "short chats, with a transform": (chats(2), KEEPS, {"transform": dict}, True),
    "rewritten history": (chats(2), REWRITES, {}, False),
    "long chats": (chats(6), KEEPS, {}, False),
    "long text": ([{"text": words(n, 50)} for n in range(12)], KEEPS, {}, False),
    "strings": ([{"prompt": words(n, 9), "completion": " " + words(n, 3)} for n in range(12)], KEEPS, {}, False),
    "long input": (
        [{"instruction": "w5", "input": words(n, 22), "output": words(n, 9)} for n in range(12)],
        KEEPS,
        {},
        False,
    ),
}
RUNS = [(case, way) for case in CASES for way in ("source", "stream", "dataset")] + [("short chats", "megatron")]


def loader(case, way, **options):
    rows, template, settings, _ = CASES[case]
    tokenizer = copy.deepcopy(toy.tokenizer())
    tokenizer.chat_template = template
    options, layout = settings | options, "megatron" if way == "megatron" else "hf"
    with warnings.catch_warnings(action="ignore"):
        if way in ("dataset", "megatron"):
            rows, options = make_sft_dataset(rows, tokenizer, 32, **options), {}
        data = SFTDataModule(rows, tokenizer=tokenizer, seq_length=32, layout=layout, **options, **_streaming(way))
        data.setup("fit")
    return data.train_dataloader()


def _streaming(way):
    return {"streaming": True} if way == "stream" else {}


def listed(batches):
    with warnings.catch_warnings(action="ignore"):
        return [[batch["position_ids"].tolist(), batch["labels"].tolist()] for batch in batches]


if __name__ == "__main__":
    lines = []
    for case, way in RUNS:
        batches = iter(running := loader(case, way))
        listed([next(batches), next(batches)])
        lines.append(f"{json.dumps(f'{case}: {way}')}: {json.dumps([running.state_dict(), listed(batches)])}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
