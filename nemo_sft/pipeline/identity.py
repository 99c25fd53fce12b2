"""A pipeline's fingerprint, which is part of the cache's key and which a stream's checkpoint stores."""

import xxhash

from nemo_sft.core.options import TABLE, Options
from nemo_sft.templates.rendering import Templates
from nemo_sft.tokenization.interface import Tokenizer

# The stored form: these options in this order, a starred one only if it is set. It is frozen. Any other option of the
# table that is `in_key` follows them if it is set, so that a new option at its default changes no fingerprint.
_STORED_ORDER = (
    "split limit columns *roles *ignore *system *dedupe preference encoding mask_alignment arrow_tools allow_pickle "
    "allow_late_system seq_length chat chat_template_kwargs template_date start_of_turn_token loss_on *prompt_weight "
    "*weigh_by history overflow special_tokens_in_text preprocessing skipped_tokens on_unsupervised on_invalid "
    "shift_labels pad fast"
)


def fingerprint_of(tokenizer: Tokenizer, templates: Templates, options: Options, task: str) -> str:
    """`task` is the task's `stored_name`."""
    stored = _STORED_ORDER.split()
    names = dict.fromkeys([*(name.lstrip("*") for name in stored), *(name for name in TABLE if TABLE[name].in_key)])
    values = {name: getattr(options, name) for name in names if name in stored or _is_set(name, options)}
    for name in ("columns", "chat_template_kwargs"):
        values[name] = sorted((values[name] or {}).items())
    # Only False changes what a trainer is given.
    values["shift_labels"] = options.shift_labels is not False
    identity = ((tokenizer.fingerprint, tokenizer.vocabulary), templates, options.chat_template is None, values, task)
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())


def _is_set(name: str, options: Options) -> bool:
    value, default = getattr(options, name), TABLE[name].default
    return value != default and (default is not None or value not in ("", (), {}))
