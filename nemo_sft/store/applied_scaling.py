"""Which of `prompt_weight` and `weigh_by` a prepared dataset's weights already hold, so that neither applies twice."""

import json
from collections.abc import Mapping
from typing import Any

from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.core.labels import WEIGHTS_KEY
from nemo_sft.core.options import Options
from nemo_sft.pipeline.report import Report

SCALING_OPTIONS = ("prompt_weight", "weigh_by")
_KEY, _VERSION = "nemo_sft_weights", 1


def scaling_line(options: Options) -> str:
    """For a weighted dataset's description, beside its report."""
    scaling = {name: getattr(options, name) for name in SCALING_OPTIONS}
    return json.dumps({_KEY: _VERSION, **scaling})


def applied_scaling(dataset: Any) -> list[dict[str, Any]]:
    """For each weighted preparation in a dataset, the options that were not at their defaults."""
    if WEIGHTS_KEY not in (getattr(dataset, "column_names", None) or ()):
        return []
    lines = [json.loads(line) for line in _description(dataset).split("\n") if line.startswith(f'{{"{_KEY}"')]
    if any(line[_KEY] > _VERSION for line in lines):
        raise SFTDataError("This dataset's weights were written by a newer nemo_sft. Upgrade to read them.")
    return [_set_in(line) for line in lines]


def without_applied(options: Mapping[str, Any], dataset: Any) -> dict[str, Any]:
    """The options that are left to apply to a source, which may be a prepared dataset."""
    wanted, applied = _set_in(options), applied_scaling(dataset)
    rest = {name: value for name, value in options.items() if name not in SCALING_OPTIONS}
    if not (wanted and any(applied)):
        return rest | wanted
    held = all(wanted.items() <= each.items() for each in applied)
    if held and len(applied) >= len(Report.all_in(_description(dataset))):
        return rest
    raise OptionError(
        f"Some of these rows were prepared with {_spelt(next(filter(None, applied)))}, so {_spelt(wanted)} would "
        "scale their weights a second time. Leave it out, or prepare the rows again from their source."
    )


def _description(dataset: Any) -> str:
    return getattr(getattr(dataset, "info", None), "description", None) or ""


def _set_in(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: options[name] for name in SCALING_OPTIONS if name in options and options[name] != getattr(Options, name)
    }


def _spelt(options: Mapping[str, Any]) -> str:
    return " and ".join(f"{name}={json.dumps(value)}" for name, value in options.items())
