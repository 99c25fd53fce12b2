"""What the data says is to be trained: flags and weights on a row, a message or a part of a text, and KTO's labels.

A flag is a weight of 0 or 1, which is held as False or True.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from nemo_sft.core.conversation import FlaggedSpan, Weight
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.values import (
    ClassIndex,
    describe,
    fold_keys,
    fold_name,
    has_value,
    is_missing,
    require_list,
    require_mapping,
)

VERDICTS = ("label", "kto_tag")
ROW_WEIGHTS = frozenset({"weight", "loss_weight", "sample_weight", "example_weight"})
# ms-swift and slime apply these to replies only, so a 1 on a request does not train it.
_REPLY_FLAGS = ("loss", "loss_scale", "step_loss_mask")
FLAG_KEYS = ("train", "weight", "loss_weight", "training", "loss_mask", "masked", *_REPLY_FLAGS)
WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")
# These take no other number: a `loss` of 2.3 was measured, and a `label` of 2 is a class.
_SWITCHES = ("masked", "loss", "label")
_BOOLEANS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# Classes may be numbered in any order, so a name that gives the verdict overrules its number.
_CLASS_VERDICTS = {
    **_BOOLEANS,
    **dict.fromkeys(("yes", "good", "desirable", "chosen", "accepted", "correct"), True),
    **dict.fromkeys(("no", "bad", "undesirable", "rejected", "incorrect"), False),
}


def as_bool(value: Any) -> bool | None:
    """True or False for any spelling of them, such as 1, "0.0" or "TRUE". None for any other value."""
    if isinstance(value, ClassIndex) and (name := fold_name(value.name)) in _CLASS_VERDICTS:
        return _CLASS_VERDICTS[name]
    if isinstance(value, str):
        return _BOOLEANS.get(fold_name(value))
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return bool(value) if isinstance(value, Real) and value in (0, 1) else None


def require_weight(value: Any, key: str, where: str) -> Weight:
    """The weight that the value of `key` states: a flag, or a finite number of at least 0."""
    if isinstance(value, ClassIndex):
        with suppress(ValueError, TypeError):
            value = float(value.name)  # type: ignore[arg-type]
    if (flag := as_bool(value)) is not None:
        return flag
    if key in _SWITCHES:
        raise RowError(
            f"{where}: {key} must be 0 or 1 (false or true), not {describe(value)}. For another weight, call it "
            f"'weight'. If it is no flag, pass ignore=[{key!r}].",
            "bad_flag",
        )
    weight = math.nan
    if isinstance(value, str | Real | Decimal) or getattr(value, "ndim", None) == 0:
        with suppress(ValueError, TypeError, OverflowError):
            weight = float(value)
    if not 0 <= weight < math.inf:
        raise RowError(
            f"{where}: {key} must be a finite number of at least 0, not {describe(value)}. Mend it with `transform`. "
            f"If it is no weight in the loss, pass ignore=[{key!r}].",
            "bad_weight",
        )
    return multiply_weights(weight)


def multiply_weights(*weights: Weight | None) -> Weight:
    """The product of weights, where None counts as 1. A product of 0 or 1 is returned as a flag."""
    weight = math.prod(each for each in weights if each is not None)
    return bool(weight) if weight in (0, 1) else weight


def refuse_nan(
    item: Mapping[Any, Any], where: str, names: Collection[str] = FLAG_KEYS, but: Collection[str] = ()
) -> None:
    """Raise for a NaN under one of `names`. It would pass for a missing weight, and so become a 1."""
    for key, value in item.items():
        if value is not None and is_missing(value) and (name := fold_name(key)) in names and name not in but:
            require_weight(value, name, where)


# Messages and their parts


def take_flag(keys: dict[str, Any], where: str, is_reply: bool = True) -> Weight | None:
    """Remove the flags from a message's or a part's keys, and return the weight that they state, if any."""
    if keys.keys().isdisjoint(FLAG_KEYS):
        return None
    written = {key: keys.pop(key) for key in FLAG_KEYS if key in keys}
    flags = {}
    for key, value in written.items():
        flag = require_weight(value, key, where)
        if is_reply or not flag or key not in _REPLY_FLAGS:
            flags[key] = not flag if key == "masked" else flag
        elif flag is not True:
            raise RowError(
                f"{where} has {key}={flag:g}, which applies only to a reply. To train this message, call it 'weight'; "
                "otherwise set it to 0.",
                "bad_weight",
            )
    weights = set(flags.values())
    if len(weights) > 1 and all(weights):  # A switch that is on leaves it to the weight beside it.
        weights = {flag for key, flag in flags.items() if flag is not True or key in WEIGHT_KEYS}
    if len(weights) > 1:
        raise RowError(f"{where} has flags that disagree: {written}. Keep one, or ignore the others.", "bad_flag")
    return weights.pop() if weights else None


def spans_of(pieces: Iterable[tuple[str, Weight | None]]) -> Sequence[FlaggedSpan]:
    """The spans of the flagged pieces in their joined text: [("ab", None), ("c", True)] gives one span, from 2 to 3."""
    spans: list[FlaggedSpan] = []
    end = 0
    for text, flag in pieces:
        start, end = end, end + len(text)
        if text and flag is not None:
            if spans and (spans[-1].end, spans[-1].train) == (start, flag):
                start = spans.pop().start
            spans.append(FlaggedSpan(start, end, flag))
    return spans or ()


def read_train_detail(value: Any, content: str, where: str, whole: Weight | None) -> Sequence[FlaggedSpan]:
    """Axolotl's ranges as spans, in a message of the weight `whole`. Text outside the ranges is not trained."""
    what = f"{where}: train_detail"
    ranges = []
    for item in require_list(value, what):
        keys = fold_keys(item := require_mapping(item, what))
        start, last = keys.get("begin_offset"), keys.get("end_offset")
        if not (isinstance(start, Integral) and isinstance(last, Integral)):
            raise RowError(f"{what} needs a whole begin_offset and end_offset, not {describe(item)}.", "bad_flag")
        refuse_nan(item, what)
        flag = take_flag(keys, what)
        ranges.append((int(start), int(last), multiply_weights(whole, require_weight(flag, "train", what))))
    pieces, done = [], 0
    for first, final, flag in sorted(ranges):
        if not done <= first <= final <= len(content):
            raise RowError(
                f"{what} has the range {first} to {final}, which overlaps another or is not within the "
                f"{len(content)} characters of the content. Both ends of a range are included.",
                "bad_flag",
            )
        pieces += [(content[done:first], False), (content[first : final + 1], flag)]
        done = final + 1
    return spans_of([*pieces, (content[done:], False)])


