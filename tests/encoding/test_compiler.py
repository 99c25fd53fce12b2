"""A compiled template means by every construct what Jinja's sandbox does."""

import ast
import re
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.errors import RowError
from nemo_sft.templates.cache import CompiledTemplate, SpotChecks
from nemo_sft.templates.compiler.program import Compiler, compiled
from nemo_sft.templates.compiler.runtime import NAMES, TextCache
from nemo_sft.templates.rendering import ChatTemplate
from tests.encoding.agent_rows import unchecked
from tests.encoding.random_templates import random_template

MESSAGES = [{"role": role, "content": f" {role} a,b ", "items": [1, 2], "get": 3} for role in ("user", "tool", "user")]
# Equal to Python, but not written alike.
TOOL_LISTS = [[{"n": 1}], [{"n": True}], [{"n": 1.0}], [{"n": 1}, {"n": 2}], [{"n": 1}], None]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"
F_OF_EACH = "{% for t in tools or [] %}{{ f(t) }}{% endfor %}"
SOURCES = [
    EACH % "{{ loop.index0 }}{{ loop.index }}{{ loop.first }}{{ loop.last }}{{ loop.length }}{{ loop.revindex }}",
    EACH % "{{ loop.revindex0 }}{% for i in range(loop.index) %}{{ loop.last }}{% else %}{{ loop.first }}{% endfor %}",
    EACH % "{{ loop.index }}{% for i in m['items'] if i > loop.index0 %}{{ loop.length }}{% endfor %}",
    EACH % "{{ loop.index }}{% for i in m['items'] %}{{ loop.previtem }}{{ loop.index }}{% endfor %}",
    EACH % "{{ loop.index }}{{ loop.cycle('a', 'b') }}{{ loop['last'] }}",
    EACH % "{% set outer = loop %}{% for i in [1] %}{{ outer.index }}{{ loop.index }}{% endfor %}",
    EACH % "{% if loop.first %}{% continue %}{% endif %}{{ loop.index }}{% break %}",
    EACH % "{% macro at() %}{{ loop.index }}{% endmacro %}{{ at() }}{{ loop.index }}",
    EACH % "{% for key, value in m.items() %}{{ loop.index }}{{ key }}{{ value }}{% endfor %}",
    EACH % "{{ m['items'] }}{{ m['get'] }}{{ m.get('role') }}{{ m['keys'] is defined }}{{ m.nothing }}{{ m['no'] }}",
    EACH % "{{ m.content.strip().split(',')[-1] }}{{ m.content.split(sep=',') }}{{ (m.content | safe).strip() }}",
    EACH % "{{ m.no is defined }}{{ m.no is undefined }}{{ m.role is string }}{{ m.no is none }}{{ none is none }}",
    EACH % "{{ m.nothing.deeper }}",
    EACH % "{{ m.nothing.strip() }}",
    EACH % "{{ m.content + m.nothing }}",
    "{% for x in nothing %}{{ loop.index }}{% else %}none{% endfor %}{% for x in 5 %}{{ loop.index }}{% endfor %}",
    "{% set ns = namespace(n=0, items=1) %}"
    + EACH % "{% set ns.n = ns.n + 1 %}"
    + "{{ ns }}{{ ns['n'] }}{{ ns.items }}",
    "{% set ns = namespace() %}{% set ns.a = 1 %}{{ ns.b is defined }}{{ ns.values }}{{ ns is mapping }}",
    "{% set ns = {'n': 1} %}{{ ns.n }}{% set ns.n = 2 %}",
    "{% for t in tools or [] %}{{ t | tojson }}{{ t | tojson(indent=2) }}{{ mark }}{% endfor %}",
    "{% set mark = messages | length %}{% for t in tools or [] %}{{ t.n }}{{ mark }}{% endfor %}",
    "{% macro end() %}{{ mark }}{% endmacro %}{% macro all(ts) %}{{ ts }}{{ end() }}{% endmacro %}{{ all(tools) }}",
    "{% set ns = namespace(n=0) %}{% for t in tools or [] %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
    "{% if mark %}{% macro f(t) %}a{% endmacro %}{% else %}{% macro f(t) %}b{% endmacro %}{% endif %}" + F_OF_EACH,
    "{% if mark != '!' %}{% macro f(t) %}a{% endmacro %}{% endif %}" + F_OF_EACH,
    "{% set x = 'a' %}{% macro f(t) %}{{ x }}{% endmacro %}{% set x = 1 %}" + F_OF_EACH,
    "{% macro late() %}{{ x }}{% endmacro %}{{ late() }}{% set x = 1 %}{{ late() }}" + EACH % "{{ x }}{% set x = 2 %}",
    "{% if mark %}{% set x = 1 %}{% endif %}"
    + EACH % "{% if loop.last %}{% set x = 2 %}{% endif %}{{ x }}"
    + "{{ x }}",
    "{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}{{ x }}{% with y = 2 %}{{ y }}{% endwith %}{{ y }}",
    "{% set range = mark %}{{ tools }}{{ range }}",
    "{{ tools }}{{ add_generation_prompt }}{{ (tools or []) | map('tojson') | join }}",
    "{% generation %}{{ tools }}{% endgeneration %}{{ {'a': 1} | tojson(separators=[',', ':']) }}",
    "{% for t in tools or [] %}{{ t.n }}{% if t.n == 1 %}{% break %}{% endif %}{% else %}none{% endfor %}",
    "{% for t in tools or [] %}{{ t.n }}{{ loop.last }}{{ loop.previtem }}{% endfor %}",
    "{% set comma = joiner() %}{% for t in tools or [] %}{{ comma() }}{{ t.n }}{% endfor %}{{ comma() }}",
    "{% macro f(ns, tools) %}{% set ns.n = tools %}{% endmacro %}{% set n = namespace() %}{{ f(n, tools) }}{{ n.n }}",
    "{% macro f(tools) %}{{ x }}{% endmacro %}{{ f(tools) }}{% set x = mark %}{{ f(tools) }}",
    "{% macro f(n, top=n) %}{{ top }}{{ f(n - 1, top=top) if n }}{% endmacro %}{{ f(2) }}",
    "{% set f = cycler(1, 2).next %}{% set ns = namespace(b=0) %}{% set ns = namespace(a=f(), b=f()) %}{{ ns.a }}",
    "{% set rest = messages | map(attribute='role') %}{% for m in rest %}{{ loop.last }}{{ rest | first }}{% endfor %}",
    "{% set ns = namespace(on=1) %}{% for m in messages if ns.on %}{% set ns.on = 0 %}{{ loop.last }}{% endfor %}",
    "{{ '<' + ('<' | safe) + '<' }}{{ ('<' | safe | trim) + '<' }}{{ (('<' | safe) ~ '<') + '<' }}",
    "{{ {'b': 1, 'A': 2, 'a': 3} | dictsort }}{{ {2: 1, 1: 2} | dictsort }}{{ {1: 1e30, none: (1, 'é')} | tojson }}",
    "{{ mark | unknown if mark }}{{ 1 is none }}{{ mark is sameas true }}",
    # Nothing here may be taken for code.
    r"""{{ messages[0]["'] + \"{x}\\\n"] }}{{ dict(class=1, v0=2) }}{{ messages[0].import }}""",
    "{% set out, t, type = '{f}', '{}', 1 %}{% macro len(def) %}{{ def }}{% endmacro %}{{ len(def=out ~ t) | trim }}",
]
# Compiled, but given back to Jinja when they are run.
GIVEN_BACK = [
    "{{ nothing is sameas nothing }}",
    "{% set rest = [messages | map(attribute='role')] %}{% for m in rest[0] %}{{ loop.last }}{% endfor %}",
    "{{ mark.real }}{% set mark = namespace(real=2) %}{{ mark.real }}",
    "{{ 5[1:] }}",
]
NOT_COMPILED = [
    "{% macro f(a=b, b=1) %}{{ a }}{% endmacro %}{{ f() }}",
    "{% macro f() %}{{ varargs }}{% endmacro %}{{ f(1) }}",
    "{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
    "{% autoescape true %}{{ '<' ~ mark }}{% endautoescape %}",
    "{% filter upper %}a{% endfilter %}",
    "{% set ﬁ = 1 %}{{ fi }}",
    "{% if mark %}{% macro f(t) %}a{% endmacro %}{% endif %}{{ f(tools) if f is defined }}",
    "{% macro wrap() %}[{{ caller() }}]{% endmacro %}{% call wrap() %}{{ tools }}{% endcall %}",
]
UNSAFE = [
    "{{ messages.append(1) }}",
    "{{ messages[0].update(a=1) }}",
    "{{ messages[0].__class__.__name__ }}",
    "{{ messages[0]['__class__']['__name__'] }}",
    "{{ ''.strip.__self__.__class__.__name__ }}",
    "{{ '{0.__class__.__name__}'.format(messages) }}",
    "{% set ns = namespace() %}{% set ns.a = 1 %}{{ ns.__dict__.items() }}",
    "{% set ns = namespace() %}{% set ns.__class__ = 1 %}",
    "{{ namespace(__html__=1) }}",
    "{{ recall.__self__.of_row }}",
    "{{ type(messages) }}",
    "{{ messages[0].pop('role') }}",
    "{{ messages[0]['clear']() }}",
    "{{ messages[0]['items'].sort() }}",
    "{{ dict.update(messages[0], a=1) }}",
    "{{ (messages | attr('pop'))() }}",
    "{{ (messages | map(attribute='clear') | first)() }}",
    "{% set m = messages[0] %}{% set m.role = 1 %}",
    "{% set messages.first = 1 %}",
    "{% set ns = namespace(a=1) %}{{ ns.append(2) }}",
    "{% macro f() %}{% endmacro %}{{ f.__globals__.items() }}",
    "{{ strftime_now.__globals__.items() }}",
    "{{ (messages | select).gi_frame.f_globals }}",
    "{% for m in messages if m %}{{ loop._iterator.gi_frame }}{% endfor %}",
    "{{ range(100001) }}",
    "{% for i in range(0, 200002, 2) %}{% endfor %}",
    "{{ marked() }}",
]


