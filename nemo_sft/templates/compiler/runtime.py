"""All that compiled code can name. It has no builtins but those listed here."""

import json.encoder
import marshal
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

from jinja2.filters import do_dictsort, do_items
from jinja2.runtime import Context, LoopContext, Undefined
from jinja2.sandbox import MAX_RANGE
from jinja2.utils import Namespace

from nemo_sft.templates.compiler.analysis import JINJAS_KEYWORDS, Unsupported
from nemo_sft.templates.rendering import Sandbox, to_json

# One serves for all, since they differ only in their errors, and those are Jinja's to raise.
UNDEFINED = Undefined()
_COLLECTIONS = {tuple, range, str, dict, type({}.items()), type({}.keys()), type({}.values()), Undefined}
_MOST_CHARACTERS = 1 << 23
_MOST_OF_ROW = 512
# `json` sets its encoder up anew for each value, which takes longer than to write a small one. This one refuses what
# is not JSON by calling None, and a circle by overflowing the stack.
_json_pieces = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, None, json.encoder.encode_basestring, None, ": ", ", ", False, False, True
)


def _give_up(*_: Any) -> NoReturn:
    raise Unsupported


def _same_as(value: Any, other: Any) -> bool:
    """Which equal values are one object is not the same here as in Jinja's code."""
    if value == other and value is not None and type(value) is not bool and type(other) is not bool:
        raise Unsupported
    return value is other


SANDBOX = Sandbox()
SANDBOX.tests["sameas"] = _same_as
_CONTEXT = Context(SANDBOX, {}, None, {})


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # With no attributes, it is neither marked unsafe nor asks for the context.
    if type(function) is FunctionType and not function.__dict__ and not kwargs:
        return function(*args)
    if hasattr(function, "jinja_pass_arg") or hasattr(function.__call__, "jinja_pass_arg"):
        raise Unsupported  # This context holds no variables.
    if not JINJAS_KEYWORDS.isdisjoint(kwargs):
        raise Unsupported
    return SANDBOX.call(_CONTEXT, function, *args, **kwargs)


class _Methods:
    """An object's methods as the sandbox allows them."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_call, SANDBOX.getattr(self._owner, name))


def _as_namespace(value: Any) -> Namespace:
    return value if isinstance(value, Namespace) else _give_up()


def _as_sequence(items: Any) -> Sequence[Any]:
    """An iterator is refused: to read it ahead of the loop could change what it or another reader gets."""
    return list(items) if type(items) in _COLLECTIONS or isinstance(items, list | dict | str) else _give_up()


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if type(value) is dict else do_items(value))


def _sorted_pairs(value: Any) -> list[tuple[Any, Any]]:
    if type(value) is dict:
        try:
            return sorted(value.items(), key=lambda pair: pair[0].lower())
        except AttributeError:
            pass
    return do_dictsort(value)


NAMES: dict[str, Any] = {
    "__builtins__": {},
    **{each.__name__: each for each in (type, isinstance, len, enumerate, map, range, str, list, dict)},
    **{each.__name__: each for each in (Mapping, Undefined, LoopContext)},
    "UNDEFINED": UNDEFINED,
    "OMITTED": object(),
    "SCALARS": {type(None), bool, int, float},
    "MAX_RANGE": MAX_RANGE,
    # What a filter may ask for, under Jinja's names for them.
    "context": _CONTEXT,
    "eval_context": _CONTEXT.eval_ctx,
    "environment": SANDBOX,
    "attribute": SANDBOX.getattr,
    "item": SANDBOX.getitem,
    "call": _call,
    "Methods": _Methods,
    "as_namespace": _as_namespace,
    "as_sequence": _as_sequence,
    "pairs": _pairs,
    "sorted_pairs": _sorted_pairs,
    "give_up": _give_up,
}


class TextCache:
    """Text that a template has made of a value before, as it does of the tools in every render of a conversation."""

    def __init__(self) -> None:
        # What was made of one row's objects, by their ids. An entry holds its objects, so that no others take those.
        self.of_row: dict[Hashable, tuple[str, Any]] = {}
        self._by_value: dict[Hashable, str] = {}
        self._characters = 0

    def json(self, value: Any, /, *args: Any, **kwargs: Any) -> str:
        if args or kwargs:
            return self._styled_json(value, args, kwargs)
        if (known := self.of_row.get(id(value))) is None:
            return self._hold(id(value), "".join(_json_pieces(value, 0)), value)
        return known[0]

    def _styled_json(self, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        found = self.recall(("json", *kwargs), value, *args, *kwargs.values())
        if isinstance(found, str):
            return found
        found(text := to_json(value, *args, **kwargs))
        return text

    def recall(self, writer: Hashable, *values: Any) -> str | Callable[[str], None]:
        """The text that this writer made of these values; or else a function to hand it to, once it is written."""
        if known := self.of_row.get(by_identity := (writer, *map(id, values))):
            return known[0]
        try:
            # It tells 1 from True and from 1.0, and is never read back. Equal values may differ, which costs only time.
            contents = marshal.dumps([... if type(each) is Undefined else each for each in values])
        except ValueError:  # Only plain data is remembered. A namespace, for one, has a state.
            return _forget
        if (text := self._by_value.get((writer, contents))) is None:
            return partial(self._keep, writer, contents, by_identity, values)
        return self._hold(by_identity, text, values)

    def _keep(self, writer: Hashable, contents: bytes, by_identity: Hashable, values: Any, text: str) -> None:
        self._characters += len(text) + len(contents)
        if self._characters > _MOST_CHARACTERS:
            self._by_value, self._characters = {}, 0
        self._by_value[writer, contents] = text
        self._hold(by_identity, text, values)

    def _hold(self, by_identity: Hashable, text: str, values: Any) -> str:
        if len(self.of_row) >= _MOST_OF_ROW:
            self.of_row.clear()
        self.of_row[by_identity] = text, values
        return text


def _forget(text: str) -> None:
    pass
