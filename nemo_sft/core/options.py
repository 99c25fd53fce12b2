"""The option table. Each option is written here once: its type, default, stage, check and meaning.

Everything else is read from the table: `Options`, the factories' hints and docstrings, the command's flags, the cache's
key, and which options apply to rows that are prepared already.
"""

import ast
import datetime
import difflib
import inspect
import json
import math
import operator
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from itertools import pairwise
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, get_args, get_origin

from nemo_sft.core.errors import OptionError

Documented = TypeVar("Documented", bound=Callable)
# `Path` has already turned "//" into "/" if the caller wrapped the URL in one. One letter is a Windows drive.
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:(?:/|$)")


class Stage(Enum):
    """The step that applies an option. A value is also the heading of those flags in the command's help."""

    FILES = "Opening files and the hub"
    ROWS = "Choosing rows"
    # Rows that are tokenised already skip this one.
    TEXT = "From text to tokens"
    EXAMPLES = "Fitting and weighing examples"
    # Only a factory's dataset has public rows.
    OUTPUT = "The dataset's rows"
    RUNNING = "Running"


class Option(NamedTuple):
    stage: Stage
    default: Any = None
    # Given the option's name and a value other than None, it returns the value to keep or raises `OptionError`.
    # Choices, switches, counts and strings are checked by their types.
    check: Callable[[str, Any], Any] | None = None
    # False where the option changes no example, or the cache's key covers its effect in another way.
    in_key: bool = True


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        wanted = "a positive integer" if minimum == 1 else f"an integer of at least {minimum}"
        raise OptionError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def local_path(name: str, path: str | os.PathLike) -> Path:
    """Refuse a URL, which the file system would take for a folder named after its scheme."""
    text = os.fspath(path).removeprefix("file://")
    if _URL.match(text):
        raise OptionError(
            f"{name} must be a path on this machine, not the URL {text!r}. "
            "Use a local or mounted folder, and copy the result afterwards."
        )
    return Path(text).expanduser()


def _mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{name} must be a mapping, not {value!r}.")
    return value


def _names(name: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Collection) or not all(isinstance(each, str) for each in names):
        raise OptionError(f"{name} must be a list of column names, not {names!r}.")
    return tuple(sorted(names) if isinstance(names, Set) else dict.fromkeys(names))


def _sheets(name: str, value: Any) -> tuple[str, ...]:
    sheets = [value] if isinstance(value, str) else value
    if not (isinstance(sheets, Sequence) and sheets and all(isinstance(each, str) for each in sheets)):
        raise OptionError(f"{name} must be the name of a sheet or a list of names, not {value!r}.")
    return tuple(dict.fromkeys(sheets))


def _function(name: str, value: Any) -> Callable[[Any], Any]:
    if not callable(value):
        raise OptionError(f"{name} must be a function of one row, not {value!r:.60}.")
    return value


