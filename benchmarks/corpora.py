"""The data and tokenizers that benchmarks use unless they are given others.

The published figures use public text in a folder `shared` beside the checkout, or where $SHARED says. Without it the
data is made up, and SmolLM2's vocabulary with Qwen3's template stands in for Qwen3's tokenizer. What is generated is
kept in `outputs`.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import made_up
from made_up import Row

_ROOT = Path(__file__).resolve().parent.parent
_SHARED = Path(os.environ.get("SHARED") or _ROOT.parent / "shared")
_OUTPUTS = _ROOT / "outputs"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CONTROL_TAG = re.compile(r"<[|｜][^\s<>]+>|<[^\s<>]+\|>|\[/?g?[A-Z_]{4,}\]")
_OTHER_TAG = re.compile("</?[a-z_]+>")


def chats(rows: int) -> str:
    return _generated("corpus", rows, "make_chat_corpus.py", made_up.chats())


def traces(rows: int) -> str:
    return _generated("agent", rows, "make_agent_corpus.py", made_up.traces())


def tool_chats() -> str:
    """A few hundred conversations with tools."""
    public = _SHARED / "data/glaive_toolcall_en_demo.json"
    return str(public) if public.exists() else traces(300)


def squad() -> str:
    if (public := _SHARED / "data/xquad.en.json").exists():
        return str(public)
    return write_rows(_OUTPUTS / "made-up-squad.json", [made_up.squad()])


def _generated(name: str, rows: int, script: str, own: Iterator[Row]) -> str:
    generator = _SHARED / "bench" / script
    path = _OUTPUTS / f"{'' if generator.exists() else 'made-up-'}{name}-{rows}.jsonl"
    if path.exists():
        return str(path)
    if not generator.exists():
        return write_rows(path, islice(own, rows))
    _OUTPUTS.mkdir(exist_ok=True)
    subprocess.run([sys.executable, generator, str(rows), partial := path.with_suffix(".partial")], check=True)
    return str(partial.replace(path))


def read_rows(path: str) -> Iterator[Row]:
    with open(path, "rb") as file:
        yield from map(json.loads, filter(bytes.strip, file))


def write_rows(path: Path, rows: Iterable[Row]) -> str:
    path.parent.mkdir(exist_ok=True)
    with (partial := path.with_suffix(".partial")).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return str(partial.replace(path))


def qwen3() -> str:
    if (real := _SHARED / "tokenizers/qwen3").exists():
        return str(real)
    return with_stock_template(SMOLLM2, "qwen3", _OUTPUTS / "smollm2-with-qwen3-template")


def with_stock_template(tokenizer_name: str, name: str, folder: Path) -> str:
    """Save a tokenizer with one of the templates that TRL ships, and with a token for each of that template's tags."""
    from transformers import AutoTokenizer

    template = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.chat_template = template
    for tags, special in ((_CONTROL_TAG, True), (_OTHER_TAG, False)):
        new = set(tags.findall(template)).difference(tokenizer.get_added_vocab())
        tokenizer.add_tokens(sorted(new), special_tokens=special)
    if "bos_token" in template:
        tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    tokenizer.save_pretrained(folder)
    return str(folder)
