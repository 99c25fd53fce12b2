"""A pipeline's fingerprint. Streams' checkpoints store it, so a new option at its default must leave it as it is."""

from dataclasses import fields

import xxhash

from nemo_sft.core.options import Options
from nemo_sft.templates.rendering import Templates
from nemo_sft.tokenization.interface import Tokenizer

# `chat_template` counts by its text instead, and `transform` by what it returns.
_LEFT_OUT = {"cache_dir", "num_proc", "ray", "progress", "streaming", "chat_template", "transform"}
# These choose rows, which the source's fingerprint covers, or add columns that no batch holds.
_LEFT_OUT |= {"revision", "token", "data_files", "sheet", "sample_by", "keep_columns"}
# Newer than the first release.
_ONLY_IF_SET = ("roles", "ignore", "system", "dedupe", "prompt_weight", "weigh_by")


def fingerprint_of(tokenizer: Tokenizer, templates: Templates, options: Options, reader: str) -> str:
    """`reader` is the name of the function that reads a row."""
    values = {field.name: getattr(options, field.name) for field in fields(Options) if field.name not in _LEFT_OUT}
    for name in ("columns", "chat_template_kwargs"):
        values[name] = sorted((values[name] or {}).items())
    # Only False changes what a trainer is given.
    values["shift_labels"] = options.shift_labels is not False
    values["weigh_by"] = None if options.weigh_by == "token" else options.weigh_by
    values = {name: value for name, value in values.items() if value or name not in _ONLY_IF_SET}
    identity = ((tokenizer.fingerprint, tokenizer.vocabulary), templates, options.chat_template is None, values, reader)
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())
