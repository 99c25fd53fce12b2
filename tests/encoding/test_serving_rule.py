"""The serving rule as the oracle, over every stock template.

A reply must follow `apply_chat_template(messages[:i], add_generation_prompt=True)`, and end with the token that stops
generation. The default must keep the rule; history="template" must keep it or say that it does not.
"""

import re
from datetime import datetime
from functools import cached_property
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.options import Options
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.encoding.fitting import Fitter
from nemo_sft.formats import read_conversation
from tests.chats import TOOLS, assistant, call, system, tool, user
from tests.encoding.stock import STOCK, WORD, edited, source, stock_render, stops, tagged_tokenizer

# How each family's model opens and closes its reasoning, where that is not with think tags. Read from the templates.
BLOCKS = {
    "gemma4_v2": ("<think>", "</think>"),  # It never writes reasoning, so its own tags cannot be learned.
    ("gemma4", "diffusion_gemma"): ("<|channel>thought", "<channel|>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|>"),
    ("mistral_large", "mistral_medium"): ("[THINK]", "[/THINK]"),
    "muse": ("to=self<|message|>", "<|eom|>"),
    "": ("<think>", "</think>"),
}
INLINE = re.compile(r"<think>\n(.*)\n</think>\n\n(.*)", re.DOTALL)


def inline(number, text=None):
    return f"<think>\nMuse{number}\n</think>\n\n{f'Say{number}' if text is None else text}"


def calls(*numbers, text="", **fields):
    made = [call({"item": f"Say{number}"}, id=f"abcdefg{number:02}") for number in numbers]
    results = [tool(f"Got{number}", tool_call_id=f"abcdefg{number:02}", name="stock") for number in numbers]
    return [assistant(text, tool_calls=made, **fields), *results]


def thinks(number):
    return assistant(f"Say{number}", reasoning_content=f"Muse{number}")


CONVERSATIONS = {
    "plain": [user("Ask1"), assistant("Say1"), user("Ask2"), assistant("Say2")],
    "system": [system("Rule1"), user("Ask1"), assistant("Say1"), user("Ask2"), assistant("Say2")],
    "field": [user("Ask1"), thinks(1), user("Ask2"), thinks(2)],
    "inline": [user("Ask1"), assistant(inline(1)), user("Ask2"), assistant(inline(2))],
    "parallel": [user("Ask1"), *calls(1, 2), assistant("Say3")],
    "text beside a call": [user("Ask1"), *calls(1, text="Say9"), assistant("Say2")],
    "loop": [user("Ask1"), *calls(1), *calls(2), assistant("Say3"), user("Ask2"), assistant("Say4")],
    "reasoning loop": [
        *(user("Ask1"), *calls(1, reasoning_content="Muse1"), *calls(2, reasoning_content="Muse2")),
        *(thinks(3), user("Ask2"), thinks(4)),
    ],
}


def squeezed(text):
    return "".join(text.split())


def trained_runs(example):
    """(the ids before it, its own ids) for each trained stretch."""
    ids, trained = example.ids.tolist(), [False, *example.trained.tolist(), False]
    edges = [at for at in range(len(trained) - 1) if trained[at] != trained[at + 1]]
    return [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]


