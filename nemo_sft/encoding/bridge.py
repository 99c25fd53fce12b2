"""Megatron-Bridge's prompt/completion preprocessing: the two pieces are tokenised apart, then joined."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from importlib import import_module
from string import Formatter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nemo_sft.core.errors import NoSupervisionError, OptionError, RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.options import require_choice, require_count
from nemo_sft.reading.values import require_text
from nemo_sft.tokenization.interface import MarkedText, Tokenizer
from nemo_sft.tokenization.wrappers import declared, layers_of, special_id

if TYPE_CHECKING:
    from torch import Tensor

_CONVERSATION_KEYS = ("messages", "conversation", "conversations")


@dataclass(frozen=True, kw_only=True)
class PromptCompletionSFTPreprocessingConfig:
    """How to make `[BOS] prompt [SEP] completion [EOS]` from a row. docs/migrating.md describes each field."""

    prompt_column: str = "prompt"
    completion_column: str = "completion"
    prompt_template: str = "{prompt}"
    separator: str = ""
    loss_mode: Literal["completion", "full"] = "completion"
    strip_whitespace: bool = True
    add_bos: bool = False
    add_sep: bool = False
    add_eos: bool = True
    truncation_method: Literal["left", "right"] = "right"

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Runs on construction. Code written for Megatron-Bridge also calls it."""
        for name in ("prompt_column", "completion_column"):
            if not isinstance(column := getattr(self, name), str) or not column.strip():
                raise OptionError(f"{name} must be a non-empty string, not {column!r}.")
        if self.prompt_column == self.completion_column:
            raise OptionError(f"prompt_column and completion_column must be different, not both {column!r}.")
        if _placeholders(self.prompt_template) != {"prompt"}:
            raise OptionError(
                f"prompt_template must contain the {{prompt}} placeholder and no other, not {self.prompt_template!r}. "
                "Write a literal brace twice."
            )
        if not isinstance(self.separator, str):
            raise OptionError(f"separator must be a string, not {self.separator!r}.")
        for name in ("strip_whitespace", "add_bos", "add_sep", "add_eos"):
            if not isinstance(getattr(self, name), bool):
                raise OptionError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        require_choice("loss_mode", self.loss_mode, ("completion", "full"))
        require_choice("truncation_method", self.truncation_method, ("left", "right"))


@dataclass(frozen=True)
class TokenizedPromptCompletion:
    input_ids: "Tensor"
    loss_mask: "Tensor"  # Token-aligned.
    prompt_ids: "Tensor"  # Everything before the completion, BOS and SEP included.
    completion_ids: "Tensor"  # Without EOS.


class BridgeResult(NamedTuple):
    example: Example
    truncated: bool
    # Full-loss mode and an empty completion need no supervised token.
    exempt: bool


class _Codec(NamedTuple):
    """The little that this needs from a tokenizer."""

    encode: Callable[[str], list[int]]
    # By role: "bos", "sep" or "eos".
    special_id: Callable[[str], int | None]
    space_sensitive: bool | None


