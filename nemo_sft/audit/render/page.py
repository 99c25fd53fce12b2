"""Reports and inspected rows as HTML, for a page or a notebook, with no script and nothing to fetch."""

import base64
import io
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from nemo_sft.audit import result
from nemo_sft.audit.inspected import InspectedRow, runs_of
from nemo_sft.audit.packing import Packing
from nemo_sft.audit.render.terminal import as_text, print_report, print_row, visible
from nemo_sft.audit.result import CheckReport
from nemo_sft.core.examples import ImageFile
from nemo_sft.core.version import __version__
from nemo_sft.images.files import thumbnail_of

ROWS_LISTED = 100
_THUMBNAIL = (240, 160)


class DisplayedRow(InspectedRow):
    """An inspected row that shows itself: as HTML in a notebook, and as text elsewhere."""

    def __repr__(self) -> str:
        return as_text(lambda console: print_row(console, self))

    def _repr_html_(self) -> str:
        return render("row.html", row=self)


class DisplayedReport(CheckReport):
    """A check's report that shows itself in the same ways."""

    def __repr__(self) -> str:
        return as_text(lambda console: print_report(console, self))

    def _repr_html_(self) -> str:
        return render("report.html", report=self)


def render(template: str, rows_listed: int | None = ROWS_LISTED, **values: Any) -> str:
    """`page.html` is a document; `report.html` and `row.html` are fragments, for a notebook."""
    return _environment().get_template(template).render(rows_listed=rows_listed, **values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "html"),
        autoescape=True,
        finalize=_spelled_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(amount=result.amount, percent=result.percent, number="{:,}".format, thumbnail=_thumbnail)
    environment.globals.update(version=__version__, tables=result, runs_of=runs_of, packing_to_draw=_packing_to_draw)
    return environment


def _spelled_out(value: Any) -> Any:
    """Escaping would let through lone surrogates, and marks that reverse the text around them."""
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _thumbnail(file: ImageFile) -> str:
    """A data URL, or "" for an image that cannot be decoded."""
    if (image := thumbnail_of(file, _THUMBNAIL)) is None:
        return ""
    image.save(content := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _packing_to_draw(report: CheckReport) -> Packing:
    """The packing at the user's `seq_length`, else at the shortest that cuts at most one row in a hundred."""
    own = (packing for packing in report.packings if packing.seq_length == report.seq_length)
    roomy = (packing for packing in report.packings if packing.rows_cut * 100 <= report.totals.rows_kept)
    return next(own, None) or next(roomy, report.packings[-1])
