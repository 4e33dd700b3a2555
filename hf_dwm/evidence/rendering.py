"""Reports and cards as text. Every value is escaped for the kind of page that it goes into."""

import base64
import math
import re
from functools import cache
from pathlib import Path
from statistics import NormalDist
from typing import Any

import jinja2
from markupsafe import Markup
from PIL import Image

from hf_dwm.data.images import encode_image
from hf_dwm.evidence.summary import SUMMARY_FILE, Summary
from hf_dwm.keys.record import Copy
from hf_dwm.schemes.base import ResultDetails
from hf_dwm.utils.display import escape_control_characters
from hf_dwm.utils.plotting import render_plot

CHART_MIN_Z = -4.0


def escape_markdown(value: object) -> str:
    """Use character references, so that punctuation can't start markup, a link or a table cell."""
    line = escape_control_characters(" ".join(str(value).split()))
    return re.sub(
        r"[\\`*_{}\[\]<>#!|~&@$\"]|:(?=/)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", line
    )


def render_template(template: str, **values: Any) -> str:
    return _create_environment(template.endswith(".html")).get_template(template).render(**values)


def write_report_pages(
    summary: Summary,
    directory: Path,
    copy: Copy | None = None,
    details: ResultDetails | None = None,
) -> None:
    """Write the JSON, Markdown and HTML forms. With `copy` and `details` the pages are private."""
    private = None
    if copy and details:
        private = {"copy": copy, "details": details, "plot": render_plot(details.draw_plot)}
    directory.mkdir(parents=True, exist_ok=True)
    (directory / SUMMARY_FILE).write_text(summary.model_dump_json(indent=2), "utf-8")
    for name in ("report.md", "report.html"):
        page = render_template(name, report=summary, private=private, chart=_layout_chart(summary))
        (directory / name).write_text(page, "utf-8")


def _layout_chart(summary: Summary) -> dict[str, Any]:
    """Return p and alpha as normal quantiles, at fractions of the chart's width.

    The chart is a function of those two public numbers, so it discloses nothing else.
    """
    observed, threshold = (
        -NormalDist().inv_cdf(min(p_value, 0.999)) for p_value in (summary.p_value, summary.alpha)
    )
    width = max(observed, threshold) + 1.5 - CHART_MIN_Z
    quantiles = [CHART_MIN_Z + step / 10 for step in range(round(-20 * CHART_MIN_Z) + 1)]
    return {
        "curve": [((z - CHART_MIN_Z) / width, math.exp(-z * z / 2)) for z in quantiles],
        "observed": (observed - CHART_MIN_Z) / width,
        "threshold": (threshold - CHART_MIN_Z) / width,
    }


def _to_data_url(image: Image.Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(encode_image(image, 'PNG')).decode()}"


def _escape_html_value(value: object) -> object:
    return value if isinstance(value, Markup) else escape_control_characters(str(value))


@cache
def _create_environment(is_html: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hf_dwm.model_cards", ""),
        autoescape=is_html,
        finalize=_escape_html_value if is_html else escape_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["to_data_url"] = _to_data_url
    return environment