def _weight(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise OptionError(f"{name} must be a number of at least 0, such as 0.1, not {value!r}.")
    return float(value)


def _date(name: str, value: Any) -> str:
    try:
        datetime.datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise OptionError(f"{name} must look like '2026-01-31', not {value!r}.") from None
    return value


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(sorted(map(operator.index, value)))
    except TypeError:
        raise OptionError(f"{name} must be a list of token ids, not {value!r:.60}.") from None


def _template_variables(name: str, value: Any) -> Any:
    return _plain_data(_mapping(name, value))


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


# The table is a TypedDict so that editors complete and explain the options of a factory's `**options`. It has three
# parts, since the factories name a few options in their own signatures.
class SquadOptions(TypedDict, total=False):
    encoding: Annotated[str | None, Option(Stage.FILES)]
    """The files' text encoding. By default it is detected."""
    sheet: Annotated[str | Sequence[str] | None, Option(Stage.FILES, check=_sheets, in_key=False)]
    """The sheet of a workbook to read, or several sheets."""
    sample_by: Annotated[Literal["line", "document", None], Option(Stage.FILES, in_key=False)]
    """Whether a row of a text file is a line or the whole file. By default, a folder's files are read whole."""
    allow_pickle: Annotated[bool, Option(Stage.FILES, False)]
    """Read .npy packs, which can run code."""
    revision: Annotated[str | None, Option(Stage.FILES, in_key=False)]
    """The branch, tag or commit of a hub data set."""
    token: Annotated[str | bool | None, Option(Stage.FILES, in_key=False)]
    """The token for a private hub data set. By default, the one that you logged in with."""
    data_files: Annotated[
        str | Sequence[str] | Mapping[str, str | Sequence[str]] | None, Option(Stage.FILES, in_key=False)
    ]
    """Read only these files of a hub data set or folder, as names or patterns."""

    limit: Annotated[int | None, Option(Stage.ROWS)]
    """The most rows to read of each source."""
    transform: Annotated[Callable[[Any], Any] | None, Option(Stage.ROWS, check=_function, in_key=False)]
    """A function from a raw row to a row, a list of rows, or None to drop it."""
    ignore: Annotated[Sequence[str] | None, Option(Stage.ROWS, check=_names)]
    """Columns and message keys that are left unused on purpose."""
    dedupe: Annotated[bool, Option(Stage.ROWS, False)]
    """Leave out rows that give the same tokens and mask as an earlier one, counted."""
    mask_alignment: Annotated[Literal["shifted", "aligned", None], Option(Stage.ROWS)]
    """How the labels or loss_mask of tokenised rows lie. By default the rows decide."""
    on_invalid: Annotated[Literal["error", "drop"], Option(Stage.ROWS, "error")]
    """Refuse a row that cannot be read, or drop and count it."""
    on_unsupervised: Annotated[Literal["error", "drop"], Option(Stage.ROWS, "error")]
    """Refuse a row that has nothing to train, or drop and count it."""

    columns: Annotated[Mapping[str, str] | None, Option(Stage.TEXT, check=_mapping)]
    """Your names for columns, each under ours: "prompt" to "q", or "completion" to "reply.text"."""
    roles: Annotated[Mapping[str, str] | None, Option(Stage.TEXT, check=_mapping)]
    """Our names for roles, each under yours: "gardener" to "assistant"."""
    system: Annotated[str | None, Option(Stage.TEXT)]
    """The system message of rows that have none."""
    preference: Annotated[Literal["chosen", None], Option(Stage.TEXT)]
    """With "chosen", the chosen side of preference pairs is trained, or the rows labelled desirable."""
    arrow_tools: Annotated[Literal["error", "clean", "keep"], Option(Stage.TEXT, "error")]
    """What to do with tool data that Arrow may have filled with nulls."""
    allow_late_system: Annotated[bool, Option(Stage.TEXT, False)]
    """Accept a system message after the first position."""
    chat: Annotated[bool | None, Option(Stage.TEXT)]
    """Whether to use the chat template. By default it is used unless a prompt is in its form already."""
    chat_template: Annotated[str | os.PathLike | None, Option(Stage.TEXT, in_key=False)]
    """Jinja text, a file, or the name of one of the tokenizer's templates."""
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Option(Stage.TEXT, check=_template_variables)]
    """Variables for the template, such as enable_thinking. A row's own take precedence."""
    template_date: Annotated[str | None, Option(Stage.TEXT, check=_date)]
    """The date that a template prints, such as "2026-01-31". By default, that of the first build."""
    loss_on: Annotated[Literal["assistant", "last_turn", "full"], Option(Stage.TEXT, "assistant")]
    """Train every reply, the last one, or every token."""
    history: Annotated[Literal["split", "template", "rounds", None], Option(Stage.TEXT)]
    """Train each reply exactly as served (the default), render a conversation whole, or render rounds alone."""
    special_tokens_in_text: Annotated[Literal["escape", "keep", "error", None], Option(Stage.TEXT)]
    """A typed control token stays text, becomes the token, or is refused. By default only turn tokens stay text."""
    image_root: Annotated[str | os.PathLike | None, Option(Stage.TEXT, in_key=False)]
    """The folder where relative paths of images start. By default, the data file's folder."""
    allow_image_urls: Annotated[bool, Option(Stage.TEXT, False)]
    """Fetch the images that rows give as URLs."""
    max_image_pixels: Annotated[int | None, Option(Stage.TEXT)]
    """The most pixels that an image may have. By default, 80 million."""
    preprocessing: Annotated[Any, Option(Stage.TEXT)]
    """A PromptCompletionSFTPreprocessingConfig, to tokenise prompt and completion apart as Megatron-Bridge does."""

    overflow: Annotated[
        Literal["fit", "truncate", "windows", "cut", "drop", "error", "keep", None], Option(Stage.EXAMPLES)
    ]
    """For a row that is too long. The default is "fit", but stops if over 5% of the targets would be lost."""
    skipped_tokens: Annotated[Sequence[int] | None, Option(Stage.EXAMPLES, check=token_ids)]
    """Token ids that are never trained."""
    prompt_weight: Annotated[float, Option(Stage.EXAMPLES, 0.0, _weight)]
    """The weight of the prompt's tokens in the loss, beside a reply's 1."""
    weigh_by: Annotated[Literal["token", "example", "sqrt"], Option(Stage.EXAMPLES, "token")]
    """Scale the weights of an example's n targets by 1, 1/n or 1/sqrt(n)."""

    # None gives token-aligned rows, as False does, but lets a trainer leave out an untrained last token.
    shift_labels: Annotated[bool | None, Option(Stage.OUTPUT)]
    """With True, labels[i] follows input_ids[i], as in NeMo. Only make_squad_dataset does that by default."""
    pad: Annotated[bool, Option(Stage.OUTPUT, False)]
    """Pad each row to the most tokens that an example may have."""
    keep_columns: Annotated[Sequence[str] | None, Option(Stage.OUTPUT, check=_names, in_key=False)]
    """Source columns to carry into the rows, such as "id"."""

    cache_dir: Annotated[str | os.PathLike | None, Option(Stage.RUNNING, in_key=False)]
    """Where prepared data is kept. By default $NEMO_SFT_CACHE, or ~/.cache/nemo_sft."""
    num_proc: Annotated[int | None, Option(Stage.RUNNING, in_key=False)]
    """Processes that prepare. By default, one for each usable core."""
    ray: Annotated[bool | str, Option(Stage.RUNNING, False, in_key=False)]
    """Prepare on the Ray cluster that is up, or on the one at this address."""
    fast: Annotated[bool, Option(Stage.RUNNING, True)]
    """Whether to use the accelerators and shortcuts. The rows are the same without them."""
    progress: Annotated[bool, Option(Stage.RUNNING, True, in_key=False)]
    """Whether to show a progress bar."""
    streaming: Annotated[bool, Option(Stage.RUNNING, False, in_key=False)]
    """Encode rows as they are read, and write nothing."""