OWN_ATTRIBUTES = "append|join|get|items|keys|values|[lr]?strip|split|(starts|ends)with|replace|lower|upper|capitalize"


def outcome(template, messages, tools, prompt):
    try:
        return template.render(messages, tools, prompt=prompt)
    except RowError as error:
        return error.args


def given_back(source, marks=("", "!", 1, True)):
    """Holds the two renderers equal. Gives the errors of the compiled code in renders that Jinja does not refuse."""
    compiler, date, program, errors = Compiler(), datetime.now(), compiled(source), []
    for mark in marks:
        exact = ChatTemplate(source, {"mark": mark}, date)
        quick = CompiledTemplate(source, {"mark": mark}, date, compiler, SpotChecks())
        for number, tools in enumerate(TOOL_LISTS):
            row = MESSAGES[number % 2 :], tools, number > 2
            text = outcome(exact, *row)
            with unchecked():
                assert outcome(quick, *row) == text
            if program and isinstance(text, str):
                try:
                    program.bind(exact.variables, compiler.texts)(*row)
                except Exception as error:
                    errors.append(error)
    return errors


def check_names(source):
    """None of the template's words may be a name in the code."""
    for node in ast.walk(ast.parse(compiled(source).code)):
        if isinstance(node, ast.Attribute):
            assert re.fullmatch(OWN_ATTRIBUTES, node.attr)
        elif name := getattr(node, "id", None) or getattr(node, "arg", None):
            assert name in NAMES or re.fullmatch(r"v\d+|t|out|items|json|recall|render", name)


