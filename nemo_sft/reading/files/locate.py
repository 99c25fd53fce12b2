"""The files that a path, glob or folder stands for."""

import difflib
import glob
import json
import os
import re
from pathlib import Path

from nemo_sft.core.errors import SFTDataError, SourceNotFoundError
from nemo_sft.reading.splits import choose_split, standard_name

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2)$")
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather", ".npy")
_OTHER_SUFFIXES = (".txt", ".xlsx", ".xls", ".zip")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


def data_suffix(path: str) -> str:
    """The extension, less that of the compression."""
    return os.path.splitext(_COMPRESSED.sub("", path.lower()))[1]


def has_data_suffix(path: str) -> bool:
    """True for a near miss such as `.jsnol` too."""
    return bool(difflib.get_close_matches(data_suffix(path), _DATA_SUFFIXES + _OTHER_SUFFIXES, cutoff=0.75))


def find_files(source: str, split: str | None) -> list[str]:
    """A split's name chooses among a folder's files. A file or glob is taken as it is."""
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return _folder_files(Path(path), split)
    if os.path.exists(path):
        return [path]
    matches = sorted(glob.glob(path, recursive=True), key=_natural_order)
    if files := [match for match in matches if os.path.isfile(match) and _is_wanted(match, path)]:
        return files
    if folders := [match for match in matches if os.path.isdir(match)]:
        return [file for folder in folders for file in _folder_files(Path(folder), split)]
    raise SourceNotFoundError(_not_found(path))


def _is_wanted(match: str, pattern: str) -> bool:
    """`data/*` means the data files there, not the README too."""
    return not pattern.endswith("*") or _is_data(Path(match))


def _is_data(path: Path) -> bool:
    return data_suffix(path.name) in _DATA_SUFFIXES and path.name not in _METADATA


def _folder_files(folder: Path, split: str | None) -> list[str]:
    if (folder / "dataset_dict.json").is_file():
        names = _saved_field(folder / "dataset_dict.json", "splits")
        return _folder_files(folder / choose_split(split, names, str(folder)), None)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return [str(folder / entry["filename"]) for entry in _saved_field(folder / "state.json", "_data_files")]
    by_split: dict[str, list[str]] = {}
    for root, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        for path in (Path(root, name) for name in names if not name.startswith(".")):
            if _is_data(path):
                by_split.setdefault(_split_of(path.relative_to(folder), split), []).append(str(path))
    if not by_split:
        raise SourceNotFoundError(f"The folder {folder} has no data files ({', '.join(_DATA_SUFFIXES)}).")
    return sorted(by_split[choose_split(split, by_split, f"The folder {folder}")], key=_natural_order)


def _split_of(path: Path, wanted: str | None) -> str:
    """The first split named in a file's path. Files that name none are training data."""
    if wanted and not standard_name(wanted) and re.search(rf"(^|/){re.escape(wanted)}[-./]", path.as_posix()):
        return wanted
    return next(filter(None, map(standard_name, re.findall("[A-Za-z]+", str(path)))), "train")


def _saved_field(path: Path, name: str) -> list:
    try:
        return json.loads(path.read_bytes())[name]
    except (ValueError, KeyError, TypeError) as error:
        raise SFTDataError(f"{path} is not as save_to_disk writes it ({error!r}). Save the data set again.") from None


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """part-2 comes before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", path))], path


def _not_found(path: str) -> str:
    if "://" in path:
        return f"{path} is a URL. Download it first, or pass a datasets.Dataset loaded from it."
    if re.search(r"[*?\[]", path) and len(path) < 500:
        return f"No data file matches {path!r} (working folder: {os.getcwd()})."
    folder, name = os.path.split(path)
    close = difflib.get_close_matches(name, os.listdir(folder or "."), n=1) if os.path.isdir(folder or ".") else []
    hint = f" Did you mean {os.path.join(folder, close[0])!r}?" if close else ""
    return f"No such file or folder: {path[:500]!r} (working folder: {os.getcwd()}).{hint}"
