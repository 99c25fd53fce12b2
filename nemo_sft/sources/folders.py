"""Which files of a folder or glob are read, judged by their names, and what the user is told about the others.

With the default split:

| File | Read | Warning |
| --- | --- | --- |
| `train.jsonl`, or no split's name | yes | no |
| Plainly another split: `test.jsonl`, `eval/a.csv`, `math_test.jsonl` beside `math_train.jsonl` | no | no |
| Probably another: `unit_test_writing.jsonl`, `testset.jsonl`, `heldout.jsonl` | no | yes |
| Possibly another: `unit_tests.jsonl`, `MathTest.jsonl`, `train/web_dev.jsonl` | yes | yes |
| Data of a lesser or unknown kind: `.xlsx` or `.txt` beside `.jsonl`, `more.zip` | no | yes |
| Hidden files, a README, a licence, scripts, and `.md` beside files of rows | no | no |
"""

import json
import os
import re
from collections.abc import Collection, Iterable

from nemo_sft.core.errors import Origin, Problem, SFTDataError, SourceNotFoundError
from nemo_sft.sources.files import DATA_SUFFIXES, TEXT_SUFFIXES, DataFile, LocalStorage, data_suffix, is_markdown
from nemo_sft.sources.splits import (
    NamedSplit,
    are_named_as_splits,
    choose_split,
    is_plainly_named,
    named_splits,
    names_split,
    standard_name,
)
from nemo_sft.sources.urls import RemoteStorage

Storage = LocalStorage | RemoteStorage

_TEXT_RANK = 2
# The files in which `datasets` describes a data set.
_SAVED = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
# Office keeps a lock file, ~$name, beside an open workbook.
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__[^/]*/)")
_PAPERWORK = re.compile(
    r"(read_?me|licen[cs]e|copying|changelog|(md5|sha\d*|check)sums?)(?![a-z])"
    # A document's title may start with these words too: requirements-dev.txt, but notice_to_tenants.txt.
    r"|(notice|citation|authors|requirements|constraints)([\W_][a-z\d]{1,5})?\."
)
# Data under a name or of a kind that is not read, such as old.jsonl.bak or more.zip.
_UNREAD_DATA = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(?![a-z])|^(train|data|part|shard)[-_\d]*$"
    r"|\.(jsonlines|jl|json5|jsnol|josnl?|jsn|tab|psv|ipc|xls[mb]?|ods|xml|avro|orc|pkl|pickle|npz|h5|hdf5|db|sqlite3?"
    r"|tfrecords?|zip|tar|tgz|7z|rar|gz|zst|bz2|xz|lzma|lz4|br)$"
)
_SIDECAR = re.compile(r"\.(md5|sha\d*|crc|lock|idx|dvc|md|py)$|\.idx\.")
_NUMBERS = re.compile(r"(\d+)")

_MOST_FOR_A_REASON = 8
_LIST_THEM = "pass the files that you want as a list or a pattern"
_TO_READ = f"If it is data, {_LIST_THEM}; if not, move it away."


class Notices:
    """The files that are left out of a source, and the warnings about its files and splits.

    One term of `train+test` may read what another leaves out, so the results take the names of the files that are read.
    """

    def __init__(self) -> None:
        self._left_out: dict[str, str] = {}
        self._if_unread: dict[str, Problem] = {}
        self._given: list[Problem] = []

    def warn(self, name: str, reason: str, detail: str) -> None:
        self._given.append(Problem(Origin(name), reason, detail))

    def leave_out(self, name: str, why: str, reason: str = "", remedy: str = "") -> None:
        """Record why a file is not read. With a `reason`, the user is warned too."""
        self._left_out.setdefault(name, why)
        if reason:
            self._if_unread.setdefault(name, Problem(Origin(name), reason, f"It is left out: {why}. {remedy}"))

    def split_unused(self, name: str, split: str | None) -> None:
        """Warn that a split's name selects nothing. `train` is exempt, since some factories ask for it by default."""
        if split and standard_name(split) != "train":
            detail = (
                f"It has no splits to choose from, so the name {split!r} in split= selects nothing and its rows are "
                "read whatever split they are. Leave the name out, take a slice such as split='[90%:]', or pass a "
                "folder or DatasetDict that has that split."
            )
            self.warn(name, "split_unused", detail)

    def left_out(self, read: Collection[str]) -> list[tuple[str, str]]:
        return sorted(item for item in self._left_out.items() if item[0] not in read)

    def warnings(self, read: Collection[str]) -> list[Problem]:
        """The warnings: a few for each reason, however many files there are. Numbered shards count as one."""
        unread = (notice for name, notice in self._if_unread.items() if name not in read)
        by_reason: dict[str, dict[str, list[Problem]]] = {}
        for notice in dict.fromkeys([*self._given, *unread]):
            groups = by_reason.setdefault(notice.reason, {})
            shape = _NUMBERS.sub("0", notice.origin.source)
            is_room = shape in groups or len(groups) < _MOST_FOR_A_REASON
            groups.setdefault(shape if is_room else "", []).append(notice)
        return [_merged(group) for groups in by_reason.values() for group in groups.values()]


