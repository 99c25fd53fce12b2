"""Results that show themselves: as HTML in a notebook, and as text elsewhere."""

from nemo_sft.audit.inspected import InspectedRow
from nemo_sft.audit.render.page import render
from nemo_sft.audit.render.terminal import as_text
from nemo_sft.audit.render.terminal_report import print_report
from nemo_sft.audit.render.terminal_rows import print_row
from nemo_sft.audit.result import CheckReport


class DisplayedRow(InspectedRow):
    def __repr__(self) -> str:
        return as_text(lambda console: print_row(console, self))

    def _repr_html_(self) -> str:
        return render("row.html", row=self)


class DisplayedReport(CheckReport):
    def __repr__(self) -> str:
        return as_text(lambda console: print_report(console, self))

    def _repr_html_(self) -> str:
        return render("report.html", report=self)
