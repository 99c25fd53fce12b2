"""How far training has come, which rows each step trained, and how a checkpoint stores both."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from nemo_sft.core.errors import SFTDataError
from nemo_sft.core.options import TABLE, Options, Stage
from nemo_sft.encoding.tasks.base import TOKEN_IDS
from nemo_sft.pipeline.report import Report
from nemo_sft.pipeline.stream import Stream

# Version 1 has no history, and knows prepared data by a hash of every token, not of the index.
# Version 2 differs only in the defaults with which its rows were prepared.
STATE_VERSION = 3
ORDER = "order"
# In place of the digest, which version 1 lacks.
UNRECORDED_BUFFER = -1

# The last version whose rows were prepared with these defaults.
LAST_OF_EARLIER_DEFAULTS = 2
_EARLIER_DEFAULTS = {"history": "template", "overflow": "truncate", "special_tokens_in_text": "escape"}
_REBUILT_TOKENIZER = (
    "\n  That release also kept a tokenizer as transformers 5 rebuilds it. If you resume a loader or dataset of your "
    'own, run AutoTokenizer.from_pretrained(name).save_pretrained("earlier"), and give that folder as the tokenizer.'
)


class Position(NamedTuple):
    """The start of a global step. It counts rows, so it means the same to any number of ranks."""

    epoch: int = 0
    # Rows of this epoch already trained, by all ranks together.
    rows: int = 0
    # The step size for which this epoch's padded rows were grouped; 0 until the epoch has begun.
    group: int = 0
    # Streams only: the first chunk of the buffer that holds the next row, and the rows before that buffer.
    chunk: int = 0
    rows_before_chunk: int = 0
    # A digest of that buffer's sizes, and of its tokens if they come from a transform; 0 where there is none.
    buffer: int = 0
    # In a Mixture with streams, `chunk` is the buffer's number, and this is each source's `Cursor` at its start.
    cursors: tuple[tuple[int, ...], ...] = ()


class RowRange(NamedTuple):
    """Consecutive rows of one epoch. Steps start at its first row and at each multiple of `step_rows`."""

    epoch: int
    # As in `Position`.
    group: int
    step_rows: int
    first: int
    end: int
    ends_epoch: bool

    @property
    def steps(self) -> int:
        return -(-self.end // self.step_rows) - self.first // self.step_rows

    @property
    def start(self) -> Position:
        return Position(self.epoch, self.first, self.group)

    @property
    def following(self) -> Position:
        return Position(self.epoch + 1) if self.ends_epoch else Position(self.epoch, self.end, self.group)

    def step(self, index: int) -> "RowRange":
        edge = (self.first // self.step_rows + index) * self.step_rows
        end = min(self.end, edge + self.step_rows)
        return self._replace(first=max(self.first, edge), end=end, ends_epoch=self.ends_epoch and end == self.end)


class History:
    """The rows that each optimiser step trained.

    A step's number alone does not say: a run may resume on more ranks, change its accumulation or end an epoch early.
    An entry is a range of rows and the number of its first step. There is one an epoch, and one more for each resume.
    """

    def __init__(self) -> None:
        self._folded: list[tuple[int, RowRange]] = []
        # The step that `record` took last. The last entry reaches to its end, once that is read.
        self._latest: RowRange | None = None
        # Whether the entries were worked out for a checkpoint that has none, and a trainer has yet to confirm them.
        self._assumed = False

    @property
    def _entries(self) -> list[tuple[int, RowRange]]:
        if self._latest is not None:
            number, rows = self._folded[-1]
            self._folded[-1], self._latest = (number, self._latest._replace(first=rows.first)), None
        return self._folded

    def __bool__(self) -> bool:
        return bool(self._entries)

    def clear(self) -> None:
        self._entries.clear()
        self._assumed = False

    @property
    def next_step(self) -> tuple[int, Position]:
        if not self._entries:
            return 0, Position()
        number, rows = self._entries[-1]
        return number + rows.steps, rows.following

    def find(self, step: int) -> RowRange | None:
        return next((rows.step(step - first) for first, rows in self._entries if 0 <= step - first < rows.steps), None)

    def record(self, rows: RowRange, number: int | None = None) -> None:
        """Add one step. With no `number` from a trainer, going over the same rows again is taken for a look at them."""
        # A loader that is only read makes a step every few microseconds.
        latest = self._latest
        if number is None and latest and rows.first == latest.end and rows[:3] == latest[:3]:
            self._latest = rows
            return
        expected, position = self.next_step
        if number is None:
            if rows.start[:2] < position[:2]:
                return
            number = expected
        elif self._assumed and number != expected:
            self._entries.clear()
        self._assumed = False
        while self._entries and self.next_step[0] > number:
            self._forget_from(number)
        first, last = self._entries[-1] if self._entries else (0, None)
        if not (last and last[:3] == rows[:3] and (first + last.steps, last.following) == (number, rows.start)):
            self._entries.append((number, rows))
        self._latest = rows

    def skip(self, number: int) -> None:
        """Leave a step without a record, so that it is not taken for one that is still to come."""
        epoch, row, group, *_ = self.next_step[1]
        if self._entries and not self._entries[-1][1].steps:
            self._entries.pop()
        self._entries.append((number + 1, RowRange(epoch, group, 1, row, row, False)))

    def to_plain(self) -> list[list[int]]:
        return [[first, *map(int, rows)] for first, rows in self._entries]

    def restore(self, plain: Sequence[Sequence[int]], position: Position) -> None:
        """Read `to_plain`'s entries. A step within which the checkpoint was saved is forgotten, and trained again."""
        self._entries[:] = [(first, RowRange._make([*rows, bool(ends)])) for first, *rows, ends in plain]
        self._assumed = False
        while self._entries and self.next_step[1][:2] > position[:2]:
            self._forget_from(self.next_step[0] - 1)

    def assume(self, position: Position, epoch_rows: int | None, step_rows: int) -> None:
        """For a checkpoint with no history: whole epochs of equal steps, up to `position`."""
        self._entries.clear()
        if epoch_rows is None and position.epoch:
            return
        for epoch in range(position.epoch):
            self._append(RowRange(epoch, step_rows, step_rows, 0, epoch_rows or 0, True))
        if position.rows:
            self._append(RowRange(position.epoch, position.group, step_rows, 0, position.rows, False))
        self._assumed = True

    def _append(self, rows: RowRange) -> None:
        self._entries.append((self.next_step[0], rows))

    def _forget_from(self, number: int) -> None:
        first, rows = self._entries.pop()
        if number > first:
            self._entries.append((first, rows._replace(end=rows.step(number - first).first, ends_epoch=False)))


