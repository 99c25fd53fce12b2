"""Rows that JSON holds in another arrangement: SQuAD's articles and pandas' frames."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from nemo_sft.core.errors import RowError
from nemo_sft.formats.values import fold_keys, fold_name
from nemo_sft.sources.files.hints import ColumnHints

AS_RECORDS = 'If pandas wrote it, write it again with to_json(orient="records").'
_ROW_NUMBER = re.compile(r"-?\d+")


def frame_rows(value: Any, hints: ColumnHints) -> list[Any] | None:
    """The rows of what `to_json` writes by default (orient="columns") or with orient="index"; else None."""
    if not (isinstance(value, dict) and value and all(isinstance(each, dict | list) for each in value.values())):
        return None
    if all(map(_ROW_NUMBER.fullmatch, value)):
        return list(value.values())
    first = next(iter(value.values()))
    if not (first and all(isinstance(each, dict) and each.keys() == first.keys() for each in value.values())):
        return None
    if all(map(_ROW_NUMBER.fullmatch, first)):
        return [{name: column[label] for name, column in value.items()} for label in first]
    # With other labels than numbers, it could be one nested row.
    is_frame = hints.make_a_row(first) or (hints.make_a_row(value) and not hints.is_message(first))
    if is_frame and len(first) > 1 < len(value) and not (hints.mapped or hints.has_transform):
        return [RowError(f"This object looks like a whole table, with named rows. {AS_RECORDS}", "wrong_type")]
    return None


def named_cells(cells: Any, columns: list[str]) -> Any:
    """A row of orient="split"."""
    if not isinstance(cells, list):
        return cells
    if len(cells) != len(columns) or len(set(columns)) < len(columns):
        return RowError(f"The row's {len(cells)} cells need one distinct name each in 'columns'.", "wrong_type")
    return dict(zip(columns, cells, strict=True))


def is_article(value: Mapping[str, Any]) -> bool:
    """Other formats have a `paragraphs` column too, but no `qas` in it."""
    for key, paragraphs in value.items():
        if fold_name(key) == "paragraphs" and isinstance(paragraphs, list):
            names = (name for paragraph in paragraphs if isinstance(paragraph, dict) for name in paragraph)
            return "qas" in map(fold_name, names) or (not paragraphs and len(value) <= 2)
    return False


def article_questions(article: Mapping[str, Any]) -> Iterator[Any]:
    """One flat row for each question of a SQuAD article."""
    for item in fold_keys(article)["paragraphs"]:
        paragraph = fold_keys(item) if isinstance(item, dict) else {}
        if not isinstance(paragraph.get("qas"), list):
            yield RowError("A SQuAD paragraph needs a list of questions under 'qas'.", "missing_column")
            continue
        for question in paragraph["qas"]:
            if isinstance(question, dict):
                question = {"context": paragraph.get("context"), **fold_keys(question)}
                if question.get("is_impossible") is True:
                    question["answers"] = []
            yield question
