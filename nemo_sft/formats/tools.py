"""Tool calls, tool definitions and the order of tool results, in every API's spelling.

Definitions with Anthropic's `input_schema`, Gemini's `functionDeclarations`, Bedrock's `toolConfig` and the flat ones
of Responses get OpenAI's shape. Gemini's built-in tools, Bedrock's `systemTool` and settings that force a tool are
reported as unused. A call of OpenAI's `custom` tools is refused, since a template has no form for its free text.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.values import (
    Struct,
    copy_json,
    describe,
    fold_keys,
    is_plain_json,
    parse_cell,
    parsed_if_possible,
    require_list,
    require_mapping,
    require_text,
    take_first,
)

GEMINI = "Gemini contents"
# The keys under which a message may carry the tool definitions.
TOOL_KEYS = ("tools", "functions")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ID_KEYS = ("call_id", "tooluseid", "id")
_RESULT_IDS = ("tool_call_id", "call_id", "tool_use_id", "toolcallid", "id")
# Defined by the APIs, and no part of what a model reads or writes.
_CALL_STRUCTURE = {*_ID_KEYS, "type", "index", "status", "cache_control", "caller", "thought_signature"}
# Any other value says that the call was cut short, or that a program made it and not the model.
_USUAL_CALL = {"status": "completed", "caller": {"type": "direct"}}
# Gemini's names for JSON Schema's keywords, where they differ by more than snake case.
_KEYWORDS = {"defs": "$defs", "ref": "$ref"}
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")


# Calls and their results


def read_calls(value: Any, where: str, fields: Fields) -> list[ToolCall]:
    """One call or a list of them, in OpenAI's shape or bare, perhaps as JSON text."""
    if isinstance(value, str):
        value = parse_cell(value, f"{where}: the tool call")
    calls = [value] if isinstance(value, Mapping) else require_list(value, f"{where}: tool_calls")
    return [_read_call(call, f"{where}, tool call {index}", fields) for index, call in enumerate(calls)]


def _read_call(call: Any, where: str, fields: Fields) -> ToolCall:
    call = inner = require_mapping(call, where)
    outer = function = fold_keys(call)
    if "function" not in outer and ("custom" in outer or str(outer.get("type")) == "custom"):
        raise custom_call_error(where)
    if "function" in outer:
        inner = require_mapping(outer.pop("function"), where)
        function = fold_keys(inner)
    name = require_text(function.pop("name", None), f"{where}: the name")
    if not name:
        raise RowError(f"{where} has an empty name.", "bad_tool_call")
    written = take_first(function, _ARGUMENT_KEYS)
    unknown = function.keys() - _CALL_STRUCTURE
    if written is None and unknown - fields.ignored_keys:
        raise RowError(f"{where} ({name}) has no 'arguments', but has {sorted(unknown)}.", "bad_tool_call")
    fields.leave(inner, unknown)
    for key, usual in _USUAL_CALL.items():
        if key in outer and copy_json(outer[key], where) != usual:
            fields.leave(call, [key])
    if outer is not function:
        fields.leave(call, outer.keys() - _CALL_STRUCTURE)
    what = f"{where} ({name}): arguments"
    # OpenAI sends an empty string for a call that takes no arguments.
    is_empty = written is None or (isinstance(written, str) and written.strip() in ("", '""'))
    arguments = unfilled_json({} if is_empty else require_mapping(written, what), what, fields.options)
    call_id = take_first(outer, _ID_KEYS)
    return ToolCall(name, arguments, None if call_id is None else require_text(str(call_id), f"{where}: the id"))


def are_calls(value: Any) -> bool:
    """Whether a value that may be something else holds JSON calls."""
    value = parsed_if_possible(value)
    calls = value if isinstance(value, list | tuple) else [value]
    return bool(calls) and all(isinstance(call, Mapping) and ("name" in call or "function" in call) for call in calls)


def custom_call_error(where: str) -> RowError:
    return RowError(
        f"{where} belongs to one of OpenAI's 'custom' tools, whose input is free text. A chat template writes only "
        "function calls, with named arguments. With `transform`, make the tool a function that takes one string, and "
        'the call {"name": NAME, "arguments": {"input": TEXT}}.',
        "bad_tool_call",
    )


