"""One tool conversation in every owner's spelling, and the flags that trainers put on messages."""

import json
from itertools import permutations

import pytest

from nemo_sft import make_sft_dataset
from nemo_sft.core.conversation import Message, ToolCall
from nemo_sft.core.errors import RowError, SFTDataError
from nemo_sft.core.options import Options
from nemo_sft.formats import read_conversation
from tests.formats.test_formats import CONTEXT_REPLY, REPLY, USER, A, S, U, convert

PARAMETERS = {"type": "object", "properties": {"type": {"type": "string"}}}
CAPITALS = {"type": "OBJECT", "properties": {"type": {"type": "STRING"}}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}
ARGUMENTS, RESULT = {"type": "high"}, {"at": "6 Uhr früh"}
CALL = {"name": "tide", "arguments": ARGUMENTS}
RESULT_TEXT = '{"at": "6 Uhr früh"}'


def said(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


def gemini(call, response, system, declarations):
    return {
        system: {"role": "system", "parts": [{"text": "S"}]},
        "tools": [{declarations: [{"name": "tide", "parameters": CAPITALS}]}],
        "contents": [
            said("user", {"text": "Q"}, key="parts"),
            said(
                "model",
                {"text": "R", "thought": True},
                {call: {"id": "c", "name": "tide", "args": ARGUMENTS}, "thoughtSignature": "x"},
                key="parts",
            ),
            {"parts": [{response: {"id": "c", "response": RESULT}}]},
            said("model", {"text": "A"}, key="parts"),
        ],
    }


ANTHROPIC = {
    "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "tide", "input_schema": PARAMETERS}],
    "messages": [
        U,
        said(
            "assistant",
            {"type": "thinking", "thinking": "R", "signature": "x"},
            {"type": "tool_use", "id": "c", "name": "tide", "input": ARGUMENTS},
        ),
        said("user", {"type": "tool_result", "tool_use_id": "c", "content": RESULT_TEXT, "is_error": False}),
        said("assistant", {"type": "text", "text": "A"}),
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "S"}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": PARAMETERS}}}],
        "toolChoice": {"auto": {}},
    },
    "messages": [
        said("user", {"text": "Q"}),
        said(
            "assistant",
            {"reasoningContent": {"reasoningText": {"text": "R", "signature": "x"}}},
            {"toolUse": {"toolUseId": "c", "name": "tide", "input": ARGUMENTS}},
        ),
        said("user", {"toolResult": {"toolUseId": "c", "content": [{"json": RESULT}], "status": "success"}}),
        said("assistant", {"text": "A"}),
    ],
}
ITEMS = [
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "R"}], "encrypted_content": "x"},
    {"type": "function_call", "id": "f", "call_id": "c", "name": "tide", "arguments": json.dumps(ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c", "output": RESULT_TEXT},
    {"type": "message", "status": "completed", **said("assistant", {"type": "output_text", "text": "A"})},
]
RESPONSES = {"instructions": "S", "tools": [{"type": "function", "name": "tide", "parameters": PARAMETERS}]}


@pytest.mark.parametrize("as_cells", [False, True])
@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("Anthropic messages", ANTHROPIC),
        ("Bedrock Converse", BEDROCK),
        ("Gemini contents", gemini("functionCall", "functionResponse", "systemInstruction", "functionDeclarations")),
        (
            "Gemini contents",
            gemini("function_call", "function_response", "system_instruction", "function_declarations"),
        ),
        ("OpenAI Responses", {**RESPONSES, "input": [U], "output": ITEMS}),
        ("OpenAI Responses", {**RESPONSES, "input": [U, *ITEMS]}),
    ],
)
def test_one_conversation_in_each_spelling(name, row, as_cells):
    cells = {key: str(value) for key, value in row.items()}
    conversation = read_conversation(cells if as_cells else row, Options())
    assert conversation.messages == [
        Message("system", "S"),
        USER,
        Message("assistant", "", "R", [ToolCall("tide", ARGUMENTS, "c")]),
        Message("tool", RESULT_TEXT, extra={"tool_call_id": "c"}),
        REPLY,
    ]
    assert (conversation.tools, conversation.format, conversation.unused) == ([TOOL], name, None)


