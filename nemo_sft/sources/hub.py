"""Data sets on the Hugging Face Hub."""

import difflib
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from nemo_sft.core.errors import OptionError, SourceNotFoundError
from nemo_sft.core.options import Options
from nemo_sft.sources.files import DATA_SUFFIXES, data_suffix, is_markdown
from nemo_sft.sources.urls import with_retries, without_secrets

if TYPE_CHECKING:
    from datasets import Dataset, DatasetBuilder, DatasetDict, IterableDataset, IterableDatasetDict

AnyDataset: TypeAlias = "Dataset | DatasetDict | IterableDataset | IterableDatasetDict"

_FILE_SUFFIXES = (*DATA_SUFFIXES, ".txt", ".xlsx", ".xls", ".zip")
_NAME = re.compile(r"(?P<repository>(?:(?P<owner>\w[\w.-]*)/)?\w[\w.-]*)(?::(?P<config>[\w.-]+))?", re.ASCII)
_COMMIT = re.compile("[0-9a-f]{40}")
_RENAMED = {"squad": "rajpurkar/squad", "squad_v2": "rajpurkar/squad_v2"}


def is_hub_name(source: str) -> bool:
    """False for anything that looks like a path, so that a mistyped path is reported as one."""
    match = _NAME.fullmatch(source)
    # A near miss such as `.jsnol` is a file's extension too.
    is_file = is_markdown(source) or difflib.get_close_matches(data_suffix(source), _FILE_SUFFIXES, cutoff=0.75)
    if not match or is_file or os.path.lexists(source):
        return False
    return not (match["owner"] and os.path.isdir(match["owner"]))


def full_name(source: str) -> str:
    return _RENAMED.get(source, source)


def load_from_hub(source: str, split: str | None, options: Options) -> AnyDataset:
    """One split, or all of them. No loading script is run, though `datasets` 3 would offer to."""
    from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES

    repository, _, config = source.partition(":")
    # Given no files, such a reader loads the working folder. Of the others, `pandas` unpickles.
    if repository in _PACKAGED_DATASETS_MODULES and not (source == "text" and options.data_files):
        raise OptionError(
            f"{source!r} names a reader of `datasets`, not a data set. Pass the path of your files as the source, "
            "or pass 'json', 'csv', 'parquet', 'arrow' or 'text' with data_files=."
        )
    try:
        return with_retries(lambda: _load(full_name(repository), config or None, split, options))
    except SourceNotFoundError:
        raise
    except Exception as error:  # The client's errors have no common base. They may quote secrets, so none is chained.
        detail = without_secrets(f"{type(error).__name__}: {error}", options.token)
        if repository in _PACKAGED_DATASETS_MODULES:
            raise SourceNotFoundError(f"The data_files cannot be read as text.\n{detail}") from None
        raise SourceNotFoundError(
            f"There is no file or folder {source!r} in {os.getcwd()}, and loading {full_name(source)!r} from the "
            f"Hugging Face Hub failed.{_remedy(detail, repository)}\n{detail}"
        ) from None


def _load(repository: str, config: str | None, split: str | None, options: Options) -> AnyDataset:
    """The two steps of `load_dataset`, taken apart since the first may pick the wrong cached copy."""
    from datasets import load_dataset_builder
    from datasets.packaged_modules.cache.cache import Cache

    runs_scripts = "trust_remote_code" in inspect.signature(load_dataset_builder).parameters
    builder = load_dataset_builder(
        repository,
        config,
        revision=options.revision,
        token=options.token,
        data_files=data_files_by_split(options) or None,
        **({"trust_remote_code": False} if runs_scripts else {}),
        # Only the text reader is given this option.
        **({"encoding": options.encoding} if options.encoding else {}),
    )
    if isinstance(builder, Cache):
        builder = _cached_revision(builder, repository, options.revision)
    if options.streaming:
        return builder.as_streaming_dataset(split=split)
    builder.download_and_prepare()
    return builder.as_dataset(split=split)


def _cached_revision(latest: "DatasetBuilder", repository: str, revision: str | None) -> "DatasetBuilder":
    """The cached copy of a revision. When the hub fails, `datasets` takes its latest copy, of any revision."""
    from huggingface_hub.constants import HF_HUB_CACHE

    commit = revision or "main"
    # The hub's client notes here which commit a branch or tag stood for.
    ref = Path(HF_HUB_CACHE, f"datasets--{repository.replace('/', '--')}", "refs", commit)
    if not _COMMIT.fullmatch(commit):
        commit = ref.read_text().strip() if ref.is_file() else ""
    copies = Path(latest.cache_dir).parent
    if commit and (copies / commit / "dataset_info.json").exists():
        place = {"config_name": copies.parent.name, "version": copies.name, "hash": commit}
        return type(latest)(repo_id=repository, dataset_name=latest.dataset_name, **place)
    if revision is None:
        return latest
    raise SourceNotFoundError(
        f"The revision {revision!r} of {repository!r} cannot be fetched from the Hugging Face Hub, and no cached copy "
        f"is known to be that revision. Run again once the hub can be reached, or pass revision={latest.hash!r} to "
        "use the copy that is cached."
    )


def data_files_by_split(options: Options) -> dict[str, list[str]]:
    """The data_files option as a list for each split. Files given without a split's name are training data."""
    if options.data_files is None:
        return {}
    given = options.data_files if isinstance(options.data_files, Mapping) else {"train": options.data_files}
    lists = {str(split): [files] if isinstance(files, str | os.PathLike) else files for split, files in given.items()}
    for files in lists.values() or [[]]:
        if not (isinstance(files, Sequence) and files and all(isinstance(each, str | os.PathLike) for each in files)):
            raise OptionError(
                "data_files must be a path or pattern, a list of one or more, or a dict of them by split."
            )
    return {split: [os.fspath(each) for each in files] for split, files in lists.items()}


def _remedy(message: str, repository: str) -> str:
    if "trust_remote_code" in message or "Dataset scripts" in message:
        return " It needs a loading script, and those are never run. Load it yourself, and pass the Dataset."
    if re.search("Feature type .* not found", message):
        return (
            " A newer release of `datasets` wrote it (the type List needs 4.0). Upgrade `datasets`, "
            "or download the files and pass their folder."
        )
    if re.search(r"gated|authenticat|cannot be accessed|Unauthorized|\b40[13]\b", message):
        return " If it is private or gated, pass token= or run `hf auth login`."
    return f" Name a configuration as '{repository}:NAME'." if "config" in message.lower() else ""
