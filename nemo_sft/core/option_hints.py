"""The options as an editor or `help` shows them. `Options` has their defaults, and checks them."""

import ast
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal, Protocol, TypedDict, TypeVar

Documented = TypeVar("Documented", bound=Callable)


class PreprocessingConfig(Protocol):
    """A `PromptCompletionSFTPreprocessingConfig`: this package's, or Megatron-Bridge's own."""

    def validate(self) -> None: ...


class SquadOptions(TypedDict, total=False):
    limit: int | None
    """The most rows to read."""
    columns: Mapping[str, str] | None
    """Other names for columns, as {ours: yours}, such as {"prompt": "q", "completion": "reply.text"}."""
    roles: Mapping[str, str] | None
    """Other names for roles, as {yours: ours}, such as {"gardener": "assistant"}."""
    ignore: Sequence[str] | None
    """Columns and message keys that are left unused on purpose."""
    transform: Callable[[Any], Any] | None
    """A function from a raw row to a row, a list of rows, or None to drop it."""
    system: str | None
    """The system message of rows that have none."""
    dedupe: bool
    """Leave out rows that give the same tokens and mask as an earlier one, counted."""
    preference: Literal["chosen", None]
    """With "chosen", the chosen side of preference pairs is trained, or the rows labelled desirable."""
    encoding: str | None
    """The files' text encoding. By default it is detected."""
    sheet: str | Sequence[str] | None
    """The sheet of a workbook to read, or a list of sheets."""
    sample_by: Literal["line", "document", None]
    """Whether a row of a text file is a line or the whole file. By default, a folder's files are read whole."""
    mask_alignment: Literal["shifted", "aligned", None]
    """How the labels or loss_mask of tokenised rows lie. By default the rows decide."""
    arrow_tools: Literal["error", "clean", "keep"]
    """What to do with tool data that Arrow may have filled with nulls. Default: "error"."""
    allow_pickle: bool
    """Read .npy packs, which can run code."""
    allow_late_system: bool
    """Accept a system message after the first position."""
    revision: str | None
    """The branch, tag or commit of a hub data set."""
    token: str | bool | None
    """The token for a private hub data set. By default, the one that you logged in with."""
    data_files: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None
    """Read only these files of a hub data set or folder."""
    chat: bool | None
    """Whether to use the chat template. By default it is used unless a prompt is in its form already."""
    chat_template: str | os.PathLike | None
    """Jinja text, a file, or the name of one of the tokenizer's templates."""
    chat_template_kwargs: Mapping[str, object] | None
    """Variables for the template, such as {"enable_thinking": False}. A row's own take precedence."""
    template_date: str | None
    """The date that a template prints, such as "2026-01-31". By default, that of the first build."""
    loss_on: Literal["assistant", "last_turn", "full"]
    """Train every reply (the default), the last one, or every token."""
    prompt_weight: float
    """The weight of the prompt's tokens in the loss, beside a reply's 1. Default: 0."""
    weigh_by: Literal["token", "example", "sqrt"]
    """Scale the weights of an example's n targets by 1 (the default), 1/n or 1/sqrt(n)."""
    history: Literal["split", "template", "rounds", None]
    """Train each reply exactly as served (the default), render a conversation whole, or render rounds alone."""
    overflow: Literal["fit", "truncate", "windows", "cut", "drop", "error", "keep", None]
    """For a row over seq_length. The default is "fit", but stops if over 5% of the targets would be lost."""
    special_tokens_in_text: Literal["escape", "keep", "error", None]
    """A typed control token stays text, becomes the token, or is refused. By default only turn tokens stay text."""
    preprocessing: PreprocessingConfig | None
    """Tokenise prompt and completion apart, as Megatron-Bridge does."""
    skipped_tokens: Sequence[int] | None
    """Ids that are never trained."""
    on_unsupervised: Literal["error", "drop"]
    """Refuse a row that has nothing to train (the default), or drop and count it."""
    on_invalid: Literal["error", "drop"]
    """Refuse a row that cannot be read (the default), or drop and count it."""
    shift_labels: bool | None
    """With True, labels[i] follows input_ids[i], as in NeMo. Only make_squad_dataset does that by default."""
    pad: bool
    """Pad each row to seq_length."""
    keep_columns: Sequence[str] | None
    """Source columns to carry into the rows, such as ["id"]."""
    cache_dir: str | os.PathLike | None
    """Where prepared data is kept. By default $NEMO_SFT_CACHE, or ~/.cache/nemo_sft."""
    num_proc: int | None
    """Processes that prepare. By default, one for each usable core."""
    ray: bool | str
    """Prepare on the Ray cluster that is up, or on the one at this address."""
    fast: bool
    """With False, only the reference path runs. The rows are the same."""
    progress: bool
    """Whether to show a progress bar. Default: True."""
    streaming: bool
    """Encode rows as they are read, and write nothing."""


class FactoryOptions(SquadOptions, total=False):
    split: str | None
    """A split and its slice, such as "train[:1000]"."""
    start_of_turn_token: str | None
    """Train each reply from this marker on, as NeMo does."""


@cache
def meanings() -> dict[str, str]:
    """Editors read the strings above from the source. Python keeps none of them, so this reads it too."""
    module = ast.parse(inspect.getsource(sys.modules[__name__]))
    statements = [each for node in module.body if isinstance(node, ast.ClassDef) for each in node.body]
    return {
        ast.unparse(option.target): ast.literal_eval(meaning.value)
        for option, meaning in pairwise(statements)
        if isinstance(option, ast.AnnAssign) and isinstance(meaning, ast.Expr)
    }


def lists_options(function: Documented) -> Documented:
    """Add the options to a docstring, for `help` and notebooks."""
    lines = [f"    {name}: {meaning}" for name, meaning in meanings().items()]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *lines])
    return function
