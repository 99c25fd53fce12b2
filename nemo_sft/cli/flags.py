"""The option table as command-line flags."""

import ast
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from importlib import import_module, util
from typing import Any, Literal, get_args, get_origin

import click

from nemo_sft.core.options import TABLE, TYPES, Stage, described

# The one flag that is no option's. A flag cannot be both a switch and take a value, as `ray` does.
_RAY_ADDRESS = "ray_address"
_STAGE_OF = {name: option.stage for name, option in TABLE.items()} | {_RAY_ADDRESS: Stage.RUNNING}
_MOST_NUMBERS = 100_000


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
        for stage in (None, *Stage):
            own = [flag for flag in flags if _STAGE_OF.get(flag.name or "") == stage]
            with formatter.section(stage.value if stage else "Options"):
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


def pipeline_flags(command: Callable[..., Any], *, over_a_file: bool = False) -> Callable[..., Any]:
    """Flags that go `over_a_file` of settings can also turn off a switch that is off by default."""
    for name in reversed(TABLE):
        if name == "ray":
            help_text = "Prepare on the Ray cluster at this address."
            command = click.option("--ray-address", metavar="ADDRESS", callback=_ray_address, help=help_text)(command)
        command = _flag(name, over_a_file)(command)
    return command


def chosen_options(values: dict[str, Any]) -> dict[str, Any]:
    """The factory's keyword arguments, for the flags that were given."""
    return {"progress": sys.stderr.isatty()} | with_objects(given_flags(values))


def given_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, under their options' names."""
    given = {name: value for name, value in values.items() if value is not None and value != []}
    if _RAY_ADDRESS in given:
        given["ray"] = given.pop(_RAY_ADDRESS)
    return given


def with_objects(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, with the Python objects that `transform` and `preprocessing` describe."""
    makers: dict[str, Callable[[Any], Any]] = {"transform": _function, "preprocessing": _preprocessing}
    return {name: makers[name](value) if value and name in makers else value for name, value in options.items()}


def in_flags(message: str, more: Sequence[str] = ()) -> str:
    """The pipeline's advice, with `on_invalid="drop"` reworded as `--on-invalid drop`. `more` are a command's own."""
    # An option as a message spells it, unless it is quoted or part of a path.
    keyword = (
        r"(?<![^\s(`])(?:"
        rf"""({"|".join([*TABLE, "trust_remote_code", *more])})="""
        r"""(True|False|\d+|"\w+"|\{.*?\}|\[".*?"\]|'.*?'|(?= ))"""
        r"|(seq_length|chat_template))(?![\w/=]|\.\w)"
    )

    def reword(match: re.Match[str]) -> str:
        name, value = match[1] or match[3], (match[2] or "True").strip('"')
        flag = flag_of("mix_size" if name == "size" else name)
        if value.startswith('["'):
            with suppress(ValueError):
                return f"{flag} {shlex.quote(','.join(json.loads(value)))}"
        if value.startswith("{"):
            with suppress(ValueError, SyntaxError, TypeError):  # It may hold a placeholder.
                value = json.dumps(ast.literal_eval(value), ensure_ascii=False)
            return f"{flag} {shlex.quote(value)}"
        if value in ("True", "False"):
            return flag if value == "True" else f"--no-{flag[2:]}"
        return f"{flag} {value}"

    return re.sub(keyword, reword, message)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag(name: str, over_a_file: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A flag's form follows from its option's type."""
    flag, kind = flag_of(name), TYPES[name]
    settings: dict[str, Any] = {"default": None}
    if kind in (Mapping[str, str] | None, Mapping[str, Any] | None, Any):
        settings = {"multiple": True, "callback": _mapping, "metavar": "NAME=VALUE"}
    elif kind == Callable[[Any], Any] | None:
        settings["metavar"] = "FILE:FUNCTION"
    elif kind == Sequence[str] | None:
        settings = {"multiple": True, "callback": _names, "metavar": "NAME,NAME"}
    elif Sequence[str] in get_args(kind):  # A pattern or a sheet's name may hold a comma, so the flag is repeated.
        settings = {"multiple": True, "callback": lambda ctx, param, given: list(given), "metavar": "NAME"}
    elif kind == Sequence[int] | None:
        settings = {"multiple": True, "callback": joined, "type": Numbers(), "metavar": "ID,ID"}
    elif get_origin(kind) is Literal:
        settings["type"] = click.Choice([choice for choice in get_args(kind) if choice])
    elif kind in (bool, bool | None, bool | str):
        settings["is_flag"] = True
        flag += "" if TABLE[name].default is False and not over_a_file else f"/--no-{flag[2:]}"
    elif kind == int | None:
        settings |= {"type": int, "metavar": "N"}
    elif kind is float:
        settings |= {"type": float, "metavar": "NUMBER"}
    return click.option(flag, name, help=described(name), **settings)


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
            mapping[name] = value if TYPES[param.name or ""] == Mapping[str, str] | None else _typed(value)
    return mapping if given else None


def _function(given: str) -> Callable:
    """Load FILE.py:FUNCTION or MODULE:FUNCTION. As when Python runs a script, its neighbours can be imported."""
    flag = "'--transform'"
    place, _, name = given.rpartition(":")
    if not place:
        raise click.BadParameter(f"expected FILE.py:FUNCTION or MODULE:FUNCTION, not {given!r}.", param_hint=flag)
    spec = util.spec_from_file_location("nemo_sft_transform", place) if place.endswith(".py") else None
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)))
    try:
        module = util.module_from_spec(spec) if spec else import_module(place)
        if spec and spec.loader:
            spec.loader.exec_module(module)
        return getattr(module, name)
    except Exception as error:  # The user's code can raise anything.
        raise click.BadParameter(f"cannot load {given!r}: {type(error).__name__}: {error}", param_hint=flag) from error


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
    from nemo_sft.encoding.tasks.bridge import PromptCompletionSFTPreprocessingConfig as Config

    known = [field.name for field in fields(Config)]
    if unknown := [name for name in settings if name not in known]:
        raise click.UsageError(f"--preprocessing has no field {unknown[0]!r}. Its fields are: {', '.join(known)}.")
    return Config(**settings)
