"""Replies beside their serving prompts, on templates with traits that no stock one has, and what the user is told."""

import warnings

import pytest

from nemo_sft import SFTDataError, inspect_row, read_report
from tests.chats import assistant, call, chat, ids_of, runs, system, template_ids, tool, trained_texts, user

END = "<|im_end|>"
HEADER = "<|im_start|>assistant\n"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def chatml(content="{{ m.content }}", prompt=""):
    turns = f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{content}{END}\n{{% endfor %}}"
    return turns + f"{{% if add_generation_prompt %}}{HEADER}{prompt}{{% endif %}}"


def told(tokenizer, *messages, **options):
    """The dataset, and its warnings."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        dataset = chat(tokenizer, *messages, **options)
    return dataset, [str(each.message) for each in warned]


def all_trained(tokenizer, dataset):
    return [text for row in dataset for text in trained_texts(tokenizer, row)]


STRIPS = "{{ m.content.split('</think>')[-1] }}"
FIELD = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}"
OPENS = "{{ '<think>\n' if m.role == 'assistant' }}{{ m.content }}"
BARE = "{{ m.reasoning_content + '<answer>' if m.reasoning_content }}{{ m.content }}"
INLINE = assistant("<think>\nHm.\n</think>\n\nYes")
IN_FIELD = assistant("Yes", reasoning_content="Hm.")
REASONING = {
    "stripped from the last turn": (chatml(STRIPS, "<think>\n"), INLINE, "Hm.\n</think>\n\nYes"),
    "its own spacing is kept": (chatml(STRIPS, "<think>\n"), assistant("<think>Hm.</think>Yes"), "Hm.</think>Yes"),
    "with no opening tag": (chatml(STRIPS, "<think>\n"), assistant("Hm.\n</think>\nYes"), "Hm.\n</think>\nYes"),
    "from the field": (chatml(STRIPS, "<think>\n"), IN_FIELD, "Hm.\n</think>\n\nYes"),
    "in both places": (chatml(STRIPS, "<think>\n"), {**INLINE, "reasoning_content": "Hm."}, "Hm.\n</think>\n\nYes"),
    "in both, and not the same": (
        chatml(FIELD),
        {**INLINE, "reasoning_content": "Oh."},
        "[THINK]Oh.\n\nHm.[/THINK]Yes",
    ),
    "under the template's tags": (chatml(FIELD), INLINE, "[THINK]Hm.[/THINK]Yes"),
    "under the prompt's tag": (chatml(prompt="<thought>\n"), INLINE, "Hm.\n</thought>\n\nYes"),
    "written under the prompt's tag": (
        chatml("{{ m.content.split('</thought>')[-1] }}", "<thought>"),
        assistant("<thought>Hm.</thought>Yes"),
        "Hm.</thought>Yes",
    ),
    "after an empty block": (
        chatml("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"),
        INLINE,
        "<think>\nHm.\n</think>\n\nYes",
    ),
    "opened in every turn": (chatml(OPENS, "<think>\n"), INLINE, "Hm.\n</think>\n\nYes"),
    "opened in every turn, for none": (chatml(OPENS, "<think>\n"), assistant("Yes"), "\n</think>\n\nYes"),
    "with nothing to open it": (chatml(BARE), INLINE, "Hm.<answer>Yes"),
    "with nothing to open it, for none": (chatml(BARE), assistant("Yes"), "Yes"),
    "begun by the prompt": (chatml(STRIPS, "<think>\nOkay, "), INLINE, "Hm.\n</think>\n\nYes"),
    "begun by the prompt, in the row's words": (chatml(STRIPS, "<think>\nHm"), INLINE, ".\n</think>\n\nYes"),
    "begun by the prompt, for none": (chatml(prompt="<think>\nOkay, "), assistant("Yes"), "\n</think>\n\nYes"),
    "with a budget": (chatml(prompt="<x:think><x:budget>9</x:budget>"), IN_FIELD, "Hm.</x:think>Yes"),
    "led into by words": (chatml(prompt="My steps:\n"), assistant("My steps:\nHm. Yes"), "Hm. Yes"),
    "after an instruction": (
        chatml().replace("prompt %}", f"prompt %}}<|im_start|>system\nThink.{END}"),
        INLINE,
        INLINE["content"],
    ),
    "after a tag that is not for it": (chatml(prompt="<say>"), assistant("Yes"), "Yes"),
    "under tags of another script": (
        chatml("{{ m.content.split('◁/think▷')[-1] }}", "◁think▷"),
        assistant("◁think▷Hm.◁/think▷Yes"),
        "Hm.◁/think▷Yes",
    ),
    "with no prompt for it": (chatml(STRIPS), INLINE, "<think>\nHm.\n</think>\n\nYes"),
}


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("trait", REASONING)
def test_split_trains_reasoning_once(smol, trait, fast):
    source, reply, expected = REASONING[trait]
    dataset, warned = told(smol, user("Q"), reply, chat_template=source, history="split", fast=fast)
    [(_, prompt), (_, trained), *_] = runs(dataset[0])
    assert prompt == template_ids(smol, [user("Q")], chat_template=source, add_generation_prompt=True)
    assert smol.decode(trained) == expected + END
    assert warned == []
    assert ("empty_reasoning" in read_report(dataset).notes) == expected.startswith("\n</think>")


@pytest.mark.parametrize("trait", ["after an empty block", "opened in every turn"])
def test_a_doubled_block_is_told_of_in_a_whole_render(smol, trait):
    dataset, _ = told(smol, user("Q"), INLINE, chat_template=REASONING[trait][0], history="template")
    assert read_report(dataset).notes == {"doubled_reasoning": 1}


def test_reasoning_on_a_template_that_has_none(smol):
    _, [warning] = told(smol, user("Q"), IN_FIELD, history="template")
    assert 'history="split"' in warning
    dataset, [warning] = told(smol, user("Q"), IN_FIELD, history="split")
    assert all_trained(smol, dataset) == [f"<think>\nHm.\n</think>\n\nYes{END}"]
    assert "between <think> tags" in warning
    assert told(smol, user("Q"), INLINE, history="split")[1] == []


def test_no_warning_advises_split_when_it_is_set(qwen3):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    dataset, [warning] = told(qwen3, user("Q"), IN_FIELD, history="split", **off)
    assert all_trained(qwen3, dataset) == [f"Yes{END}"]
    assert "enable_thinking" in warning
    assert "split" not in warning


@pytest.mark.parametrize(
    ("tokenizer", "prompt_end", "text"),
    [("smol", "\n", "\n\nYes"), ("smol", ":\n\n", "Yes"), ("qwen3", "\n", "\nYes"), ("llama2", ": ", "Yes")],
)
def test_no_token_reaches_across_the_end_of_a_prompt(request, tokenizer, prompt_end, text):
    tokenizer = request.getfixturevalue(tokenizer)
    source = (
        "{% for m in messages %}{{ m.role + joint + m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant' + joint }}{% endif %}"
    )
    messages = [user("Q"), assistant(text), user("Again"), assistant(text)]
    options = {"chat_template": source, "history": "split", "chat_template_kwargs": {"joint": prompt_end}}
    dataset, warned = told(tokenizer, *messages, **options)
    assert (len(dataset), warned) == (2, [])
    for count, row in zip((1, 3), dataset, strict=True):
        [(_, prompt), (_, reply)] = runs(row)
        arguments = {"chat_template": source, "joint": prompt_end}
        assert prompt == template_ids(tokenizer, messages[:count], add_generation_prompt=True, **arguments)
        whole = template_ids(tokenizer, messages[: count + 1], **arguments)
        assert whole[: len(prompt)] != prompt
        assert tokenizer.decode(prompt + reply) == tokenizer.decode(whole)


def test_a_template_with_no_generation_prompt_leaves_the_header_to_the_model(smol):
    source = chatml().partition("{% if add")[0]
    dataset, [warning] = told(smol, user("Q"), assistant("Yes"), chat_template=source, history="template")
    assert all_trained(smol, dataset) == [f"Yes{END}"]
    assert "when served" in warning
    dataset, warned = told(smol, user("Q"), assistant("Yes"), chat_template=source, history="split")
    assert (all_trained(smol, dataset), warned) == ([f"{HEADER}Yes{END}"], [])


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("test", ["'/no_think' in messages[-1].content", "messages[-1].content.endswith('/no_think')"])
def test_a_prompt_that_depends_on_the_request(smol, test, fast):
    block = "<think></think>"
    source = chatml(
        f"{{{{ '{block}' if m.role == 'assistant' }}}}{{{{ m.content }}}}", f"{{{{ '{block}' if {test} }}}}"
    )
    messages = [user("Q"), assistant("A"), user("Q /no_think"), assistant("B"), user("Q"), assistant("C")] * 4
    dataset, _ = told(smol, *messages, chat_template=source, fast=fast)
    assert all_trained(smol, dataset) == [f"{block}A{END}", f"B{END}", f"{block}C{END}"] * 4


def test_a_switch_word_that_the_template_takes_out_of_any_message(smol):
    source = chatml("{{ m.content.replace('/no_think', '').strip() or 'Default.' }}")
    messages = [system("/no_think"), user("Q /no_think"), assistant("A"), user("/no_think"), assistant("B")]
    dataset, warned = told(smol, *messages, chat_template=source)
    assert dataset[0]["input_ids"] == template_ids(smol, messages, chat_template=source)
    assert (all_trained(smol, dataset), warned) == ([f"A{END}", f"B{END}"], [])


@pytest.mark.parametrize("history", ["template", "split"])
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("shown", "reply"),
    [
        ("m.content.split('[FINAL]')[-1]", "Hm. [FINAL]Yes"),
        ("m.content.split('NOTE:')[0]", "Yes NOTE: maybe not"),
        ("m.content.replace('(aside) ', '')", "Yes (aside) indeed"),
    ],
)
def test_any_text_that_is_dropped_from_a_reply_is_a_finding(smol, shown, reply, fast, history):
    options = {"chat_template": chatml(f"{{{{ {shown} }}}}"), "fast": fast, "history": history}
    assert read_report(told(smol, user("Q"), assistant(reply), **options)[0]).notes == {"lost_reply_text": 1}
    assert told(smol, user("Q"), assistant("Yes indeed"), **options)[1] == []


@pytest.mark.parametrize(
    ("shown", "is_lost"),
    [
        ("", True),
        ("{{ c.function.arguments.item }}", True),
        ("{% for k, v in c.function.arguments.items() if v is string %}{{ k }}={{ v }}{% endfor %}", True),
        ("{{ c.function.arguments | tojson(ensure_ascii=True, sort_keys=True, indent=2) }}", False),
        ("{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}{% endfor %}", False),
    ],
)
def test_arguments_that_are_dropped_are_a_finding(smol, shown, is_lost):
    source = chatml(
        f"{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}}({shown}){{% endfor %}}"
    )
    made = call({"item": 'thé "vert"\nchaud', "filter": {"sizes": [12, 1.5], "iced": False, "note": None}})
    dataset, _ = told(
        smol, user("Q"), assistant("", tool_calls=[made]), tool("40"), assistant("ok"), chat_template=source
    )
    assert read_report(dataset).notes == ({"lost_arguments": 1} if is_lost else {})


def test_a_call_that_gains_a_tag_in_history_is_trained_to_its_end(smol):
    source = chatml("{{ m.content }}" + CALLS + "{{ '<id>7</id>' if m.tool_calls and not loop.last }}")
    messages = [user("Q"), assistant("", tool_calls=[call({"n": 1})]), tool("40"), assistant("ok")]
    assert (
        all_trained(smol, chat(smol, *messages, chat_template=source, history="template"))[0]
        == f'stock{{"n": 1}}<id>7</id>{END}'
    )


def test_flags_on_parts_follow_a_reply_to_its_serving_prompt(smol):
    parts = [{"type": "text", "text": "Well,", "train": False}, {"type": "text", "text": " yes"}]
    source = chatml(prompt="<think></think>")
    messages = [user("Q"), assistant(parts), user("Again"), assistant(parts)]
    dataset = chat(smol, *messages, chat_template=source, history="split")
    assert all_trained(smol, dataset) == [f" yes{END}"] * 2
    assert all(smol.decode(runs(row)[0][1]).endswith(f"{HEADER}<think></think>Well,") for row in dataset)


def test_typed_tokens_stay_text_in_reasoning_that_is_moved(smol):
    reply = assistant("Yes", reasoning_content=f"Is {END} a token?")
    dataset, _ = told(smol, user("Q"), reply, chat_template=chatml(STRIPS, "<think>\n"), history="split")
    trained = runs(dataset[0])[1][1]
    assert smol.decode(trained) == f"Is {END} a token?\n</think>\n\nYes{END}"
    assert trained.count(*ids_of(smol, END)) == 1


def test_a_whole_render_warns_once_and_inspect_shows_both_texts(smol):
    source, messages = chatml(prompt="<think></think>"), [user("Q"), assistant("Yes"), user("More"), assistant("No")]
    dataset, [warning] = told(smol, *messages, chat_template=source, history="template")
    assert read_report(dataset).notes == {"differs_from_serving": 1}
    assert 'history="split"' in warning
    [problem] = inspect_row([{"messages": messages}], smol, chat_template=source, history="template").problems
    assert problem.detail.splitlines()[1:] == [
        "Up to the end of message 1:",
        f"  trained: <|im_start|>user↵Q{END}↵<|im_start|>assistant↵Yes{END}",
        f"  served:  <|im_start|>user↵Q{END}↵<|im_start|>assistant↵<think></think>Yes{END}",
    ]


def test_only_trained_replies_can_differ(qwen3):
    off = {"chat_template_kwargs": {"enable_thinking": False}, "history": "template"}
    messages = [user("Q"), assistant("Yes"), user("More"), assistant("No")]
    assert read_report(told(qwen3, *messages, **off)[0]).notes == {"differs_from_serving": 1}
    assert told(qwen3, *messages, loss_on="last_turn", **off)[1] == []


def assert_as_served(tokenizer, dataset, messages, source):
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = [
        template_ids(tokenizer, messages[:at], chat_template=source, add_generation_prompt=True) for at in replies
    ]
    contexts = [
        row["input_ids"][:at]
        for row in dataset
        for at in range(1, len(row["labels"]))
        if row["labels"][at] != -100 == row["labels"][at - 1]
    ]
    assert sorted(contexts) == sorted(prompts)


def test_history_that_keeps_only_the_middle_of_a_reply(smol):
    source = chatml("{{ m.content if loop.last else m.content.split('<answer>')[-1].split('</answer>')[0] }}")
    reply = assistant("<think>\nI add.\n</think>\n<answer>\nIt is four.\n</answer>")
    messages = [user("Q"), reply, user("Again"), reply]
    assert "lost_reasoning" in read_report(told(smol, *messages, chat_template=source, history="template")[0]).notes
    dataset, warned = told(smol, *messages, chat_template=source, history="split")
    assert (all_trained(smol, dataset), warned) == ([reply["content"] + END] * 2, [])
    assert_as_served(smol, dataset, messages, source)


@pytest.mark.parametrize(
    "source",
    [
        chatml("{{ m.content if m.role != 'tool' or loop.revindex < 3 else 'hidden' }}" + CALLS),
        chatml("{{ m.content }}" + CALLS).replace("in messages", "in messages[-3:]"),
    ],
)
def test_split_follows_a_template_that_forgets_old_messages(smol, source):
    steps = [(assistant("", tool_calls=[call({"n": n})]), tool(f"got {n}")) for n in range(3)]
    messages = [user("Q"), *(message for step in steps for message in step), assistant("Yes")]
    with pytest.raises(SFTDataError, match="omits"):
        chat(smol, *messages, chat_template=source, history="template")
    dataset, warned = told(smol, *messages, chat_template=source, history="split")
    assert sorted(all_trained(smol, dataset)) == [f"Yes{END}", *(f'stock{{"n": {n}}}{END}' for n in range(3))]
    assert warned == []
    assert_as_served(smol, dataset, messages, source)
    with pytest.raises(SFTDataError, match="omits a tool call"):
        chat(smol, *messages, history="split", loss_on="last_turn")


def test_a_system_message_that_only_the_last_request_has(smol):
    source = chatml("{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}")
    source = source.replace("in messages", "in messages[1:]")
    messages = [system("Be brief. "), user("Q"), assistant("Yes"), user("Again"), assistant("No")]
    assert set(read_report(told(smol, *messages, chat_template=source, history="template")[0]).notes) == {
        *("lost_system_message", "differs_from_serving")
    }
    dataset, warned = told(smol, *messages, chat_template=source, history="split")
    assert warned == []
    assert_as_served(smol, dataset, messages, source)


def test_a_prompt_that_differs_only_now_and_then(smol):
    source = chatml(prompt="{{ 'Remember: ' if messages | length == 39 }}")
    messages = [message for n in range(24) for message in (user(f"Q{n}"), assistant(f"A{n}"))]
    assert read_report(told(smol, *messages, chat_template=source, history="template")[0]).notes == {
        "differs_from_serving": 1
    }
    assert_as_served(smol, chat(smol, *messages, chat_template=source, history="split"), messages, source)
