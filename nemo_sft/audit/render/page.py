"""Reports and inspected rows as HTML, with no script and nothing to fetch."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from nemo_sft.audit.lengths import Packing
from nemo_sft.audit.pieces import runs_of
from nemo_sft.audit.render import text_tables
from nemo_sft.audit.render.terminal import visible
from nemo_sft.audit.result import CheckReport
from nemo_sft.core.version import __version__

ROWS_LISTED = 100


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
    environment.filters.update(amount=text_tables.amount, percent=text_tables.percent, number="{:,}".format)
    environment.globals.update(
        version=__version__, tables=text_tables, runs_of=runs_of, packing_to_draw=_packing_to_draw
    )
    return environment


def _spelled_out(value: Any) -> Any:
    """Escaping would let through lone surrogates, and marks that reverse the text around them."""
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _packing_to_draw(report: CheckReport) -> Packing:
    """At the user's `seq_length`, else at the shortest that cuts at most one row in a hundred."""
    own = (packing for packing in report.packings if packing.seq_length == report.seq_length)
    roomy = (packing for packing in report.packings if packing.rows_cut * 100 <= report.totals.rows_kept)
    return next(own, None) or next(roomy, report.packings[-1])