# Whole rows


def take_row_weight(fields: Fields) -> Weight:
    """The weight in a row's weight column, or True if it has none."""
    names = ["weight"] if "weight" in (fields.options.columns or ()) else sorted(ROW_WEIGHTS)
    refuse_nan(fields.visible, "The row", names)
    written = {fields.spelling(name): fields.take(name) for name in names if has_value(fields.peek(name))}
    weights = {require_weight(value, column, "The row") for column, value in written.items()}
    if len(weights) > 1:
        raise RowError(f"The row has weights that disagree: {written}. Keep one, or ignore the others.", "bad_weight")
    return weights.pop() if weights else True


def row_weight(row: Mapping[str, Any], options: Options) -> tuple[Weight, set[str]]:
    """The weight of a row that no format reads, such as a tokenised one, and the columns that gave it."""
    if ROW_WEIGHTS.isdisjoint(map(fold_name, row)) and "weight" not in (options.columns or ()):
        return True, set()
    fields = Fields(row, options)
    weight, paths = take_row_weight(fields), [fold_name(fields.spelling(name)) for name in fields.taken]
    return weight, {*paths, *(path.partition(".")[0] for path in paths)}


def check_verdict(fields: Fields) -> None:
    """Raise for a KTO row that is marked undesirable."""
    for name in VERDICTS:
        if name in fields and (desirable := as_bool(fields.peek(name))) is not None:
            column, value = fields.spelling(name), fields.take(name)
            if desirable:
                continue
            cause = f"{column!r} is {value!r}, which marks the reply as one not to imitate."
            if fields.options.preference == "chosen":
                raise RowError(cause, "undesirable")
            raise RowError(
                f'{cause} If it is such a verdict, pass preference="chosen" to train on the desirable rows only. If it '
                f"is a class or anything else, pass ignore=[{column!r}].",
                "preference",
            )
