"""The quick scan for typed control tokens never passes a conversation in which the full walk finds one."""

from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_sft.core.conversation import Conversation, Message, ToolCall
from nemo_sft.encoding.control_tokens import TypedTokens
from nemo_sft.tokenization.interface import AddedToken

SPECIAL = ["<|end|>", "[INST]", '<|"|>', "\n<turn\\>", "<｜用户｜>"]
PAIRED = ["<think>", "</think>", "<call>", "</call>"]
ADDED = {text: AddedToken(number, text in SPECIAL) for number, text in enumerate(SPECIAL + PAIRED)}


class AlwaysWalking(TypedTokens):
    def _may_hold_tokens(self, conversation):
        return True


texts = st.lists(st.sampled_from([*ADDED, "<think>a</think>", *["a", "\n", "<", '"'] * 3]), max_size=3).map("".join)
values = st.recursive(
    texts | st.just(2**70), lambda inner: st.lists(inner, max_size=1) | st.dictionaries(texts, inner, max_size=1)
)
objects = st.dictionaries(st.just("key"), values, min_size=1)


def reply(**fields):
    return Conversation([Message(**{"role": "assistant", "content": ""} | fields)])


conversations = st.one_of(
    st.builds(reply, role=st.sampled_from(["user", "assistant"]), content=texts),
    st.builds(reply, content=st.builds("<think>{}</think>{}".format, texts, texts)),
    st.builds(reply, reasoning=texts),
    st.builds(reply, extra=objects),
    st.builds(reply, tool_calls=st.tuples(st.builds(ToolCall, st.just("f"), objects))),
    st.builds(reply, tool_calls=st.tuples(st.builds(ToolCall, texts, st.just({}), texts))),
    objects.map(lambda tool: Conversation(tools=[tool])),
    objects.map(lambda variables: Conversation(template_kwargs=variables)),
)


@settings(max_examples=400)
@given(conversations)
def test_the_scan_and_the_walk_agree(conversation):
    quick, full = (kind(ADDED, ADDED, "<|end|>") for kind in (TypedTokens, AlwaysWalking))
    assert quick.hide(conversation, "0") == full.hide(conversation, "0")
