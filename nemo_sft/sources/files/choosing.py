"""Which files of a folder or glob are read, with an account of the others."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Protocol

from nemo_sft.core.errors import SFTDataError, SourceNotFoundError
from nemo_sft.sources.files.data_file import DataFile
from nemo_sft.sources.files.file_names import (
    DATA_SUFFIXES,
    TEXT_RANK,
    data_rank,
    is_hidden,
    is_markdown,
    is_paperwork,
    is_surely_paperwork,
    may_be_data,
)
from nemo_sft.sources.files.local import LocalStorage
from nemo_sft.sources.files.split_names import (
    NamedSplit,
    are_named_as_splits,
    is_plainly_named,
    named_splits,
    names_split,
)
from nemo_sft.sources.notices import Ledger
from nemo_sft.sources.splits import choose_split, standard_name

_NUMBERS = re.compile(r"(\d+)")
_LIST_THEM = "pass the files that you want as a list or a pattern"
_TO_READ = f"If it is data, {_LIST_THEM}; if not, move it away."


class Storage(Protocol):
    """Where files are kept. Paths are in the storage's own spelling; `name` gives the one to show."""

    def name(self, path: str) -> str: ...

    def exists(self, path: str) -> bool: ...

    def is_folder(self, path: str) -> bool: ...

    def glob(self, pattern: str) -> list[str]: ...

    def prefix(self, folder: str) -> str:
        """What goes before a relative path to place it in the folder."""

    def walk(self, folder: str) -> list[str]:
        """The relative paths of the files below a folder. A hidden folder may stand for its files, as `.git/`."""

    def file(self, path: str) -> DataFile: ...

    def not_found(self, path: str) -> str: ...


