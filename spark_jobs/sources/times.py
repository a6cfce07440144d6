"""Times as Unix seconds, whatever the session's time zone. A time that names no zone is in UTC."""

import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError
from psembed.spark_jobs.engine.versions import (
    try_cast,
)
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Field
from psembed.spark_jobs.sources.values import MIN_WEIGHT, NUMBER, TEXT_TYPES

UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
# From 1973 to 2286, an epoch's size tells its unit. Smaller numbers may be years, days or steps.
SMALLEST_EPOCH, LARGEST_EPOCH = 1e8, 1e10
_SPANS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365.25 * 86400}
_SPAN_WORDS = {"second": "s", "sec": "s", "minute": "min", "hour": "h", "day": "d", "week": "w", "year": "y"}
_COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:T?([0-2]\d)([0-5]\d)([0-5]\d)Z?)?$"
_YEAR_FIRST = r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)"


@dataclass(frozen=True)
class Period:
    """The settings about time, in seconds."""

    since: float | None
    until: float | None
    half_life: float | None
    plain_bound: str | None  # a flag whose value, such as 2024, is neither a date nor surely an epoch

    @classmethod
    def of(cls, settings: SourceSettings) -> "Period":
        unit = UNITS.get(settings.time_format or "")
        since = None if settings.since is None else instant("--since", settings.since, unit)
        until = None if settings.until is None else instant("--until", settings.until, unit)
        if since is not None and until is not None and since >= until:
            raise InputError(f"--since {settings.since} is not before --until {settings.until}")
        plain = [
            f"{flag} {text}"
            for flag, text in (("--since", settings.since), ("--until", settings.until))
            if not unit and re.fullmatch(r"[1-9]\d{0,6}", text or "")
        ]
        half_life = None if settings.half_life is None else _span(settings.half_life)
        return cls(since, until, half_life, plain[0] if plain else None)

    @property
    def bounds(self) -> list[float]:
        return [bound for bound in (self.since, self.until) if bound is not None]

    def verdict(self) -> Column:
        """Why the parsed column `time` leaves a row out, or null."""
        time = F.col("time")
        verdict = F.when(time.isNull(), "unreadable_time")
        if self.since is not None:
            verdict = verdict.when(time < self.since, "before_since")
        if self.until is not None:
            verdict = verdict.when(time >= self.until, "from_until_on")
        return verdict

    def check_scale(self, name: str, small: int, compact: int, timed: int) -> None:
        """Refuse to compare dates with plain numbers, given how many of the `timed` rows have each spelling."""
        dated = [abs(bound) >= SMALLEST_EPOCH for bound in self.bounds if bound]
        if small and compact:
            raise InputError(
                f"{name}: some times read as dates like 20240131, and others do not; pass --time-format yyyyMMdd or s"
            )
        if small > timed / 2 and (self.half_life or any(dated)):
            raise InputError(
                f"{name}: the times are too small for Unix epochs, and may be years, steps or a spreadsheet's day "
                "numbers; pass --time-format s if they are seconds, or --time-format yyyy if they are years"
            )
        if timed and not small and self.plain_bound:
            raise InputError(
                f"{name}: the times are dates, and {self.plain_bound} is a plain number; write it like 2024-01-01"
            )


def decayed_weight(now: float, half_life: float) -> Column:
    """weight * 2^(-age / half-life). A positive weight stays positive."""
    weight = F.col("weight")
    decayed = weight * F.pow(F.lit(0.5), (now - F.col("time")) / half_life)
    return F.when(weight > 0, F.greatest(decayed, F.lit(MIN_WEIGHT))).otherwise(0.0)


