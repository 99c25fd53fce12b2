"""Traits that unlisted templates may have, each in a small template of its own."""

import copy
from datetime import date

import pytest

from nemo_sft import SFTDataError, read_report
from tests.chats import TOOLS, assistant, call, chat, ids_of, template_ids, tool, trained_texts, user

END = "<|im_end|>"
TWO = [user("yes or no"), assistant("yes it is"), user("sure"), assistant("yes")]


def template(turn, prompt="", after=""):
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}{after}"


def chatml(content):
    return template(f"<|im_start|>{{{{ m.role }}}}\n{content}{END}\n", "<|im_start|>assistant\n")


TRAITS = {
    "changes case": (chatml("{{ m.content | upper }}"), [f"YES IT IS{END}", f"YES{END}"]),
    "capitalises": (chatml("{{ m.content | capitalize }}"), [f"Yes it is{END}", f"Yes{END}"]),
    "writes JSON": (chatml("{{ m.content | tojson }}"), [f'"yes it is"{END}', f'"yes"{END}']),
    "tests the start": (
        chatml("{{ m.content }}{{ '!' if m.content.startswith('yes it') }}"),
        [f"yes it is!{END}", f"yes{END}"],
    ),
    "has no generation prompt": (
        template(f"<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}{END}\n"),
        [f"yes it is{END}", f"yes{END}"],
    ),
    "always prompts": (
        template("<turn><{{ m.role }}>\n{{ m.content }}\n</text></turn>\n", after="<turn><assistant>\n\n"),
        ["yes it is\n</text></turn>", "yes\n</text></turn>"],
    ),
    "numbers its turns": (
        template(
            f"[{{{{ m.role }}}} {{{{ loop.index }}}}]\n{{{{ m.content }}}}{END}",
            "[assistant {{ messages | length + 1 }}]\n",
        ),
        [f"yes it is{END}", f"yes{END}"],
    ),
    "adds to the last request": (
        chatml("{{ m.content }}{{ ' /think' if loop.last and m.role == 'user' }}"),
        [f"yes it is{END}", f"yes{END}"],
    ),
    "repeats the request": (
        chatml("{{ m.content }}{{ ' again: ' + m.content if m.role == 'user' }}"),
        [f"yes it is{END}", f"yes{END}"],
    ),
    "closes with words": (
        template("{{ m.role }}:\n{{ m.content }}\nOVER\n", "assistant:\n"),
        ["yes it is\nOVER", "yes\nOVER"],
    ),
    "has generation tags around headers": (
        template(
            f"{{% generation %}}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}{END}\n{{% endgeneration %}}",
            "<|im_start|>assistant\n",
        ),
        [f"yes it is{END}", f"yes{END}"],
    ),
}


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("trait", TRAITS)
def test_trait(smol, trait, fast):
    source, expected = TRAITS[trait]
    row = chat(smol, *TWO, chat_template=source, fast=fast, history="template")[0]
    assert row["input_ids"] == template_ids(smol, TWO, chat_template=source)
    assert trained_texts(smol, row) == expected


def test_a_template_with_no_stop_token_gets_none_and_a_warning(smol):
    source = template("{{ m.role }}: {{ m.content }}\n", "assistant:")
    with pytest.warns(UserWarning, match="no stop token"):
        row = chat(smol, *TWO, chat_template=source)[0]
    assert trained_texts(smol, row) == [" yes it is", " yes"]


@pytest.mark.parametrize(
    "source",
    [
        template("<{{ m.role }}>{{ m.content }}</s>", "<bot>"),
        template("### {{ m.role }}: {{ m.content }}</s>", "### response:"),
        chatml("{{ m.content | length }} {{ m.content }}"),
    ],
)
def test_refuses_what_it_cannot_establish(smol, source):
    with pytest.raises(SFTDataError, match="row 0: cannot tell which text"):
        chat(smol, *TWO, chat_template=source)


def test_a_call_shown_by_its_id_alone(smol):
    source = chatml(
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.id }}({{ c.function.arguments }}){% endfor %}"
    )
    messages = [user("q"), assistant("", tool_calls=[call({"a": 1}, id="stock:0")]), tool("40"), assistant("ok")]
    assert trained_texts(smol, chat(smol, *messages, chat_template=source)[0]) == [
        f'stock:0({{"a": 1}}){END}',
        f"ok{END}",
    ]


def test_named_templates_choose_by_tools(smol):
    named = copy.deepcopy(smol)
    named.chat_template = {
        "default": chatml("{{ m.content }}"),
        "tool_use": "{{ tools | tojson }}" + chatml("{{ m.content }}"),
    }
    for tools in (None, TOOLS):
        assert chat(named, *TWO, tools=tools)[0]["input_ids"] == template_ids(named, TWO, tools=tools)


def test_the_date_is_pinned(smol):
    source = "{{ strftime_now('%Y-%m-%d') }}\n" + chatml("{{ m.content }}")
    today = chat(smol, *TWO, chat_template=source)
    assert today[0]["input_ids"] == template_ids(smol, TWO, chat_template=source)
    assert read_report(today).template_date == date.today().isoformat()
    assert smol.decode(chat(smol, *TWO, chat_template=source, template_date="2020-02-03")[0]["input_ids"]).startswith(
        "2020-02-03"
    )


