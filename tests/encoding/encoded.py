"""Rows put through `make_sft_dataset`, and their examples in a form that is easy to compare."""

import warnings
from functools import cache
from typing import NamedTuple

from nemo_sft import make_sft_dataset, read_report
from nemo_sft.tokenization.loading import adapt
from tests import resources
from tests.chats import runs


@cache
def snapshot(tokenizer):
    """A stand-in for a tokenizer, or for the stock one of this name. It spares each call the copy of a vocabulary."""
    return adapt(resources.tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer)


class Prepared(NamedTuple):
    ids: list[int]
    trained_ids: list[int]
    # With each trained stretch in «».
    text: str
    # Those of the whole dataset.
    notes: list[str]


def prepared(tokenizer, row, template=None, **options):
    """The row's examples. A list is a row of messages."""
    return prepared_rows(tokenizer, [row], template, **options)


def prepared_rows(tokenizer, rows, template=None, **options):
    tokenizer = snapshot(tokenizer)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # They repeat the notes.
        dataset = make_sft_dataset(rows, tokenizer, chat_template=template, **options)
    notes = list(read_report(dataset).notes)
    return [
        Prepared(
            each["input_ids"],
            [label for label in each["labels"] if label != -100],
            "".join(("«{}»" if trained else "{}").format(tokenizer.decode(ids)) for trained, ids in runs(each)),
            notes,
        )
        for each in dataset
    ]
