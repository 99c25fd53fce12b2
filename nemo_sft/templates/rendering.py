"""Rendering a chat template to the text that `apply_chat_template` gives, with the date pinned."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.marks import unused_mark

Templates = Mapping[str, str]
_usual_json = json.JSONEncoder(ensure_ascii=False).encode


def choose_templates(own: str | Templates | None, given: str | os.PathLike | None) -> Templates:
    """The templates by name. `given` is Jinja text, a file, or the name of one of the tokenizer's own."""
    templates = {"default": own} if isinstance(own, str) else dict(own or {})
    if given is None:
        return {name: source for name, source in templates.items() if source}
    if isinstance(given, str) and given in templates:
        return {"default": templates[given]}
    source = given if isinstance(given, str) and ("{{" in given or "{%" in given) else _read_template(Path(given))
    _compile(source)
    return {"default": source}


def _read_template(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
        return json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OptionError(f"chat_template={str(path)!r} is neither Jinja text nor a template file: {error}") from None


class _GenerationTag(jinja2.ext.Extension):
    """Renders `{% generation %}` blocks as their bodies. Headers are often inside, so they mark nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def check_namespace_name(name: Any) -> None:
    """Templates come from strangers, and an underscored attribute could pose as a Python hook."""
    if str(name).startswith("_"):
        raise jinja2.sandbox.SecurityError(f"a namespace attribute may not start with an underscore: {name}")


class _Namespace(jinja2.utils.Namespace):
    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        check_namespace_name(name)
        super().__setitem__(name, value)


class _Dict:
    """What templates use of `dict`, without the class itself, whose methods would change the caller's rows."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja as transformers sets it up, with the same rules, less the lookups that take most of a render's time."""

    _DICT_ATTRIBUTES = frozenset(dir(dict))

    def __init__(self) -> None:
        # Folding constants would take most of the time to compile, and spare a render next to nothing.
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters["tojson"] = to_json
        self.globals.update(raise_exception=raise_exception, namespace=_Namespace, dict=_Dict())
        self._is_safe: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in self._DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja decides by the object's type and the name alone.
        if (key := (type(obj), attr)) not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if not ensure_ascii and indent is None and separators is None and not sort_keys:
        return _usual_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=256)
def _compile(source: str) -> jinja2.Template:
    try:
        return Sandbox().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise OptionError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None


@lru_cache(maxsize=16)
def variables_of(source: str) -> frozenset[str]:
    """The names that a template takes from its caller."""
    return frozenset(jinja2.meta.find_undeclared_variables(_compile(source).environment.parse(source)))


@lru_cache(maxsize=16)
def names_string(source: str, text: str) -> bool:
    """Whether a template's code, and not only a comment, has this string."""
    constants = _compile(source).environment.parse(source).find_all(jinja2.nodes.Const)
    return any(constant.value == text for constant in constants)


class ChatTemplate:
    """One template with its variables."""

    def __init__(self, source: str, variables: Mapping[str, Any], date: datetime) -> None:
        self.source = source
        strftime_now: Callable[[str], str] = lambda pattern: date.strftime(pattern)  # noqa: E731
        self.variables = {"documents": None, "strftime_now": strftime_now, **variables}
        self._given, self._own_tools = variables, variables.get("tools")
        self._date = date
        self._compiled = _compile(source)

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        return ChatTemplate(self.source, {**self._given, **variables}, self._date)

    @cached_property
    def own_text(self) -> str:
        """The source, and what it writes around messages that say nothing, since it may put words together."""
        texts = [self.source]
        for roles in (("user", "assistant", "user"), ("system", "user", "assistant", "tool")):
            with suppress(RowError):
                texts.append(self.render([{"role": role, "content": "0"} for role in roles], prompt=True))
        return "\n".join(texts)

    def probe_word(self, base: str) -> str:
        """A word that neither the template nor its variables hold, in either case."""
        return unused_mark(base, [self.own_text.lower(), repr(self._given).lower()])

    def render(self, messages: list[dict[str, Any]], tools: Any = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends in the generation prompt."""
        context = {**self.variables, "messages": messages, "add_generation_prompt": prompt}
        context["tools"] = tools or self._own_tools
        try:
            return self._compiled.render(context)
        except Exception as error:  # A template can raise anything.
            raise RowError(
                f"the chat template refuses this conversation ({error}). Mend the row, or pass another chat_template.",
                "template_error",
            ) from error

    def reads(self, messages: list[dict[str, Any]], tools: Any, index: int, key: str) -> bool:
        """Whether rendering asks a message for this key, or prints it along with all the others."""
        asked: set[object] = set()

        class Watched(dict[str, Any]):
            def __getitem__(self, name: str) -> Any:
                asked.add(name)
                return super().__getitem__(name)

            def __contains__(self, name: object) -> bool:
                asked.add(name)
                return super().__contains__(name)

            def get(self, name: str, default: Any = None) -> Any:
                return self[name] if name in self else default  # noqa: SIM401

        def shown(message: dict[str, Any]) -> str | None:
            try:
                return self.render([*messages[:index], message, *messages[index + 1 :]], tools)
            except RowError:
                return None

        text = shown(Watched(messages[index]))
        return key in asked or text != shown({name: value for name, value in messages[index].items() if name != key})
