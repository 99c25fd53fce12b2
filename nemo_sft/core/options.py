"""The options of the one pipeline, checked once."""

import datetime
import difflib
import json
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

from nemo_sft.core.errors import OptionError


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        wanted = "a positive integer" if minimum == 1 else f"an integer of at least {minimum}"
        raise OptionError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _plain_data(value: Any) -> Any:
    """A template comes from a stranger, and could call the methods of any other object."""
    if callable(getattr(value, "tolist", None)):
        return _plain_data(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return json.loads(json.dumps(value))
    if isinstance(value, Mapping):
        return {_plain_data(key): _plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain_data, value))
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: _plain_data(getattr(value, each.name)) for each in fields(value)}
    if callable(getattr(value, "model_dump", None)):
        return _plain_data(value.model_dump())
    raise OptionError(
        f"chat_template_kwargs holds a {type(value).__name__}, and a template is given only text, numbers, lists and "
        "dicts. Convert it to one of those."
    )


@dataclass(frozen=True, kw_only=True)
class Options:
    """option_hints.py says what each field means. LightningCLI parses a configuration by these annotations."""

    # Reading
    split: str | None = None
    limit: int | None = None
    columns: Mapping[str, str] | None = None
    roles: Mapping[str, str] | None = None
    ignore: Sequence[str] | None = None
    transform: Callable[[Any], Any] | None = None
    system: str | None = None
    dedupe: bool = False
    preference: Literal["chosen", None] = None
    encoding: str | None = None
    sheet: str | Sequence[str] | None = None
    sample_by: Literal["line", "document", None] = None
    mask_alignment: Literal["shifted", "aligned", None] = None
    arrow_tools: Literal["error", "clean", "keep"] = "error"
    allow_pickle: bool = False
    allow_late_system: bool = False
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    data_files: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None

    # Encoding
    seq_length: int | None = None
    chat: bool | None = None
    chat_template: str | os.PathLike | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    template_date: str | None = None
    start_of_turn_token: str | None = None
    loss_on: Literal["assistant", "last_turn", "full"] = "assistant"
    prompt_weight: float = 0.0
    weigh_by: Literal["token", "example", "sqrt"] = "token"
    history: Literal["split", "template", "rounds", None] = None
    overflow: Literal["fit", "truncate", "windows", "cut", "drop", "error", "keep", None] = None
    special_tokens_in_text: Literal["escape", "keep", "error", None] = None
    preprocessing: Any = None
    skipped_tokens: Sequence[int] | None = None
    on_unsupervised: Literal["error", "drop"] = "error"
    on_invalid: Literal["error", "drop"] = "error"

    # Rows
    # None gives token-aligned rows, as False does, but lets a trainer leave out an untrained last token.
    shift_labels: bool | None = None
    pad: bool = False
    keep_columns: Sequence[str] | None = None

    # Running: none of these changes the result.
    cache_dir: str | os.PathLike | None = None
    num_proc: int | None = None
    ray: bool | str = False
    fast: bool = True
    progress: bool = True
    streaming: bool = False

    @classmethod
    def parse(cls, **options: Any) -> "Options":
        known = [each.name for each in fields(cls)]
        for name in options.keys() - set(known):
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise OptionError(f"Unknown option {name!r}. {hint}")
        return cls(**options)

    @property
    def reweighs(self) -> bool:
        return bool(self.prompt_weight) or self.weigh_by != "token"

    @property
    def history_rule(self) -> str:
        """`history`, or its default. A loss that reaches beyond the replies is defined on one whole render."""
        return self.history or ("template" if self.loss_on == "full" or self.start_of_turn_token else "split")

    @property
    def overflow_rule(self) -> str:
        """`overflow`, or its default. Megatron-Bridge's preprocessing has a cut of its own."""
        return self.overflow or ("fit" if self.preprocessing is None else "truncate")

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            kind: Any = each.type
            if get_origin(kind) is Literal:
                require_choice(each.name, value, get_args(kind))
            elif kind in (bool, bool | None) and not isinstance(value, kind):
                raise OptionError(f"{each.name} must be True or False, not {value!r}.")
            elif kind == int | None and value is not None:
                object.__setattr__(self, each.name, require_count(each.name, value))
            elif kind == str | None and not isinstance(value, kind):
                raise OptionError(f"{each.name} must be a string, not {value!r}.")
        for name in ("columns", "roles", "chat_template_kwargs"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise OptionError(f"{name} must be a mapping, not {getattr(self, name)!r}.")
        if self.chat_template_kwargs:
            object.__setattr__(self, "chat_template_kwargs", _plain_data(self.chat_template_kwargs))
        weight: Any = self.prompt_weight
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise OptionError(f"prompt_weight must be a number of at least 0, such as 0.1, not {weight!r}.")
        object.__setattr__(self, "prompt_weight", float(weight))
        if self.prompt_weight and self.loss_on == "full":
            raise OptionError(
                'loss_on="full" trains the prompt like the rest, so prompt_weight has nothing to apply to. '
                'Pass loss_on="assistant", or leave out prompt_weight.'
            )
        if self.skipped_tokens is not None:
            object.__setattr__(self, "skipped_tokens", tuple(sorted(map(int, self.skipped_tokens))))
        for name in ("keep_columns", "ignore"):
            if (given := getattr(self, name)) is not None:
                names = [given] if isinstance(given, str) else given
                if not isinstance(names, Collection) or not all(isinstance(each, str) for each in names):
                    raise OptionError(f"{name} must be a list of column names, not {names!r}.")
                object.__setattr__(self, name, tuple(sorted(names) if isinstance(names, Set) else dict.fromkeys(names)))
        if self.sheet is not None:
            sheets = [self.sheet] if isinstance(self.sheet, str) else self.sheet
            if not (isinstance(sheets, Sequence) and sheets and all(isinstance(each, str) for each in sheets)):
                raise OptionError(f"sheet must be the name of a sheet or a list of names, not {self.sheet!r}.")
            object.__setattr__(self, "sheet", tuple(dict.fromkeys(sheets)))
        if not (self.transform is None or callable(self.transform)):
            raise OptionError(f"transform must be a function of one row, not {self.transform!r:.60}.")
        if self.template_date is not None:
            try:
                datetime.datetime.fromisoformat(self.template_date)
            except ValueError:
                raise OptionError(f"template_date must look like '2026-01-31', not {self.template_date!r}.") from None
