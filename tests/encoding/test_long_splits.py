"""Long conversations: the reference's rows, in work that follows the number of turns."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft import make_sft_dataset
from nemo_sft.encoding import splitting
from nemo_sft.templates.cache import CompiledTemplate
from nemo_sft.templates.rendering import ChatTemplate
from tests.chats import assistant, call, system, tool, trained_texts, user
from tests.encoding.agent_rows import compare, qwen3, results
from tests.encoding.test_template_traits import chatml


def long_chat(count, thought=lambda turn: f"Muse{turn}"):
    messages = [system("Rule")]
    for turn in range(count):
        reasoning = {"reasoning_content": text} if (text := thought(turn)) else {}
        messages += [user(f"Ask{turn} " + "word " * (turn * 7 % 23)), assistant(f"Say{turn}", **reasoning)]
    return {"messages": messages}


@pytest.mark.parametrize("oddity", ["late system message", "requests that pass for results", "one length is refused"])
def test_long_conversations_whose_endings_would_mislead(oddity, monkeypatch):
    if oddity != "one length is refused":  # That alone needs every prefix rendered.
        monkeypatch.setattr(splitting, "_EACH_RENDERED", 20)
    tokenizer, template = qwen3()
    messages = long_chat(16)["messages"]
    if oddity == "late system message":
        for at in (25, 21, 17):
            messages.insert(at, system("Late " * 40))
    elif oddity == "requests that pass for results":
        for message in messages[11:25:2]:
            message["content"] = f"<tool_response>{message['content']}{' more' * 30}</tool_response>"
    else:
        template += "{{ raise_exception('no') if messages | length == 23 }}"
    options = {"history": "split", "seq_length": 48, "special_tokens_in_text": "keep", "allow_late_system": True}
    compare(tokenizer, template, [{"messages": messages}], tokens=True, **options)


@settings(max_examples=6)
@given(st.integers(10, 22), st.integers(20, 160), st.sets(st.integers(0, 22), max_size=4), st.booleans())
@pytest.mark.parametrize("each_rendered", [0, splitting._EACH_RENDERED])
def test_long_conversations_are_split_from_their_endings_alike(
    each_rendered, count, limit, thoughtless, keeps_empty_blocks
):
    tokenizer, template = qwen3()
    if not keeps_empty_blocks:  # A reply with no reasoning then stands in longer examples too.
        template = template.replace("loop.last or (not loop.last and reasoning_content)", "reasoning_content")
    row = long_chat(count, lambda turn: None if turn in thoughtless else f"Muse{turn}")
    with patch.object(splitting, "_EACH_RENDERED", each_rendered):
        compare(tokenizer, template, [row], tokens=True, history="split", seq_length=limit)


@pytest.mark.parametrize("overflow", ["truncate", "windows"])
def test_the_text_that_splitting_tokenises_follows_the_turns(overflow, monkeypatch):
    tokenizer, template = qwen3()
    encode, sizes = type(tokenizer).encode, []

    def counting(self, batch):
        sizes[-1] += sum(len(each.text) for each in batch)
        return encode(self, batch)

    monkeypatch.setattr(type(tokenizer), "encode", counting)
    for count in (25, 100):
        sizes.append(0)
        options = {"history": "split", "seq_length": 64, "overflow": overflow}
        [examples], _ = results(tokenizer, template, [long_chat(count)], tokens=True, **options)
        assert len(examples) == count
    assert sizes[1] < 5.5 * sizes[0]


def test_the_messages_that_splitting_renders_follow_the_turns(monkeypatch):
    render, sizes = CompiledTemplate.render, []

    def counting(self, messages, *given, **named):
        sizes[-1] += len(messages)
        return render(self, messages, *given, **named)

    monkeypatch.setattr(CompiledTemplate, "render", counting)
    for count in (150, 600):
        sizes.append(0)
        [drafts], _ = results(*qwen3(), [long_chat(count)], history="split", seq_length=64)
        assert len(drafts) == count
    assert sizes[1] < 4 * sizes[0]


def test_a_row_too_large_to_split_whole_is_split_from_its_endings(monkeypatch):
    options = {"tokens": True, "history": "split", "seq_length": 40, "fast": False}
    expected, _ = results(*qwen3(), [long_chat(40)], **options)
    monkeypatch.setattr(splitting, "_MOST_CHARACTERS", 80_000)
    assert results(*qwen3(), [long_chat(40)], **options)[0] == expected
    assert "rewrites earlier turns" in results(*qwen3(), [long_chat(40)], **options | {"seq_length": None})[0][0]


@pytest.mark.parametrize("history", ["template", "split"])
def test_rendering_work_is_linear_in_the_turns(smol, monkeypatch, history):
    source = chatml("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
    rendered = []
    render = ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda self, m, *a, **k: rendered.append(len(m)) or render(self, m, *a, **k)
    )
    work = []
    for turns in (250, 1000):
        steps = [(assistant("", tool_calls=[call({"n": n})]), tool(f"r{n}")) for n in range(turns)]
        row = {"messages": [user("go"), *(message for step in steps for message in step), assistant("done")]}
        dataset = make_sft_dataset([row], smol, chat_template=source, shift_labels=False, history=history)
        assert len(trained_texts(smol, dataset[0])) == turns + 1
        work.append(sum(rendered) - sum(work))
    assert work[1] < 4.2 * work[0]
