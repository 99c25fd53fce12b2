"""Every stock template that TRL ships, against `apply_chat_template` and against TRL's patched twins."""

import re
from collections import Counter
from datetime import datetime
from functools import lru_cache

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nemo_sft import SFTDataError, make_sft_dataset
from nemo_sft.core.options import Options
from nemo_sft.encoding.chat import ChatDrafter
from nemo_sft.formats import read_conversation
from tests.chats import TOOLS, assistant, call, chat, system, tool, user
from tests.encoding.stock import EOS, FOLDER, STOCK, WORD, edited, source, stock_render, stops, tagged_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:In .* rows, the chat template")

CONVERSATIONS = {
    "single": [user("Ask1 é"), assistant("Say1 ü")],
    "multi": [user("Ask1"), assistant("Say1"), user("Ask2"), assistant("Say2"), user("Ask3"), assistant("Say3")],
    "system": [system("Rule1"), user(" Ask1\n"), assistant("Say1 "), user("Ask2"), assistant("Say2")],
    "reasoning": [
        *(user("Ask1"), assistant("Say1", reasoning_content="Muse1")),
        *(user("Ask2"), assistant("Say2", reasoning_content="Muse2")),
    ],
    "tools": [
        *(user("Ask1"), assistant("", tool_calls=[call({"item": "Say1"}, id="abcdefgh1")])),
        *(tool("Got1", tool_call_id="abcdefgh1", name="stock"), assistant("Say2")),
    ],
}
THINKING_OFF = ("laguna", "laguna_v2", "qwen3_5_nothink")


@pytest.fixture(scope="module")
def tagged():
    return tagged_tokenizer()


def check_turns(name, messages, text, spans):
    """Each reply is one span that holds its own words and no others, and ends at its stop token."""
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(spans) == len(replies)
    for index, (start, end) in zip(replies, spans, strict=True):
        shown = {word for word in WORD.findall(str(messages[index])) if re.search(word + r"\b", text)}
        assert set(WORD.findall(text[start:end])) == shown
        assert text[start:end].endswith(stops(name))


def test_trl_ships_the_templates():
    assert len(STOCK) > 100


@pytest.mark.parametrize("name", STOCK)
def test_stock_template(name, tagged):
    tokenizer, snapshot = tagged
    template = edited(name)
    shown = []
    for kind, messages in CONVERSATIONS.items():
        tools = TOOLS if kind == "tools" else None
        expected = stock_render(source(name), messages, tools)
        if expected is None:
            if not name.startswith(("deepseek_r1", "deepseekv3_v3")):  # These show calls only when content is None.
                with pytest.raises(SFTDataError, match=r"chat template (refuses|omits)"):
                    chat(snapshot, *messages, tools=tools, chat_template=template, history="template")
        else:
            shown.append((messages, tools, expected))
    assert len(shown) >= 3
    rows = [{"messages": messages, "tools": tools} for messages, tools, _ in shown]
    dataset = make_sft_dataset(rows, snapshot, chat_template=template, history="template", shift_labels=False)
    for (messages, tools, (text, _, form)), row in zip(shown, dataset, strict=True):
        text += "<|user|>" if name.startswith("glm") else ""
        assert row["input_ids"] == tokenizer.encode(text)

        spans = draft(snapshot, template, messages, tools).spans
        check_turns(name, messages, text, spans)
        offsets = tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
        overlapping = [any(left < end and start < right for start, end in spans) for left, right in offsets]
        assert [label != -100 for label in row["labels"]] == overlapping

        # The last reply starts where its generation prompt ends, or where the finished turn parts from it.
        prompt = stock_render(source(name), form[:-1], tools, add_generation_prompt=True)[0]
        ours, theirs = (re.split(r"(?:Ask|Got)\d", each)[-1] for each in (text[: spans[-1][0]], prompt))
        assert theirs.startswith(ours)
        unused = tokenizer.encode(theirs[len(ours) :])
        assert not unused or not text.startswith(tokenizer.decode(unused[0]), spans[-1][0])


