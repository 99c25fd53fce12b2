"""Notes on kept rows whose trained text is probably not what was meant, and what a template reads."""

import pytest

from nemo_sft import PromptCompletionSFTPreprocessingConfig, check_dataset, make_sft_dataset, read_report
from tests.chats import assistant, call, chat, trained_texts, user
from tests.encoding.encoded import prepared, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:In .* rows")
NO_THINKING = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("row", "options", "noted"),
    [
        ({"messages": [user("a"), assistant(" \n"), user("b"), assistant("c")]}, {}, True),
        ({"messages": [user("a"), assistant(""), user("b"), assistant("c")]}, {"loss_on": "last_turn"}, False),
        ({"messages": [user("a"), assistant("", tool_calls=[call({"item": "a"})])]}, {}, False),
        ({"question": "Why?", "answer": ""}, {}, True),
        ({"prompt": "Why?", "completion": " "}, {}, True),
        ({"prompt": "Why?", "completion": ""}, {"preprocessing": PromptCompletionSFTPreprocessingConfig()}, True),
        ({"context": "Snow.", "question": "Why?", "answers": {"text": []}}, {}, False),
        ({"context": "Snow.", "question": "Why?", "answers": {"text": []}}, {"chat": False}, False),
    ],
)
def test_an_empty_reply(row, options, noted):
    assert ("empty_reply" in read_report(make_sft_dataset([row], snapshot("qwen3"), **options)).notes) == noted


@pytest.mark.parametrize(
    ("asked", "said", "options", "noted"),
    [
        ("a", "b <|im_start|> c", {}, True),
        ("a <|im_start|>", "b", {}, False),
        ("a <|im_start|>", "b", {"loss_on": "full"}, True),
        ("a", "b <|im_start|> c", {"loss_on": "last_turn"}, False),
        ("a", "b <|im_start|> c", {"history": "rounds"}, True),
    ],
)
def test_an_escape_in_trained_text(asked, said, options, noted):
    notes = read_report(
        chat(snapshot("smol"), user(asked), assistant(said), user("d"), assistant("e"), **options)
    ).notes
    assert notes == {"escaped_control_token": 1} | ({"escaped_in_reply": 1} if noted else {})


@pytest.mark.parametrize("fast", [True, False])
def test_an_empty_reasoning_block(qwen3, fast):
    def outcome(reply, **options):
        dataset = chat(snapshot("qwen3"), user("Hi"), reply, fast=fast, **options)
        return trained_texts(qwen3, dataset[0]), list(read_report(dataset).notes)

    block = "<think>\n\n</think>\n\n"
    assert outcome(assistant("Yo")) == ([f"{block}Yo<|im_end|>"], ["empty_reasoning"])
    assert outcome(assistant("Yo"), chat_template_kwargs=NO_THINKING) == (["Yo<|im_end|>"], [])
    assert outcome(assistant("Yo", reasoning_content="Hm"))[1] == []
    assert outcome(assistant(f"{block}Yo"))[1] == []

    row = {"messages": [user("Hi"), assistant("Yo")], "chat_template_kwargs": NO_THINKING}
    [example] = prepared("qwen3", row, fast=fast)
    assert (qwen3.decode(example.trained_ids), example.notes) == ("Yo<|im_end|>", [])


def test_a_reasoning_block_is_known_by_what_the_template_does():
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}[MUSE]{{ m.thinking }}[SAY]{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    assert read_report(chat(snapshot("smol"), user("a"), assistant("b"), chat_template=source)).notes == {
        "empty_reasoning": 1
    }


@pytest.mark.parametrize(
    ("use", "read"),
    [
        ("m.mood", True),
        ("'!' if m.get('mood')", True),
        ("'mood' in m", True),
        ("m | tojson", True),
        ("m.mood if m.role == 'assistant'", False),
        ("'mood'", False),
    ],
)
def test_which_keys_a_template_reads(use, read):
    source = "{% for m in messages %}{{ m.role }} {{ USE }}: {{ m.content }}<|im_end|>{% endfor %}".replace("USE", use)
    row = {"messages": [user("a", mood="calm"), assistant("b")]}
    assert unused(row, "smol", chat_template=source) == ([] if read else ["mood"])


def test_which_variables_a_template_has():
    variables = {"enable_thinking": True, "documents": [{"text": "D"}], "message": "M"}
    row = {"question": "a", "answer": "b", "chat_template_kwargs": variables}
    assert unused(row, "qwen3") == ["documents", "message"]
    assert unused(row, "gpt2") == list(variables)


def unused(row, name, **options):
    accounts = check_dataset([row], snapshot(name), **options).totals.accounts
    assert accounts.formats
    return [field.name for field in accounts.unused]
