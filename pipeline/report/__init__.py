"""`report.html`: a run's report and manifest as one page, which needs no network and runs no script.

A chart's marks are in percent of its width and height, from the top left. The templates draw them.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple, TypeGuard

from jinja2 import Environment, PackageLoader, Template
from markupsafe import Markup

from psembed.runs.layout import PAGE, REPORT, Run, replace_files
from psembed.runs.manifest import Manifest
from psembed.runs.report import Report, verdict
from psembed.runs.storage import Location

MISSING = "\N{EN DASH}"
# What a browser would drop, or let reorder the text around it, and the halves of characters that UTF-8 cannot hold.
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")

COLOURS = 7  # the commonest types get one each, and the rest share another


def visible(value: Any) -> Any:
    """Spell out each unseen character as Python would. Everything that the page prints passes through here."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), value)


def finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def number(value: Any, decimals: int = 3) -> str:
    if not finite(value):
        return MISSING
    return f"{value:,}" if isinstance(value, int) else f"{value:,.{decimals}f}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def moment(time: float | str) -> str:
    """Unix seconds or ISO 8601, in UTC. A time column may hold numbers that are no date, and these stay as they are."""
    try:
        when = datetime.fromisoformat(time) if isinstance(time, str) else datetime.fromtimestamp(time, UTC)
    except (ValueError, OverflowError, OSError):
        return str(time)
    return f"{when:%Y-%m-%d %H:%M}"


def setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Axis(NamedTuple):
    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        """A few steps of 1, 2 or 5 times a power of ten. Whole numbers get whole steps."""
        low, high = min(values), max(values)
        # An axis spans at least a fiftieth of its values, so that noise does not look like a trend.
        lowest = min(low, high - max(abs(low), abs(high)) / 50)
        rough = (high - lowest) / 4 or 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        if all(isinstance(value, int) for value in values):
            step = max(1, step)
        first = math.floor(lowest / step + 1e-9)
        last = math.ceil(high / step - 1e-9)
        return cls(min(first, last - 1) * step, last * step, step)

    def position(self, value: float) -> float:
        return round(100 * (self.high - value) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        values = [self.low + n * self.step for n in range(round((self.high - self.low) / self.step) + 1)]
        largest = max(-self.low, self.high)
        unit, suffix = (1e9, "G") if largest >= 1e9 else (1e6, "M") if largest >= 1e6 else (1, "")
        decimals = max(0, -math.floor(math.log10(self.step / unit) + 1e-9))
        return [(self.position(value), f"{value / unit:z,.{decimals}f}{suffix}") for value in values]


class Mark(NamedTuple):
    x: float
    y: float
    at: int  # its position in what was drawn
    colour: int = 0


class Line(NamedTuple):
    ticks: list[tuple[float, str]]
    marks: list[Mark]
    path: str  # SVG's, broken where a value is missing


class Scatter(NamedTuple):
    marks: list[Mark]
    legend: list[tuple[str, int]]  # each type that has a colour of its own, and its count
    others: int


def line(values: Sequence[Any]) -> Line | None:
    known = {at: value for at, value in enumerate(values) if finite(value)}
    if not known:
        return None
    axis = Axis.around(list(known.values()))
    gaps = len(values) - 1
    marks = [Mark(round(100 * at / gaps, 2) if gaps else 50, axis.position(value), at) for at, value in known.items()]
    path = "".join(f"{'L' if mark.at - 1 in known else 'M'}{mark.x} {mark.y}" for mark in marks)
    return Line(axis.ticks(), marks, path)


def bars(values: Sequence[float], logarithmic: bool = False) -> list[float]:
    """The length of each, with the longest at 100."""
    lengths = [math.log1p(value) if logarithmic else value for value in values]
    longest = max(lengths, default=0) or 1
    return [round(100 * length / longest, 1) for length in lengths]


def scatter(points: Sequence[dict[str, Any]]) -> Scatter | None:
    """One scale for both directions, so that distances mean the same in each."""
    known = {at: point for at, point in enumerate(points) if finite(point["x"]) and finite(point["y"])}
    if not known:
        return None
    xs, ys = ([point[name] for point in known.values()] for name in "xy")
    scale = 96 / (max(max(xs) - min(xs), max(ys) - min(ys)) or 1)
    middle_x = (max(xs) + min(xs)) / 2
    middle_y = (max(ys) + min(ys)) / 2
    types = Counter(point["type"] for point in known.values() if point.get("type") is not None)
    legend = types.most_common(COLOURS)
    colours = {None: 0} | {name: colour for colour, (name, _) in enumerate(legend)}
    marks = [
        Mark(
            round(50 + scale * (point["x"] - middle_x), 1),
            round(50 - scale * (point["y"] - middle_y), 1),
            at,
            colours.get(point.get("type"), COLOURS),
        )
        for at, point in known.items()
    ]
    marks.sort(key=lambda mark: mark.colour)  # so that rare types lie on top
    return Scatter(marks, legend, types.total() - sum(count for _, count in legend))


def write_report(folder: Location, report: Report, manifest: Manifest) -> None:
    """Write `report.json` and its page."""
    report.save(folder / REPORT)
    (folder / PAGE).replace(render(report.as_dict(), manifest.as_dict()))


def rewrite_report(run: Run, report: Report, manifest: Manifest) -> None:
    """Replace those of a run that has a manifest already, and update that."""
    drafts = run.folder / ".drafts"
    drafts.make_folder()
    write_report(drafts, report, manifest)
    replace_files(run, manifest, drafts, {name: name for name in (REPORT, PAGE)})
    drafts.remove()


def render(report: dict[str, Any], manifest: dict[str, Any]) -> str:
    """A section whose keys the report lacks is left out."""
    return _template().render(report=report, manifest=manifest)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__name__, "templates"),
        autoescape=True,
        finalize=visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, duration=duration, moment=moment, setting=setting)
    environment.globals.update(
        chart_bars=bars, chart_line=line, chart_scatter=scatter, chart_colours=COLOURS, lead=verdict
    )
    return environment.get_template("report.html")
