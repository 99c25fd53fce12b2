"""What a server must do as the training data did: write prompts with its template, and stop where its replies end."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nemo_sft.core.examples import Examples
from nemo_sft.templates.rendering import Templates, variables_of
from nemo_sft.tokenization.interface import MarkedText, Tokenizer

_KEY = "nemo_sft_serving"


class ServingNeeds(NamedTuple):
    # By name, as a tokenizer holds several. Empty for rows that were written without one.
    templates: dict[str, str]
    # The `chat_template_kwargs` that those read; and the names of any that JSON cannot hold.
    template_kwargs: dict[str, Any]
    unrecorded_kwargs: list[str]
    # The tokens that end replies, by their text; and the endings that are not one token.
    stop_ids: dict[str, int]
    split_stops: list[str]
    # How the rows' text was normalised and split. Earlier releases did not record it.
    text_rules: dict[str, Any] | None = None

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, templates: Templates, kwargs: Mapping[str, Any] | None, stop_texts: Sequence[str]
    ) -> "ServingNeeds":
        """All that rows may need, before any is read. Rows without a template end in EOS."""
        read = {name for source in templates.values() for name in variables_of(source)} if kwargs else set()
        kwargs = {name: value for name, value in (kwargs or {}).items() if name in read}
        recorded = {name: json.loads(text) for name, value in kwargs.items() if (text := _as_json(value))}
        encoded = tokenizer.encode([MarkedText(text) for text in stop_texts]) if stop_texts else []
        added = tokenizer.vocabulary.added_tokens
        stops = {text: int(ids[0]) for text, (ids, _) in zip(stop_texts, encoded, strict=True) if len(ids) == 1}
        # Some tokenizers put a space before any text that they are given.
        stops |= {text: added[text].id for text in stop_texts if text in added}
        split = [text for text in stop_texts if text not in stops]
        if (eos := tokenizer.vocabulary.eos_id) is not None and eos not in stops.values():
            stops[next((text for text, token in added.items() if token.id == eos), None) or f"id {eos}"] = eos
        return cls(
            dict(templates), recorded, sorted(kwargs.keys() - recorded.keys()), stops, split, tokenizer.text_rules
        )

    def trained_in(self, examples: Examples, *, with_template: bool) -> "ServingNeeds":
        """The part of this that the examples bear out."""
        stops = {text: id_ for text, id_ in self.stop_ids.items() if examples.weights[examples.ids == id_].any()}
        return self._replace(stop_ids=stops) if with_template else ServingNeeds({}, {}, [], stops, [], self.text_rules)

    def to_line(self) -> str:
        """For the description of a stream, which has no report to hold it."""
        return json.dumps({_KEY: 1, **self._asdict()})

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> "ServingNeeds":
        return cls(*(stored[name] for name in cls._fields if name in stored))

    @classmethod
    def all_in(cls, description: str) -> list["ServingNeeds"]:
        return [cls.from_plain(json.loads(line)) for line in description.split("\n") if line.startswith(f'{{"{_KEY}"')]


def merge_needs(needs: Iterable[ServingNeeds]) -> list[ServingNeeds]:
    """One for each way of writing rows, in the order in which they first come."""
    merged: list[ServingNeeds] = []
    for each in needs:
        alike = next((at for at, known in enumerate(merged) if _writes_alike(known, each)), None)
        if alike is None:
            merged.append(each)
        else:
            known = merged[alike]
            split = list(dict.fromkeys([*known.split_stops, *each.split_stops]))
            merged[alike] = known._replace(
                stop_ids=known.stop_ids | each.stop_ids,
                split_stops=split,
                text_rules=known.text_rules or each.text_rules,
            )
    return merged


def _writes_alike(one: ServingNeeds, other: ServingNeeds) -> bool:
    return one.templates == other.templates and one.template_kwargs == other.template_kwargs


def _as_json(value: Any) -> str | None:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return None