def _merged(group: list[Problem]) -> Problem:
    first = group[0]
    others = list(dict.fromkeys(each.origin.source for each in group))[1:]
    if not others:
        return first
    names = ", ".join(others[:3]) + (f" and {len(others) - 3:,} more" if len(others) > 3 else "")
    return first._replace(detail=f"{first.detail} Likewise: {names}.")


class FileChooser:
    """Chooses the files at one path. `is_split_settled` says that data_files has already chosen the split's files."""

    def __init__(
        self, storage: Storage, notices: Notices, split: str | None, is_split_settled: bool, sample_by: str | None
    ) -> None:
        self._storage, self._notices, self._sample_by = storage, notices, sample_by
        self._split, self._is_split_settled = split, is_split_settled

    def paths(self, path: str) -> list[str]:
        storage = self._storage
        if storage.exists(path):
            return self._in_folder(path, self._split) if storage.is_folder(path) else self._as_given(path, [path])
        matches = sorted(self._matches(path), key=_natural_order)
        folders = dict.fromkeys(filter(storage.is_folder, matches))
        files = [match for match in matches if match not in folders]
        # `data/*` means the data files there, not the README too.
        if path.endswith("*"):
            files = self._of_pattern(path, files, folders)
        elif self._sample_by != "line" and not all(map(_is_surely_paperwork, files)):
            for file in filter(_is_surely_paperwork, files):
                self._leave_out_kind(file, file.rpartition("/")[2])
            files = [file for file in files if not _is_surely_paperwork(file)]
        if files:
            self._leave_out_folders(folders if "**" not in path else (), files)
            return self._as_given(path, files)
        if folders:
            return [file for folder in folders for file in self._in_folder(folder, self._split)]
        raise SourceNotFoundError(storage.not_found(path))

    def _matches(self, pattern: str) -> list[str]:
        """A pattern's matches. A bracket is part of a name where there is such a name: `export [May]/part[12].csv`."""
        spellings = (pattern.replace("[", "[[]", literal) for literal in range(pattern.count("["), -1, -1))
        return next(filter(None, map(self._storage.glob, spellings)), [])

    def _ranks(self, paths: list[str]) -> dict[str, int]:
        """The files that may be data, each with its rank. Markdown is a note beside anything but other text."""
        ranks = {path: rank for path in paths if (rank := _data_rank(path)) is not None}
        texts = {path: rank for path, rank in ranks.items() if rank == _TEXT_RANK}
        markdown = {path: _TEXT_RANK for path in paths if is_markdown(path) and not _is_surely_paperwork(path)}
        is_all_text = len(texts) == len(ranks) and (bool(texts) or not any(map(_may_be_data, paths)))
        is_text_wanted = is_all_text or self._sample_by == "document"
        return (texts | markdown if is_text_wanted else {}) or ranks

    def _of_pattern(self, pattern: str, files: list[str], folders: Collection[str]) -> list[str]:
        """The files of the best kind among the matches of a pattern that ends in `*`."""
        ranks = self._ranks([file for file in files if not file.rpartition("/")[2].startswith("~$")])
        best = min(ranks.values(), default=0)
        # Beside folders of better data, the files are notes.
        better = range(_TEXT_RANK + 1 if all(map(is_markdown, ranks)) else 1)
        within = (path for folder in folders for path in self._storage.walk(folder) if not _HIDDEN.search(path))
        if best and "**" not in pattern and any(_data_rank(path) in better for path in within):
            best = 0
        for file in files:
            if ranks.get(file) != best:
                self._leave_out_kind(file, file.rpartition("/")[2])
        if pattern.endswith("/*") and isinstance(self._storage, LocalStorage):
            for hidden in self._matches(pattern[:-1] + ".*"):
                self._notices.leave_out(self._storage.name(hidden), "it is hidden")
        return [file for file in files if ranks.get(file) == best]

    def _leave_out_folders(self, folders: Iterable[str], files: list[str]) -> None:
        rank = max(self._ranks(files).values(), default=0)
        for folder in folders:
            within = self._ranks([path for path in self._storage.walk(folder) if not _HIDDEN.search(path)])
            reason = "folder_not_read" if any(each <= rank for each in within.values()) else ""
            remedy = "To read its files too, pass the folder above it, or write ** in the pattern."
            self._notices.leave_out(self._storage.name(folder), "it is a folder among matching files", reason, remedy)

    def _as_given(self, location: str, paths: list[str]) -> list[str]:
        """The named or matched files, all of which are read. A name that suggests another split gives a warning."""
        if self._is_split_settled:
            return paths
        if self._split and standard_name(self._split) != "train":
            if not all(names_split(self._storage.name(path), self._split) for path in paths):
                self._notices.split_unused(self._storage.name(location), self._split)
        elif len(paths) > 1:
            start = re.split(r"[*?\[]", location)[0].rfind("/") + 1
            splits = _splits([path[start:] for path in paths], None)
            held_out = [path for path in paths if splits[path[start:]] != ("train", None)]
            detail = (
                "Its name suggests held-out data, but it is read with the other files that the pattern matches. "
                "Narrow the pattern, pass the folder, or list the files that you want."
            )
            for path in held_out if len(held_out) < len(paths) else ():
                self._notices.warn(self._storage.name(path), "held_out_name", detail)
        return paths

    def _in_folder(self, folder: str, wanted: str | None) -> list[str]:
        storage = self._storage
        prefix, name, within = storage.prefix(folder), storage.name(folder), storage.walk(folder)
        if "dataset_dict.json" in within:
            chosen = choose_split(wanted, _saved_field(storage.file(prefix + "dataset_dict.json"), "splits"), name)
            for path in within:
                if not path.startswith(f"{chosen}/"):
                    self._notices.leave_out(storage.name(prefix + path), f"it is not in the saved split {chosen!r}")
            return self._of_saved(prefix + chosen)
        if "state.json" in within and "dataset_info.json" in within:
            if wanted and not self._is_split_settled and not names_split(name.rstrip("/"), wanted):
                self._notices.split_unused(name, wanted)
            return self._of_saved(folder)
        return [prefix + path for path in self._of_split(prefix, name, sorted(within, key=_natural_order), wanted)]

    def _of_saved(self, folder: str) -> list[str]:
        """The files of rows in a folder that `save_to_disk` wrote."""
        prefix = self._storage.prefix(folder)
        names = [entry["filename"] for entry in _saved_field(self._storage.file(prefix + "state.json"), "_data_files")]
        for path in sorted(set(self._storage.walk(folder)).difference(names)):
            # `map` leaves its results beside the data.
            is_data = _data_rank(path) is not None and not _HIDDEN.search(path) and not path.endswith(".arrow")
            why = "it is not among the rows that save_to_disk wrote"
            self._notices.leave_out(
                self._storage.name(prefix + path), why, "file_not_read" if is_data else "", _TO_READ
            )
        return [prefix + name for name in names]

    def _of_split(self, prefix: str, name: str, within: list[str], wanted: str | None) -> list[str]:
        """The files of a split, among the relative paths `within` the folder that is shown as `name`."""
        if not (ranks := self._ranks([path for path in within if not _HIDDEN.search(path)])):
            kinds = ", ".join([*DATA_SUFFIXES, ".xlsx", ".txt"])
            raise SourceNotFoundError(
                f"The folder {name} has no data files ({kinds}), and is not one of Markdown documents alone. "
                "For documents of another kind, or among other files, pass a pattern such as '**/*.rst' with "
                'sample_by="document".'
            )
        splits, best = _splits(ranks, wanted), min(ranks.values())
        # `test.txt` can be a split beside `train.jsonl`; `notes.txt` cannot.
        may_name = {path for path, each in splits.items() if not each.doubt and (wanted or each.split == "train")}
        eligible = {path for path in ranks if ranks[path] == best or (path in may_name and is_plainly_named(path))}
        chosen = choose_split(wanted, sorted({splits[path].split for path in eligible}), f"The folder {name}")
        best = min(ranks[path] for path in eligible if splits[path].split == chosen)
        passed_over = {
            path for path in ranks if splits[path].split == chosen and (ranks[path] != best or path not in eligible)
        }
        paths = []
        for path in within:
            if path not in splits or path in passed_over:
                self._leave_out_kind(prefix + path, path)
                continue
            (split, doubt), shown = splits[path], self._storage.name(prefix + path)
            if split != chosen:
                why = f"the name {doubt!r} puts it in the split {split!r}" if doubt else f"it is in the split {split!r}"
                reason = "doubtful_split" if doubt and chosen == "train" else ""
                remedy = f"To train on it, rename it or {_LIST_THEM}; to confirm, move it to a folder named 'test'."
                self._notices.leave_out(shown, why, reason, remedy)
                continue
            paths.append(path)
            if doubt:
                detail = f"It is read as part of the split {split!r}, but the name {doubt!r} leaves that in doubt."
                self._notices.warn(shown, "doubtful_split", f"{detail} Rename it, or {_LIST_THEM}.")
        return paths

    def _leave_out_kind(self, path: str, relative: str) -> None:
        """Record a file that is not read because of its kind."""
        name = self._storage.name(path)
        if _HIDDEN.search(relative):
            self._notices.leave_out(name, "it is hidden")
        elif _data_rank(relative) is not None and self._sample_by == "document":
            self._notices.leave_out(name, "sample_by reads only text files", "file_not_read", _TO_READ)
        elif _data_rank(relative) is not None:
            why = "a .txt, .xlsx or .xz file is not read beside data files of other kinds"
            self._notices.leave_out(name, why, "file_not_read", _TO_READ)
        elif _may_be_data(relative):
            remedy = "If it is data, unpack or convert it and name it .jsonl, .csv or .parquet; if not, move it away."
            self._notices.leave_out(name, "files of this kind or name are not read", "file_not_read", remedy)
        else:
            self._notices.leave_out(name, "it is not a data file")


