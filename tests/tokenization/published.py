"""A tokenizer's files as its makers published them. `save_pretrained` would write them as transformers rebuilt them."""

import shutil

from transformers.utils import cached_file


def copy_tokenizer(name, folder):
    folder.mkdir(exist_ok=True)
    for file in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"):
        if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(path, folder / file)
    return str(folder)
