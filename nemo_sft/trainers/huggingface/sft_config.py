"""Reads the arguments of TRL's `SFTTrainer`. Each is honoured, or refused by name."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin, TrainingArguments

from nemo_sft.core.errors import OptionError, Origin, Problem, RowError, error_for
from nemo_sft.core.options import Options, Stage, names_at
from nemo_sft.encoding.token_rows import MASK_KEYS
from nemo_sft.modeling.models import text_config
from nemo_sft.modeling.precision import auto_padding, capability_of
from nemo_sft.sources.sources import open_source
from nemo_sft.store.public_rows import stream_of

Row = Mapping[str, Any]

_TOKENIZER_SETTINGS = ("eos_token", "pad_token", "chat_template_path")
_HONOURED = {
    *("max_length", "packing", "eval_packing", "pad_to_multiple_of", "dataset_num_proc", "dataset_text_field"),
    *("completion_only_loss", "assistant_only_loss", *_TOKENIZER_SETTINGS),
    *("model_init_kwargs", "trust_remote_code", "dataset_kwargs", "padding_free"),
    "shuffle_dataset",  # Every epoch is shuffled anyway.
}
_CHATS = {"messages", "conversations", "conversation"}
_SAME_AS_DEFAULT = {"loss_type": ("nll", "chunked_nll")}
_REMEDIES = {
    "packing_strategy": 'It never splits an example across packs. Use "bfd".',
    "truncation_mode": "Choose how long rows are cut with overflow=.",
    "loss_type": "Pass your loss as compute_loss_func.",
    "router_aux_loss_coef": "Set output_router_logits and router_aux_loss_coef in the model's configuration.",
    "padding_free": "Set packing=True, which leaves no padding.",
    "dataset_kwargs": "Only skip_prepare_dataset is read.",
    "chat_template_path": "Give a Jinja file, or call nemo_sft.make_chat_model on the model and tokenizer first.",
}


class SFTSettings:
    """What an `SFTConfig` and a `formatting_func` say. Plain `TrainingArguments` say nothing."""

    def __init__(self, args: TrainingArguments | None, formatting_func: Callable[[Row], str] | None) -> None:
        defaults = _trl_defaults(args)
        self._values = {name: getattr(args, name) for name in defaults}
        self._changed = {name for name, default in defaults.items() if self._values[name] != default}
        self._format = formatting_func
        for name in sorted(self._changed - _HONOURED):
            if self[name] not in _SAME_AS_DEFAULT.get(name, ()) and (name != "packing_strategy" or self["packing"]):
                raise self._refusal(name)
        if self["padding_free"] and not self["packing"]:
            raise self._refusal("padding_free")
        if set(self["dataset_kwargs"] or ()) - {"skip_prepare_dataset"}:
            raise self._refusal("dataset_kwargs")
        if (path := self["chat_template_path"]) and not (
            Path(path).is_file() and Path(path).suffix in (".jinja", ".j2")
        ):
            raise self._refusal("chat_template_path")

    def __getitem__(self, name: str) -> Any:
        return self._values.get(name)

    def _refusal(self, name: str) -> OptionError:
        remedy = _REMEDIES.get(name, "Leave it at its default, or train with SFTTrainer and PackingCollator.")
        return OptionError(f"PackedTrainer does not support the SFTConfig's {name}={self[name]!r}. {remedy}")

    def choose(self, theirs: str, ours: str, given: Any) -> Any:
        """An argument given to the trainer replaces the config's default, and must agree with any other value."""
        value = self[theirs]
        if given is not None and theirs in self._changed and value is not None and not _agree(value, given):
            raise OptionError(
                f"The SFTConfig has {theirs}={value!r}, but {ours} is {given!r}. They are the same setting: change "
                f"the config's, and leave out the argument."
            )
        return value if given is None else given

    def model_arguments(self) -> dict[str, Any]:
        return ({"trust_remote_code": True} if self["trust_remote_code"] else {}) | (self["model_init_kwargs"] or {})

    @property
    def changes_tokens(self) -> bool:
        return any(self[name] is not None for name in _TOKENIZER_SETTINGS)

    def apply_tokens(self, tokenizer: Any, model: Any) -> Any:
        """The tokenizer with the config's tokens and template: a copy, if it has any. Generation stops at that EOS."""
        names = [name for name in _TOKENIZER_SETTINGS if self[name] is not None]
        if not names:
            return tokenizer
        tokenizer = copy.deepcopy(tokenizer)
        inner = tokenizer.tokenizer if isinstance(tokenizer, ProcessorMixin) else tokenizer
        if not hasattr(inner, "get_vocab"):
            raise OptionError(f"The SFTConfig's {names[0]} needs a Hugging Face tokenizer as processing_class.")
        for name in names:
            if name == "chat_template_path":
                tokenizer.chat_template = Path(self[name]).read_text("utf-8")
            elif self[name] in inner.get_vocab():
                setattr(inner, name, self[name])
            else:
                raise OptionError(f"The SFTConfig's {name}={self[name]!r} is not in the tokenizer's vocabulary.")
        if "eos_token" in names and (generation := getattr(model, "generation_config", None)) is not None:
            stops = generation.eos_token_id
            stops = [stops] if isinstance(stops, int) else stops or []
            generation.eos_token_id = list(dict.fromkeys([inner.eos_token_id, *stops]))
        return tokenizer

    def adapt(self, source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """The source to prepare, its options, and the defaults with which it trains what TRL would.

        As in TRL, the first row decides.
        """
        if not (self._values or self._format):
            return source, options, {}
        first = {"input_ids": (), "labels": ()} if stream_of(source) else next(_rows(source, options))[1]
        row = {name: value for name, value in first.items() if value is not None} if isinstance(first, Mapping) else {}
        implied: dict[str, Any] = {"num_proc": self["dataset_num_proc"]} if self["dataset_num_proc"] else {}
        is_final = "input_ids" in row and (self["dataset_kwargs"] or {}).get("skip_prepare_dataset")
        if self["max_length"] is not None and not is_final:
            implied["overflow"] = "truncate"
        if "input_ids" in row:
            return source, options, implied | self._options_for_tokens(row)
        if self._format is not None:
            if options.get("columns") is not None:
                raise OptionError("columns does not apply with a formatting_func, which reads the row. Leave it out.")
            source, row = self._formatted(source, options), {"text": ""}
            applied = ("split", "limit", "columns", *names_at(Stage.FILES))
            options = {name: value for name, value in options.items() if name not in applied}
        if not self._values:
            return source, options, {}
        if options.get("loss_on") == "full":
            self._require_full_loss("loss_on='full' trains every token")
        elif "loss_on" in options and self["completion_only_loss"] is False and not self["assistant_only_loss"]:
            raise OptionError(f"The SFTConfig has completion_only_loss=False, but loss_on is {options['loss_on']!r}.")
        return source, options, implied | self._options_for_text(row, options)

    def _options_for_tokens(self, row: Row) -> dict[str, Any]:
        if self._format is not None:
            raise OptionError("formatting_func needs rows of text, and these are tokenised already. Leave it out.")
        if "completion_mask" in row and self["completion_only_loss"] is False:
            raise OptionError(
                "The SFTConfig has completion_only_loss=False, but the rows have a completion_mask, which is always "
                "obeyed. Remove that column to train every token."
            )
        if not self._values or row.keys() & {"labels", *MASK_KEYS}:
            return {}
        self._require_full_loss("the rows have no labels and no mask")
        return {"loss_on": "full"}

    def _options_for_text(self, row: Row, given: Row) -> dict[str, Any]:
        mapped = "columns" in given
        replies, completion = self["assistant_only_loss"], self["completion_only_loss"]
        if {"prompt", "completion"} <= row.keys() and not mapped:
            if replies and completion is False:
                raise OptionError(
                    "assistant_only_loss=True with completion_only_loss=False would train the replies within a prompt. "
                    "Join prompt and completion into one column of messages, or leave out completion_only_loss."
                )
            pair = {"columns": {name: name for name in ("prompt", "completion")}} if row.keys() & _CHATS else {}
            # TRL joins two strings with no template.
            are_strings = isinstance(row["prompt"], str) and isinstance(row["completion"], str)
            joined = {"chat": False} if are_strings and "chat_template" not in given else {}
            return pair | joined | {"loss_on": "full" if completion is False else "assistant"}
        text = "text" if self._format else self["dataset_text_field"]
        if not (mapped or _is_chat_to_trl(row)) and (text in row or "dataset_text_field" in self._changed):
            self._require_full_loss()
            return {"columns": {"text": text}}
        # A format that TRL cannot read keeps this package's default, unless the config says otherwise.
        whole = completion is False or (row.keys() & _CHATS and not completion)
        return {"loss_on": "full" if whole and not replies else "assistant"}

    def _require_full_loss(self, cause: str = "running text has no replies to single out") -> None:
        for name in ("assistant_only_loss", "completion_only_loss"):
            if self[name]:
                raise OptionError(
                    f"The SFTConfig has {name}=True, but {cause}. Leave it out, or give rows of messages or of prompt "
                    "and completion, with no formatting_func."
                )

    def _formatted(self, source: Any, options: Mapping[str, Any]) -> Any:
        def text_row(row: Row, origin: Origin) -> dict[str, str]:
            text = row if isinstance(row, RowError) else format_row(row)
            if isinstance(text, RowError):
                raise error_for([Problem(origin, text.reason, str(text))])
            if not isinstance(text, str):
                detail = f"formatting_func must return one string for one row, not a {type(text).__name__}."
                raise error_for([Problem(origin, "wrong_type", detail)])
            return {"text": text}

        format_row: Any = self._format
        if options.get("streaming"):
            return IterableDataset.from_generator(lambda: (text_row(row, at) for at, row in _rows(source, options)))
        if isinstance(source, Dataset) and not {"split", "limit"} & options.keys():
            return source.map(
                lambda row, index: text_row(row, Origin("dataset", index)),
                with_indices=True,
                remove_columns=source.column_names,
                num_proc=self["dataset_num_proc"],
            )
        return [text_row(row, origin) for origin, row in _rows(source, options)]


def resolve_padding(
    multiple: Any, args: TrainingArguments | None, model: Any, collator: Any, packing: object, seq_length: int | None
) -> int | None:
    """`pad_to_multiple_of` as a number or None. A collator's own number goes before "auto"."""
    if multiple != "auto":
        return multiple
    if getattr(getattr(collator, "_layout", None), "pad_to_multiple_of", None) or torch.version.hip:
        return None
    attention = getattr(text_config(model), "_attn_implementation", None)
    pack_width = None if packing in (False, "by_length") else seq_length or 0
    return auto_padding(capability_of(getattr(args, "device", None)), attention, pack_width)


def _trl_defaults(args: TrainingArguments | None) -> dict[str, Any]:
    """The fields that TRL adds, with their defaults. Those of a user's own subclass are the user's business."""
    config = next((kind for kind in type(args).__mro__ if kind.__module__.startswith("trl.")), None)
    if config is None or not is_dataclass(config):
        return {}
    inherited = {field.name for field in fields(TrainingArguments)}
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(config)
        if field.name not in inherited
    }


def _agree(theirs: Any, ours: Any) -> bool:
    return theirs == (bool(ours) if isinstance(theirs, bool) else ours)


def _rows(source: Any, options: Mapping[str, Any]) -> Iterator[tuple[Origin, Any]]:
    for chunk in open_source(source, Options(**options)).chunks():
        yield from chunk.rows()


def _is_chat_to_trl(row: Row) -> bool:
    """Beside any other `conversations`, TRL trains the text column, which often holds them rendered."""
    turns = row.get("conversations")
    return "messages" in row or (isinstance(turns, list) and any("from" in turn for turn in turns[:1] if turn))
