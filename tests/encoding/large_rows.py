"""Encodes large rows, and prints by how many bytes that raised the peak memory. Run as a module."""

import json
import pickle
import re
import sys
from pathlib import Path

from nemo_sft.core.errors import Origin
from nemo_sft.core.options import Options
from nemo_sft.pipeline.pipeline import Pipeline


def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def chat(text):
    return {"messages": [{"role": "user", "content": "Go on <|im_end|>"}, {"role": "assistant", "content": text}]}


def main(tokenizer, size):
    prose = "Tides rise twice a day. " * (size // 24)
    kinds = {
        "chat": ([chat(prose)], {"seq_length": 512}),
        "uncut Chinese": ([{"text": "潮汐每天两次" * (size // 18)}], {}),
        "passage": (
            [{"context": prose, "question": "How often?", "answers": {"text": ["twice"]}}],
            {"seq_length": 512},
        ),
        "many": ([{"text": prose[: size // 20]}] * 20, {"seq_length": 512, "overflow": "cut"}),
        "typed": ([chat("<|im_start|>" * 100_001)], {"on_invalid": "drop"}),
    }
    Pipeline(tokenizer, Options()).encode_rows([(Origin("warm"), chat("a"))])
    before, found = peak(), {}
    for name, (rows, options) in kinds.items():
        report = (
            Pipeline(tokenizer, Options(fast=False, **options)).encode_rows((Origin(name), row) for row in rows).report
        )
        found[name] = (report.rows_kept, peak() - before)
    print(json.dumps(found))


if __name__ == "__main__":
    main(pickle.load(sys.stdin.buffer), int(sys.argv[1]))
