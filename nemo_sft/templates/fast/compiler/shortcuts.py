"""The lookups, methods, filters and tests that are written inline."""

from enum import Enum
from typing import NamedTuple

from nemo_sft.templates.fast.compiler.scopes import Kind


class Text:
    """The kind of a value that can be written as it is, but may be markup, which `+` treats differently."""


class Code(NamedTuple):
    """An expression that needs no brackets around it."""

    text: str
    kind: Kind = None


class Absent(Enum):
    """What a lookup may give for a key that is not there. Jinja's undefined value is slow to test."""

    UNDEFINED = ".get({}, UNDEFINED)"
    NONE = ".get({})"  # Where the two would be treated alike.
    ERROR = "[{}]"  # Where an undefined value would raise.


# None of these changes its object or reaches into another, so the sandbox allows them all.
METHODS = {
    **dict.fromkeys(("strip", "lstrip", "rstrip", "split", "startswith", "endswith", "replace"), "str"),
    **dict.fromkeys(("lower", "upper", "capitalize"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}
DICT_ATTRIBUTES = frozenset(dir(dict))
# For filters and tests without arguments. Each has its operand once, as `x`, and Jinja's own function as `f`.
FILTERS = {
    "length": Code("len({x})", int),
    "list": Code("list({x})", list),
    "dictsort": Code("sorted_pairs({x})", list),
    "tojson": Code("json({x})", str),
    "string": Code("(t if type(t := {x}) is str else {f}(t))"),
    "trim": Code("(t.strip() if type(t := {x}) is str else {f}(t))", Text),
    "upper": Code("(t.upper() if type(t := {x}) is str else {f}(t))", Text),
    "lower": Code("(t.lower() if type(t := {x}) is str else {f}(t))", Text),
}
TESTS = {
    "defined": ("(type({x}) is not Undefined)", Absent.UNDEFINED),
    "undefined": ("(type({x}) is Undefined)", Absent.UNDEFINED),
    "none": ("({x} is None)", Absent.UNDEFINED),
    "true": ("({x} is True)", Absent.NONE),
    "false": ("({x} is False)", Absent.NONE),
    "boolean": ("((t := {x}) is True or t is False)", Absent.NONE),
    "string": ("isinstance({x}, str)", Absent.NONE),
    "mapping": ("(type(t := {x}) is dict or type(t) is not str and isinstance(t, Mapping))", Absent.NONE),
    "iterable": ("(type(t := {x}) is list or type(t) is str or type(t) not in SCALARS and {f}(t))", Absent.UNDEFINED),
    "sequence": ("(type(t := {x}) is list or type(t) is str or type(t) not in SCALARS and {f}(t))", Absent.UNDEFINED),
}