ASKED = {"contents": [said("user", {"text": "Q"}, key="parts")]}
THOUGHT, CALL_ITEM, _, REPLY_ITEM = ITEMS
PROGRAM = {"type": "program", "caller_id": "p"}


@pytest.mark.parametrize(
    ("row", "unused"),
    [
        ([U, {**REPLY_ITEM, "status": "incomplete"}], {"messages.status": "incomplete"}),
        ([U, {**CALL_ITEM, "status": "in_progress"}], {"messages.status": "in_progress"}),
        ([U, {**CALL_ITEM, "caller": PROGRAM}], {"messages.caller": PROGRAM}),
        ([U, {**CALL_ITEM, "caller": {"type": "direct"}}], None),
        ([U, {**THOUGHT, "summary": []}, A], {"messages.encrypted_content": "x"}),
        ([U, {**THOUGHT, "content": [{"text": "Long"}]}, A], {"messages.summary": THOUGHT["summary"]}),
        ([said("user", {"type": "tool_result", "status": "failed"})], {"messages.status": "failed"}),
        ([said("user", {"type": "tool_result", "status": "completed"})], None),
        ([said("user", {"type": "input_text", "text": "Q", "prompt_cache_breakpoint": {"mode": "explicit"}})], None),
        ([U, {**A, "eot": False}, A], {"messages.eot": False}),
        ({"messages": [U], "toolConfig": {"toolChoice": {"any": {}}}}, {"toolConfig.toolChoice": {"any": {}}}),
        ({"messages": [U], "tools": [{"systemTool": {"name": "web"}}]}, {"tools.systemTool": {"name": "web"}}),
        ({**ASKED, "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}}}, None),
        ({**ASKED, "tools": [{"googleSearch": {}, "retrieval": None}]}, {"tools.googleSearch": True}),
        ({**ASKED, "tools": [{"functionDeclarations": [], "urlContext": {}}]}, {"tools.urlContext": True}),
    ],
)
def test_what_has_no_place_is_unused(row, unused):
    conversation = read_conversation(row, Options())
    assert (conversation.unused, conversation.tools) == (unused, None)


def test_calls_in_a_namespace_stay_one_turn():
    conversation = read_conversation([U, *[{**CALL_ITEM, "namespace": "sea"}] * 2], Options())
    assert conversation.messages == [USER, Message("assistant", "", None, [ToolCall("tide", ARGUMENTS, "c")] * 2)]
    assert conversation.unused == {"messages.namespace": "sea"}


def test_a_schema_as_the_gemini_sdk_dumps_it():
    either = {"any_of": [{"type": "ARRAY", "min_items": 1, "items": {"ref": "#/defs/a_port"}}], "type": None}
    dumped = {"type": "OBJECT", "properties": {"port_list": either}, "defs": {"a_port": {"type": "STRING"}}}
    declared = {"name": "tide", "description": None, "parameters": dumped, "parameters_json_schema": None}
    either = {"anyOf": [{"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a_port"}}]}
    schema = {"type": "object", "properties": {"port_list": either}, "$defs": {"a_port": {"type": "string"}}}
    tools = convert({**ASKED, "tools": [{"function_declarations": [declared]}]}).tools
    assert tools == [{"type": "function", "function": {"name": "tide", "parameters": schema}}]


def test_beside_a_string_input_items_must_be_a_list():
    assert convert({"input": "Q", "output": ITEMS}) == convert({"input": [U], "output": ITEMS})
    assert convert({"input": "Q", "output": json.dumps(ITEMS)}).plain == ("Q", f" {json.dumps(ITEMS)}")


def test_results_come_before_the_text_beside_them():
    results = [{"type": "tool_result", "tool_use_id": key, "content": key, "is_error": key == "b"} for key in "ab"]
    conversation = read_conversation({"messages": [said("user", *results, {"type": "text", "text": "Q"})]}, Options())
    assert conversation.messages == [*(Message("tool", key, extra={"tool_call_id": key}) for key in "ab"), USER]
    assert conversation.unused == {"messages.is_error": True}


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": [U, A, U], "parallel_tool_calls": True}, "preferred_output": [A], "rejected": [A]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A\n\nHuman: Q\n\nAssistant: A", "non_preferred_output": "R"},
        {"prompt": json.dumps([U, A, U]), "chosen": str([A]), "rejected": "R"},
    ],
)
def test_only_the_chosen_reply_is_trained(row):
    conversation = read_conversation(row, Options(preference="chosen"))
    assert (conversation.messages, conversation.unused) == ([USER, CONTEXT_REPLY, USER, REPLY], None)