def order_results(messages: list[Message]) -> None:
    """Sort each run of tool results into the order of its calls. An API ties them by id, most templates by place."""
    calls: list[ToolCall] = []
    start = 0
    for role, group in groupby(messages[:], lambda message: message.role):
        run = list(group)
        if role == "tool" and len(run) > 1 and (places := _places_of_calls(run, calls)):
            messages[start : start + len(run)] = [
                run[index] for index in sorted(range(len(run)), key=places.__getitem__)
            ]
        calls = [call for message in run for call in message.tool_calls]
        start += len(run)


def _places_of_calls(results: Sequence[Message], calls: Sequence[ToolCall]) -> list[int] | None:
    """The place of each result's call, found by id or else by name. None unless that is sure for every result."""
    extras = [result.extra or {} for result in results]
    ids = [next((str(extra[key]) for key in _RESULT_IDS if key in extra), None) for extra in extras]
    names = [str(extra.get("name")) for extra in extras]
    for asked, given in (([call.id for call in calls], ids), ([call.name for call in calls], names)):
        # Calls that share a name are answered in their own order.
        waiting: dict[str | None, list[int]] = {}
        for place in reversed(range(len(asked))):
            waiting.setdefault(asked[place], []).append(place)
        places = [waiting[key].pop() for key in given if waiting.get(key)]
        if len(places) == len(results) and any(given):
            return places
    return None


# Definitions


def read_tools(value: Any, fields: Fields, *, wrap: bool) -> list[Any] | None:
    """Tool definitions, those of other APIs in OpenAI's shape. With `wrap`, a bare function schema gets it too."""
    if isinstance(value, str):
        value = parse_cell(value, "'tools'") if value.strip() else None
    if value is None:
        return None
    tools: list[Any] = []
    for index, item in enumerate([value] if isinstance(value, Mapping) else require_list(value, "'tools'")):
        what = f"Tool {index}"
        if type(item) is dict and "function" in item:
            # A template cannot alter a definition, so plain JSON needs no copy.
            tools.append(item if is_plain_json(item) else copy_json(item, what))
            continue
        tool = unfilled_json(require_mapping(item, what), what, fields.options)
        functions = _functions(tool, what, fields, wrap)
        tools += [tool] if functions is None else [{"type": "function", "function": each} for each in functions]
    return tools or None


def _functions(tool: dict[str, Any], what: str, fields: Fields, wrap: bool) -> list[dict[str, Any]] | None:
    """The function schemas in a definition, or None if it is to be kept as written."""
    if "function" in tool:
        return None
    declared = take_first(tool, ("functionDeclarations", "function_declarations"))
    is_built_in = "systemTool" in tool or (fields.format == GEMINI and "name" not in tool)
    if declared is not None or is_built_in:
        # An empty object is enough to switch on a tool that the provider runs.
        fields.leave({key: value or value == {} or None for key, value in tool.items()}, fold_keys(tool), "tools")
        return list(_declarations(declared or [], what))
    if "toolSpec" in tool:
        return [_with_parameters(require_mapping(tool["toolSpec"], what))]
    if tool.keys() == {"cachePoint"}:
        return []
    if not tool.keys().isdisjoint(_SCHEMA_KEYS):
        return [_with_parameters(tool)]
    if tool.get("type") == "function" and "name" in tool and (wrap or fields.format):
        return [_with_parameters(tool)]
    return [tool] if wrap else None


