"""The pipeline for preference pairs: each row gives two examples, the chosen one first, or none."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options, defaults_of
from nemo_sft.core.pairs import ID_KEYS, PROMPT_KEY, SIDE_MASK_KEYS, Pair
from nemo_sft.encoding.drafts import Draft
from nemo_sft.encoding.encoder import Candidate
from nemo_sft.encoding.pairs import PairEncoder, read_tokenised_pair
from nemo_sft.formats.detection import KNOWN_COLUMNS
from nemo_sft.formats.pairs import read_pair
from nemo_sft.formats.row_weights import row_weight
from nemo_sft.pipeline.outcomes import Outcome, Reading, Row, SourceRow, judge
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.pipeline.token_rows import in_vocabulary
from nemo_sft.sources.sources import Source
from nemo_sft.tokenization.loading import TokenizerLike

# Accepted, so that one set of options serves both stages. They describe rows with labels.
_ONLY_FOR_LABELS = ("mask_alignment", "shift_labels", "pad")
# Tokenising with `map` leaves the text beside its ids.
_BESIDE_TOKEN_IDS = {*ID_KEYS, *SIDE_MASK_KEYS, *KNOWN_COLUMNS} - {"label"}


def pair_options(options: Options) -> Options:
    refused = {
        "streaming=True": options.streaming and "they are not streamed, and `limit` reads only a source's start",
        'loss_on="full"': options.loss_on == "full" and "only their replies are scored",
        'overflow="windows"': options.overflow == "windows" and "each is kept, cut or dropped whole",
        "preprocessing": options.preprocessing is not None and "it reads one prompt and one completion",
        "prompt_weight": options.prompt_weight and "only their replies are scored",
        "weigh_by": options.weigh_by != "token" and "a side's log-probability is a plain sum",
    }
    for option, cause in refused.items():
        if cause:
            raise OptionError(f"{option} does not apply to preference pairs: {cause}. Leave it out.")
    if taken := [name for name in options.keep_columns or () if name in (*ID_KEYS, *SIDE_MASK_KEYS)]:
        raise OptionError(f"keep_columns cannot carry {taken[0]!r}, which describes the tokens. Rename the column.")
    return options.but(preference="chosen", **defaults_of(*_ONLY_FOR_LABELS))


class _Begun(NamedTuple):
    """A pair with its two drafts, or the two candidates of a row that came as tokens."""

    readings: list[Reading]
    pair: Pair | None
    drafts: list[Draft]
    candidates: list[Candidate]


class PairPipeline(Pipeline):
    def __init__(self, tokenizer: TokenizerLike, options: Options, read: Any = read_pair) -> None:
        super().__init__(tokenizer, options, read)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if name not in ("_sides", "_rendering_whole")
        }

    @cached_property
    def _sides(self) -> PairEncoder:
        return PairEncoder(self._encoder, self.tokenizer, self.options)

    def for_source(self, source: Source) -> Pipeline:
        """No labels are read, so there is no convention to settle."""
        return self

    def _outcomes(self, rows: list[SourceRow], with_uncut: bool) -> list[Outcome]:
        begun = [self._begin(row) for _, row in rows]
        try:
            tokens = self._encoder.tokenize([own for each in begun if isinstance(each, _Begun) for own in each.drafts])
        except RowError as error:
            if not (half := len(rows) // 2):
                return [judge(rows[0], error, None, self.options)]
            return self._outcomes(rows[:half], with_uncut) + self._outcomes(rows[half:], with_uncut)
        candidates = map(self._encoder.weigh, tokens)
        return [self._judge(row, each, candidates) for row, each in zip(rows, begun, strict=True)]

    @cached_property
    def _rendering_whole(self) -> Pipeline:
        return self.with_options(history="template", template_date=self.date)

    def _judge(self, row: SourceRow, begun: _Begun | RowError, drafted: Iterator[Candidate]) -> Outcome:
        if isinstance(begun, RowError):
            if begun.reason == "split_side" and self.options.history is None:  # A side must be one example.
                return self._rendering_whole._outcomes([row], True)[0]
            return judge(row, begun, None, self.options)
        try:
            fitted = self._sides.fit(begun.candidates or list(islice(drafted, 2)), begun.pair)
        except RowError as error:
            return judge(row, error.with_traceback(None), None, self.options)
        return judge(row, fitted, begun.readings[0], self.options)._replace(readings=begun.readings)

    def _begin(self, row: Row | RowError) -> _Begun | RowError:
        if isinstance(row, RowError):
            return row
        try:
            if row_weight(row, self.options)[0] not in (0, 1):
                raise RowError(
                    "it has a weight other than 0 and 1, which a pair cannot carry. Name that column in `ignore`.",
                    "bad_weight",
                )
            if row.get(PROMPT_KEY) is not None:
                examples = in_vocabulary(read_tokenised_pair(row), self.tokenizer.vocabulary)
                reading = Reading.of_columns(row, "token ids", _BESIDE_TOKEN_IDS)
                return _Begun([reading, reading], None, [], list(map(Candidate, examples)))
            pair = read_pair(row, self.options)
            drafts = self._sides.draft(pair)
        except RowError as error:
            return error.with_traceback(None)
        return _Begun(
            [Reading(row, side, own.chat) for side, own in zip(pair[:2], drafts, strict=True)], pair, drafts, []
        )
