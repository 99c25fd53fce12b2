"""What the data says is to be trained: flags on a row, on a message, and on part of a text."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

from nemo_sft.core.conversation import FlaggedSpan
from nemo_sft.core.errors import RowError
from nemo_sft.reading.formats.fields import Fields
from nemo_sft.reading.values import describe, fold_keys, fold_name, require_list, require_mapping

VERDICTS = ("label", "kto_tag")
_WORDS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
# ms-swift and slime apply these to replies only, so a 1 on a request does not train it.
_REPLY_FLAGS = ("loss", "loss_scale", "step_loss_mask")
_FLAGS = ("train", "weight", "loss_weight", "training", "loss_mask", "masked", *_REPLY_FLAGS)


def truth(value: Any) -> bool | None:
    """True or false, however a file or a table spells it. None for any other value."""
    if isinstance(value, str):
        return _WORDS.get(fold_name(value))
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return bool(value) if isinstance(value, Real) and value in (0, 1) else None


def require_flag(value: Any, key: str, where: str) -> bool:
    if (flag := truth(value)) is None:
        raise RowError(
            f"{where}: {key} must be 0 or 1 (false or true), not {describe(value)}. Text is trained or it is not; "
            f"fractional weights are not supported. If it is no flag, pass ignore=[{key!r}].",
            "bad_flag",
        )
    return flag


def take_flag(keys: dict[str, Any], where: str, is_reply: bool = True) -> bool | None:
    """Remove the flags from a message's or a part's keys, and say whether they ask for it to be trained."""
    if keys.keys().isdisjoint(_FLAGS):
        return None
    written = {key: keys.pop(key) for key in _FLAGS if key in keys}
    flags = {key: require_flag(value, key, where) != (key == "masked") for key, value in written.items()}
    verdicts = {flag for key, flag in flags.items() if is_reply or not flag or key not in _REPLY_FLAGS}
    if len(verdicts) > 1:
        raise RowError(f"{where} has flags that disagree: {written}. Keep one, or ignore the others.", "bad_flag")
    return verdicts.pop() if verdicts else None


def spans_of(pieces: Iterable[tuple[str, bool | None]]) -> Sequence[FlaggedSpan]:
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


def read_train_detail(value: Any, content: str, where: str) -> Sequence[FlaggedSpan]:
    """Axolotl's ranges. Each includes its end, and text outside them is not trained."""
    what = f"{where}: train_detail"
    ranges = []
    for item in require_list(value, what):
        keys = fold_keys(require_mapping(item, what))
        start, last = keys.get("begin_offset"), keys.get("end_offset")
        if not (isinstance(start, Integral) and isinstance(last, Integral)):
            raise RowError(f"{what} needs a whole begin_offset and end_offset, not {describe(item)}.", "bad_flag")
        ranges.append((int(start), int(last), require_flag(keys.get("train"), "train", what)))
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