def _with_parameters(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A function schema with its JSON Schema under OpenAI's key, "parameters"."""
    function = {}
    for key, value in tool.items():
        if key in _SCHEMA_KEYS:
            function["parameters"] = value["json"] if isinstance(value, dict) and value.keys() == {"json"} else value
        elif key not in ("type", "cache_control"):
            function[key] = value
    return function


def _declarations(declared: Any, what: str) -> Iterator[dict[str, Any]]:
    for item in require_list(declared, what):
        given = {key: value for key, value in require_mapping(item, what).items() if value is not None}
        yield _with_parameters(
            {key: _json_schema(value) if key in ("parameters", "response") else value for key, value in given.items()}
        )


def _json_schema(schema: Any) -> Any:
    """JSON Schema from Gemini's dialect, which has types in capitals, keywords in snake case and unset ones as null."""
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    converted = {}
    for key, item in schema.items():
        keyword = _KEYWORDS.get(key) or re.sub("_([a-z])", lambda match: match[1].upper(), str(key))
        if keyword in ("items", "anyOf", "additionalProperties"):
            converted[keyword] = _json_schema(item)
        elif keyword in ("properties", "$defs") and isinstance(item, dict):
            converted[keyword] = {name: _json_schema(each) for name, each in item.items()}
        elif keyword == "$ref" and isinstance(item, str):
            converted[keyword] = item.replace("#/defs/", "#/$defs/")
        else:
            converted[keyword] = item.lower() if keyword == "type" and isinstance(item, str) else item
    return {keyword: item for keyword, item in converted.items() if item is not None}


def defined_tools(value: Any) -> list[Any]:
    """The tool definitions that a value holds, perhaps as JSON text. Empty for anything else, such as tools' names."""
    value = parsed_if_possible(value)
    tools = list(map(parsed_if_possible, value)) if isinstance(value, list | tuple) else [value]
    marks = ("function", "name", "toolSpec", "functionDeclarations", "function_declarations")
    return tools if all(isinstance(tool, Mapping) and any(map(tool.get, marks)) for tool in tools) else []


def has_anthropic_tools(value: Any) -> bool:
    """Whether a value holds definitions with Anthropic's "input_schema"."""
    if isinstance(value, str) and "input_schema" not in value:
        return False
    return value is not None and any("input_schema" in tool for tool in defined_tools(value))


def tools_on_messages(messages: Sequence[Message]) -> Iterator[tuple[int, str, list[Any]]]:
    """The index, the key and the definitions of each message that carries tools ahead of the first reply.

    The key also stays on its message, since some templates look for the tools only there.
    """
    for index, message in enumerate(messages):
        if message.role == "assistant":
            return
        if message.extra:
            yield from ((index, key, tools) for key in TOOL_KEYS if (tools := defined_tools(message.extra.get(key))))


# Calls and definitions that are written between Hermes's tags


def split_tagged(tag: str, text: str) -> tuple[list[str], str]:
    """The inside of each `<tag>...</tag>` in a text, and the text around them."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    insides, rest, done = [], [], 0
    while (start := text.find(opening, done)) >= 0 and (end := text.find(closing, start)) >= 0:
        insides.append(text[start + len(opening) : end])
        rest.append(text[done:start])
        done = end + len(closing)
    return insides, "".join([*rest, text[done:]]).strip()


def remove_repeated_calls(message: Message) -> None:
    """Remove `<tool_call>` text that only repeats the message's parsed calls, as some exports keep it."""
    inline, rest = split_tagged("tool_call", message.content)
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    if [parsed_if_possible(call) for call in inline] == calls and not message.flagged_spans:
        message.content = rest


def lists_tools(system: str, tools: Sequence[Any]) -> bool:
    """Whether a system message has every tool between Hermes's tags already."""
    if "<tools>" not in system:
        return False
    listed = "".join(split_tagged("tools", system)[0])
    names = set(re.findall(r"""["']name["']\s*:\s*["']([^"']*)""", listed))
    functions = (tool.get("function", tool) for tool in tools)
    return bool(names) and all(isinstance(each, dict) and str(each.get("name")) in names for each in functions)


# Arguments and schemas that were stored as Arrow structs


def unfilled_json(value: Any, what: str, options: Options) -> Any:
    """A checked copy of a value, with the option `arrow_tools` applied if the value came from an Arrow struct."""
    copy = copy_json(value, what)
    if not isinstance(value, Struct) or options.arrow_tools == "keep":
        return copy
    return _without_filling(value, what, options)


def _without_filling(value: Any, what: str, options: Options, key: str = "") -> Any:
    """Undo or refuse what Arrow may have done to make all rows alike: added nulls, and 1 written as 1.0."""
    if isinstance(value, Struct):
        for name, item in value.items():
            if item is None and options.arrow_tools == "error":
                raise _filling_error(what, f"{name!r} is null, which may be deliberate or filled in from another row")
        return {name: _without_filling(item, what, options, name) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_filling(item, what, options, key) for item in value]
    if isinstance(value, float) and value.is_integer():
        if options.arrow_tools == "error":
            raise _filling_error(what, f"{key!r} is the {describe(value)}, which may have been written {int(value)}")
        return int(value)
    return value


def _filling_error(what: str, finding: str) -> RowError:
    return RowError(
        f"{what}: {finding}. Arrow (a Dataset or Parquet) gives all rows the same keys and number types, so this is "
        "ambiguous. Pass the original JSON file or list, or store arguments and tools as JSON strings. Or choose: "
        'arrow_tools="clean" removes nulls and writes 1.0 as 1; arrow_tools="keep" trains on the values as they are.',
        "arrow_filled",
    )
