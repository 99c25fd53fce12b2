"""A report's tables as text, for the terminal and the page alike."""

from typing import NamedTuple

from nemo_sft.audit.result import CheckReport

# Below this ratio of tokens, sharing prefixes gains less than timings vary.
_WORTH_SHARING = 1.05


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    # The row to stress.
    marked: int | None = None


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def sources_table(report: CheckReport) -> TextTable:
    rows = [
        [
            source.name + ("" if source.role == "train" else " [validation]"),
            f"{source.rows_read:,}",
            f"{source.rows_read - source.rows_kept:,}",
            f"{source.rows_truncated:,}",
            f"{source.tokens:,}",
            percent(source.supervised_share),
            percent(source.supervised_tokens / max(report.totals.supervised_tokens, 1)) * (source.role == "train"),
        ]
        for source in report.sources
    ]
    return TextTable(["source", "rows", "bad", "cut", "tokens", "supervised", "of loss"], rows)


def lengths_table(report: CheckReport) -> TextTable:
    found = {"tokens": report.lengths, "supervised": report.supervised_lengths}
    rows = [[name, *(f"{value:,}" for value in each.percentiles.values())] for name, each in found.items() if each]
    return TextTable(["", *(report.lengths.percentiles if report.lengths else ())], rows)


def packing_table(report: CheckReport) -> TextTable:
    rows = [
        [
            f"{packing.seq_length:,}" + " (yours)" * (packing.seq_length == report.seq_length),
            f"{packing.packs:,}",
            percent(packing.fill),
            percent(packing.padded_fill),
            f"{packing.rows_cut:,}",
            f"{packing.tokens_cut:,}",
        ]
        for packing in report.packings
    ]
    marked = next((i for i, packing in enumerate(report.packings) if packing.seq_length == report.seq_length), None)
    return TextTable(["seq_length", "packs", "fill", "if padded", "rows cut", "tokens cut"], rows, marked)


def sharing_sentence(report: CheckReport) -> str:
    if (found := report.sharing) is None:
        return ""
    scope = ""
    if found.examples < report.totals.examples:
        scope = f" That is for the first {amount(found.examples, 'example')}; all of them may share more."
    if found.ratio < _WORTH_SHARING:
        saved = percent(1 - found.cells / found.plain_cells)
        return f"share_prefixes=True would save little: {saved} of the tokens computed.{scope}"
    refusal = f" {report.model.no_trees}" if report.model and report.model.no_trees else ""
    return (
        f"share_prefixes=True would compute {found.ratio:.2f} times fewer tokens: {found.cells:,} instead of "
        f"{found.plain_cells:,}, in {amount(found.packs, 'pack')} of {found.seq_length:,} instead of "
        f"{found.plain_packs:,}.{scope}{refusal}"
    )