class Judge:
    """Keeps its encoders, since a factory would learn the template anew for each conversation."""

    def __init__(self, name, variables):
        self.name, self.given, self.variables, self._renders = name, variables, variables, {}
        self.tokenizer, snapshot = tagged_tokenizer()
        self.block = next(found for prefix, found in BLOCKS.items() if name.startswith(prefix))
        thinking = stock_render(source(name), [user("Ask1"), thinks(1)], enable_thinking=True)
        self.has_field = self.block != BLOCKS[""] or "Muse1" in thinking[0]
        self.encoders = {
            history: Encoder(
                snapshot,
                {"default": edited(name)},
                Options(history=None if history == "split" else history, chat_template_kwargs=variables or None),
                datetime.now(),
            )
            for history in ("template", "split")
        }

    @cached_property
    def stop_texts(self):
        return tuple(self.encoders["split"].stop_texts())

    def encode(self, messages, tools, history):
        """The examples, and their notes."""
        encoder = self.encoders[history]
        drafts = encoder.draft(read_conversation({"messages": messages, "tools": tools}, Options()))
        made = [Fitter(encoder).fit(encoder.weigh(each)) for each in encoder.tokenize(drafts)]
        return [each.example for each in made], {note for each in made for note in each.notes}

    def render(self, messages, tools, **arguments):
        if (key := repr((messages, tools, arguments, self.variables))) not in self._renders:
            found = stock_render(source(self.name), messages, tools, **self.variables, **arguments)
            self._renders[key] = found and found[0]
        return self._renders[key]

    def prompts(self, history, tools):
        """A server keeps reasoning in the field if its model does not write think tags."""
        parsed = [(m, m["role"] == "assistant" and INLINE.match(m["content"])) for m in history]
        moved = [{**m, "content": found[2], "reasoning_content": found[1]} if found else m for m, found in parsed]
        forms = [history, moved] if moved != history and self.has_field else [history]
        return [self.render(form, tools, add_generation_prompt=True) for form in forms]

    def stop(self, messages, tools):
        """The one that follows the last message's words."""
        if self.name.startswith("glm"):
            return "<|observation|>" if messages[-1].get("tool_calls") else "<|user|>"
        after = re.split(r"Say\d+", self.render(messages, tools))[-1]
        return min(stops(self.name), key=lambda stop: (stop not in after, after.find(stop)))

    def check(self, messages):
        """False if the template cannot show the conversation."""
        tools = TOOLS if any(m["role"] == "tool" for m in messages) else None
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not all(self.render(messages[: index + 1], tools) for index in replies):
            return False
        if not self.given and "Muse" in str(messages):
            self.variables = {"thinking" if self.name.startswith("deepseekv3") else "enable_thinking": True}
        self.check_split(messages, tools, replies)
        self.variables = self.given
        self.check_whole_render(messages, tools, replies)
        return True

    def check_split(self, messages, tools, replies):
        examples, notes = self.encode(messages, tools, "split")
        decode, (opening, closing) = self.tokenizer.decode, self.block
        runs = sorted((run for each in examples for run in trained_runs(each)), key=lambda run: len(run[0]))
        assert len(runs) == len(replies)
        unthought, is_off = False, self.prompts([user("Ask1")], tools)[0].rstrip().endswith(closing)
        for index in replies:
            words = WORD.findall(str(messages[index]))
            [(context, reply)] = [run for run in runs if set(words) & set(WORD.findall(decode(run[1])))]
            assert context in [self.tokenizer.encode(prompt) for prompt in self.prompts(messages[:index], tools)]
            prompt, text = decode(context).rstrip(), decode(reply)
            assert text.endswith(self.stop(messages[: index + 1], tools))
            # A server that stops on these tags stops at the reply's end, and no earlier.
            assert text.endswith(self.stop_texts)
            assert not any(stop in text[:-1] for stop in self.stop_texts)
            thoughts = [word for word in words if word.startswith("Muse")]
            if prompt.endswith(closing) or (thoughts and is_off):
                unthought |= bool(thoughts)
                words = [word for word in words if word not in thoughts]
                assert opening not in text
                assert closing not in text
            elif thoughts or prompt.endswith(opening):
                whole = squeezed(opening * prompt.endswith(opening) + text)
                assert opening + "".join(thoughts) + closing in whole
                assert whole.count(opening) == 1
            assert sorted(WORD.findall(text)) == sorted(words)
            assert text.count("</think>") <= (closing == "</think>")
            assert text.count("<think>") <= text.count("</think>")
        assert ("lost_reasoning_thinking_off" in notes) == unthought
        assert self.given or not unthought
        assert not notes & {"differs_from_serving", "lost_reasoning", "lost_reply_text", "straddling_token"}
        if "think_tags_added" in notes:
            assert "think>" not in source(self.name)
        for earlier, later in permutations(examples, 2):
            context, reply = trained_runs(earlier)[-1]
            assert trained_runs(later)[-1][0][: len(context + reply)] != context + reply, "these two could be one"

    def check_whole_render(self, messages, tools, replies):
        [example], notes = self.encode(messages, tools, "template")
        decode = self.tokenizer.decode
        runs = [(decode(context), decode(reply)) for context, reply in trained_runs(example)]
        as_served = len(runs) == len(replies) and all(
            squeezed(context) in map(squeezed, self.prompts(messages[:index], tools))
            and text.endswith(self.stop(messages[: index + 1], tools))
            for index, (context, text) in zip(replies, runs, strict=False)
        )
        assert ("differs_from_serving" not in notes) == as_served
        wanted = {word for index in replies for word in WORD.findall(str(messages[index]))}
        is_whole = wanted == set(WORD.findall("".join(text for _, text in runs)))
        assert any(note.startswith("lost_r") or note == "lost_text_beside_calls" for note in notes) != is_whole
        assert "lost_arguments" not in notes


@pytest.mark.parametrize("name", STOCK)
def test_stock_template(name):
    switches = [{"enable_thinking": True}, {"enable_thinking": False}]
    own, on, off = (
        stock_render(source(name), [user("Ask1")], add_generation_prompt=True, **each)[0] for each in [{}, *switches]
    )
    checked = 0
    # A switch that changes nothing, or is on already, adds nothing.
    for variables in [{}, *switches[:1] * (on != own), *switches[1:] * (on != off)]:
        judge = Judge(name, variables)
        checked += sum(map(judge.check, CONVERSATIONS.values()))
    assert checked >= 3


@st.composite
def long_conversations(draw):
    """Long enough for the shortcuts that keep the work linear."""
    messages, number = [], 0
    for _ in range(draw(st.integers(2, 4))):
        messages.append(user(f"Ask{(number := number + 1)}"))
        for _ in range(draw(st.integers(1, 5))):
            thought = {"reasoning_content": f"Muse{(number := number + 1)}"}
            messages += calls(number, **thought if draw(st.booleans()) else {})
        number += 1
        messages.append(thinks(number) if draw(st.booleans()) else assistant(f"Say{number}"))
    return messages


@settings(max_examples=12)
@given(
    st.sampled_from(["qwen3", "qwen3_6", "gptoss", "glm4_7", "gemma4_v10", "deepseekv3", "qwen2_5"]),
    long_conversations(),
)
def test_long_conversations(name, messages):
    assert Judge(name, {}).check(messages)
