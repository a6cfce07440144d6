"""Values as a reader of the page sees them."""

import json
import math
import re
from datetime import UTC, datetime
from typing import Any, TypeGuard

from markupsafe import Markup

MISSING = "\N{EN DASH}"
# What a browser would drop, or let reorder the text around it, and the halves of characters that UTF-8 cannot hold.
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")


def visible(value: Any) -> Any:
    """Spell out each unseen character as Python would. Everything that the page prints passes through here."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), value)


def finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def number(value: Any, places: int = 3) -> str:
    if not finite(value):
        return MISSING
    return f"{value:,}" if isinstance(value, int) else f"{value:,.{places}f}"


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
