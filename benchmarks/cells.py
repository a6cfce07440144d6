"""Formatting of figures for the tables. A figure that was not measured is a dash."""

Tables = dict[str, list[list[str]]]


def cell(value: float | None, form: str = ",.1f", unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}} {unit}".rstrip()


def seconds(value: float | None) -> str:
    return cell(value, unit="s")


def ratio(top: float | None, bottom: float | None, form: str = ".1f") -> str:
    return cell(top / bottom if top and bottom else None, form)


def calibration(run: dict) -> str:
    """The machine's GFLOP/s just before and after a timed case."""
    return cell(sum(run["calibration"]) / 2, ".0f")