@pytest.mark.parametrize("name", [name for name in STOCK if (FOLDER / f"{name}_training.jinja").exists()])
def test_agrees_with_trl_twin(name, tagged):
    """Where the twin writes the same text, it trains the same, but for whitespace and what the prompt supplies."""
    compared = 0
    for kind, messages in CONVERSATIONS.items():
        tools = TOOLS if kind == "tools" else None
        stock = stock_render(source(name), messages, tools)
        twin = stock_render(source(f"{name}_training"), messages, tools, return_assistant_tokens_mask=True)
        if not stock or not twin:
            continue
        ours = draft(tagged[1], source(f"{name}_training"), messages, tools, fast=False)
        mine = {i for start, end in ours.spans for i in range(start, min(end, len(twin[0])))}
        theirs = {i for start, end in twin[1] for i in range(start, end)}
        only_mine, only_theirs = (
            "".join(ours.text[i] for i in sorted(each)) for each in (mine - theirs, theirs - mine)
        )
        # Three twins leave reasoning untrained while thinking is switched off; we train what the row holds.
        unshared = WORD.findall(only_mine + only_theirs)
        assert unshared == (["Muse1", "Muse2"] if name in THINKING_OFF and kind == "reasoning" else [])
        if kind == "single":
            prompt = stock_render(source(name), stock[2][:1], add_generation_prompt=True)[0].rpartition("Ask1")[2]
            assert only_mine.strip() in ("", "</think>"), only_mine
            assert only_theirs.replace(EOS, "").strip() in prompt, only_theirs
        compared += 1
    assert compared


@lru_cache
def drafter_of(snapshot, template, fast):
    return ChatDrafter(
        snapshot, {"default": template}, Options(fast=fast, history="template"), datetime.now(), Counter()
    )


def draft(snapshot, template, messages, tools=None, fast=True):
    """The text, with the spans that the assistant wrote."""
    drafter, options = drafter_of(snapshot, template, fast), Options()
    [drafted] = drafter.drafts(drafter.settled(read_conversation({"messages": messages, "tools": tools}, options)))
    [text], roles = drafted.texts, [drafted.conversation.messages[author].role for author in drafted.authors]
    return text._replace(spans=[span for span, role in zip(text.spans, roles, strict=True) if role == "assistant"])


@st.composite
def conversations(draw):
    noise = st.text(' \n\tab.é中🙂"\\{}%#<>/', max_size=6)

    def text(word):
        return f"{draw(noise)} {word} {draw(noise)}" if draw(st.booleans()) else word

    with_tools = draw(st.booleans())
    messages = [system(text("Rule0"))] if draw(st.booleans()) else []
    for turn in range(draw(st.integers(1, 9))):
        messages.append(user(text(f"Ask{turn}")))
        if with_tools and draw(st.booleans()):
            messages.append(assistant("", tool_calls=[call({"item": f"Say{turn + 50}"}, id=f"abcdefgh{turn}")]))
            messages.append(tool(text(f"Got{turn}"), tool_call_id=f"abcdefgh{turn}", name="stock"))
        thought = {"reasoning_content": text(f"Muse{turn}")} if draw(st.booleans()) else {}
        messages.append(assistant(text(f"Say{turn}"), **thought))
    return messages, TOOLS if with_tools else None


@settings(max_examples=150)
@given(st.sampled_from(STOCK), conversations())
def test_random_conversations(tagged, name, conversation):
    messages, tools = conversation
    expected = stock_render(source(name), messages, tools)
    assume(expected and not (tools and name.startswith("deepseek") and "v4_1" not in name))
    marked = draft(tagged[1], edited(name), messages, tools, fast=False)
    assert marked.text == expected[0] + ("<|user|>" if name.startswith("glm") else "")
    check_turns(name, messages, marked.text, marked.spans)
    assert draft(tagged[1], edited(name), messages, tools, fast=True) == marked
