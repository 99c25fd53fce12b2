"""A folder that this transformers saves gives the same ids in transformers 4.57, which many servers still use."""

import json
import os
import subprocess
import sys

from nemo_sft import SFTModule
from nemo_sft.tokenization.loading import layers_of, load_tokenizer
from tests import resources
from tests.models import tiny_model
from tests.servers.test_llama_cpp import TEXTS
from tests.stand_ins import INSTRUCT

OLDEST = resources.ROOT / ".venv" / "transformers-4.57"
READ = """
import json, sys, transformers
texts, *folders = sys.argv[1:]
loaded = map(transformers.AutoTokenizer.from_pretrained, folders)
print(json.dumps([transformers.__version__[:4], [dict(each(json.loads(texts))) for each in loaded]]))
"""


def test_the_oldest_transformers_reads_the_same_ids(tmp_path):
    names = [INSTRUCT, "HuggingFaceTB/SmolVLM-256M-Instruct"]
    names += [resources.shared(f"tokenizers/{name}") for name in ("qwen3", "llama2-chat")]
    folders, expected = [tmp_path / str(number) for number in range(len(names))], []
    for name, folder in zip(names, folders, strict=True):
        SFTModule(tiny_model()).save_pretrained(folder, tokenizer=(tokenizer := load_tokenizer(name)))
        expected.append(dict(layers_of(tokenizer)[-1](TEXTS)))
    command = [sys.executable, "-c", READ, json.dumps(TEXTS), *folders]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OLDEST)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout) == ["4.57", expected]
