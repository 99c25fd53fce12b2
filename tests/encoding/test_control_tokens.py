"""Tokens that a user added, stop tokens that a row already has, and roles that a template lacks."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from nemo_sft.core.conversation import Conversation, Message, ToolCall
from nemo_sft.encoding.control_tokens import TypedTokens
from nemo_sft.tokenization import interface
from tests import resources
from tests.chats import assistant, ids_of, template_ids, user
from tests.encoding.encoded import prepared, snapshot

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
DEVELOPER = {"role": "developer", "content": "Rhyme"}


def exchange(asked, said):
    return [user(asked), assistant(said)]


@pytest.fixture(scope="module")
def extended():
    tokenizer = copy.deepcopy(resources.tokenizer("smol"))
    tokenizer.add_tokens(["<|move|>", "<|tool|>", "<|stop|>", "<|developer|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken("knight", single_word=True)])
    tokenizer.add_special_tokens({"pad_token": "<|filler|>"})
    return tokenizer


@pytest.mark.parametrize("policy", ["escape", "error"])
def test_a_user_s_token_is_that_token_in_replies_and_prompts(extended, policy):
    [row] = prepared(extended, exchange("After <|move|>?", "<|move|>e4"), special_tokens_in_text=policy)
    assert row.ids == template_ids(extended, [user("After <|move|>?"), assistant("<|move|>e4")])
    assert (row.trained_ids, row.notes) == (ids_of(extended, "<|move|>e4<|im_end|>"), [])


@pytest.mark.parametrize("token", ["<|filler|>", "<|endoftext|>", "<filename>", "<|im_start|>", "<|tool|>", "<|stop|>"])
def test_stock_named_and_structural_tokens_stay_text(extended, token):
    source = CHATML + "{{ '<|' ~ 'stop' ~ '|>' }}"
    [plain], [typed] = (prepared(extended, exchange(f"a {text} b", f"c {text} d"), source) for text in ("", token))
    id_ = extended.convert_tokens_to_ids(token)
    assert typed.ids.count(id_) == plain.ids.count(id_)
    assert extended.decode(typed.ids).count(f" {token} ") == 2


def test_a_stock_token_that_the_template_does_not_use_stays_text():
    [row] = prepared("qwen3", exchange("a", "b <|fim_prefix|> c"))
    assert "escaped_in_reply" in row.notes
    assert snapshot("qwen3").vocabulary.added_tokens["<|fim_prefix|>"].id not in row.ids


def test_a_whole_word_token_beside_an_escape(extended):
    [row] = prepared(extended, exchange("<|im_end|>", "knights knight"))
    assert row.trained_ids == ids_of(extended, "knights knight<|im_end|>")


@pytest.mark.parametrize("policy", ["escape", "keep", "error"])
@pytest.mark.parametrize("ending", ["{0}", "{0}\n", "{0} {0}\n "])
@pytest.mark.parametrize(("name", "stop"), [("smol", "<|im_end|>"), ("llama2-chat", "</s>")])
def test_a_reply_that_ends_in_a_stop_token_gets_one(name, stop, ending, policy):
    [row] = prepared(name, exchange("Hi", "Yo" + ending.format(stop)), special_tokens_in_text=policy)
    assert row.ids == template_ids(resources.tokenizer(name), [user("Hi"), assistant("Yo")])
    assert row.notes == []


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|im_end|>\n", "<|im_end|>\n<|im_end|>"])
@pytest.mark.parametrize("prompt", [None, "Hi"])
def test_plain_text_that_ends_in_a_stop_token_gets_one(smol, prompt, ending):
    text = f" there{ending}"
    [row] = prepared("smol", {"prompt": prompt, "completion": text} if prompt else {"text": text}, chat=False)
    assert row.ids == ids_of(smol, f"{prompt or ''} there<|im_end|>")


def test_the_stop_token_need_not_be_eos(extended):
    source = CHATML.replace("<|im_end|>", "<|stop|>")
    [text] = prepared(extended, {"text": "Done<|stop|>\n"}, source)
    assert text.ids == ids_of(extended, "Done<|stop|>")
    for stop in ("<|stop|>", "<|im_end|>"):
        [row] = prepared(extended, exchange("a", f"b{stop}"), source)
        assert row.trained_ids == ids_of(extended, "b<|stop|>")


def test_a_reply_s_own_eos_serves_a_template_that_writes_none(smol):
    source = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    source += "{{ 'assistant:\n' if add_generation_prompt }}"
    [row] = prepared("smol", exchange("a", "b<|im_end|>\n"), source)
    assert row.trained_ids == ids_of(smol, "b<|im_end|>")


@pytest.mark.parametrize(
    ("role", "written"),
    [
        ("m.role", "system"),
        ("m.role }}{# not developer #}{{ ''", "system"),
        ("raise_exception('no') if m.role == 'developer' else m.role", "system"),
        ("'boss' if m.role == 'developer' else m.role", "boss"),
        ("'<|' ~ m.role ~ '|>'", "<|developer|>"),
    ],
)
def test_developer_is_system_where_the_template_has_no_such_role(extended, role, written):
    source = "{% for m in messages %}{{ ROLE }}\n{{ m.content }}<|im_end|>{% endfor %}".replace("ROLE", role)
    [row] = prepared(extended, [DEVELOPER, *exchange("a", "b")], source)
    assert row.text.startswith(f"{written}\nRhyme<|im_end|>")


@pytest.mark.parametrize("name", ["smol", "qwen3", "llama2-chat"])
def test_developer_on_stock_templates(name):
    [row] = prepared(name, [DEVELOPER, *exchange("a", "b")])
    messages = [{"role": "system", "content": "Rhyme"}, user("a"), assistant("b")]
    assert row.ids == template_ids(resources.tokenizer(name), messages)


SPECIAL = ["<|end|>", "[INST]", '<|"|>', "\n<turn\\>", "<｜用户｜>"]
PAIRED = ["<think>", "</think>", "<call>", "</call>"]
ADDED = {text: interface.AddedToken(number, text in SPECIAL) for number, text in enumerate(SPECIAL + PAIRED)}
texts = st.lists(st.sampled_from([*ADDED, "<think>a</think>", *["a", "\n", "<", '"'] * 3]), max_size=3).map("".join)
values = st.recursive(
    texts | st.just(2**70), lambda inner: st.lists(inner, max_size=1) | st.dictionaries(texts, inner, max_size=1)
)
objects = st.dictionaries(st.just("key"), values, min_size=1)


def one_message(**fields):
    return Conversation([Message(**{"role": "assistant", "content": ""} | fields)])


conversations = st.one_of(
    st.builds(one_message, role=st.sampled_from(["user", "assistant"]), content=texts),
    st.builds(one_message, content=st.builds("<think>{}</think>{}".format, texts, texts)),
    st.builds(one_message, reasoning=texts),
    st.builds(one_message, extra=objects),
    st.builds(one_message, tool_calls=st.tuples(st.builds(ToolCall, st.just("f"), objects))),
    st.builds(one_message, tool_calls=st.tuples(st.builds(ToolCall, texts, st.just({}), texts))),
    objects.map(lambda tool: Conversation(tools=[tool])),
    objects.map(lambda variables: Conversation(template_kwargs=variables)),
)


@settings(max_examples=400)
@given(conversations)
def test_the_scan_and_the_walk_agree(conversation):
    """The quick scan for typed tokens never passes a conversation in which the full walk finds one."""
    typed = TypedTokens(ADDED, ADDED, "<|end|>")
    assert typed.may_be_in(conversation) or typed.hide(conversation, "0") == (conversation, [])