class FactoryOptions(SquadOptions, total=False):
    split: Annotated[str | None, Option(Stage.ROWS)]
    """A split and its slice, such as "train[:1000]"."""
    start_of_turn_token: Annotated[str | None, Option(Stage.TEXT)]
    """Train each reply from this marker on, as NeMo does."""


class _AllOptions(FactoryOptions, total=False):
    seq_length: Annotated[int | None, Option(Stage.EXAMPLES)]
    """The most tokens that an example may have, and the width of a pack."""


TYPES: dict[str, Any] = {name: get_args(hint)[0] for name, hint in _AllOptions.__annotations__.items()}
TABLE: dict[str, Option] = {name: get_args(hint)[1] for name, hint in _AllOptions.__annotations__.items()}


def names_at(*stages: Stage) -> list[str]:
    return [name for name, option in TABLE.items() if option.stage in stages]


def defaults_of(*names: str) -> dict[str, Any]:
    return {name: TABLE[name].default for name in names}


@cache
def meanings() -> dict[str, str]:
    """The table's docstrings. Editors read them from the source, and Python keeps none, so this reads it too."""
    module = ast.parse(inspect.getsource(sys.modules[__name__]))
    statements = [each for node in module.body if isinstance(node, ast.ClassDef) for each in node.body]
    return {
        ast.unparse(option.target): ast.literal_eval(meaning.value)
        for option, meaning in pairwise(statements)
        if isinstance(option, ast.AnnAssign) and isinstance(meaning, ast.Expr)
    }


def described(name: str) -> str:
    """An option's meaning, with any default that is worth saying."""
    default = TABLE[name].default
    return meanings()[name] + ("" if default is None or default is False else f" Default: {default!r}.")


def lists_options(function: Documented) -> Documented:
    """Add the options to a function's docstring, for `help` and notebooks."""
    lines = [f"    {name}: {described(name)}" for name in FactoryOptions.__annotations__]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *lines])
    return function


def _checked(name: str, value: Any) -> Any:
    kind, check = TYPES[name], TABLE[name].check
    if check:
        return None if value is None and TABLE[name].default is None else check(name, value)
    if get_origin(kind) is Literal:
        require_choice(name, value, get_args(kind))
    elif kind in (bool, bool | None) and not isinstance(value, kind):
        raise OptionError(f"{name} must be True or False, not {value!r}.")
    elif kind == str | None and not isinstance(value, kind):
        raise OptionError(f"{name} must be a string, not {value!r}.")
    elif kind == int | None and value is not None:
        return require_count(name, value)
    return value


class Options:
    """A checked value for each option of the table, as an attribute of its name."""

    def __init__(self, **given: Any) -> None:
        for name in given.keys() - TABLE.keys():
            close = difflib.get_close_matches(name, TABLE, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(TABLE)}."
            raise OptionError(f"Unknown option {name!r}. {hint}")
        vars(self).update({name: _checked(name, given.get(name, option.default)) for name, option in TABLE.items()})
        if self.prompt_weight and self.loss_on == "full":
            raise OptionError(
                'loss_on="full" trains the prompt like the rest, so prompt_weight has nothing to apply to. '
                'Pass loss_on="assistant", or leave out prompt_weight.'
            )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Options cannot be changed. `but` gives a changed copy.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and vars(self) == vars(other)

    def but(self, **changes: Any) -> "Options":
        return Options(**vars(self) | changes)

    def changed(self, *stages: Stage) -> list[str]:
        """The options of these stages that do not have their defaults."""
        return [name for name in names_at(*stages) if getattr(self, name) != TABLE[name].default]

    @property
    def only_for_text(self) -> set[str]:
        """The changed options that tokenised rows cannot take. They take a weight, and a template for serving."""
        weighs = {"columns"} if "weight" in (self.columns or ()) else set()
        return set(self.changed(Stage.TEXT)) - {"chat_template", "chat_template_kwargs"} - weighs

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
