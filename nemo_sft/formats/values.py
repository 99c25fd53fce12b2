"""A row's values: parsing cells, checking types and limits, and describing a value in an error.

A parameter named `what` is the value's name for an error message, such as "Message 2: the content".
"""

import ast
import gc
import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import orjson

from nemo_sft.core.errors import RowError

# Bytes in a file, characters once read. A million tokens of English are about 4 MB.
MAX_ROW_SIZE = 64 << 20
MAX_NESTING = 100
# Characters. Python's parser needs some hundred times the size of its input.
_MAX_REPR_SIZE = 1 << 20
_LIKE_REPR = re.compile(r"""\s*[\[{][^"']*'""")
_QUOTED = re.compile(r""""[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)|'[^'\\]*(?:\\.[^'\\]*)*(?:'|\\?\Z)""", re.DOTALL)
_SCALAR = re.compile(r"(?:S|None|True|False|-?\d+(?:\.\d+)?(?:e[+-]?\d+)?)?")
# numpy writes `array(`, and puts no comma between items. Python would silently join two such strings.
_LIKE_NUMPY = re.compile(r"[\w\]})]\s*[\[{(]|S\s+S")
_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})
_KEYS_SHOWN = 20
_LONGEST_OUTLINE = 600


class Struct(dict):
    """A mapping read from an Arrow struct, which has every other row's keys too, filled with nulls."""

    __slots__ = ()


class ClassIndex(int):
    """A value of a `datasets.ClassLabel`. A transform sees the number, as in `datasets`; as text, it is its name."""

    # None for a number that is no class, such as the -1 of an unlabelled row.
    name: str | None = None


def is_missing(value: Any) -> bool:
    """Whether a value is null, or the NaN that pandas writes for null."""
    return value is None or (isinstance(value, float) and value != value)


def has_value(value: Any) -> bool:
    """Whether a value is neither null nor an empty string, list or object."""
    if hasattr(value, "__len__") and getattr(value, "ndim", None) != 0:
        return len(value) > 0
    return not is_missing(value)


def fold_name(name: Any) -> str:
    """A name as it is compared: in lower case, without spaces around it."""
    return str(name).strip().lower()


def fold_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy of a mapping with folded names, and without its nulls."""
    folded: dict[str, Any] = {}
    for key, value in mapping.items():
        # `is_missing` and `fold_name`, written out: this runs for every key of every row.
        if value is not None and not (isinstance(value, float) and value != value):
            name = str(key).strip().lower()
            if name in folded and folded[name] != value:
                raise RowError(f"Two keys are both {name!r} but for letter case or spaces. Rename one.", "ambiguous")
            folded[name] = value
    return folded


def take_first(keys: dict[str, Any], names: Iterable[str], default: Any = None) -> Any:
    """Remove the first of `names` that is in `keys`, and return its value."""
    for name in names:
        if name in keys:
            return keys.pop(name)
    return default


# Lists and objects that a table's cell holds as text


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(what) from None
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}, near {near!r}"
        raise RowError(f"{what} is not valid JSON: {cause}.", "bad_json") from None
    except ValueError as error:  # Python's limit on the digits of an integer
        raise RowError(f"{what} cannot be read as JSON: {error}.", "bad_json") from None


def parse_cell(text: str, what: str) -> Any:
    """Parse a list or an object from JSON, which may be encoded twice, or from Python's repr, as pandas writes it."""
    try:
        value = parse_json(text, what)
    except RowError as error:
        if error.reason == "bad_json" and _LIKE_REPR.match(text):
            return _parse_repr(text, what)
        raise
    return parse_cell(value, what) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value


def _parse_repr(text: str, what: str) -> Any:
    remedy = "Save the table with to_json or to_parquet, or write each cell with json.dumps."
    if len(text) > _MAX_REPR_SIZE:
        raise RowError(f"{what} is Python's repr, which is read only up to 1 MiB. {remedy}", "too_large")
    skeleton = _QUOTED.sub("S", text)
    if _LIKE_NUMPY.search(skeleton):
        raise RowError(f"{what} is the repr of a numpy array or other object, which is not read. {remedy}", "bad_json")
    # With only brackets and scalars left, nothing but nesting, which the parser limits, can make its tree deep.
    if all(_SCALAR.fullmatch(piece.strip()) for piece in re.split(r"[\[\]{}(),:]", skeleton)):
        try:
            return copy_json(ast.literal_eval(text.strip()), what)
        except (SyntaxError, TypeError, UnicodeError, MemoryError, RecursionError):
            pass
        except ValueError as error:
            if isinstance(error, RowError):
                raise
    raise RowError(f"{what} is not valid JSON, nor the repr of plain lists and dicts. {remedy}", "bad_json")


