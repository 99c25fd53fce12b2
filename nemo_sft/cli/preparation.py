"""Filling the cache ahead of a job, and exporting what it holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from nemo_sft.audit.render.terminal import one_line, print_indented
from nemo_sft.audit.render.text_tables import amount, percent
from nemo_sft.core.options import Options
from nemo_sft.factories import make_sft_dataset
from nemo_sft.sources.sources import open_source
from nemo_sft.sources.urls import shown_name
from nemo_sft.store.reports import read_report
from nemo_sft.tokenization.loading import load_tokenizer

_COUNTS = ("rows_read", "rows_kept", "rows_dropped", "rows_truncated", "examples", "tokens", "supervised_tokens")


def prepare_sources(sources: Sequence[str], tokenizer: str, trust_remote_code: bool, options: dict[str, Any]) -> list:
    """One dataset, and so one cache entry, for each source."""
    parsed = Options(**options)
    # A mistyped last source should not have to wait for the others to be built.
    for source in sources:
        open_source(source, parsed)
    loaded = load_tokenizer(tokenizer, trust_remote_code=trust_remote_code)
    return [make_sft_dataset(source, loaded, **options) for source in sources]


def describe_prepared(source: str, dataset: Any) -> dict[str, Any]:
    report = read_report(dataset)
    return {
        "name": shown_name(source),
        "cache": str(Path(dataset.cache_files[0]["filename"]).parent),
        **{name: getattr(report, name) for name in _COUNTS},
        "dropped": report.reasons,
        "notes": report.notes,
    }


def export_packs(datasets: list, path: Path, seq_length: int, mask_alignment: Any, seed: int) -> dict[str, Any]:
    from datasets import concatenate_datasets

    from nemo_sft.store.packed_files import write_packed_parquet

    joined = concatenate_datasets(datasets)
    packs = write_packed_parquet(joined, path, seq_length, mask_alignment=mask_alignment, seed=seed)
    return {"path": str(path), "packs": packs}


def print_prepared(console: Console, sources: list[dict[str, Any]], export: dict[str, Any] | None) -> None:
    for source in sources:
        console.print(Text.assemble(("✓ Prepared ", "bold green"), (one_line(source["name"]), "bold")), soft_wrap=True)
        counts = {f"dropped ({reason})": count for reason, count in source["dropped"].items()} | source["notes"]
        fates = "".join(f", {count:,} {name.replace('_', ' ')}" for name, count in counts.items())
        print_indented(console, Text(f"{amount(source['rows_read'], 'row')}: {source['rows_kept']:,} kept{fates}"), 2)
        tokens, supervised = source["tokens"], source["supervised_tokens"]
        console.print(f"  {amount(tokens, 'token')}: {supervised:,} supervised ({percent(supervised / tokens)})")
        console.print(Text(f"  {one_line(source['cache'])}", "dim"), soft_wrap=True)
    if export:
        done = f"{amount(export['packs'], 'pack')} to {one_line(export['path'])}"
        console.print(Text.assemble(("✓ Exported ", "bold green"), done), soft_wrap=True)
