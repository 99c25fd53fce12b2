"""The pipeline's options as command-line flags."""

import json
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin

import click

from nemo_sft.cli.functions import load_function
from nemo_sft.core.options import Options

# Flags are made from the fields of `Options`; this gives each its section and its help.
_HELP = {
    "Reading": {
        "split": "A split and its slice, such as 'train[:1000]'.",
        "limit": "Read only the first N rows of each source.",
        "columns": "Name a column, as in prompt=q,completion=a.",
        "roles": "Name a role, as in gardener=assistant.",
        "ignore": "Columns and message keys that are unused on purpose, as in score,rank.",
        "transform": "A function to apply to each raw row, as in mend.py:function or module:function.",
        "system": "The system message of rows that have none.",
        "dedupe": "Leave out exact repeats, counted.",
        "preference": "Train on this side of preference pairs.",
        "encoding": "The files' text encoding, if it is not UTF-8.",
        "sheet": "The sheet of a workbook to read. Repeat it for several.",
        "sample_by": "Whether a row of a text file is a line or the whole file.",
        "mask_alignment": "How a tokenised row's loss_mask lies.",
        "arrow_tools": "What to do with tool data that Arrow filled with nulls.",
        "allow_pickle": "Read .npy packs, which can run code.",
        "allow_late_system": "Accept a system message after the first turn.",
        "revision": "The branch, tag or commit of a hub data set.",
        "token": "The token for a private hub data set. By default, the one that you logged in with.",
        "data_files": "Read only these files of a hub data set or folder, as a name or a pattern.",
        "streaming": "Read a hub data set without downloading it first.",
    },
    "Encoding": {
        "seq_length": "The most tokens in an example, and the width of a pack.",
        "chat": "Use the chat template, or do not. By default it is used unless a prompt is in its form already.",
        "chat_template": "Jinja text, a file, or the name of one of the tokenizer's.",
        "chat_template_kwargs": "A template variable, as in enable_thinking=false.",
        "template_date": "The date for a template that prints one.",
        "start_of_turn_token": "Train each reply from this marker on, as NeMo does.",
        "loss_on": "Which tokens are trained.",
        "prompt_weight": "The weight of the prompt's tokens in the loss, beside a reply's 1. Default: 0.",
        "weigh_by": "Scale the weights of an example's n targets by 1, 1/n or 1/sqrt(n).",
        "history": "How earlier turns are rendered. The default, split, trains each reply exactly as it is served.",
        "overflow": "What to do with a row that is too long. Default: fit, but stop if over 5% of targets are lost.",
        "special_tokens_in_text": "What to do with a control token typed in a message.",
        "preprocessing": "Megatron-Bridge's preprocessing, as in add_bos=true; {} for its defaults.",
        "skipped_tokens": "Token ids that are never trained, as in 0,7.",
        "on_unsupervised": "What to do with a row that has nothing to train.",
        "on_invalid": "What to do with a row that cannot be read.",
        "shift_labels": "Store labels shifted, as NeMo does, or token-aligned (the default).",
        "pad": "Store rows padded to --seq-length.",
        "keep_columns": "Carry these source columns into the rows, as in id,url.",
    },
    "Running": {
        "cache_dir": "Where prepared data is kept.",
        "num_proc": "How many processes to use. By default, all cores.",
        "ray": "Run on the Ray cluster that is up.",
        "ray_address": "Run on the Ray cluster at this address.",
        "fast": "Use the fast encoder (the default), or the tokenizer's own.",
        "progress": "Show a progress bar, or do not. By default only a terminal gets one.",
    },
}
_SECTION_OF = {name: section for section, names in _HELP.items() for name in names}
_NAMES = [field.name for field in fields(Options)]
_MAPPINGS = ("columns", "roles", "chat_template_kwargs", "preprocessing")
_MOST_NUMBERS = 100_000
# An option as a message spells it, unless it is quoted or part of a path.
_KEYWORD = re.compile(
    r"(?<![^\s(`])(?:"
    rf"""({"|".join(_NAMES)}|trust_remote_code)=(True|False|\d+|"\w+"|\{{.*?\}}|\[".*?"\]|'.*?'|(?= ))"""
    r"|(seq_length|chat_template))(?![\w/=]|\.\w)"
)


class Numbers(click.ParamType):
    """Whole numbers and ranges of them, as in 3,10-12."""

    name = "numbers"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        numbers: list[int] = []
        for item in value.split(","):
            match = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", item)
            span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
            if not 0 < len(span) <= _MOST_NUMBERS:
                self.fail(f"expected numbers such as 3 or 3,10-12 ({_MOST_NUMBERS:,} at most), not {item!r}.", param)
            numbers += span
        return numbers


def joined(ctx: click.Context, param: click.Parameter, lists: tuple[list[int], ...]) -> list[int]:
    """The callback of a repeatable `Numbers` flag."""
    return [number for numbers in lists for number in numbers]


NUMBERS: dict[str, Any] = {"type": Numbers(), "multiple": True, "callback": joined, "metavar": "N"}


