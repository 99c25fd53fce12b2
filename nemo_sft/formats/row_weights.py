"""A weight on a whole row."""

from collections.abc import Mapping
from typing import Any

from nemo_sft.core.conversation import Weight
from nemo_sft.core.errors import RowError
from nemo_sft.core.options import Options
from nemo_sft.formats.fields import Fields
from nemo_sft.formats.training_flags import refuse_nan, require_weight
from nemo_sft.formats.values import fold_name, has_value

ROW_WEIGHTS = frozenset({"weight", "loss_weight", "sample_weight", "example_weight"})


def take_row_weight(fields: Fields) -> Weight:
    """True for a row that has none."""
    names = ["weight"] if "weight" in (fields.options.columns or ()) else sorted(ROW_WEIGHTS)
    refuse_nan(fields.visible, "The row", names)
    written = {fields.spelling(name): fields.take(name) for name in names if has_value(fields.peek(name))}
    weights = {require_weight(value, column, "The row") for column, value in written.items()}
    if len(weights) > 1:
        raise RowError(f"The row has weights that disagree: {written}. Keep one, or ignore the others.", "bad_weight")
    return weights.pop() if weights else True


def row_weight(row: Mapping[str, Any], options: Options) -> tuple[Weight, set[str]]:
    """For a row that no format reads: its weight, and the columns that gave it."""
    if ROW_WEIGHTS.isdisjoint(map(fold_name, row)) and "weight" not in (options.columns or ()):
        return True, set()
    fields = Fields(row, options)
    weight, paths = take_row_weight(fields), [fold_name(fields.spelling(name)) for name in fields.taken]
    return weight, {*paths, *(path.partition(".")[0] for path in paths)}
