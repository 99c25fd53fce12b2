"""Rows that come as token ids: their source's label convention, and their examples."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice

from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example
from nemo_sft.core.options import Options
from nemo_sft.encoding.encoder import Candidate
from nemo_sft.encoding.importer import settle_shift
from nemo_sft.encoding.pretokenized import TOKEN_KEYS, labelled_rows, read_examples
from nemo_sft.formats.detection import KNOWN_COLUMNS
from nemo_sft.formats.row_weights import row_weight
from nemo_sft.formats.values import fold_name
from nemo_sft.pipeline.outcomes import Reading, Row
from nemo_sft.pipeline.transforms import Transform, results_of
from nemo_sft.sources.sources import Source
from nemo_sft.tokenization.interface import Vocabulary

# A shifted source shows itself within a few rows, and a token-aligned stream may never do so, or end.
_MOST_ROWS_TO_SETTLE_LABELS = 10_000
# Tokenising with `map` leaves the text beside its ids.
_BESIDE_TOKEN_IDS = {*map(fold_name, TOKEN_KEYS), *KNOWN_COLUMNS, "seq_lens_padded", "token_type_ids"} - {"label"}


def has_shifted_labels(source: Source, options: Options, transform: Transform | None) -> bool | None:
    """None if the options say, or the source does not start with token ids."""
    found = (row for chunk in source.chunks() for row in chunk.rows())
    if transform:
        found = ((origin, transform.peek(origin, row)) for origin, row in islice(found, _MOST_ROWS_TO_SETTLE_LABELS))
    rows: Iterator = (new for _, row in found for new in results_of(row) if not isinstance(new, RowError))
    first = None if options.mask_alignment else next(rows, None)
    if not isinstance(first, Mapping) or first.get("input_ids") is None:
        return None
    most = _MOST_ROWS_TO_SETTLE_LABELS if options.streaming else None
    return settle_shift(labelled_rows(islice(chain([first], rows), most)))


def read_token_row(
    row: Row, options: Options, vocabulary: Vocabulary, *, shifted: bool
) -> tuple[tuple[Candidate, ...], Reading]:
    weight, taken = row_weight(row, options)
    examples, doubtful = read_examples(row, options, shifted=shifted)
    notes = ["ambiguous_labels"] if doubtful and not options.mask_alignment else []
    candidates = tuple(Candidate(example, notes, None, weight) for example in in_vocabulary(examples, vocabulary))
    return candidates, Reading.of_columns(row, "token ids", _BESIDE_TOKEN_IDS | taken if taken else _BESIDE_TOKEN_IDS)


def in_vocabulary(examples: list[Example], vocabulary: Vocabulary) -> list[Example]:
    for example in examples:
        if len(example.ids) and example.ids.max() >= vocabulary.size:
            raise RowError(
                f"it holds token id {example.ids.max()}, but the tokenizer has only {vocabulary.size} tokens. "
                "Pass the tokenizer that made these rows."
            )
    return examples
