"""For history="split": the text of one example, and the replies that stand in it exactly as they are served."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nemo_sft.core.conversation import INSTRUCTING_ROLES, Message
from nemo_sft.encoding.seams import LeadIn, Seams
from nemo_sft.encoding.weights import lesson_replies
from nemo_sft.templates.boundaries import shared_length
from nemo_sft.templates.places import Source
from nemo_sft.templates.search import Rendered
from nemo_sft.templates.serving import Served, ServingWriter

# Later replies are written out once for each kind of turn, which keeps the work linear in a conversation's length.
_EACH_WRITTEN_OUT = 24
# Up to here, each of them is still held against its whole serving prompt.
_EACH_PROMPTED = 256
_HARMLESS = {"empty_reasoning", "no_stop_token"}


class SplitExample(NamedTuple):
    rendered: Rendered
    # For each reply that it trains.
    sources: dict[int, Source]
    # Set if the last reply must be tokenised apart from its prompt.
    lead_in: LeadIn | None


def split_example(
    messages: Sequence[Message], writer: ServingWriter, seams: Seams, *, may_rewrite: bool
) -> SplitExample:
    """The template's render or, if it `may_rewrite` that, the last reply after its serving prompt."""
    waiting = lesson_replies(messages)
    found = writer.find(messages)
    text, appended, lead_in = found.text, found.appended, None
    placed: dict[int, Served] = {}
    if may_rewrite and waiting[-1:] == [len(messages) - 1]:
        placed[waiting.pop()] = last = writer.write(messages)
        text, appended = last.text, last.source.rendered.appended
        lead_in = seams.lead_in(text, last.start)
    agreed = shared_length(text, found.text)
    standing = _standing(messages, found, agreed)
    last_request = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    verdicts: dict[object, bool] = {}
    all_placed = True
    for index in waiting:
        kind: object = index
        if _EACH_WRITTEN_OUT < index < len(messages) - 1:
            kind = (*(message.shape for message in messages[index - 1 : index + 2]), index > last_request, all_placed)
        served = standing.get(index) if verdicts.get(kind) else None
        if served and index <= _EACH_PROMPTED and writer.prompt(messages[:index]) != text[: served.start]:
            served = None
        if served is None and verdicts.get(kind, True):
            if text.startswith(writer.prompt(messages[:index]) or ""):
                served = writer.write(messages[: index + 1])
            if served is None or not text.startswith(served.text[: served.end]):
                served, verdicts[kind] = None, False
            elif index in standing and standing[index][1:3] == served[1:3]:
                verdicts[kind] = True
        if served and seams.is_clean(text, served.start):
            placed[index] = served
        all_placed &= index in placed
    spans = [span for span in found.spans if span[0] not in placed and span[2] <= agreed]
    spans += [(index, served.start, served.end) for index, served in placed.items()]
    notes = [note for note in found.notes if note[0] is None]
    instructions = (message.content.strip() for message in messages if message.role in INSTRUCTING_ROLES)
    if notes and all(text.count(said) > found.text.count(said) for said in instructions):
        notes = [note for note in notes if note[1] != "lost_system_message"]  # Only the serving prompt has it.
    notes += [(index, note) for index, served in placed.items() for note in served.notes]
    rendered = Rendered(text, sorted(spans, key=lambda span: span[1]), notes, appended)
    return SplitExample(rendered, {index: served.source for index, served in placed.items()}, lead_in)


def _standing(messages: Sequence[Message], found: Rendered, agreed: int) -> dict[int, Served]:
    """The messages within the first `agreed` characters of the render against which it has nothing to say."""
    notes = defaultdict(list)
    for index, note in found.notes:
        notes[index].append(note)
    return {
        index: Served(found.text, start, end, notes[index], Source(messages, index, found))
        for index, start, end in found.spans
        if end <= agreed and _HARMLESS.issuperset(notes[index])
    }
