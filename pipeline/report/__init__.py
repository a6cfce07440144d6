"""`report.html`: a run's report and manifest as one page, which needs no network and runs no script."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, Template

from psembed.pipeline.report import charts, text
from psembed.runs.layout import REPORT, Run
from psembed.runs.manifest import Manifest
from psembed.runs.report import Report


def write_report(run: Run, report: Report, manifest: Manifest) -> None:
    """Write `report.json` and its page."""
    report.save(run.folder / REPORT)
    (run.folder / "report.html").replace(render(report.as_dict(), manifest.as_dict()))


def render(report: dict[str, Any], manifest: dict[str, Any]) -> str:
    """A section whose keys the report lacks is left out."""
    return _template().render(report=report, manifest=manifest)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__name__, "templates"),
        autoescape=True,
        finalize=text.visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=text.number, duration=text.duration, moment=text.moment, setting=text.setting)
    environment.globals.update(charts=charts)
    return environment.get_template("report.html")