def dump_state(
    position: Position,
    settings: Mapping[str, Any],
    step: Mapping[str, int],
    history: list[list[int]],
) -> dict[str, Any]:
    """Plain values only, fit for JSON and for `torch.load(weights_only=True)`."""
    place = position._asdict()
    if cursors := place.pop("cursors"):
        place["cursors"] = list(map(list, cursors))
    return {
        "version": STATE_VERSION,
        "position": place,
        "settings": dict(settings),
        "step": dict(step),
        "history": history,
    }


def parse_state(
    state: Mapping[str, Any],
    settings_for: Callable[[int], Mapping[str, Any]],
    step: Mapping[str, int],
    advice: Callable[[], str],
) -> Position:
    """The saved position, provided that it still points at the same examples.

    `step` holds world_size, batch_size and accumulation. They may change when the first does, or when their product
    does not.
    """
    if state.get("version") not in range(1, STATE_VERSION + 1):
        raise SFTDataError(
            f"The checkpoint's data position has format version {state.get('version')!r}, and this release of "
            f"nemo_sft reads up to version {STATE_VERSION}. Resume with the release that wrote it."
        )
    saved, current = dict(state["settings"]), dict(settings_for(state["version"]))
    if ("share_prefixes" in saved) != ("share_prefixes" in current):
        for settings in (saved, current):
            settings.setdefault("share_prefixes", False)
            settings.pop("max_group_size", None)
    # The "hf" layout pads only a batch's end, which moves no example, and "auto" is a number only on some GPUs.
    if saved.get("layout") == "hf" and "by_length" not in (saved.get("packing"), current.get("packing")):
        current["pad_to_multiple_of"] = saved.get("pad_to_multiple_of")
    before = state["step"]
    if before["world_size"] == step["world_size"] and (
        before["batch_size"] * before["accumulation"] != step["batch_size"] * step["accumulation"]
    ):
        saved |= before
        current |= step
    differences = [
        f"{name} was {saved.get(name)!r} and is now {current.get(name)!r}"
        for name in saved | current
        if name != ORDER and saved.get(name) != current.get(name)
    ]
    if differences:
        rows_differ = any(saved.get(name) != current.get(name) for name in saved if name.endswith("fingerprint"))
        if rows_differ and state["version"] <= LAST_OF_EARLIER_DEFAULTS:
            differences.append(advice())
        raise SFTDataError(
            "Cannot resume exactly, because the data or its settings differ from the checkpoint's:\n  "
            + "\n  ".join(differences)
            + "\nRestore them. If nothing has changed but nemo_sft or transformers, which may read rows differently, "
            "use the release that wrote the checkpoint. Or start a new run from its weights."
        )
    if saved[ORDER] != current[ORDER]:
        raise SFTDataError(
            "Cannot resume exactly: the data and settings are unchanged, but these releases of nemo_sft and NumPy "
            "put the examples in another order. Resume with the releases that wrote the checkpoint."
        )
    position = Position(**{"buffer": UNRECORDED_BUFFER} | state["position"])
    return position._replace(cursors=tuple(map(tuple, position.cursors)))


