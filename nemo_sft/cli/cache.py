"""`nemo-sft cache`: list, verify and prune."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nemo_sft.cli.output import NOT_FIT, explained, write_json
from nemo_sft.core.errors import OptionError, amount

if TYPE_CHECKING:
    from nemo_sft.store.cache import EntryFacts

_KEY_SHOWN = 8
_SECONDS_A_DAY = 86_400


def _shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(command)
    return click.option("--cache-dir", metavar="FOLDER", help="The cache, if it is not the usual one.")(command)


@click.group(invoke_without_command=True)
@_shared_flags
@click.pass_context
def cache(context: click.Context, **flags: Any) -> None:
    """List, verify and prune prepared data.

    With no command, it lists. A KEY is the start of an entry's key, as listed.
    """
    if context.invoked_subcommand is None:
        context.invoke(list_command, **flags)
    else:  # The flags may stand before the command too.
        context.default_map = {context.invoked_subcommand: {name: value for name, value in flags.items() if value}}


@cache.command("list")
@_shared_flags
def list_command(cache_dir: str | None, as_json: bool) -> None:
    """Show each entry's source, tokenizer, size, last use and state."""
    with explained(as_json):
        root, entries = _entries(cache_dir)
    if as_json:
        write_json(sys.stdout, {"ok": True, "cache": str(root), "entries": list(map(_document, entries))})
        return
    for entry in entries:
        state = entry.state + ", in use" * bool(entry.in_use)
        state += ", perhaps in use elsewhere" * (entry.in_use is None and entry.state != "other release")
        length = f", seq_length {entry.seq_length:,}" if entry.seq_length else ""
        examples = "" if entry.examples is None else f", {amount(entry.examples, 'example')}"
        _say(_title(entry))
        if entry.tokenizer:
            _say(f"  tokenizer {entry.tokenizer}{length}{examples}")
        _say(f"  {_size([entry])}, last used {datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}, {state}")
    _say(f"{_count(entries)}, {_size(entries)}, in {root}")


@cache.command()
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@_shared_flags
def verify(keys: tuple[str, ...], cache_dir: str | None, as_json: bool) -> None:
    """Read entries in full, and compare their checksums.

    Exits with 1 if a file is damaged. The next run that needs that file builds it again.
    """
    from nemo_sft.store.cache import damaged_files

    with explained(as_json):
        entries = [entry for entry in _entries(cache_dir, keys)[1] if entry.state != "other release"]
        found = {entry: damaged_files(entry) for entry in entries}
    damaged = [entry for entry in entries if found[entry]]
    if as_json:
        documents = [_document(entry) | {"damaged": files} for entry, files in found.items()]
        write_json(sys.stdout, {"ok": not damaged, "entries": documents})
    else:
        for entry in damaged:
            _say(f"{_title(entry)}: damaged or missing: {', '.join(found[entry])}")
        verdict = f"{len(damaged):,} damaged. The next run that needs those files builds them again"
        _say(f"Verified {_count(entries)}: {verdict if damaged else 'nothing is damaged'}.")
    sys.exit(NOT_FIT if damaged else 0)


@cache.command()
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@click.option("--older-than", type=click.FloatRange(0), metavar="DAYS", help="Entries last used longer ago than this.")
@click.option("--unfinished", is_flag=True, help="Entries whose preparation did not finish.")
@click.option("--all", "everything", is_flag=True, help="All entries.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@_shared_flags
def prune(
    keys: tuple[str, ...],
    older_than: float | None,
    unfinished: bool,
    everything: bool,
    dry_run: bool,
    cache_dir: str | None,
    as_json: bool,
) -> None:
    """Remove the entries that meet all the conditions given, but never one that is in use."""
    from nemo_sft.store.cache import remove_entry, sweep

    with explained(as_json):
        if not (keys or unfinished or everything or older_than is not None):
            raise OptionError("Say what to remove: a KEY, --older-than DAYS, --unfinished or --all.")
        root, entries = _entries(cache_dir, keys)
        removed: list[EntryFacts] = []
        kept: dict[EntryFacts, str] = {}
        for entry in entries:
            too_recent = older_than is not None and time.time() - entry.last_used < older_than * _SECONDS_A_DAY
            if too_recent or (unfinished and entry.state != "unfinished"):
                continue
            if entry.in_use is None and not keys:
                user = "another release" if entry.state == "other release" else "a job of another machine or user"
                kept[entry] = f"{user} may be using it. Name its key to remove it"
            elif entry.in_use or not (dry_run or remove_entry(entry)):
                kept[entry] = "it is in use, or you may not change it"
            else:
                removed.append(entry)
        if not dry_run:
            sweep(root)
    if as_json:
        left = [_document(entry) | {"reason": reason} for entry, reason in kept.items()]
        write_json(sys.stdout, {"ok": True, "dry_run": dry_run, "removed": list(map(_document, removed)), "kept": left})
        return
    done = "Would remove" if dry_run else "Removed"
    for entry in removed:
        _say(f"{done} {_title(entry)}")
    for entry, reason in kept.items():
        _say(f"Kept {_title(entry)}: {reason}.")
    _say(f"{done} {_count(removed)}, {_size(removed)}.")


def _entries(cache_dir: str | None, keys: Sequence[str] = ()) -> tuple[Path, list["EntryFacts"]]:
    from nemo_sft.store.cache import cache_root, list_entries

    root = cache_root(cache_dir)
    if cache_dir and not root.is_dir():
        raise OptionError(f"There is no folder {root}.")
    entries = list_entries(root)
    for key in keys:
        if not key or sum(entry.key.startswith(key) for entry in entries) != 1:
            raise OptionError(f"{key!r} must start the key of exactly one entry in {root}. See `nemo-sft cache list`.")
    return root, [entry for entry in entries if not keys or entry.key.startswith(tuple(keys))]


def _document(entry: "EntryFacts") -> dict[str, Any]:
    when = datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="seconds")
    return entry._asdict() | {"last_used": when}


def _title(entry: "EntryFacts") -> str:
    others = f" and {entry.files - 1:,} more" if entry.files and entry.files > 1 else ""
    return f"{entry.key[:_KEY_SHOWN]}  {entry.source or 'unknown source'}{others}"


def _count(entries: Sequence["EntryFacts"]) -> str:
    return "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"


def _size(entries: Sequence["EntryFacts"]) -> str:
    from rich.filesize import decimal

    return decimal(sum(entry.bytes for entry in entries))


def _say(line: str) -> None:
    from nemo_sft.audit.render.terminal import one_line

    click.echo(one_line(line))
