"""Filling the templates. Jinja2 and plotly are optional, so they are imported on use."""

from __future__ import annotations

import base64
import hashlib
import importlib
from importlib import resources
from typing import TYPE_CHECKING, Any

from memguard.imports import own_imports
from memguard.records import Status, units
from memguard.reporting import deaths, text, wording
from memguard.reporting.page import curve, source, timeline
from memguard.reporting.verdict import DEATHS

if TYPE_CHECKING:
    from memguard.reporting.report import Report


def render_page(report: Report) -> str:
    """A whole document that loads nothing, and lets no script run but its own two."""
    panels = timeline.panels(report.samples, report._summaries, report.death)
    with own_imports:
        plotly = _require("plotly.offline")
        scripts = [plotly.get_plotlyjs(), _asset("charts.js")] if panels else []
    allowed = " ".join(f"'sha256-{_digest(script)}'" for script in scripts) or "'none'"
    return _fill("page.html", report, panels=panels, scripts=scripts, allowed_scripts=allowed)


def render_fragment(report: Report) -> str:
    """For a notebook: no timeline, since plotly's 5 MB would be saved with every cell."""
    return _fill("report.html", report, panels=[])


def _fill(template: str, report: Report, **values: object) -> str:
    jinja2 = _require("jinja2")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=units.format_bytes, duration=units.format_duration)
    environment.globals.update(
        wording=wording, deaths=deaths, text=text, curve=curve.curve, excerpt=source.excerpt
    )
    with own_imports:
        page = environment.get_template(template)
        return str(page.render(report=report, tone=_tone(report), **values))


def _tone(report: Report) -> str:
    statuses = {finding.status for finding in report._all_findings}
    if Status.CONFIRMED in statuses or report.outcome in DEATHS:
        return "bad"
    return "unsure" if Status.SUSPECTED in statuses or not report._summaries else "good"


def _printable(value: object) -> object:
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return wording.printable(str(value)) if is_text else value


def _require(module: str) -> Any:
    try:
        with own_imports:
            return importlib.import_module(module)
    except ImportError as error:
        message = "the HTML report needs Jinja2 and plotly: pip install Jinja2 plotly"
        raise ImportError(message, name=error.name) from error


def _asset(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
