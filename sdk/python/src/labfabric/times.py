"""Times and durations, as Python has them and as the command line spells them."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import TypeAlias

from .errors import mistake

#: Seconds, or text such as "90s", "15m", "8h" or "30d".
Duration: TypeAlias = float | str | timedelta
#: A moment, a day, or a time ago such as "8h".
Time: TypeAlias = datetime | date | timedelta | str

_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([smhd]?)\s*")


def seconds(duration: Duration) -> float:
    """A duration that is not negative."""
    amount = math.nan
    if isinstance(duration, timedelta):
        amount = duration.total_seconds()
    elif isinstance(duration, str):
        if found := _DURATION.fullmatch(duration):
            amount = float(found[1]) * _UNIT_S[found[2]]
    elif not isinstance(duration, bool):
        with suppress(TypeError):
            amount = float(duration)
    if not 0 <= amount < math.inf:
        raise mistake(
            f"{duration!r} is not a duration", 'Give seconds, or "90s", "15m", "8h", "30d".'
        )
    return amount


def whole_seconds(duration: Duration) -> int:
    """Rounded up."""
    return math.ceil(seconds(duration))


def instant(when: Time) -> str:
    """RFC 3339. A time with no zone is local. A day begins in UTC, as on the command line."""
    with suppress(ValueError, OverflowError, TypeError):
        return _moment(when).astimezone().isoformat()
    remediation = (
        'Give a datetime, "2026-01-31T09:30:00Z", "2026-01-31" or a time ago such as "8h".'
    )
    raise mistake(f"{when!r} is not a time", remediation)


def _moment(when: Time) -> datetime:
    if isinstance(when, datetime):
        return when
    if isinstance(when, date):
        return datetime.combine(when, time(), UTC)
    # A bare number is more likely a year than some seconds ago.
    if isinstance(when, timedelta) or ((found := _DURATION.fullmatch(when)) and found[2]):
        return datetime.now(UTC) - timedelta(seconds=seconds(when))
    with suppress(ValueError):
        return _moment(date.fromisoformat(when))
    return datetime.fromisoformat(when)