class FileChooser:
    """Goes by names alone. `is_split_settled` says that data_files has already chosen the files of the split."""

    def __init__(
        self, storage: Storage, ledger: Ledger, split: str | None, is_split_settled: bool, sample_by: str | None
    ) -> None:
        self._storage, self._ledger, self._sample_by = storage, ledger, sample_by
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
        elif self._sample_by != "line" and not all(map(is_surely_paperwork, files)):
            for file in filter(is_surely_paperwork, files):
                self._leave_out_kind(file, file.rpartition("/")[2])
            files = [file for file in files if not is_surely_paperwork(file)]
        if files:
            self._leave_out_folders(folders if "**" not in path else (), files)
            return self._as_given(path, files)
        if folders:
            return [file for folder in folders for file in self._in_folder(folder, self._split)]
        raise SourceNotFoundError(storage.not_found(path))

    def _matches(self, pattern: str) -> list[str]:
        """A bracket is part of a name where there is such a name, as in `export [May]/part[12].csv`."""
        spellings = (pattern.replace("[", "[[]", literal) for literal in range(pattern.count("["), -1, -1))
        return next(filter(None, map(self._storage.glob, spellings)), [])

    def _ranks(self, paths: list[str]) -> dict[str, int]:
        """The files that may be data. Markdown is a note beside anything but other text."""
        ranks = {path: rank for path in paths if (rank := data_rank(path)) is not None}
        texts = {path: rank for path, rank in ranks.items() if rank == TEXT_RANK}
        markdown = {path: TEXT_RANK for path in paths if is_markdown(path) and not is_paperwork(path)}
        is_all_text = len(texts) == len(ranks) and (bool(texts) or not any(map(may_be_data, paths)))
        is_text_wanted = is_all_text or self._sample_by == "document"
        return (texts | markdown if is_text_wanted else {}) or ranks

    def _of_pattern(self, pattern: str, files: list[str], folders: Collection[str]) -> list[str]:
        ranks = self._ranks([file for file in files if not file.rpartition("/")[2].startswith("~$")])
        best = min(ranks.values(), default=0)
        # Beside folders of better data, the files are notes.
        better = range(TEXT_RANK + 1 if all(map(is_markdown, ranks)) else 1)
        within = (path for folder in folders for path in self._storage.walk(folder) if not is_hidden(path))
        if best and "**" not in pattern and any(data_rank(path) in better for path in within):
            best = 0
        for file in files:
            if ranks.get(file) != best:
                self._leave_out_kind(file, file.rpartition("/")[2])
        if pattern.endswith("/*") and isinstance(self._storage, LocalStorage):
            for hidden in self._matches(pattern[:-1] + ".*"):
                self._ledger.leave_out(self._storage.name(hidden), "it is hidden")
        return [file for file in files if ranks.get(file) == best]

    def _holds_data(self, folder: str, worst_rank: int) -> bool:
        ranks = self._ranks([path for path in self._storage.walk(folder) if not is_hidden(path)])
        return any(rank <= worst_rank for rank in ranks.values())

    def _leave_out_folders(self, folders: Iterable[str], files: list[str]) -> None:
        rank = max(self._ranks(files).values(), default=0)
        for folder in folders:
            reason = "folder_not_read" if self._holds_data(folder, rank) else ""
            remedy = "To read its files too, pass the folder above it, or write ** in the pattern."
            self._ledger.leave_out(self._storage.name(folder), "it is a folder among matching files", reason, remedy)

    def _as_given(self, location: str, paths: list[str]) -> list[str]:
        """A file, or what a pattern matches, is read whatever its name."""
        if self._is_split_settled:
            return paths
        if self._split and standard_name(self._split) != "train":
            if not all(names_split(self._storage.name(path), self._split) for path in paths):
                self._ledger.split_unused(self._storage.name(location), self._split)
        elif len(paths) > 1:
            start = re.split(r"[*?\[]", location)[0].rfind("/") + 1
            splits = _splits([path[start:] for path in paths], None)
            held_out = [path for path in paths if splits[path[start:]] != ("train", None)]
            detail = (
                "Its name suggests held-out data, but it is read with the other files that the pattern matches. "
                "Narrow the pattern, pass the folder, or list the files that you want."
            )
            for path in held_out if len(held_out) < len(paths) else ():
                self._ledger.notice(self._storage.name(path), "held_out_name", detail)
        return paths

    def _in_folder(self, folder: str, wanted: str | None) -> list[str]:
        storage = self._storage
        prefix, name, within = storage.prefix(folder), storage.name(folder), storage.walk(folder)
        if "dataset_dict.json" in within:
            chosen = choose_split(wanted, _saved_field(storage.file(prefix + "dataset_dict.json"), "splits"), name)
            for path in within:
                if not path.startswith(f"{chosen}/"):
                    self._ledger.leave_out(storage.name(prefix + path), f"it is not in the saved split {chosen!r}")
            return self._of_saved(prefix + chosen)
        if "state.json" in within and "dataset_info.json" in within:
            if wanted and not self._is_split_settled and not names_split(name.rstrip("/"), wanted):
                self._ledger.split_unused(name, wanted)
            return self._of_saved(folder)
        return [prefix + path for path in self._of_split(prefix, name, sorted(within, key=_natural_order), wanted)]

    def _of_saved(self, folder: str) -> list[str]:
        prefix = self._storage.prefix(folder)
        names = [entry["filename"] for entry in _saved_field(self._storage.file(prefix + "state.json"), "_data_files")]
        for path in sorted(set(self._storage.walk(folder)).difference(names)):
            # `map` leaves its results beside the data.
            is_data = data_rank(path) is not None and not is_hidden(path) and not path.endswith(".arrow")
            why = "it is not among the rows that save_to_disk wrote"
            self._ledger.leave_out(self._storage.name(prefix + path), why, "file_not_read" if is_data else "", _TO_READ)
        return [prefix + name for name in names]

    def _of_split(self, prefix: str, name: str, within: list[str], wanted: str | None) -> list[str]:
        if not (ranks := self._ranks([path for path in within if not is_hidden(path)])):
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
                self._ledger.leave_out(shown, why, reason, remedy)
                continue
            paths.append(path)
            if doubt:
                detail = f"It is read as part of the split {split!r}, but the name {doubt!r} leaves that in doubt."
                self._ledger.notice(shown, "doubtful_split", f"{detail} Rename it, or {_LIST_THEM}.")
        return paths

    def _leave_out_kind(self, path: str, relative: str) -> None:
        name = self._storage.name(path)
        if is_hidden(relative):
            self._ledger.leave_out(name, "it is hidden")
        elif data_rank(relative) is not None and self._sample_by == "document":
            self._ledger.leave_out(name, "sample_by reads only text files", "file_not_read", _TO_READ)
        elif data_rank(relative) is not None:
            why = "a .txt, .xlsx or .xz file is not read beside data files of other kinds"
            self._ledger.leave_out(name, why, "file_not_read", _TO_READ)
        elif may_be_data(relative):
            remedy = "If it is data, unpack or convert it and name it .jsonl, .csv or .parquet; if not, move it away."
            self._ledger.leave_out(name, "files of this kind or name are not read", "file_not_read", remedy)
        else:
            self._ledger.leave_out(name, "it is not a data file")


def _splits(paths: Collection[str], wanted: str | None) -> dict[str, NamedSplit]:
    """A Markdown file's name is a title, so only its folder can put `evaluation.md` in a split."""
    has_titles = not are_named_as_splits(paths)
    names = {path: path[: path.rfind("/") + 1] if has_titles and is_markdown(path) else path for path in paths}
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
    """part-2 comes before part-10."""
    pieces: list = _NUMBERS.split(path)
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, path
