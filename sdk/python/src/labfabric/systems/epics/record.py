"""What both protocols say of a record, and what follows from it."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labfabric.adapter import Failed, Offline, Silent
from labfabric.systems.relay import Call, graded

_SEVERITIES = ("NO_ALARM", "MINOR", "MAJOR", "INVALID")
#: Of a call's time. A PV that nobody has must not be taken for a connection that is silent.
_SHARE_FOR_SEARCH = 0.7
#: For a PV that was missed before. A longer read would give way to the bench's other work, and the
#: user would be told of that instead of the missing PV.
_REPEATED_SEARCH_S = 0.3
_FLOAT_32_PRECISION = 1e-6


@dataclass
class Record:
    value: Any
    severity: int
    alarm: str
    #: Its control limits, which in an output record are DRVL and DRVH.
    limits: tuple[float, float]

    def reading(self) -> object:
        if self.severity == 0:
            return self.value
        severity = _SEVERITIES[min(self.severity, 3)]
        reason = f"{severity} alarm {self.alarm}".strip()
        if severity == "INVALID":
            return graded(None, "BAD", reason)
        return graded(self.value, "UNCERTAIN", reason)

    def check_not_clamped(self, sent: float) -> None:
        """An IOC clamps a put to its drive limits, or as a motor ignores it, and reports success."""
        low, high = self.limits
        if not low < high or low <= sent <= high or not is_number(self.value):
            return
        if self.value in (low, high):
            raise Failed(f"the IOC clamped {sent} to its drive limit of {self.value}")
        if not math.isclose(self.value, sent, rel_tol=_FLOAT_32_PRECISION):
            raise Failed(f"the IOC did not take {sent}, which is outside {low} to {high}")


class Searches:
    """Waits for PVs to be found. The client goes on searching for one that was not."""

    def __init__(self) -> None:
        self._missed: set[str] = set()

    def wait(self, is_found: Callable[[float], bool], call: Call, is_put: bool) -> None:
        """`is_found` waits for up to so many seconds."""
        patience_s = call.time_left() * _SHARE_FOR_SEARCH
        if call.name in self._missed and not is_put:
            patience_s = min(patience_s, _REPEATED_SEARCH_S)
        if not is_found(patience_s):
            self._missed.add(call.name)
            raise (Offline if is_put else Silent)(f"no IOC answers a search for {call.name}")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def whole(value: Any, code: str) -> int:
    """The integer to send as `struct`'s type `code`. EPICS would cut or wrap any other number."""
    try:
        if value == int(value) and struct.pack(f"={code}", int(value)):
            return int(value)
    except (struct.error, TypeError, ValueError):
        pass
    raise Failed(f"the PV's type of integer cannot hold {value!r}")


def widen(single: float) -> float:
    """The shortest decimal that stands for a 32-bit float, so that 0.1 reads back as 0.1."""
    if not math.isfinite(single):
        return single
    for digits in range(6, 9):
        short = float(f"{single:.{digits}g}")
        if struct.pack("f", short) == struct.pack("f", single):
            return short
    return float(f"{single:.9g}")