def tokenize_prompt_completion_example(
    example: Mapping[str, Any],
    tokenizer_or_processor: Any = None,
    preprocessing: PromptCompletionSFTPreprocessingConfig | None = None,
    *,
    tokenizer: Any = None,
    max_length: int | None = None,
    skipped_tokens: Iterable[int] | None = None,
    allow_missing_completion: bool = False,
    prefix_token_ids: Sequence[int] = (),
    minimum_completion_length: int = 0,
    sep_token_id: int | None = None,
) -> TokenizedPromptCompletion:
    """Tokenise one row. Raises `NoSupervisionError` if its completion would not be trained at all.

    `tokenizer` is another name for `tokenizer_or_processor`. `preprocessing` is required, and may be Bridge's own.
    """
    if (tokenizer is None) == (tokenizer_or_processor is None):
        raise OptionError("Pass exactly one of tokenizer_or_processor and its other name, tokenizer.")
    codec = _codec_of(tokenizer_or_processor if tokenizer is None else tokenizer, sep_token_id)
    preprocessing = _own_config(preprocessing)
    if allow_missing_completion and preprocessing.prompt_column in example:
        example = {preprocessing.completion_column: "", **example}
    reserve = require_count("minimum_completion_length", minimum_completion_length, 0)
    result, start, end = _encode(example, codec, preprocessing, max_length, skipped_tokens, prefix_token_ids, reserve)
    ids, trained = result.example
    if len(ids) < 2:
        raise NoSupervisionError("A row needs at least two tokens to have a supervised token: one predicts the next.")
    if not result.exempt and not trained[1:].any():
        cause = f"max_length={max_length} cut it off" if start == end and result.truncated else "it is all skipped"
        raise NoSupervisionError(
            f"The completion has no supervised token: {cause}. Raise max_length, set add_eos, or mend skipped_tokens."
        )
    # Imported here because worker processes, which load this module, must start without torch.
    torch = import_module("torch")
    input_ids = torch.from_numpy(ids).long()
    return TokenizedPromptCompletion(
        input_ids, torch.from_numpy(trained), input_ids[:start].clone(), input_ids[start:end].clone()
    )


def encode_with_config(
    row: Mapping[str, Any],
    tokenizer: Tokenizer,
    config: PromptCompletionSFTPreprocessingConfig,
    max_length: int | None,
    skipped_tokens: Iterable[int] | None,
) -> BridgeResult:
    """The same for the pipeline, which applies its own policy to a row with no supervised token."""

    def encode(text: str) -> list[int]:
        marked = MarkedText(text, literal=[(0, len(text))] if vocabulary.names_are_text else ())
        return tokenizer.encode([marked])[0].example.ids.tolist()

    vocabulary = tokenizer.vocabulary
    special_ids = {"bos": vocabulary.bos_id, "sep": vocabulary.sep_id, "eos": vocabulary.eos_id}
    codec = _Codec(encode, special_ids.get, vocabulary.space_sensitive)
    result, _, _ = _encode(row, codec, _own_config(config), max_length, skipped_tokens)
    result.example.trained[:1] = False
    return result


def _own_config(config: Any) -> PromptCompletionSFTPreprocessingConfig:
    """Bridge's datasets pass an instance of Bridge's class, which has the same fields."""
    if isinstance(config, PromptCompletionSFTPreprocessingConfig):
        return config
    names = [field.name for field in fields(PromptCompletionSFTPreprocessingConfig)]
    if not all(hasattr(config, name) for name in names):
        raise OptionError(f"preprocessing must be a PromptCompletionSFTPreprocessingConfig, not {config!r}.")
    return PromptCompletionSFTPreprocessingConfig(**{name: getattr(config, name) for name in names})


def _encode(
    row: Mapping[str, Any],
    codec: _Codec,
    config: PromptCompletionSFTPreprocessingConfig,
    max_length: int | None,
    skipped_tokens: Iterable[int] | None,
    prefix: Sequence[int] = (),
    reserve: int = 0,
) -> tuple[BridgeResult, int, int]:
    """Also returns where the completion starts and ends."""
    prompt_text, completion_text = _texts(row, config)
    separator = config.separator
    if separator.startswith(" ") and not _is_space_sensitive(codec):
        separator = separator[1:]
    prompt = codec.encode(config.prompt_template.format(prompt=prompt_text))
    completion = codec.encode(separator + completion_text)
    head = [*_special(config.add_bos, "bos", codec), *map(int, prefix)]
    middle, tail = _special(config.add_sep, "sep", codec), _special(config.add_eos, "eos", codec)

    whole = len(prompt) + len(completion)
    if max_length is not None:
        fixed = len(head) + len(middle) + len(tail)
        if require_count("max_length", max_length) < fixed:
            raise OptionError(f"max_length={max_length} is too short for the {fixed} prefix and special tokens alone.")
        excess = len(prompt) + max(len(completion), reserve) - (max_length - fixed)
        completion = _shorten(completion, excess - len(prompt), config.truncation_method)
        prompt = _shorten(prompt, excess, config.truncation_method)

    ids = np.array([*head, *prompt, *middle, *completion, *tail], np.int32)
    start = len(head) + len(prompt) + len(middle)
    trained = np.arange(len(ids)) >= (start if config.loss_mode == "completion" else 0)
    if skipped_tokens is not None:
        trained &= ~np.isin(ids, [int(token) for token in skipped_tokens])
    truncated, exempt = len(prompt) + len(completion) < whole, config.loss_mode == "full" or not completion_text
    return BridgeResult(Example(ids, trained), truncated, exempt), start, start + len(completion)


