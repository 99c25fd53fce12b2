"""What a file's name says of its kind."""

import difflib
import os
import re

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather", ".npy")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MARKDOWN_SUFFIXES = (".md", ".markdown")
TEXT_SUFFIXES = (".txt", *MARKDOWN_SUFFIXES)
TEXT_RANK = 2
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_OTHER_SUFFIXES = (".txt", ".xlsx", ".xls", ".zip")
_SAVED = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Office keeps a lock file, ~$name, beside an open workbook.
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__[^/]*/)")
_PAPERWORK = re.compile(
    r"(read_?me|licen[cs]e|copying|changelog|(md5|sha\d*|check)sums?)(?![a-z])"
    # A document's title may start with these words too: requirements-dev.txt, but notice_to_tenants.txt.
    r"|(notice|citation|authors|requirements|constraints)([\W_][a-z\d]{1,5})?\."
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
    suffix = data_suffix(path)
    return is_markdown(path) or bool(difflib.get_close_matches(suffix, DATA_SUFFIXES + _OTHER_SUFFIXES, cutoff=0.75))


def is_markdown(path: str) -> bool:
    return data_suffix(path) in MARKDOWN_SUFFIXES


def is_paperwork(path: str) -> bool:
    """A README, a licence or the like."""
    return bool(_PAPERWORK.match(os.path.basename(path).lower()))


def is_surely_paperwork(path: str) -> bool:
    """LICENSE.txt, but not license_plates.txt."""
    return (
        data_suffix(path) in TEXT_SUFFIXES and os.path.basename(path).partition(".")[0].isalpha() and is_paperwork(path)
    )


def is_hidden(path: str) -> bool:
    return bool(_HIDDEN.search(path))


def data_rank(path: str) -> int | None:
    """0 for the usual kinds. A higher rank may be a note, an original or an archive kept beside the data."""
    name, suffix = os.path.basename(path), data_suffix(path)
    if name in _SAVED:
        return None
    if suffix in DATA_SUFFIXES:
        return int(name.lower().endswith(".xz"))
    return None if is_paperwork(name) else {".xlsx": 1, ".txt": TEXT_RANK}.get(suffix)


def may_be_data(path: str) -> bool:
    """For a file that has no rank."""
    name = os.path.basename(path).lower()
    return bool(_DATA_ELSEWHERE.search(name)) and not (_SIDECAR.search(name) or name in _SAVED - {"state.json"})