def _data_rank(path: str) -> int | None:
    """How surely a file is data: 0 for the usual kinds, 1 for .xlsx and .xz, 2 for .txt, and None for others.

    Only a folder's best rank is read, since the rest may be originals, archives or notes kept beside the data.
    """
    name, suffix = os.path.basename(path), data_suffix(path)
    if name in _SAVED:
        return None
    if suffix in DATA_SUFFIXES:
        return int(name.lower().endswith(".xz"))
    return None if _is_paperwork(name) else {".xlsx": 1, ".txt": _TEXT_RANK}.get(suffix)


def _may_be_data(path: str) -> bool:
    """Whether a file that has no rank deserves a warning."""
    name = os.path.basename(path).lower()
    return bool(_UNREAD_DATA.search(name)) and not (_SIDECAR.search(name) or name in _SAVED - {"state.json"})


def _is_paperwork(path: str) -> bool:
    """Whether a name starts as that of a README, a licence or the like."""
    return bool(_PAPERWORK.match(os.path.basename(path).lower()))


def _is_surely_paperwork(path: str) -> bool:
    """True for LICENSE.txt, but not for license_plates.txt."""
    return (
        data_suffix(path) in TEXT_SUFFIXES
        and os.path.basename(path).partition(".")[0].isalpha()
        and _is_paperwork(path)
    )