def _texts(row: Mapping[str, Any], config: PromptCompletionSFTPreprocessingConfig) -> list[str]:
    columns = config.prompt_column, config.completion_column
    for key in _CONVERSATION_KEYS:
        if row.get(key) is not None and not (key in columns and isinstance(row[key], str)):
            raise RowError(f"The row is a conversation ({key!r}), not a prompt and a completion. Omit `preprocessing`.")
    for column in columns:
        if column not in row:
            raise RowError(f"The row has no column {column!r}, only {list(row)}. Set prompt_column, completion_column.")
        if not isinstance(row[column], str):
            raise RowError(f"Prompt/completion columns must contain strings, but {column!r} is {row[column]!r:.60}.")
    texts = [require_text(row[column], repr(column)) for column in columns]
    return [text.strip(" ") for text in texts] if config.strip_whitespace else texts


def _shorten(ids: list[int], excess: int, side: str) -> list[int]:
    if excess <= 0:
        return ids
    return ids[excess:] if side == "left" else ids[:-excess]


def _special(wanted: bool, name: str, codec: _Codec) -> list[int]:
    if not wanted:
        return []
    if (token := codec.special_id(name)) is None:
        raise OptionError(f"add_{name} is set, but the tokenizer has no {name.upper()} token.")
    return [token]


def _is_space_sensitive(codec: _Codec) -> bool:
    """SentencePiece starts every text with a space of its own, which a separator's would double."""
    if codec.space_sensitive is not None:
        return codec.space_sensitive
    return codec.encode("x y") != codec.encode("x") + codec.encode("y")


def _placeholders(template: Any) -> set[str] | None:
    try:
        names = {name for _, name, _, _ in Formatter().parse(template) if name is not None}
        template.format(prompt="")
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return names


def _codec_of(tokenizer: Any, sep_id: int | None) -> _Codec:
    """Use the caller's tokenizer directly: a snapshot would cost far more than one row."""
    function = _encoder_of(tokenizer)

    def encode(text: str) -> list[int]:
        ids = function(text)
        return np.ravel(getattr(ids, "ids", ids)).tolist()

    def special(role: str) -> int | None:
        return int(sep_id) if role == "sep" and sep_id is not None else special_id(tokenizer, role)

    return _Codec(encode, special, declared(tokenizer, "space_sensitive"))


def _encoder_of(tokenizer: Any) -> Callable[[str], Any]:
    """The function from text to ids that adds no special token."""
    # Over these libraries, a MegatronTokenizer has tokens of its own. Over Hugging Face's, it would add BOS.
    if getattr(tokenizer, "library", None) in ("sentencepiece", "tiktoken"):
        return tokenizer.tokenize
    inner = layers_of(tokenizer)[-1]
    if hasattr(inner, "encode") and not isinstance(inner, str):
        return partial(inner.encode, add_special_tokens=False) if _adds_special_tokens(inner.encode) else inner.encode
    if hasattr(inner, "text_to_ids"):
        return inner.text_to_ids
    if callable(inner):
        return partial(_call, inner)
    if hasattr(tokenizer, "tokenize"):
        return tokenizer.tokenize
    raise OptionError(f"Expected a tokenizer, a processor or a MegatronTokenizer, got a {type(tokenizer).__name__}.")


def _call(tokenizer: Any, text: str) -> Any:
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _adds_special_tokens(encode: Callable[..., Any]) -> bool:
    parameters = inspect.signature(encode).parameters
    return "add_special_tokens" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
