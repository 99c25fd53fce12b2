"""What each row asks, in a spelling that case, spacing, punctuation and Unicode forms do not change."""

import re
import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import orjson
import xxhash

from nemo_sft.core.conversation import INSTRUCTING_ROLES
from nemo_sft.core.examples import Example
from nemo_sft.pipeline.outcomes import Outcome
from nemo_sft.tokenization.interface import Tokenizer

_SYMBOLS = "+-*/^=<>#"
_SAME_SYMBOL = {"×": "*", "÷": "/", "−": "-", "–": "-", "⁄": "/"}
_REWRITES = [
    (re.compile(f"[{''.join(_SAME_SYMBOL)}]"), lambda match: _SAME_SYMBOL[match[0]]),
    # A point or comma within a number; then a hyphen, which is no minus.
    (re.compile(r"[.,:](?<=\d.)(?=\d)"), "#"),
    (re.compile(r"-\s*(?=[^\W\d]{2})"), ""),
    (re.compile('[.?!:;。।"“”]'), "\n"),
]
# \w lacks the vowel signs of the scripts of India and Thailand.
_LEFT_OUT = re.compile(f"[^\\w\u0900-\u0e7f\n{re.escape(_SYMBOLS)}]+")
_NOT_LETTERS = f"\n{_SYMBOLS}".encode()
# A text this long that has the letters of another, and no symbol at all, is a copy that lost its punctuation.
_SAME_WITHOUT_SYMBOLS = 50
_BYTES_IN_MEMORY = 1 << 24


def spelt(text: str) -> str:
    """Letters, digits and the symbols of sums, with a sentence a line: "Add: 2 + 2, OK?" is "add\\n2+2ok"."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("_", "")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    return "\n".join(_LEFT_OUT.sub("", text.replace(" ", "")).split())


def letters(text: str) -> bytes:
    """A spelt text's letters and digits. Lengths are in these bytes, so a Chinese character counts as three letters."""
    return text.encode().translate(None, _NOT_LETTERS)


def sentence_edges(text: str) -> set[int]:
    """Where a spelt text's sentences start and end among its `letters`."""
    return set(accumulate((len(letters(sentence)) for sentence in text.split()), initial=0))


def symbols_agree(part: str, whole: str) -> bool:
    """Whether `part`, whose letters are in `whole`, has its symbols too: 12+3 is not 12-3, nor 1.5 15."""
    part, whole = part.replace("\n", ""), whole.replace("\n", "")
    lost_all = len(part) >= _SAME_WITHOUT_SYMBOLS and any(set(_SYMBOLS).isdisjoint(each) for each in (part, whole))
    return lost_all or part.strip("*#") in whole


class RowText(NamedTuple):
    """A row's texts, spelt."""

    # A hash of its tokens, by which a copy is known however little it asks.
    tokens: str
    # The user's turns, or the whole of a running text.
    requests: list[str]
    system: str
    # The context, in a format that has a column for one.
    passage: str
    # The digests of its images.
    images: list[str]
    is_running_text: bool

    @classmethod
    def of(cls, outcome: Outcome, examples: Sequence[Example], tokenizer: Tokenizer) -> "RowText":
        """The texts of a kept row, whose uncut examples these are."""
        conversations = list({id(each.conversation): each.conversation for each in outcome.readings}.values())
        messages = [message for each in conversations for message in each.messages]
        requests = [message.content for message in messages if message.role == "user"]
        running = [(plain.prompt or "") + plain.completion for each in conversations if (plain := each.plain)]
        if not messages and not running:  # It came as tokens.
            requests = [tokenizer.decode(each.ids[~each.trained].tolist()) for each in examples if _has_prompt(each)]
            running = [] if requests else [tokenizer.decode(each.ids.tolist()) for each in examples]
        return cls(
            tokens=xxhash.xxh3_64_hexdigest(b"".join(each.keys.tobytes() for each in examples)),
            requests=list(map(spelt, requests or running)),
            system=spelt("\n".join(message.content for message in messages if message.role in INSTRUCTING_ROLES)),
            passage=spelt(next((each.passage.context for each in conversations if each.passage), "")),
            images=sorted({image.file.digest for each in examples for image in each.images}),
            is_running_text=not requests,
        )


def _has_prompt(example: Example) -> bool:
    return len(example.ids) > 1 and not example.trained[1]


class TextSpool:
    """Rows' texts, a chunk a line, in a temporary file once they are many."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115

    def add(self, rows: Sequence[RowText]) -> None:
        self._file.write(orjson.dumps(list(map(tuple, rows)), option=orjson.OPT_APPEND_NEWLINE))

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()

    def __iter__(self) -> Iterator[RowText]:
        self._file.seek(0)
        for line in self._file:
            yield from map(RowText._make, orjson.loads(line))

    def close(self) -> None:
        self._file.close()
