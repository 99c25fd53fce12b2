"""Data sets on the Hugging Face Hub."""

import os
import re
from typing import Any

from nemo_sft.core.errors import SourceNotFoundError
from nemo_sft.reading.files.locate import has_data_suffix

_NAME = re.compile(r"(?P<repository>(?:(?P<owner>\w[\w.-]*)/)?\w[\w.-]*)(?::(?P<config>[\w.-]+))?", re.ASCII)
_RENAMED = {"squad": "rajpurkar/squad", "squad_v2": "rajpurkar/squad_v2"}


def is_hub_name(source: str) -> bool:
    """False for anything that looks like a path, so that a mistyped path is reported as one."""
    match = _NAME.fullmatch(source)
    if not match or os.path.lexists(source) or has_data_suffix(source):
        return False
    return not (match["owner"] and os.path.isdir(match["owner"]))


def full_name(source: str) -> str:
    return _RENAMED.get(source, source)


def load_from_hub(source: str, split: str | None, streaming: bool) -> Any:
    """One split, or all of them. No loading script is run, though `datasets` 3 would offer to."""
    from datasets import load_dataset

    repository, _, config = source.partition(":")
    try:
        return load_dataset(
            full_name(repository), config or None, split=split, streaming=streaming, trust_remote_code=False
        )
    except Exception as error:  # The client's errors have no common base.
        raise SourceNotFoundError(
            f"There is no file or folder {source!r} in {os.getcwd()}, and loading {full_name(source)!r} from the "
            f"Hugging Face Hub failed.{_remedy(str(error), repository)}\n{type(error).__name__}: {error}"
        ) from error


def _remedy(message: str, repository: str) -> str:
    if "trust_remote_code" in message or "Dataset scripts" in message:
        return " It needs a loading script, and those are never run. Load it yourself, and pass the Dataset."
    if re.search("Feature type .* not found", message):
        return (
            " A newer release of `datasets` wrote it (the type List needs 4.0). Upgrade `datasets`, "
            "or download the files and pass their folder."
        )
    return f" Name a configuration as '{repository}:NAME'." if "config" in message.lower() else ""
