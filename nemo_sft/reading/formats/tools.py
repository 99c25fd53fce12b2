"""Tool calls and tool definitions."""

from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.reading.values import (
    Struct,
    copy_json,
    describe,
    fold_keys,
    parse_json,
    require_list,
    require_mapping,
    require_text,
)


def read_calls(value: Any, where: str, options: Options) -> list[ToolCall]:
    """One call or a list of them, in OpenAI's shape or bare, perhaps as JSON text."""
    if isinstance(value, str):
        value = parse_json(value, f"{where}: the tool call")
    calls = [value] if isinstance(value, Mapping) else require_list(value, f"{where}: tool_calls")
    return [_read_call(call, f"{where}, tool call {index}", options) for index, call in enumerate(calls)]


def _read_call(call: Any, where: str, options: Options) -> ToolCall:
    outer = fold_keys(require_mapping(call, where))
    function = fold_keys(require_mapping(outer["function"], where)) if "function" in outer else outer
    name = require_text(function.get("name"), f"{where}: the name")
    if not name:
        raise RowError(f"{where} has an empty name.", "bad_tool_call")
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in function), None)
    if key is None and (unknown := function.keys() - {"name", "id", "type", "index"}):
        raise RowError(f"{where} ({name}) has no 'arguments', but has {sorted(unknown)}.", "bad_tool_call")
    what = f"{where} ({name}): arguments"
    written = {} if key is None else function[key]
    # OpenAI sends an empty string for a call that takes no arguments.
    arguments = require_mapping({} if isinstance(written, str) and not written.strip() else written, what)
    call_id = outer.get("id")
    if call_id is not None:
        call_id = require_text(str(call_id), f"{where}: the id")
    return ToolCall(name, _as_written(arguments, what, options), call_id)


def read_tools(value: Any, options: Options, *, wrap: bool) -> list[Any] | None:
    """Tool definitions as written. With `wrap`, a bare function schema gets OpenAI's envelope."""
    if isinstance(value, str):
        value = parse_json(value, "'tools'") if value.strip() else None
    if value is None:
        return None
    tools = []
    for index, item in enumerate([value] if isinstance(value, Mapping) else require_list(value, "'tools'")):
        tool = _as_written(require_mapping(item, f"Tool {index}"), f"Tool {index}", options)
        tools.append({"type": "function", "function": tool} if wrap and "function" not in tool else tool)
    return tools or None


def _as_written(value: Mapping[str, Any], what: str, options: Options) -> dict[str, Any]:
    copy = copy_json(value, what)
    if not isinstance(value, Struct) or options.arrow_tools == "keep":
        return copy
    return _without_filling(value, what, options)


def _without_filling(value: Any, what: str, options: Options, key: str = "") -> Any:
    """Undo, or refuse, what Arrow may have done to make all rows alike."""
    if isinstance(value, Struct):
        for name, item in value.items():
            if item is None and options.arrow_tools == "error":
                raise _ambiguous(what, f"{name!r} is null, which may be deliberate or filled in from another row")
        return {name: _without_filling(item, what, options, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_filling(item, what, options, key) for item in value]
    if isinstance(value, float) and value.is_integer():
        if options.arrow_tools == "error":
            raise _ambiguous(what, f"{key!r} is the {describe(value)}, which may have been written {int(value)}")
        return int(value)
    return value


def _ambiguous(what: str, finding: str) -> RowError:
    return RowError(
        f"{what}: {finding}. Arrow (a Dataset or Parquet) gives all rows the same keys and number types, so this is "
        "ambiguous. Pass the original JSON file or list, or store arguments and tools as JSON strings. Or choose: "
        'arrow_tools="clean" removes nulls and writes 1.0 as 1; arrow_tools="keep" trains on the values as they are.',
        "arrow_filled",
    )
