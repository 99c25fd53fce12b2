"""A working folder in which the manual's code runs as it is written, on a tiny model."""

import base64
import json
import os
import shutil

from nemo_sft import samples
from tests import resources
from tests.models import tiny_model

INSTRUCT = resources.HUB_TOKENIZERS["smol"]
BASE = INSTRUCT.removesuffix("-Instruct")


def smol_model():
    tokenizer = resources.tokenizer("smol")
    return tiny_model(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1)


def write_data(folder):
    rows = samples.CHAT.read_text("utf-8").splitlines()
    (folder / "train.jsonl").write_text("\n".join(rows[:12]), "utf-8")
    (folder / "val.jsonl").write_text("\n".join(rows[12:16]), "utf-8")
    shutil.copy(samples.SQUAD, folder / "squad.json")
    tokens = (base64.b64encode(bytes([byte])).decode() for byte in range(256))
    entries = [{"rank": rank, "token_bytes": token, "token_str": None} for rank, token in enumerate(tokens)]
    (folder / "vocab.json").write_text(json.dumps(entries))


def write_models(folder):
    """`from_pretrained` prefers a local folder to the hub model of the same name."""
    from transformers import AutoTokenizer

    for name, tokenizer in ((INSTRUCT, resources.tokenizer("smol")), (BASE, AutoTokenizer.from_pretrained(BASE))):
        tokenizer.save_pretrained(folder / name)
        smol_model().save_pretrained(folder / name)


def write_qwen():
    """Qwen3's tokenizer and a tiny model, in the working folder."""
    folder = shutil.copytree(resources.shared("tokenizers/qwen3"), "Qwen/Qwen3-0.6B", copy_function=shutil.copyfile)
    os.chmod(folder, 0o755)
    tiny_model(vocab_size=151_936, hidden_size=16, num_hidden_layers=1).save_pretrained(folder)


def write_smolvlm():
    """A tiny processor and model of its family, in the working folder."""
    from tests.images import families

    families.new_processor("idefics3").save_pretrained(families.SMOLVLM)
    families.tiny_model("idefics3").save_pretrained(families.SMOLVLM)