def parsed_if_possible(value: Any) -> Any:
    """The list or object that a cell holds as text or as an array. Any other value is returned unchanged."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return parse_cell(value, "") if value.lstrip()[:1] in ("[", "{") else value
    except RowError:
        return value


def is_bare_text(value: Any) -> bool:
    """Whether a value is a string that does not start like a list or an object."""
    return isinstance(value, str) and not value.lstrip(' \t\r\n"').startswith(("[", "{"))


# Types and limits


def require_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, ClassIndex):
            if value.name is None:
                raise RowError(f"{what} is {value}, which is none of its ClassLabel's classes. Label it.", "wrong_type")
            return require_text(value.name, what)
        raise RowError(f"{what} must be a string, not {describe(value)}.", "wrong_type")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise RowError(
                f"{what} holds the lone surrogate {value[error.start]!a} at character {error.start + 1}, "
                "which is not valid Unicode (often half of an emoji). Remove it.",
                "bad_encoding",
            ) from None
    # A subclass, such as NumPy's, would bring its methods into the template.
    return value if type(value) is str else str.__str__(value)


def require_answer(value: Any, what: str) -> str:
    """An answer as text. A whole number is accepted, also as the float that pandas and Arrow may make of it."""
    if isinstance(value, str | ClassIndex):
        return require_text(value, what)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value).bit_length() < 2000:
        return str(int(value))
    raise RowError(
        f"{what} must be a string or a whole number, not {describe(value)}. Write it as text with `transform`.",
        "wrong_type",
    )


def require_list(value: Any, what: str) -> list[Any] | tuple[Any, ...]:
    """A list, which a table's cell holds as JSON text and a data frame's as an array."""
    if isinstance(value, str):
        value = parse_cell(value, what)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise RowError(f"{what} must be a list, not {describe(value)}.", "wrong_type")
    return value


def require_mapping(value: Any, what: str) -> Mapping[str, Any]:
    """A mapping, or JSON text that holds one."""
    if isinstance(value, str):
        value = parse_cell(value, what)
    if not isinstance(value, Mapping):
        raise RowError(f"{what} must be a JSON object, not {describe(value)}.", "wrong_type")
    return value


def copy_json(value: Any, what: str, depth: int = 0) -> Any:
    """A checked copy in plain lists and dicts, which a reader may alter."""
    if isinstance(value, str):
        return require_text(value, what)
    if value is None or isinstance(value, int | float):
        return value
    if depth >= MAX_NESTING:
        raise too_deep(what)
    if isinstance(value, Mapping):
        return {copy_json(key, what): copy_json(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_json(item, what, depth + 1) for item in value]
    if hasattr(value, "tolist"):
        return copy_json(value.tolist(), what, depth + 1)
    raise RowError(f"{what} holds {describe(value)}, which is not a JSON value.", "wrong_type")


def is_plain_json(value: Any) -> bool:
    """Whether a value is surely valid JSON of built-in types. If so, it needs `copy_json` only to be altered."""
    try:  # This refuses cycles, lone surrogates and keys that are not text, but takes some types that JSON lacks.
        orjson.dumps(value, option=orjson.OPT_PASSTHROUGH_SUBCLASS)
    except TypeError:
        return False
    level, depth = [value], 0
    while level:
        if depth == MAX_NESTING or not _JSON_TYPES.issuperset(map(type, level)):
            return False
        # The items of all the lists and dicts, with no loop in Python.
        level, depth = gc.get_referents(*level), depth + 1
    return True


def within_nesting(row: Any) -> Any:
    """The row, or an error in its place if the row is too deep (or cyclic) to be sent to a worker."""
    level = [row]
    for _ in range(MAX_NESTING + 1):
        containers = {id(value): value for value in level if isinstance(value, dict | list | tuple)}
        if not containers:
            return row
        level = [item for each in containers.values() for item in (each.values() if isinstance(each, dict) else each)]
    return too_deep("The row")


def too_deep(what: str) -> RowError:
    return RowError(f"{what} is nested more than {MAX_NESTING} levels deep, which is the limit.", "too_deep")


def too_large() -> RowError:
    return RowError(f"The row is larger than the limit of {MAX_ROW_SIZE >> 20} MiB. Split it up.", "too_large")


# Values in error messages


def describe(value: Any) -> str:
    """A value, short enough for an error message."""
    return "null" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"


def outline(value: Any) -> str:
    """A value's keys and types without its contents, such as `{'id': int, 'turns': [{'text': str}, ...]}`."""
    text = _outline(value, 4)
    return text if len(text) <= _LONGEST_OUTLINE else f"{text[:_LONGEST_OUTLINE]}..."


def _outline(value: Any, depth: int) -> str:
    if isinstance(value, Mapping):
        shown = list(islice(value.items(), _KEYS_SHOWN if depth else 0))
        keys = [f"{str(key)[:40]!r}: {_outline(item, depth - 1)}" for key, item in shown]
        return "{" + ", ".join(keys + ["..."] * (len(value) > len(shown))) + "}"
    if isinstance(value, list | tuple):
        first = [_outline(value[0], depth - 1)] if value and depth else []
        return "[" + ", ".join(first + ["..."] * (len(value) > len(first))) + "]"
    return "null" if is_missing(value) else type(value).__name__