@pytest.mark.parametrize("source", SOURCES)
def test_it_renders_as_jinja_does(source):
    assert not given_back(source)
    check_names(source)


@pytest.mark.parametrize("source", GIVEN_BACK + NOT_COMPILED)
def test_the_rest_is_left_to_jinja(source):
    assert bool(given_back(source)) == bool(compiled(source)) == (source in GIVEN_BACK)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_random_templates(random):
    source = random_template(random)
    assert not given_back(source, ("", 1))
    check_names(source)


@pytest.mark.parametrize("source", UNSAFE)
def test_the_sandbox_holds(source):
    def marked():
        return ""

    marked.unsafe_callable, before = True, repr(MESSAGES)
    with unchecked(), pytest.raises(RowError, match="refuses"):
        CompiledTemplate(source, {"marked": marked}, datetime.now(), Compiler(), SpotChecks()).render(MESSAGES)
    assert repr(MESSAGES) == before


def test_a_variable_may_have_the_name_of_a_global():
    compiler = Compiler()
    for name in "ab":
        quick = CompiledTemplate(
            "{{ tools }}{{ namespace }}", {"namespace": name}, datetime.now(), compiler, SpotChecks()
        )
        with unchecked():
            assert quick.render(MESSAGES, [1]) == f"[1]{name}"


def test_a_tool_is_written_once_for_all_the_lists_that_hold_it(monkeypatch):
    written, compiler = [], Compiler()
    monkeypatch.setattr(TextCache, "json", lambda _, value: written.append(value) or "")
    quick = CompiledTemplate(
        "{% for t in tools %}{{ t | tojson }}{% endfor %}", {}, datetime.now(), compiler, SpotChecks()
    )
    with unchecked():
        for names in ("ab", "ab", "bca"):
            compiler.texts.of_row.clear()
            quick.render(MESSAGES, [{"name": name} for name in names])
    assert [each["name"] for each in written] == ["a", "b", "c"]
