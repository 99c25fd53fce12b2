"""What the data says is to be trained: a verdict on a row, and flags or weights on a message or part of a text."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from nemo_sft.core.conversation import FlaggedSpan, Weight
from nemo_sft.core.errors import RowError
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.values import (
    ClassIndex,
    describe,
    fold_keys,
    fold_name,
    is_missing,
    require_list,
    require_mapping,
)

VERDICTS = ("label", "kto_tag")
_WORDS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# Classes may be numbered in any order, so a name that gives the verdict overrules its number.
_CLASS_VERDICTS = {
    **_WORDS,
    **dict.fromkeys(("yes", "good", "desirable", "chosen", "accepted", "correct"), True),
    **dict.fromkeys(("no", "bad", "undesirable", "rejected", "incorrect"), False),
}
# ms-swift and slime apply these to replies only, so a 1 on a request does not train it.
_REPLY_FLAGS = ("loss", "loss_scale", "step_loss_mask")
FLAG_KEYS = ("train", "weight", "loss_weight", "training", "loss_mask", "masked", *_REPLY_FLAGS)
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
# These take no other number: a `loss` of 2.3 was measured, and a `label` of 2 is a class.
_SWITCHES = ("masked", "loss", "label")


def truth(value: Any) -> bool | None:
    """True or false, however a file or a table spells it. None for any other value."""
    if isinstance(value, ClassIndex) and (name := fold_name(value.name)) in _CLASS_VERDICTS:
        return _CLASS_VERDICTS[name]
    if isinstance(value, str):
        return _WORDS.get(fold_name(value))
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return bool(value) if isinstance(value, Real) and value in (0, 1) else None


def require_weight(value: Any, key: str, where: str) -> Weight:
    if isinstance(value, ClassIndex):
        with suppress(ValueError, TypeError):
            value = float(value.name)  # type: ignore[arg-type]
    if (flag := truth(value)) is not None:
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
    return product(weight)


def product(*weights: Weight | None) -> Weight:
    """None counts as 1."""
    weight = math.prod(each for each in weights if each is not None)
    return bool(weight) if weight in (0, 1) else weight


def refuse_nan(
    item: Mapping[Any, Any], where: str, names: Collection[str] = FLAG_KEYS, but: Collection[str] = ()
) -> None:
    """Elsewhere a NaN is a missing value. As a weight, it would become a 1."""
    for key, value in item.items():
        if value is not None and is_missing(value) and (name := fold_name(key)) in names and name not in but:
            require_weight(value, name, where)


def take_flag(keys: dict[str, Any], where: str, is_reply: bool = True) -> Weight | None:
    """Remove the flags from a message's or a part's keys, and give the weight that they ask for."""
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
    verdicts = set(flags.values())
    if len(verdicts) > 1 and all(verdicts):  # A switch that is on leaves it to the weight beside it.
        verdicts = {flag for key, flag in flags.items() if flag is not True or key in _WEIGHTS}
    if len(verdicts) > 1:
        raise RowError(f"{where} has flags that disagree: {written}. Keep one, or ignore the others.", "bad_flag")
    return verdicts.pop() if verdicts else None


def spans_of(pieces: Iterable[tuple[str, Weight | None]]) -> Sequence[FlaggedSpan]:
    """The flagged pieces' places in the text that all of them make."""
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
    """Axolotl's ranges, in a message of the weight `whole`. Each includes its end; other text is not trained."""
    what = f"{where}: train_detail"
    ranges = []
    for item in require_list(value, what):
        keys = fold_keys(item := require_mapping(item, what))
        start, last = keys.get("begin_offset"), keys.get("end_offset")
        if not (isinstance(start, Integral) and isinstance(last, Integral)):
            raise RowError(f"{what} needs a whole begin_offset and end_offset, not {describe(item)}.", "bad_flag")
        refuse_nan(item, what)
        flag = take_flag(keys, what)
        ranges.append((int(start), int(last), product(whole, require_weight(flag, "train", what))))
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


def check_verdict(fields: Fields) -> None:
    """Raise for a KTO row that is marked undesirable."""
    for name in VERDICTS:
        if name in fields and (desirable := truth(fields.peek(name))) is not None:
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
