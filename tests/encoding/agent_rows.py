"""Random traces with tools, reasoning and extra keys, and what the fast path and the reference make of them."""

from collections import Counter
from contextlib import contextmanager
from datetime import datetime
from unittest.mock import patch

from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.encoding.fitting import Fitter
from nemo_sft.formats import read_conversation
from nemo_sft.templates.cache import FROM_KNOWN_TURNS, SEARCHED_BY_REFERENCE, SpotChecks
from tests.chats import TOOLS, assistant, call, system, tool, user
from tests.encoding.encoded import snapshot

ODD = [
    " ",
    "\n",
    "\n\n",
    "é中🙂",
    '"',
    "\\",
    "{}",
    "<",
    "/nothink",
    "/think",
    "<tool_response>",
    "</think>",
    "<|im_end|>",
]
VALUES = [0, 1.5, True, None, "", [], ["a", 2], {"deep": {"er": "x y"}}]


def trace(random, *, exchanges=3, words=ODD, oddness=0.1, text_beside_calls=0.15):
    """A row. Each habit is the row's own, so that templates which refuse one still take other rows."""

    def text(stem):
        plain = f"{stem}{random.randrange(1000):03d}"
        return "".join(random.sample([plain, *random.sample(words, 2)], 3)) if random.random() < oddness else plain

    form, most_calls = random.choice([None, "field", "field", "inline"]), random.choice([0, 1, 1, 2])
    extra = {"name": text("Who")} if random.random() < 0.3 else {}

    def reply(said, **fields):
        if form is None or random.random() < 0.2:
            return assistant(said, **fields)
        if form == "field":
            return assistant(said, reasoning_content=text("Muse"), **fields)
        return assistant(f"<think>\n{text('Muse')}\n</think>\n\n{said}", **fields)

    messages = [system(text("Rule"))] if random.random() < 0.5 else []
    for _ in range(random.randint(1, exchanges)):
        messages.append(user(text("Ask"), **extra))
        for _ in range(random.randint(0, 2) if most_calls else 0):
            ids = [f"id{random.randrange(10**7):07d}" for _ in range(random.randint(1, most_calls))]
            calls = [call({"item": text("Arg"), "more": random.choice(VALUES)}, id=id_) for id_ in ids]
            messages.append(reply(text("Say") if random.random() < text_beside_calls else "", tool_calls=calls))
            messages += [tool(text("Got"), tool_call_id=id_) for id_ in ids]
        messages.append(reply(text("Say"), **extra))
    row = {"messages": messages}
    if most_calls:
        other = {**TOOLS[0]["function"], "name": "other", "description": text("Does")}
        row["tools"] = [*TOOLS, *[{"type": "function", "function": other}] * random.randint(0, 1)]
    if random.random() < 0.1:
        row["chat_template_kwargs"] = {"enable_thinking": random.random() < 0.5}
    return row


def qwen3():
    return snapshot("qwen3"), snapshot("qwen3").vocabulary.chat_template


@contextmanager
def unchecked():
    """A spot check hands back the reference's result, which would hide a fault."""
    with (
        patch.object(SpotChecks, "render_is_due", lambda _: False),
        patch.object(SpotChecks, "search_is_due", lambda _: False),
    ):
        yield


def results(tokenizer, template, rows, *, tokens=False, **options):
    """Each row's drafts or fitted examples, or its error; and the paths taken. By default, of one whole render."""
    options = Options(**{"history": "template", "overflow": "truncate"} | options)
    encoder, found = Encoder(tokenizer, {"default": template}, options, datetime(2026, 1, 1)), []
    for row in rows:
        try:
            conversation = read_conversation(row, options)
            drafts = encoder.draft(conversation, with_uncut=False)
        except RowError as error:
            found.append(str(error))
            continue
        if not tokens:
            found.append(drafts)
            continue
        candidates = list(map(encoder.weigh, encoder.tokenize(drafts)))
        fitted = Fitter(encoder).fit_row(candidates, conversation)
        found.append(
            [(f.example.ids.tolist(), f.example.weights.tolist(), sorted(f.notes), str(f.error)) for f in fitted]
        )
    return found, Counter(encoder.paths)


def compare(tokenizer, template, rows, *, again=False, **options):
    """Holds the fast path to the reference. Gives the results, and the number that came from the turn cache.

    With `again`, the fast path gets the rows twice, so that it uses whatever it has learned from them.
    """
    with unchecked():
        quick, paths = results(tokenizer, template, rows * (1 + again), **options)
    exact, _ = results(tokenizer, template, rows, fast=False, **options)
    for number, ours in enumerate(quick):
        assert ours == exact[number % len(rows)], rows[number % len(rows)]
    assert not paths[SEARCHED_BY_REFERENCE]
    return exact, paths[FROM_KNOWN_TURNS]