@pytest.mark.parametrize(
    "row",
    [
        [U, A, U, A],
        {"conversation": [{"human": "Q", "assistant": "A"}, {"system": "", "input": "Q", "output": "A"}]},
        {"messages": [U, A, U], "completion": "A"},
        {"conversations": [U, A, U], "response": [A]},
        {"messages": [U, A, U, A], "mask": "User", "type": "VALUE_TO_TEXT"},
        {
            "messages": [
                {**U, "step_loss_mask": 1, "loss_scale": 1, "loss": True},
                {**A, "eot": True, "ipython": False},
                U,
                A,
            ]
        },
    ],
)
def test_two_plain_exchanges(row):
    conversation = read_conversation(row, Options())
    assert (conversation.messages, conversation.unused) == ([USER, REPLY] * 2, None)


@pytest.mark.parametrize(
    "reply",
    [
        {"from": "function_call", "value": f"<think>\nR\n</think>\n\n{json.dumps(CALL)}"},
        {"from": "function_call", "value": f"<think>R</think><tool_call>\n{json.dumps(CALL)}\n</tool_call>"},
        {
            "role": "assistant",
            "thinking": "R",
            "tool_calls": [{**CALL, "arguments": json.dumps(json.dumps(ARGUMENTS))}],
        },
        {"role": "assistant", "thinking": "R", "content": None, "function_calls": json.dumps([CALL])},
        {"role": "assistant", "thinking": "R", "content": json.dumps(CALL), "ipython": True, "eot": False},
        {**A, "thinking": "R", "content": f"<tool_call>{json.dumps(CALL)}</tool_call>", "tool_calls": [CALL]},
    ],
)
def test_spellings_of_a_call(reply):
    assert convert([U, reply]).messages == [USER, Message("assistant", "", "R", [ToolCall("tide", ARGUMENTS)])]


@pytest.mark.parametrize("key", ["loss", "loss_scale", "loss_mask", "step_loss_mask", "masked"])
@pytest.mark.parametrize("value", [0, 1.0, "False", True])
def test_message_flags(key, value):
    train = (value in (1, True)) != (key == "masked")
    assert convert([U, {**A, key: value}]).messages == [USER, Message("assistant", "A", train=train)]
    assert convert([U, {**A, key: 0.5}], ignore=[key.upper()]).messages == [USER, REPLY]
    if key in ("loss", "masked"):
        with pytest.raises(RowError, match="0 or 1"):
            convert([U, {**A, key: 0.5}])
    else:
        assert convert([U, {**A, key: 0.5}]).messages == [USER, Message("assistant", "A", train=0.5)]


def test_a_flag_on_the_first_call_holds_for_the_rest():
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    calls = [ToolCall("tide", ARGUMENTS)] * 2
    assert convert([U, {**call, "loss": False}, call]).messages == [USER, Message("assistant", "", None, calls, False)]


@pytest.mark.parametrize(
    ("on_text", "on_call", "train", "span"), [({"loss": False}, {}, None, False), ({}, {"loss_scale": 0}, False, True)]
)
def test_text_and_calls_that_ms_swift_flags_apart_are_one_turn(on_text, on_call, train, span):
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    turn = Message("assistant", "A", None, [ToolCall("tide", ARGUMENTS)] * 2, train, flagged_spans=[(0, 1, span)])
    assert convert([U, {**A, **on_text}, {**call, **on_call}, call]).messages == [USER, turn]


