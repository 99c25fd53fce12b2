"""Random templates. Most expressions have the type that their place needs, so that most templates render."""

import re

# Each word in capitals stands for one of its list.
_GRAMMAR = {
    "NAME": ["a", "b", "c", "mark"],
    "KEY": ["role", "content", "n", "nothing", "items", "get", "more"],
    "FIELD": ["x", "y", "items"],
    "SPACE": ["ns", "ns", "held"],
    "WORD": ["'user'", "' a,b '", "''", "'<'", "'\\n'", '"it\'s {x}"', "'é'"],
    "NUMBER": ["0", "1", "2", "-1"],
    "PLACE": ["index0", "index", "length", "revindex", "revindex0"],
    "INT": ["NUMBER", "NUMBER", "(LIST | length)", "(INT + INT)", "(INT - NUMBER)", "(INT * 2 % 3)", "loop.PLACE"],
    "STR": [
        *["WORD", "WORD", "m.role", "m['content']", "(STR + STR)", "(ANY ~ ANY)", "(ANY | string)", "(STR | safe)"],
        *["(ANY | trim)", "(ANY | upper)", "(ANY | lower)", "STR.strip()", "STR.lstrip(WORD)", "STR.split(',')[-1]"],
        *["(LIST | join(WORD))", "(STR | replace(WORD, WORD))", "STR[INT:]", "(DICT | tojson)", "MACRO", "MACRO"],
        *["(DICT | tojson(indent=NUMBER))", "(STR | tojson(ensure_ascii=BOOL))", "'{}!'.format(ANY)", "STR.title()"],
        *["STR.capitalize()", "(STR if BOOL else STR)", "strftime_now('%Y')", "STR.split(sep=',')[0]"],
    ],
    "MACRO": ["f(ANY)", "f(ANY, ANY)", "f(b=ANY)", "g(tools)", "g(LIST)", "g(LIST, c=ANY)"],
    "DICT": ["m", "m", "messages[0]", "messages[-1]", "{'n': INT, 'Role': STR}", "dict(DICT, n=INT)", "dict(**DICT)"],
    "LIST": [
        *["messages", "messages[INT:]", "messages[::-1]", "(tools or [])", "[ANY, ANY]", "[]", "range(INT)"],
        *["STR.split(',')", "(LAZY | list)", "(DICT | dictsort)", "DICT.keys()", "(ANY, ANY)", "nothing", "STR"],
    ],
    "LAZY": ["(LIST | select)", "(messages | map(attribute='KEY'))", "(DICT | items)", "(LIST | map('string'))"],
    "PAIRS": ["DICT.items()", "DICT | items", "DICT | dictsort", "nothing | items"],
    "TEST": ["defined", "undefined", "none", "true", "false", "boolean", "string", "mapping", "iterable", "sequence"],
    "BOOL": [
        *["(ANY is TEST)", "(ANY is not TEST)", "(ANY == ANY)", "(ANY == WORD)", "(ANY != WORD)", "(INT < INT <= INT)"],
        *["(ANY in LIST)", "('KEY' not in DICT)", "(not ANY)", "(BOOL and ANY)", "(ANY or BOOL)", "loop.first"],
        *["loop.last", "add_generation_prompt", "STR.startswith(WORD)", "(ANY is sameas false)", "true", "ANY"],
    ],
    "ANY": [
        *["NAME", "NAME", "NAME", "NAME", "STR", "INT", "BOOL", "DICT", "LIST", "none", "1.5", "SPACE.FIELD"],
        *["SPACE['FIELD']", "DICT.OWN", "DICT['OWN']", "DICT.get('KEY')", "DICT.get('KEY', ANY)", "LIST[INT]"],
        *["(ANY or ANY)", "(ANY and ANY)", "(ANY if BOOL)", "(ANY | default(WORD))", "(ANY | default(ANY, true))"],
        *["loop.previtem", "loop.nextitem", "(DICT.KEY is TEST)", "(DICT['KEY'] is TEST)", "(NAME or m).OWN", "RARE"],
    ],
    "OWN": ["role", "content", "n", "nothing", "more"],
    "RARE": ["held", "loop.cycle(1, 2)", "loop['depth']", "ANY.OWN", "(ANY + ANY)", "messages[INT].role", "DICT[STR]"],
    "STATEMENT": [
        *["{{ ANY }}", "{{ ANY }},{{ STR }}", "{{ NAME }}", "text", "{% set NAME = ANY %}", "{% set NAME = ANY %}"],
        *["{% set SPACE.FIELD = ANY %}", "{% set NAME, SPACE.FIELD = ANY, ANY %}", "{% set m = DICT %}"],
        *["{% set SPACE = namespace(y=ANY, x=ANY) %}", "{% set NAME %}BODY{% endset %}"],
        *["{% if BOOL %}BODY{% endif %}", "{% if BOOL %}BODY{% elif BOOL %}BODY{% else %}BODY{% endif %}"],
        *["{% for m in messages %}PASS{% endfor %}", "{% for NAME in LIST %}PASS{% else %}BODY{% endfor %}"],
        *["{% for NAME in tools or [] %}PASS{% endfor %}", "{% for NAME in LIST if BOOL %}PASS{% endfor %}"],
        *["{% for a, b in PAIRS %}PASS{% endfor %}", "{% for NAME in LAZY %}PASS{% endfor %}"],
        *["{% with NAME = ANY %}BODY{% endwith %}", "{% generation %}BODY{% endgeneration %}", "{{ g(tools) }}"],
        "{% macro h(c=DEFAULT) %}BODY{% endmacro %}STATEMENT{{ h() }}",
    ],
    "DEFAULT": ["WORD", "a", "[mark]", "ns.x"],
    "BODY": ["STATEMENT", "STATEMENTSTATEMENT", "STATEMENTSTATEMENTSTATEMENT"],
    "PASS": [
        "BODY",
        "BODY",
        "BODY{% if BOOL %}{% break %}{% endif %}BODY",
        "{% if BOOL %}{% continue %}{% endif %}BODY",
    ],
}
_WORDS = re.compile("|".join(sorted(_GRAMMAR, key=len, reverse=True)))
_START = "{% set m = messages[0] %}{% set ns = namespace(x=0) %}{% set held = namespace() %}"
_DEEPEST = 8


def random_template(random):
    def expand(text, depth, banned):
        def one(found):
            word = found[0]
            choices = [each for each in _GRAMMAR[word] if not any(part in each for part in banned)]
            if depth >= _DEEPEST:  # Only what ends soon.
                choices = [each for each in choices if each in _GRAMMAR or not _WORDS.search(each)] or choices
            return expand(random.choice(choices), depth + 1, banned - {"loop"} if word == "PASS" else banned)

        return _WORDS.sub(one, text)

    # No macro calls itself.
    f = expand("{% macro f(a, b=WORD) %}BODY{% endmacro %}", 4, {"loop", "MACRO", "g(tools)"})
    g = "{% macro g(tools, c=none) %}{% for a in tools or [] %}{{ f(a) }}PASS{% endfor %}{% endmacro %}"
    g = expand(g, 4, {"loop", "MACRO", "g(tools)"})
    return _START + f + g + expand("BODYBODY{{ a }}{{ ns.x }}", 1, {"loop"})