def _splits(paths: Collection[str], wanted: str | None) -> dict[str, NamedSplit]:
    """Each path's split. A Markdown file's name is a title, so only its folder can put `evaluation.md` in a split.

    Folders of documents are topics too, such as `dev/` or `testing/`, unless one of them is `train/`.
    """
    has_titles, has_train = not are_named_as_splits(paths), any("/train/" in f"/{path}" for path in paths)

    def folder_of(path: str) -> str:
        is_split = has_train or path.partition("/")[0] in ("test", "validation", wanted)
        return path[: path.rfind("/") + 1] if is_split else ""

    names = {path: folder_of(path) if has_titles and is_markdown(path) else path for path in paths}
    splits = named_splits(set(names.values()), wanted)
    return {path: splits[name] for path, name in names.items()}


def _saved_field(file: DataFile, name: str) -> list:
    with file.open() as (content, _):
        text = content.read()
    try:
        return json.loads(text)[name]
    except (ValueError, KeyError, TypeError) as error:
        message = f"{file.name} is not as save_to_disk writes it ({error!r}). Save the data set again."
        raise SFTDataError(message) from None


def _natural_order(path: str) -> tuple[list, str]:
    """A sort key that puts part-2 before part-10."""
    pieces: list = _NUMBERS.split(path)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, path
