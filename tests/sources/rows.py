"""Reading a source to its end, through pickled chunks as workers do."""

import json
import pickle

from nemo_sft.core.options import Options
from nemo_sft.sources.sources import open_source


def read(source, **options):
    chunks = open_source(source, Options(**options)).chunks()
    return [item for chunk in chunks for item in pickle.loads(pickle.dumps(chunk)).rows()]


def rows_of(source, **options):
    return [row for _, row in read(source, **options)]


def numbered(count, start=0):
    return [{"prompt": f"q{index}", "completion": f"a{index}"} for index in range(start, start + count)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
