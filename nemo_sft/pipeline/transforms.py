"""The user's `transform`: applying it to a row, and knowing it again by what it does."""

import inspect
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.reading.values import Struct, describe

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def transformed(transform: Callable[[Any], Any], row: Any) -> list[Any]:
    """The rows that it gives, or the one RowError that stands for them."""
    if isinstance(row, RowError):
        return [row]
    try:
        result = transform(_copied(row))
        rows = list(result) if isinstance(result, list | tuple | Iterator) else [] if result is None else [result]
    except Exception as error:  # The user's code can raise anything.
        where = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error!s:.300}, at {Path(where.filename).name}:{where.lineno}"
        return [RowError(f"transform raised {cause}. Mend it, or let it return None for such rows.", "transform_error")]
    if wrong := [each for each in rows if not isinstance(each, Mapping)]:
        detail = f"transform must return a dict, a list of dicts or None, not {describe(wrong[0])}."
        return [RowError(detail, "transform_error")]
    return rows or [RowError("transform returned no row for it.", "transform")]


def _copied(value: Any) -> Any:
    """A transform may change its argument, and the caller's rows must stay as they are."""
    if isinstance(value, Mapping):
        copy = {key: _copied(item) for key, item in value.items()}
        return Struct(copy) if isinstance(value, Struct) else copy
    return [_copied(item) for item in value] if isinstance(value, list) else value


def transform_fingerprint(transform: Callable[[Any], Any]) -> str:
    """Of its code and of every value that it refers to; not of its name, file or line."""
    digest = xxhash.xxh3_128()
    try:
        _Speller(SimpleNamespace(write=digest.update)).dump(transform)
    except Exception as error:  # Objects refuse pickling with all kinds of error.
        raise OptionError(
            f"transform refers to something that cannot be sent to a worker or known again ({error}). "
            "Open files and connections inside the function."
        ) from error
    return digest.hexdigest()


class _Speller(pickle.Pickler):
    """Writes out what pickle would only name. Nothing ever reads the result back."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # Or the bytes would depend on which equal strings are one object.
        self._met: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # Their order differs from one process to the next.
            return "set", sorted(value, key=repr)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, name, None) for name in ("__func__", "fget")]
        if hasattr(type(value), "cache_info"):  # functools.cache
            return [value.__wrapped__]
        if not isinstance(value, FunctionType | ModuleType | type):
            return None
        if id(value) in self._met:
            return self._met[id(value)]
        self._met[id(value)] = len(self._met)
        return _described(value)


def _described(value: FunctionType | ModuleType | type) -> Any:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    name = getattr(module, "__name__", "__main__")
    # `__main__` is the user's even where a launcher that is installed runs it.
    path = None if name == "__main__" else getattr(module, "__file__", None)
    path = value.__code__.co_filename if isinstance(value, FunctionType) else path
    # An installed decorator's wrapper holds the user's function in its closure.
    closure = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    if path.startswith((*_INSTALLED, "<frozen")) if path else name != "__main__":
        version = getattr(sys.modules.get(name.partition(".")[0]), "__version__", "")
        return name, getattr(value, "__qualname__", ""), str(version), closure
    if isinstance(value, ModuleType):
        own = {key: item for key, item in vars(value).items() if inspect.isfunction(item) or inspect.isclass(item)}
        return Path(path).read_bytes() if path else b"", own
    if isinstance(value, type):
        members = vars(value).items()
        kept = {key: item for key, item in members if inspect.isfunction(item) or not key.startswith(("__", "_abc"))}
        return value.__bases__, {key: item for key, item in kept.items() if not inspect.ismemberdescriptor(item)}
    used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
    return value.__code__, value.__defaults__, value.__kwdefaults__, closure, used


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