class _AnyOf:
    """Equal to each of the values that an earlier state may hold for the same run; with none, to any."""

    def __init__(self, *values: object) -> None:
        self._values = values

    def __eq__(self, other: object) -> bool:
        return not self._values or other in self._values

    def __repr__(self) -> str:
        return repr(self._values[0])


def earlier_fingerprint(stream: Stream) -> object:
    """The pipeline's fingerprint in a state of version 1 or 2, provided that the first rows are the same today."""
    now = stream.pipeline
    then = now.with_options(**_earlier_defaults(now.options))
    first, earlier = (next(replace(stream, pipeline=each).encode()) for each in (now, then))
    chooses_template = now.options.chat is None and now.options.chat_template is None
    if first.examples.checksum() != earlier.examples.checksum() or (chooses_template and first.report.rows_of_strings):
        return "that of other rows"
    if now.transform:  # It covered a hash of the transform's code.
        return _AnyOf()
    # `chat=False` and `enable_thinking=False` ask for what those releases did without an option.
    given = now.options.chat_template_kwargs or {}
    variables = given, {name: value for name, value in given.items() if (name, value) != ("enable_thinking", False)}
    settings = product((now.options.chat, now.options.chat or None), variables)
    return _AnyOf(*(then.with_options(chat=chat, chat_template_kwargs=own).fingerprint for chat, own in settings))


def _earlier_defaults(options: Options) -> dict[str, str]:
    """The earlier defaults of the options that are not set."""
    return {name: value for name, value in _EARLIER_DEFAULTS.items() if getattr(options, name) is None}


def advice_on_defaults(reports: Sequence[Report], files: Iterable[str], *, shifts: bool = False) -> str:
    """The options that give the checkpoint's rows, as far as today's reports and files show a need for them.

    `shifts` says that the layout holds an untrained last token, which a dataset of shifted rows lacked.
    """
    has_text = not reports or any(set(report.formats) != {TOKEN_IDS} for report in reports)
    usable = (name for name in _EARLIER_DEFAULTS if has_text or TABLE[name].stage is not Stage.TEXT)
    needed = [f'{name}="{_EARLIER_DEFAULTS[name]}"' for name in usable]
    if any(report.rows_of_strings for report in reports):
        needed.append("chat=False")
    if any(name.lower().endswith(".txt") for name in files):
        needed.append('sample_by="line"')
    if any("thinking_on" in report.notes for report in reports):
        needed.append('chat_template_kwargs={"enable_thinking": False}')
    needed += ["shift_labels=True"] * shifts
    return (
        "The checkpoint is from a release of nemo_sft with other defaults. For the same rows, add those of these "
        f"options that you have not set, where the data is prepared: {', '.join(needed)}."
        + _REBUILT_TOKENIZER
        * has_text
    )
