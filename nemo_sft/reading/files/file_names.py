"""What a file's name says of its kind."""

import difflib
import os
import re

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather", ".npy")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_OTHER_SUFFIXES = (".txt", ".xlsx", ".xls", ".zip")
_SAVED = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Office keeps a lock file, ~$name, beside an open workbook.
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__[^/]*/)")
_PAPERWORK = re.compile(
    r"(read_?me|licen[cs]e|copying|notice|changelog|citation|authors|requirements|constraints|(md5|sha\d*|check)sums?)"
    r"(?![a-z])"
)
_DATA_ELSEWHERE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(?![a-z])|^(train|data|part|shard)[-_\d]*$"
    r"|\.(jsonlines|jl|json5|jsnol|josnl?|jsn|tab|psv|ipc|xls[mb]?|ods|xml|avro|orc|pkl|pickle|npz|h5|hdf5|db|sqlite3?"
    r"|tfrecords?|zip|tar|tgz|7z|rar|gz|zst|bz2|xz|lzma|lz4|br)$"
)
_SIDECAR = re.compile(r"\.(md5|sha\d*|crc|lock|idx|dvc|md|py)$|\.idx\.")


def data_suffix(path: str) -> str:
    """The extension, less that of the compression."""
    return os.path.splitext(_COMPRESSED.sub("", path.lower()))[1]


def has_data_suffix(path: str) -> bool:
    """True for a near miss such as `.jsnol` too."""
    return bool(difflib.get_close_matches(data_suffix(path), DATA_SUFFIXES + _OTHER_SUFFIXES, cutoff=0.75))


def is_hidden(path: str) -> bool:
    return bool(_HIDDEN.search(path))


def data_rank(path: str) -> int | None:
    """0 for the usual kinds. A higher rank may be a note, an original or an archive kept beside the data."""
    name, suffix = os.path.basename(path), data_suffix(path)
    if name in _SAVED:
        return None
    if suffix in DATA_SUFFIXES:
        return int(name.lower().endswith(".xz"))
    return None if _PAPERWORK.match(name.lower()) else {".xlsx": 1, ".txt": 2}.get(suffix)


def may_be_data(path: str) -> bool:
    """For a file that has no rank."""
    name = os.path.basename(path).lower()
    return bool(_DATA_ELSEWHERE.search(name)) and not (_SIDECAR.search(name) or name in _SAVED - {"state.json"})
