"""What a prepared dataset records of its rows, as lines of JSON in `dataset.info.description`.

One line says whether the labels are shifted. Others say how the loss weights were scaled, so that the weights are
neither scaled twice nor lost unnoticed:

    {"nemo_sft_rows": 1, "shift_labels": null}
    {"nemo_sft_weights": 1, "weigh_by": "example"}
"""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from nemo_sft.core.errors import OptionError, SFTDataError
from nemo_sft.core.labels import WEIGHTS_KEY, WEIGHTS_LOST
from nemo_sft.core.options import Options, Stage
from nemo_sft.pipeline.report import Report

_SHIFT_KEY, _SHIFT_VERSION = "nemo_sft_rows", 1
_SCALING_KEY, _SCALING_VERSION = "nemo_sft_weights", 1
_SCALING_START = f'{{"{_SCALING_KEY}"'
# The options of `Stage.EXAMPLES` that scale weights, and so must not be applied twice.
SCALING_OPTIONS = ("prompt_weight", "weigh_by")
# The values of those options that are not at their defaults.
Scaling = dict[str, Any]


def description_of(source: object) -> str:
    description = getattr(getattr(source, "info", None), "description", None)
    return description if isinstance(description, str) else ""


def stored_description(source: object) -> str:
    """That of a dataset in memory, or in a folder of `save_to_disk`."""
    return _columns_and_description(source)[1] if isinstance(source, str | os.PathLike) else description_of(source)


def shift_record(shift_labels: bool | None) -> str:
    """The description's line for `shift_labels`."""
    return json.dumps({_SHIFT_KEY: _SHIFT_VERSION, "shift_labels": shift_labels})


def recorded_shifts(*datasets: object) -> set[bool | None]:
    """The `shift_labels` of each preparation in these datasets. Releases before 0.3.0 did not record it."""
    lines = (line for dataset in datasets for line in description_of(dataset).split("\n"))
    return {json.loads(line)["shift_labels"] for line in lines if line.startswith(f'{{"{_SHIFT_KEY}"')}


def scaling_lines(options: Mapping[str, Any], source: object) -> list[str]:
    """The description's lines for a weighted dataset: one for each way in which some of its rows are scaled."""
    applied = [] if ignores_weights(options) else applied_scaling(source)
    return list(dict.fromkeys(_scaling_line(each | _scaling_in(options)) for each in applied or [{}]))


def applied_scaling(source: object) -> list[Scaling]:
    """The scaling of each preparation whose rows the source holds; empty if the source has no weights."""
    columns, description = _columns_and_description(source)
    return _recorded_scaling(description) if WEIGHTS_KEY in columns else []


def without_applied(options: Mapping[str, Any], source: object) -> dict[str, Any]:
    """The options that are left to apply to a source, which may be a prepared dataset."""
    columns, description = _columns_and_description(source)
    applied = [] if ignores_weights(options) else _recorded_scaling(description)
    if applied and _lack_weights(columns):
        raise SFTDataError(WEIGHTS_LOST)
    applied = applied if WEIGHTS_KEY in columns else []
    wanted = {
        name: value
        for name, value in _scaling_in(options).items()
        if not (applied and all(each.get(name) == value for each in applied))
    }
    if "prompt_weight" in wanted and applied:
        raise OptionError(
            "These rows have their weights already, which prompt_weight must be scaled along with. Leave it out, or "
            "pass it where the rows are prepared from their source."
        )
    if "weigh_by" in wanted and (earlier := [each["weigh_by"] for each in applied if "weigh_by" in each]):
        raise OptionError(
            f'Some of these rows were prepared with weigh_by="{earlier[0]}", so weigh_by="{wanted["weigh_by"]}" would '
            "scale their weights a second time. Leave it out, or prepare the rows again from their source."
        )
    return {name: value for name, value in options.items() if name not in SCALING_OPTIONS} | wanted


def require_weights(source: object, columns: Collection[str]) -> None:
    """Refuse labels without weights, if the source records that it had weights. `columns` are what it gives now."""
    if _lack_weights(columns) and _recorded_scaling(description_of(source)):
        raise SFTDataError(WEIGHTS_LOST)


def _lack_weights(columns: Collection[str]) -> bool:
    return "labels" in columns and WEIGHTS_KEY not in columns


def only_scaling_lines(description: str) -> str:
    """Only the description's lines about weights."""
    return "\n".join(map(_scaling_line, _recorded_scaling(description)))


def without_scaling_lines(description: str) -> str:
    """The description without its lines about weights."""
    return "\n".join(line for line in description.split("\n") if not line.startswith(_SCALING_START))


def ignores_weights(options: Mapping[str, Any]) -> bool:
    return options.get("ignore") is not None and WEIGHTS_KEY in (Options(ignore=options["ignore"]).ignore or ())


def _scaling_line(scaling: Scaling) -> str:
    return json.dumps({_SCALING_KEY: _SCALING_VERSION, **scaling})


def _recorded_scaling(description: str) -> list[Scaling]:
    lines = [json.loads(line) for line in description.split("\n") if line.startswith(_SCALING_START)]
    if any(line[_SCALING_KEY] > _SCALING_VERSION for line in lines):
        raise SFTDataError("This dataset's weights were written by a newer nemo_sft. Upgrade to read them.")
    if not lines:
        return []
    # `concatenate_datasets` joins descriptions with blank lines.
    joins_plain_rows = any(_SCALING_KEY not in part and Report.all_in(part) for part in description.split("\n\n"))
    return [*map(_scaling_in, lines), *([{}] if joins_plain_rows else [])]


def _columns_and_description(source: Any) -> tuple[Collection[str], str]:
    """The columns and description of a Dataset, or of the first in a DatasetDict, in memory or saved."""
    if isinstance(source, Mapping):
        source = next(iter(source.values()), None)
    elif isinstance(source, str | os.PathLike):
        try:
            folder = Path(os.path.expanduser(source))
            if (folder / "dataset_dict.json").is_file():
                folder /= json.loads((folder / "dataset_dict.json").read_bytes())["splits"][0]
            info = json.loads((folder / "dataset_info.json").read_bytes())
            return dict(info["features"]), str(info["description"])
        except (OSError, ValueError, LookupError, TypeError):  # Any fault is for the source's reader to name.
            return (), ""
    if not _recorded_scaling(description := description_of(source)):
        return (), ""
    # After a `map`, only a stream's rows show its columns.
    return source.column_names or next(iter(source), ()), description


def _scaling_in(options: Mapping[str, Any]) -> Scaling:
    """The scaling options that are not at their defaults, as checked values."""
    parsed = Options(**{name: options[name] for name in SCALING_OPTIONS if name in options})
    return {name: getattr(parsed, name) for name in parsed.changed(Stage.EXAMPLES)}