class SectionedCommand(click.Command):
    """Lists the command's own flags before the pipeline's many."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for section in ("Options", *_HELP):
            own = [flag for flag in flags if _SECTION_OF.get(flag.name or "", "Options") == section]
            with formatter.section(section):
                formatter.write_dl([record for flag in own if (record := flag.get_help_record(ctx))])


def data_command(function: Callable[..., None]) -> click.Command:
    """A command that takes sources, a tokenizer and the pipeline's options."""
    shared = [
        click.argument("sources", metavar="SOURCE...", nargs=-1, required=True),
        click.option(
            "-t", "--tokenizer", metavar="NAME", required=True, help="A hub name, a folder, or a tiktoken .json file."
        ),
        click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the tokenizer or model."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else."),
    ]
    function = pipeline_flags(function)
    for decorate in reversed(shared):
        function = decorate(function)
    return click.command(cls=SectionedCommand)(function)


def pipeline_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for field in reversed(fields(Options)):
        if field.name == "ray":
            help_text = _HELP["Running"]["ray_address"]
            command = click.option("--ray-address", metavar="ADDRESS", callback=_ray_address, help=help_text)(command)
        command = _flag(field)(command)
    return command


def chosen_options(values: dict[str, Any]) -> dict[str, Any]:
    """The factory's keyword arguments, for the flags that were given."""
    options = {name: value for name, value in values.items() if value is not None and value != []}
    if "preprocessing" in options:
        options["preprocessing"] = _preprocessing(options["preprocessing"])
    if "ray_address" in options:
        options["ray"] = options.pop("ray_address")
    options.setdefault("progress", sys.stderr.isatty())
    return options


def in_flags(message: str) -> str:
    """The pipeline's advice, with `on_invalid="drop"` reworded as `--on-invalid drop`."""

    def reword(match: re.Match[str]) -> str:
        flag, value = _spelling(match[1] or match[3]), (match[2] or "True").strip('"')
        if value.startswith('["'):
            with suppress(ValueError):
                return f"{flag} {shlex.quote(','.join(json.loads(value)))}"
        if value in ("True", "False"):
            return flag if value == "True" else f"--no-{flag[2:]}"
        return f"{flag} '{value}'" if value.startswith("{") else f"{flag} {value}"

    return _KEYWORD.sub(reword, message)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag(field: Field[Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    flag = _spelling(field.name)
    help_text = _HELP.get(_SECTION_OF.get(field.name, ""), {}).get(field.name, "")
    settings: dict[str, Any] = {"default": None}
    if field.name in _MAPPINGS:
        settings = {"multiple": True, "callback": _mapping, "metavar": "NAME=VALUE"}
    elif field.name == "transform":
        settings |= {"callback": load_function, "metavar": "FILE:FUNCTION"}
    elif field.name in ("data_files", "sheet"):
        metavar = "NAME" if field.name == "sheet" else "PATTERN"
        settings = {"multiple": True, "callback": lambda ctx, param, given: list(given), "metavar": metavar}
    elif field.name in ("keep_columns", "ignore"):
        settings = {"multiple": True, "callback": _names, "metavar": "NAMES"}
    elif field.name == "skipped_tokens":
        settings = {"multiple": True, "callback": joined, "type": Numbers(), "metavar": "IDS"}
    elif get_origin(field.type) is Literal:
        settings["type"] = click.Choice([choice for choice in get_args(field.type) if choice])
        help_text += f" Default: {field.default}." if field.default else ""
    elif field.type in (bool, bool | None, bool | str):
        settings["is_flag"] = True
        flag += "" if field.default is False else f"/--no-{flag[2:]}"
    elif field.type == int | None:
        settings |= {"type": int, "metavar": "N"}
    elif field.type is float:
        settings |= {"type": float, "metavar": "NUMBER"}
    return click.option(flag, field.name, help=help_text, **settings)


def _mapping(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    """Each value is a JSON object, or NAME=VALUE pairs with commas between."""
    mapping: dict[str, Any] = {}
    for text in given:
        if text.lstrip().startswith("{"):
            try:
                mapping |= json.loads(text)
            except ValueError as error:
                raise click.BadParameter(f"{text!r} is not JSON: {error}.") from None
            continue
        for pair in re.split(r",(?=\w+=)", text):
            name, equals, value = pair.partition("=")
            if not (name and equals):
                raise click.BadParameter(f"expected NAME=VALUE or a JSON object, not {pair!r}.")
            mapping[name] = value if param.name in ("columns", "roles") else _typed(value)
    return mapping if given else None


def _names(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in given for name in text.split(",")]


def _ray_address(ctx: click.Context, param: click.Parameter, address: str | None) -> str | None:
    if address is not None and not re.fullmatch(r"auto|ray://\S+|[^\s/]+:\d+", address):
        raise click.BadParameter(f"expected auto, HOST:PORT or ray://HOST:PORT, not {address!r}.")
    return address


def _typed(value: str) -> Any:
    # Left as text, Python's "False" would be true in a template.
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value


def _preprocessing(settings: dict[str, Any]) -> Any:
    from nemo_sft.encoding.bridge import PromptCompletionSFTPreprocessingConfig as Config

    known = [field.name for field in fields(Config)]
    if unknown := [name for name in settings if name not in known]:
        raise click.UsageError(f"--preprocessing has no field {unknown[0]!r}. Its fields are: {', '.join(known)}.")
    return Config(**settings)
