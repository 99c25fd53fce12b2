"""Megatron-Bridge's preprocessing: a prompt and its completion are tokenised apart, and then joined."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from importlib import import_module
from string import Formatter
from typing import TYPE_CHECKING, Any, Literal

from nemo_sft.core.conversation import Conversation, PlainText
from nemo_sft.core.errors import NoSupervisionError, OptionError, RowError
from nemo_sft.core.options import Options, Stage, require_choice, require_count
from nemo_sft.encoding.drafts import COMPLETION, Draft, Joining, join_parts
from nemo_sft.encoding.tasks.base import Drafted, Reading, Row
from nemo_sft.encoding.tasks.sft import SFTTask
from nemo_sft.encoding.truncation import cut_parts, is_kept
from nemo_sft.encoding.weights import Weigher
from nemo_sft.formats import row_weight
from nemo_sft.formats.values import fold_name, has_value, require_text
from nemo_sft.images.reading import IMAGE_COLUMNS
from nemo_sft.tokenization.interface import MarkedText, TextEncoder
from nemo_sft.tokenization.loading import LiveTokenizer, LoadedTokenizer

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = "prompt and completion"
_CONVERSATION_KEYS = ("messages", "conversation", "conversations")
# Those that it obeys, and those that a resumed run is given whatever its rows.
_TEXT_OPTIONS = ("preprocessing", "loss_on", "special_tokens_in_text", "history", "template_date")


@dataclass(frozen=True, kw_only=True)
class PromptCompletionSFTPreprocessingConfig:
    """How to make `[BOS] prompt [SEP] completion [EOS]` from a row. docs/frameworks.md describes each field.

    >>> config = PromptCompletionSFTPreprocessingConfig(prompt_column="q", completion_column="a", separator=" ")
    >>> dataset = make_sft_dataset([{"q": "The capital of Peru is", "a": "Lima"}], tokenizer, preprocessing=config)
    """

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


class _Drafter:
    """Rows to drafts. With `literal`, the name of a special token is ordinary text."""

    def __init__(
        self,
        config: PromptCompletionSFTPreprocessingConfig,
        tokenizer: TextEncoder,
        *,
        literal: bool = False,
        prefix: Sequence[int] = (),
        ignored: Sequence[str] = (),
    ) -> None:
        self._config, self._literal = config, literal
        self._ignored = {*ignored, config.prompt_column, config.completion_column}
        self._separator = config.separator
        if self._separator.startswith(" ") and not _is_space_sensitive(tokenizer):
            self._separator = self._separator[1:]
        self.joining = Joining(
            head=[*_special(config.add_bos, "bos", tokenizer), *map(int, prefix)],
            middle=_special(config.add_sep, "sep", tokenizer),
            tail=_special(config.add_eos, "eos", tokenizer),
            loss_mode=config.loss_mode,
            cut_side=config.truncation_method,
        )

    def draft(self, row: Mapping[str, Any]) -> Draft:
        prompt, completion = _texts(row, self._config)
        if column := next(
            (name for name in IMAGE_COLUMNS if name not in self._ignored and has_value(row.get(name))), 0
        ):
            raise RowError(
                f"it has an image in {column!r}, and Megatron-Bridge's preprocessing joins only two texts. Leave out "
                "that column; or pass the rows to make_sft_dataset with a processor, and no preprocessing.",
                "media",
            )
        texts = (self._config.prompt_template.format(prompt=prompt), self._separator + completion)
        marked = [MarkedText(text, literal=[(0, len(text))] if self._literal else ()) for text in texts]
        notes = [] if completion.strip() else [(COMPLETION, "empty_reply")]
        return Draft(marked, (), Conversation(plain=PlainText(prompt, completion)), False, notes, joining=self.joining)


class BridgeTask(SFTTask):
    """SFT with the option `preprocessing`."""

    @classmethod
    def settled(cls, options: Options) -> Options:
        """The config decides these itself, so they would be ignored."""
        if options.loss_on == "full" and own_config(options.preprocessing).loss_mode != "full":
            raise OptionError('loss_on="full" does not apply with preprocessing. Give the config loss_mode="full".')
        if options.columns:
            raise OptionError(
                "columns does not apply with preprocessing. Set prompt_column and completion_column in it."
            )
        for name in options.changed(Stage.TEXT):
            if name not in _TEXT_OPTIONS and (name, options.chat) != ("chat", False):
                raise OptionError(f"{name} does not apply with preprocessing, which only joins two columns. Omit one.")
        return options

    @cached_property
    def _drafter(self) -> _Drafter:
        tokenizer, config = self.encoder.tokenizer.reference, own_config(self.options.preprocessing)
        return _Drafter(
            config, tokenizer, literal=tokenizer.vocabulary.names_are_text, ignored=self.options.ignore or ()
        )

    def draft_columns(self, row: Row) -> tuple[Draft, set[str]]:
        """The draft, and the folded names of the two columns that it is made from."""
        config = self.options.preprocessing
        return self._drafter.draft(row), {fold_name(config.prompt_column), fold_name(config.completion_column)}

    def read_text(self, row: Row) -> Drafted:
        draft, used = self.draft_columns(row)
        others = {name: row[name] for name in row if fold_name(name) not in used}
        draft.conversation.weight, taken = row_weight(others, self.options)
        return Drafted([Reading.of_columns(row, FORMAT, used | taken)], [draft])


def tokenize_prompt_completion_example(
    example: Mapping[str, Any],
    tokenizer_or_processor: LoadedTokenizer | None = None,
    preprocessing: PromptCompletionSFTPreprocessingConfig | None = None,
    *,
    tokenizer: LoadedTokenizer | None = None,
    max_length: int | None = None,
    skipped_tokens: Iterable[int] | None = None,
    allow_missing_completion: bool = False,
    prefix_token_ids: Sequence[int] = (),
    minimum_completion_length: int = 0,
    sep_token_id: int | None = None,
) -> TokenizedPromptCompletion:
    """Tokenise one row. Raises `NoSupervisionError` if its completion would not be trained at all.

    `tokenizer` is another name for `tokenizer_or_processor`. `preprocessing` is required, and may be Bridge's own.

    >>> row = {"prompt": "The capital of Peru is", "completion": "Lima"}
    >>> config = PromptCompletionSFTPreprocessingConfig(separator=" ")
    >>> tokenizer.decode(tokenize_prompt_completion_example(row, tokenizer, config).completion_ids)
    ' Lima'
    """
    given = [each for each in (tokenizer_or_processor, tokenizer) if each is not None]
    if len(given) != 1:
        raise OptionError("Pass exactly one of tokenizer_or_processor and its other name, tokenizer.")
    live = LiveTokenizer(given[0], sep_token_id)
    preprocessing = own_config(preprocessing)
    if allow_missing_completion and preprocessing.prompt_column in example:
        example = {preprocessing.completion_column: "", **example}
    reserve = require_count("minimum_completion_length", minimum_completion_length, 0)
    drafter = _Drafter(preprocessing, live, prefix=prefix_token_ids)
    draft, joining, weigher = drafter.draft(example), drafter.joining, Weigher(skipped_tokens=skipped_tokens)
    whole = join_parts(draft, joining, *live.encode(draft.texts))
    removed = [] if max_length is None else cut_parts(whole, joining, require_count("max_length", max_length), reserve)
    kept = is_kept(len(whole.ids), removed)
    ids, trained = whole.ids[kept], weigher.skip(weigher.weigh(whole)[0]).trained[kept]
    start, end = int(kept[: whole.completion_start].sum()), len(ids) - len(joining.tail)
    if len(ids) < 2:
        raise NoSupervisionError("A row needs at least two tokens to have a supervised token: one predicts the next.")
    if not trained[1:].any() and not weigher.may_be_empty(draft):
        cause = f"max_length={max_length} cut it off" if start == end and removed else "it is all skipped"
        raise NoSupervisionError(
            f"The completion has no supervised token: {cause}. Raise max_length, set add_eos, or mend skipped_tokens."
        )
    # Imported here because worker processes, which load this module, must start without torch.
    torch = import_module("torch")
    input_ids = torch.from_numpy(ids).long()
    return TokenizedPromptCompletion(
        input_ids, torch.from_numpy(trained), input_ids[:start].clone(), input_ids[start:end].clone()
    )


def own_config(config: object) -> PromptCompletionSFTPreprocessingConfig:
    """Bridge's datasets pass an instance of Bridge's class, which has the same fields."""
    if isinstance(config, PromptCompletionSFTPreprocessingConfig):
        return config
    names = [field.name for field in fields(PromptCompletionSFTPreprocessingConfig)]
    if not all(hasattr(config, name) for name in names):
        raise OptionError(f"preprocessing must be a PromptCompletionSFTPreprocessingConfig, not {config!r}.")
    return PromptCompletionSFTPreprocessingConfig(**{name: getattr(config, name) for name in names})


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


def _special(wanted: bool, name: str, tokenizer: TextEncoder) -> list[int]:
    if not wanted:
        return []
    if (token := tokenizer.special_id(name)) is None:
        raise OptionError(f"add_{name} is set, but the tokenizer has no {name.upper()} token.")
    return [token]


def _is_space_sensitive(tokenizer: TextEncoder) -> bool:
    """SentencePiece starts every text with a space of its own, which a separator's would double."""
    if (declared := tokenizer.space_sensitive) is not None:
        return declared
    both, first, second = (each.ids.tolist() for each in tokenizer.encode(list(map(MarkedText, ("x y", "x", "y")))))
    return both != first + second


def _placeholders(template: Any) -> set[str] | None:
    try:
        names = {name for _, name, _, _ in Formatter().parse(template) if name is not None}
        template.format(prompt="")
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return names