def test_nemo_trains_the_speaker_that_is_not_masked():
    messages = convert({"conversations": [U, A, U], "mask": "Assistant"}).messages
    assert messages == [USER, CONTEXT_REPLY, Message("user", "Q", train=True)]


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


def detail(*ranges):
    return [{"begin_offset": first, "end_offset": last, "train": train} for first, last, train in ranges]


@pytest.mark.parametrize(
    ("row", "train", "spans"),
    [
        ([U, said("assistant", part("ab", train=False), part("cd"))], None, [(0, 2, False)]),
        ([U, said("assistant", part("ab", weight=0), part("cd", weight=0))], False, ()),
        ([U, {**said("assistant", part("ab"), part("cd", train=True)), "train": False}], False, ()),
        ([U, {**A, "content": "abcd", "train_detail": []}], False, ()),
        ([U, {**A, "content": "abcd", "train_detail": [], "train": True}], True, ()),
        ([U, {**A, "content": "abcd", "train_detail": detail((0, 1, True))}], None, [(0, 2, True), (2, 4, False)]),
        (
            [U, {**A, "content": "abcd", "train_detail": detail((1, 2, True))}],
            None,
            [(0, 1, False), (1, 3, True), (3, 4, False)],
        ),
        ({"prompt": [U, {**A, "content": "ab"}], "completion": "cd"}, None, [(0, 2, False)]),
        ([U, {**A, "content": "ab", "prefix": True}, {**A, "content": "cd"}], None, [(0, 2, False)]),
        ([U, {**A, "content": "ab", "partial": True}, {**A, "content": "cd"}], None, [(0, 2, False)]),
        ([U, {**A, "content": "ab", "prefix": True}, {**A, "content": "abcd", "prefix": False}], None, [(0, 2, False)]),
        ({"prompt": [U, {**A, "content": "ab", "prefix": True}], "completion": "abcd"}, None, [(0, 2, False)]),
    ],
)
def test_flags_on_part_of_a_reply(row, train, spans):
    assert convert(row).messages == [USER, Message("assistant", "abcd", train=train, flagged_spans=spans)]


def test_segments():
    pieces = [("ab", False), ("c", True), ("d", 1), ("e", False)]
    conversation = convert({"segments": [{"text": text, "label": label} for text, label in pieces]})
    assert conversation.plain == ("ab", "cde")
    assert conversation.flagged_spans == [(0, 2, False), (2, 4, True), (4, 5, False)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([U, said("assistant", {"type": "reasoning", "text": "R", "train": False}, part("A"))], "apart from the rest"),
        ([U, {**A, "train_detail": detail((0, 0, True), (0, 0, False))}], "overlaps"),
        ([U, {**A, "train_detail": detail((0, 5, True))}], "not within the 1 characters"),
        ({"conversations": [U, {**A, "label": "quality:4"}], "type": "TEXT_TO_VALUE"}, "trains each message's 'label'"),
        ({"contents": [said("user", {"inlineData": {"mimeType": "audio/wav"}}, key="parts")]}, "not audio"),
        ({"contents": [said("model", {"executableCode": {"code": "x"}}, key="parts")]}, "executablecode.*transform"),
        ({"input": "Q", "output": [{"type": "web_search_call", "id": "w"}]}, "no known item"),
        ({"input": "Q", "output": [{"question": "Q", "answer": "A"}]}, "must be a string or a list of messages"),
        ([U, {**A, "thinking": "R", "train_detail": detail((0, 0, True))}], "leaves out its reasoning"),
        ([said("user", {"functionResponse": {"response": {}, "parts": [{"audio": "a.wav"}]}})], "not audio"),
        ({"system": json.dumps([{"guardContent": {"text": {"text": "S"}}}]), "messages": [U, A]}, "has no 'text'"),
        ({"segments": [{"text": "T"}]}, "Segment 0: label must be 0 or 1"),
    ],
)
def test_refusals(row, message):
    with pytest.raises(RowError, match=message):
        convert(row)


