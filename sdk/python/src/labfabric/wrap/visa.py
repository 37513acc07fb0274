"""What PyMeasure and QCoDeS have in common: PyVISA."""

# mypy: disable-error-code="import-not-found,import-untyped"

import contextlib
from typing import Any

import pyvisa

from .driver import Unusable

PERMISSIONS = {"environment": ["PYVISA_LIBRARY"]}

# A new session has these at their defaults.
_SETTINGS = ("timeout", "read_termination", "send_end")
_QUIET_MS = 300
_LONGEST_QUIET_MS = 5000
_MAX_STALE_BYTES = 65536


def resource_name(address: str | None) -> str:
    if address is None:
        raise Unusable("the device needs an address, such as GPIB0::24::INSTR or tcp://HOST:5025")
    scheme, _, rest = address.partition("://")
    if scheme == "tcp":
        host, _, port = rest.rpartition(":")
        return f"TCPIP0::{host}::{port}::SOCKET"
    return f"ASRL{rest}::INSTR" if scheme == "serial" else address.removeprefix("visa://")


def discard_replies(resource: Any) -> bool:
    """After a timeout, so that the late reply is not taken for that of the next query.

    Returns whether it may come all the same, which nothing prevents on a serial line.
    """
    if isinstance(resource, pyvisa.resources.SerialInstrument):
        has_sent_more(resource, _QUIET_MS)
        return True
    if isinstance(resource, pyvisa.resources.TCPIPSocket):
        _reopen(resource)
    else:
        # A simulator has no device clear.
        with contextlib.suppress(NotImplementedError):
            resource.clear()
    return False


def _reopen(resource: Any) -> None:
    kept = {}
    for name in _SETTINGS:
        with contextlib.suppress(pyvisa.VisaIOError, NotImplementedError):
            kept[name] = getattr(resource, name)
    resource.close()
    resource.open()
    for name, value in kept.items():
        setattr(resource, name, value)


def has_sent_more(resource: Any, quiet_ms: float) -> bool:
    """Reads a serial line until it has been quiet for so long."""
    timeout, count = resource.timeout, 0
    resource.timeout = min(quiet_ms, _LONGEST_QUIET_MS)
    try:
        with contextlib.suppress(pyvisa.VisaIOError):
            while count < _MAX_STALE_BYTES:
                count += len(resource.read_bytes(1))
    finally:
        resource.timeout = timeout
    return count > 0