def test_a_header_that_swallows_whitespace_is_not_trained(gpt2):
    from tokenizers import AddedToken

    greedy = copy.deepcopy(gpt2)
    greedy.add_tokens([AddedToken(f"<|{name}|>", rstrip=True, special=True) for name in ("user", "assistant", "end")])
    source = template("<|{{ m.role }}|>\n{{ m.content }}<|end|>\n", "<|assistant|>\n")
    row = chat(greedy, user("q"), assistant(" a"), chat_template=source)[0]
    assert [id_ for id_ in row["labels"] if id_ != -100] == ids_of(greedy, "a<|end|>")


def test_a_tokenizer_without_offsets():
    from transformers import ByT5Tokenizer

    bytewise = ByT5Tokenizer()
    source = template("{{ m.role }}:{{ m.content }}</s>", "assistant:")
    row = chat(bytewise, user("é"), assistant("ü"), chat_template=source)[0]
    assert row["labels"] == [-100] * len("user:é.assistant:".encode()) + ids_of(bytewise, "ü</s>")


def test_templates_cannot_change_rows_or_reach_python(smol):
    for attack in (
        "{{ dict.clear(messages[0]) }}",
        "{{ messages.pop() }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ namespace(_x=1) }}",
    ):
        with pytest.raises(SFTDataError, match="refuses"):
            chat(smol, *TWO, chat_template=attack + chatml("{{ m.content }}"))


@pytest.mark.parametrize("fast", [False, True])
def test_a_greeting_under_a_header_whose_first_character_repeats(smol, fast):
    source = template(f"### {{{{ m.role }}}}:\n{{{{ m.content }}}}{END}\n", "### assistant:\n")
    row = chat(smol, assistant("hello"), *TWO[:2], chat_template=source, fast=fast)[0]
    assert trained_texts(smol, row) == [f"hello{END}", f"yes it is{END}"]


@pytest.mark.parametrize("fast", [False, True])
def test_two_replies_where_one_tag_both_stops_and_opens(smol, fast):
    source = template("<|im_start|>{{ m.role }}\n{{ m.content }}", "<|im_start|>assistant\n")
    row = chat(smol, *TWO[:2], TWO[3], chat_template=source, fast=fast)[0]
    assert trained_texts(smol, row) == ["yes it is<|im_start|>", "yes<|im_start|>"]


def test_text_that_a_template_cuts_from_around_reasoning_tags_is_counted(smol):
    source = chatml("{{ m.content.split('<think>')[-1] }}")
    with pytest.warns(UserWarning, match="leaves out reasoning"):
        dataset = chat(
            smol, user("q"), assistant("Use <think> and </think> tags"), chat_template=source, history="template"
        )
    assert read_report(dataset).notes == {"lost_reasoning": 1}


CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
NOTE = f"<|im_start|>note\nBe kind.{END}"
CALLING_TRAITS = {
    "ends with a note": chatml("{{ m.content }}" + CALLS) + f"{{% if not add_generation_prompt %}}{NOTE}{{% endif %}}",
    "puts a note before the newest turn": template(
        f"{{{{ '<note>' if loop.last and m.role == 'assistant' }}}}"
        f"<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}{CALLS}{END}",
        "<note><|im_start|>assistant\n",
    ),
    "takes calls with no envelope": chatml("{{ m.content }}" + CALLS.replace(".function", "")),
    "knows a function by name": chatml(
        "{{ m.content }}" + CALLS.replace("c.function.name", "'stock' if c.function.name == 'stock' else '?'")
    ),
}


@pytest.mark.parametrize("trait", CALLING_TRAITS)
def test_calling_trait(smol, trait):
    first, last = (assistant("", tool_calls=[call({"item": item})]) for item in ("tea", 7))
    messages = [user("q"), first, tool("40"), assistant("ok"), user("more"), last]
    row = chat(smol, *messages, chat_template=CALLING_TRAITS[trait], history="template")[0]
    assert trained_texts(smol, row) == [f'stock{{"item": "tea"}}{END}', f"ok{END}", f'stock{{"item": 7}}{END}']


def test_words_that_the_template_adds_after_every_stop_token_are_not_trained(smol):
    source = template("{{ m.role }}:\n{{ m.content }}<|endoftext|>\nBe kind.\n", "assistant:\n")
    row = chat(smol, *TWO, chat_template=source)[0]
    assert trained_texts(smol, row) == ["yes it is<|endoftext|>", "yes<|endoftext|>"]


def test_a_call_that_nothing_closes_trains_the_tag_that_opens_its_result(smol):
    source = template(
        "{% if m.role == 'user' %}{{ m.content }}\n{% elif m.role == 'tool' %}<|im_start|>{{ m.content }}\n"
        f"{{% else %}}{{{{ m.content }}}}{CALLS}{{{{ '' if m.tool_calls else '{END}' }}}}{{% endif %}}"
    )
    messages = [user("q"), assistant("", tool_calls=[call({"item": 7})]), tool("40"), assistant("ok")]
    row = chat(smol, *messages, chat_template=source)[0]
    assert trained_texts(smol, row) == ['stock{"item": 7}<|im_start|>', f"ok{END}"]