def test_hermes_tags_are_written_once(qwen3, smol):
    system = {"role": "system", "content": f"Use <tools></tools>: <tools>{json.dumps([TOOL])}</tools>"}
    calls = {"role": "assistant", "content": "\n".join([f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"] * 2)}
    tagged = {"role": "tool", "content": "<tool_response>\n6\n</tool_response>\n<tool_response>\n7\n</tool_response>"}
    bare = [{"role": "tool", "content": hour} for hour in "67"]
    row = {"conversations": [system, U, calls, tagged, A], "tools": json.dumps([TOOL])}
    for tokenizer, results in ((qwen3, bare), (smol, [tagged])):
        text = tokenizer.apply_chat_template([system, U, calls, *results, A], tokenize=False)
        assert prepared(tokenizer, row) == tokenizer(text, add_special_tokens=False)["input_ids"]


def served(tokenizer, messages, **variables):
    text = tokenizer.apply_chat_template(messages, tokenize=False, **variables)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def prepared(tokenizer, row, **options):
    [example] = make_sft_dataset([row], tokenizer, shift_labels=False, history="template", **options)
    return example["input_ids"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("index", "keys", "columns"),
    [
        (0, {"tools": json.dumps([TOOL])}, {}),
        (0, {"functions": [TOOL["function"]]}, {}),
        (1, {"tools": [TOOL]}, {}),
        (0, {"tools": [TOOL]}, {"tools": [TOOL]}),
    ],
)
def test_tools_on_a_message_are_the_rows_tools(qwen3, index, keys, columns):
    messages = [S, U, A]
    row = {"messages": [each | keys if at == index else each for at, each in enumerate(messages)], **columns}
    assert prepared(qwen3, row) == served(qwen3, messages, tools=[TOOL])


@pytest.mark.filterwarnings("error")
def test_a_template_that_looks_for_tools_on_the_message_writes_them_once(smol):
    template = smol.chat_template.replace("message['content']", "message['content'] + message.get('tools', '')")
    messages = [S | {"tools": json.dumps([TOOL])}, U, A]
    assert prepared(smol, {"messages": messages}, chat_template=template) == (
        served(smol, messages, chat_template=template)
    )


def test_names_of_tools_on_a_message_are_no_definitions():
    assert convert([S | {"tools": ["tide"]}, U, A]).tools is None


@pytest.mark.parametrize("order", list(permutations("abc")))
def test_results_follow_the_order_of_their_calls(order):
    def calls(write):
        return [write(key) for key in "abc"]

    def results(write):
        return [write(key) for key in order]

    asking = A | {"tool_calls": calls(lambda key: {"id": key, "function": CALL})}
    blocks = results(lambda key: {"type": "tool_result", "tool_use_id": key, "content": key})
    using = said("assistant", *calls(lambda key: {"type": "tool_use", "id": key, "name": "tide", "input": {}}))
    for row in (
        [U, asking, *results(lambda key: {"role": "tool", "tool_call_id": key, "content": key}), A],
        [U, using, said("user", *blocks), A],
        [U, using, *(said("user", block) for block in blocks), A],
        [
            U,
            *calls(lambda key: CALL_ITEM | {"call_id": key}),
            *results(lambda key: {"type": "function_call_output", "call_id": key, "output": key}),
        ],
        [
            U,
            said("model", *calls(lambda key: {"functionCall": {"name": key, "args": {}}}), key="parts"),
            {"parts": results(lambda key: {"functionResponse": {"name": key, "response": key}})},
        ],
    ):
        assert [each.content for each in convert(row).messages if each.role == "tool"] == list("abc")


def test_results_that_cannot_all_be_tied_to_a_call_keep_their_order():
    asking = A | {"tool_calls": [{"id": key, "function": CALL} for key in "ab"]}
    results = [{"role": "tool", "tool_call_id": key, "content": key} for key in "bx"]
    assert [each.content for each in convert([U, asking, *results]).messages[2:]] == list("bx")


@pytest.mark.parametrize(
    ("role", "parts", "text"),
    [
        ("system", [part("Be kind."), part("Be brief.")], "Be kind.\n\nBe brief."),
        ("user", [part("Read this"), part(""), part("then that")], "Read this\nthen that"),
        ("user", [part("Read "), part("this")], "Read this"),
        ("tool", [part("6"), part("7")], "6\n7"),
        ("assistant", [part("It is high."), part("Stay in.")], "It is high.\nStay in."),
        ("assistant", [part("It is "), part("hi"), part("gh"), part(".")], "It is high."),
        ("assistant", [part("one"), {"type": "tool_call", "value": CALL}, part("two")], "one\ntwo"),
        ("assistant", [part("Yes.", train=False), part("No.")], "Yes.No."),
    ],
)
def test_what_stands_between_text_parts(role, parts, text):
    assert convert([said(role, *parts)]).messages[0].content == text


def test_parts_of_system_text_are_paragraphs_and_those_of_a_result_lines():
    two = [{"text": "a"}, {"text": "b"}]
    for row in ({"system": two, "messages": [U]}, {"systemInstruction": {"parts": two}, **ASKED}):
        assert convert(row).messages[0].content == "a\n\nb"
    assert convert([said("user", {"toolResult": {"content": two}})]).messages[0].content == "a\nb"


def test_anthropics_consecutive_turns_are_one():
    thought, call = ANTHROPIC["messages"][1]["content"]
    result = ANTHROPIC["messages"][2]
    turns = [U, U, said("assistant", thought), A, said("assistant", call), U, result, A, A]
    assert convert(turns).messages == [
        Message("user", "Q\nQ"),
        Message("assistant", "A", "R", [ToolCall("tide", ARGUMENTS, "c")]),
        Message("tool", RESULT_TEXT, extra={"tool_call_id": "c"}),
        USER,
        Message("assistant", "A\nA"),
    ]


@pytest.mark.parametrize("columns", [{"system": "S"}, {"tools": ANTHROPIC["tools"]}, {"anthropic_version": "1"}])
def test_anthropics_format_is_known_by_its_columns_too(columns):
    turns = [U, U, A | {"weight": 0}, A]
    joined = [Message("user", "Q\nQ"), Message("assistant", "A\nA", flagged_spans=[(0, 1, False)])]
    assert convert({"messages": turns, **columns}).messages[-2:] == joined
    assert len(convert({"messages": turns}).messages) == 4


@pytest.mark.parametrize(
    "reply",
    [
        A | {"tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "shell", "input": "ls"}}]},
        {"type": "custom_tool_call", "call_id": "c", "name": "shell", "input": "ls"},
    ],
)
def test_a_custom_call_is_refused_as_one(reply):
    with pytest.raises(RowError, match="'custom' tools, whose input is free text"):
        convert([U, reply])
    advised = A | {"tool_calls": [{"name": "shell", "arguments": {"input": "ls"}}]}
    assert convert([U, advised]).messages[1].tool_calls == [ToolCall("shell", {"input": "ls"})]


def test_reasoning_is_not_lost_for_want_of_a_template(gpt2):
    with pytest.raises(SFTDataError, match="name the reasoning column in `ignore`"):
        make_sft_dataset([{"question": "Q", "reasoning": "Because.", "answer": "A"}], gpt2)


def test_a_passage_keeps_its_system_message_and_its_answer_when_cut(smol):
    row = {"context": "Sand. " * 200 + "The pier is green. " + "Sand. " * 200, "question": "Hue?", "answers": ["green"]}
    text = smol.decode(make_sft_dataset([row], smol, system="Be curt.", seq_length=48)[0]["input_ids"])
    assert text.startswith("<|im_start|>system\nBe curt.<|im_end|>")
    assert "The pier is green." in text
    assert text.endswith("Hue?<|im_end|>\n<|im_start|>assistant\ngreen<|im_end|>\n")
