"""The quick renderer means by every construct what Jinja's sandbox does."""

from datetime import datetime

import pytest

from nemo_sft.core.errors import RowError
from nemo_sft.templates.fast.checks import Checks
from nemo_sft.templates.fast.compiler.program import compiled
from nemo_sft.templates.fast.memory import Memory
from nemo_sft.templates.fast.quick_template import QuickTemplate
from nemo_sft.templates.rendering import ChatTemplate
from tests.encoding.agent_rows import unchecked

MESSAGES = [{"role": role, "content": f" {role} a,b ", "items": [1, 2], "get": 3} for role in ("user", "tool", "user")]
# Equal to Python, but not written alike.
TOOL_LISTS = [[{"n": 1}], [{"n": True}], [{"n": 1.0}], [{"n": 1}, {"n": 2}], [{"n": 1}], None]
EACH = "{%% for m in messages %%}%s{%% endfor %%}"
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
    "{% if mark %}{% macro f(t) %}a{% endmacro %}{% else %}{% macro f(t) %}b{% endmacro %}{% endif %}{{ f(tools) }}",
    "{% if mark != '!' %}{% macro f(t) %}a{% endmacro %}{% endif %}{{ f(tools) }}",
    "{% macro late() %}{{ x }}{% endmacro %}{{ late() }}{% set x = 1 %}{{ late() }}" + EACH % "{{ x }}{% set x = 2 %}",
    "{% if mark %}{% set x = 1 %}{% endif %}"
    + EACH % "{% if loop.last %}{% set x = 2 %}{% endif %}{{ x }}"
    + "{{ x }}",
    "{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}{{ x }}{% with y = 2 %}{{ y }}{% endwith %}{{ y }}",
    "{% set range = mark %}{{ tools }}{{ range }}",
    "{{ tools }}{{ add_generation_prompt }}{{ (tools or []) | map('tojson') | join }}",
    "{% generation %}{{ tools }}{% endgeneration %}{{ {'a': 1} | tojson(separators=[',', ':']) }}",
]
LEFT_TO_JINJA = [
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
    "{{ nemo_sft_own_statement.func.__self__ }}",
]


def outcome(template, tools, prompt=False):
    try:
        return template.render(MESSAGES, tools, prompt=prompt)
    except RowError as error:
        return error.args


@pytest.mark.parametrize("source", SOURCES + LEFT_TO_JINJA)
def test_it_renders_as_jinja_does(source):
    assert bool(compiled(source)) == (source in SOURCES)
    memory, date = Memory(), datetime.now()
    for mark in ("", "!", 1, True):
        quick = QuickTemplate(source, {"mark": mark}, date, memory, Checks())
        for number, tools in enumerate(TOOL_LISTS * 2):
            with unchecked():
                text = outcome(quick, tools, number > 5)
            assert text == outcome(ChatTemplate(source, {"mark": mark}, date), tools, number > 5)


@pytest.mark.parametrize("source", UNSAFE)
def test_the_sandbox_holds(source):
    with unchecked(), pytest.raises(RowError, match="refuses"):
        QuickTemplate(source, {}, datetime.now(), Memory(), Checks()).render(MESSAGES)


def test_a_variable_may_have_the_name_of_a_global():
    memory = Memory()
    for name in "ab":
        quick = QuickTemplate("{{ tools }}{{ namespace }}", {"namespace": name}, datetime.now(), memory, Checks())
        with unchecked():
            assert quick.render(MESSAGES, [1]) == f"[1]{name}"