def show_time(seconds: float) -> str:
    if not SMALLEST_EPOCH <= abs(seconds) < LARGEST_EPOCH:
        return f"{seconds:.15g}"
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def parse_time(table: str, field: Field, time_format: str | None) -> tuple[Column, Column]:
    """A column as seconds (null where unreadable), and how each value is spelt: `small`, `compact` or null."""
    column, unspelt = F.col(field.key), F.lit(None).cast("string")
    if isinstance(field.type, T.TimestampType):
        return _seconds(column), unspelt
    if isinstance(field.type, T.DateType):
        return F.unix_date(column) * 86400.0, unspelt
    text = F.trim(column.cast("string"))
    if field.type.typeName().startswith("timestamp_ntz"):
        return _iso(text), unspelt
    if field.type.typeName().startswith("timestamp"):
        return _seconds(column.cast("timestamp_ltz")), unspelt
    if not isinstance(field.type, (*TEXT_TYPES, T.NumericType, T.NullType)):
        raise InputError(
            f"{table}: column {field.name!r} holds {field.type.simpleString()} values, not times; "
            "pass another column to --time, or --time none"
        )
    is_number, number = text.rlike(f"^{NUMBER}$"), try_cast(text, "double")
    if time_format in UNITS:
        return F.when(is_number & (F.abs(number) < math.inf), number / UNITS[time_format]), unspelt
    if time_format:
        if not re.search("[XxZzVO]", re.sub("'[^']*'", "", time_format)):
            text, time_format = F.concat(text, F.lit(" Z")), f"{time_format} X"
        return _seconds(F.try_to_timestamp(text, F.lit(time_format))), unspelt
    size, compact = F.abs(number), text.rlike(_COMPACT)
    epoch = F.when(size < LARGEST_EPOCH, number)
    for unit in list(UNITS.values())[1:]:
        epoch = epoch.when(size.between(SMALLEST_EPOCH * unit, LARGEST_EPOCH * unit), number / unit)
    expanded = F.replace(F.regexp_replace(text, _COMPACT, "$1-$2-$3 $4:$5:$6"), F.lit(" ::"), F.lit(""))
    seconds = F.when(is_number & ~compact, epoch).otherwise(_iso(F.when(compact, expanded).otherwise(text)))
    return seconds, F.when(compact, "compact").when(is_number & (size < SMALLEST_EPOCH), "small")


def _seconds(timestamp: Column) -> Column:
    return F.unix_micros(timestamp) / 1e6


def _iso(text: Column) -> Column:
    """Spark's cast alone would use the session's zone, and take `10:00` for today."""
    dashed = F.regexp_replace(text, _YEAR_FIRST, "$1-$2-$3")
    padded = F.regexp_replace(dashed, r"([T ]\d\d?:\d\d)(?![\d:])", "$1:00")
    ending = (
        F.when(text.rlike(_YEAR_FIRST + "$"), " 00:00:00Z")
        .when(text.rlike(_YEAR_FIRST + r"[T ]\d\d?:\d\d(:[\d.]+)?$"), "Z")
        .when(text.rlike(_YEAR_FIRST + r"[T ]\d\d?:\d\d(:[\d.]+)? ?(Z|UTC|GMT|[-+][\d:]+)$"), "")
    )
    return _seconds(try_cast(F.concat(padded, ending), "timestamp_ltz"))


def instant(flag: str, text: str, unit: float | None = None) -> float:
    text = text.strip()
    if re.fullmatch(NUMBER, text) and (unit or not re.match(_COMPACT, text)) and math.isfinite(number := float(text)):
        return number / (unit or next((u for u in UNITS.values() if abs(number) < LARGEST_EPOCH * u), UNITS["ns"]))
    iso = re.sub(_YEAR_FIRST, lambda date: f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}", re.sub(" ?(UTC|GMT)$", "Z", text))
    try:
        moment = datetime.fromisoformat(re.sub(r"^(\d{8})(\d{6})$", r"\1T\2", iso))
    except ValueError:
        raise InputError(
            f"{flag} {text!r} is not a time; write it like 2024-01-31, 2024-01-31T09:30:00+01:00 or 1706659200"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _span(text: str) -> float:
    match = re.fullmatch(rf"({NUMBER}) ?([a-z]+)", text.strip().lower())
    unit = match and _SPANS.get(_SPAN_WORDS.get(match[2].removesuffix("s"), match[2]))
    if not (match and unit and 0 < float(match[1]) * unit < math.inf):
        raise InputError(f"--half-life {text!r} is not a positive number with a unit: s, min, h, d, w or y, as in 30d")
    return float(match[1]) * unit
