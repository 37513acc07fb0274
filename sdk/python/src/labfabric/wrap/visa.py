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
_MAX_STALE_BYTES = 65536


def resource_name(address: str | None) -> str:
    if address is None:
        raise Unusable("the device needs an address, such as GPIB0::24::INSTR or tcp://HOST:5025")
    scheme, _, rest = address.partition("://")
    if scheme == "tcp":
        host, _, port = rest.rpartition(":")
        return f"TCPIP0::{host}::{port}::SOCKET"
    return f"ASRL{rest}::INSTR" if scheme == "serial" else address.removeprefix("visa://")


def discard_replies(resource: Any) -> None:
    """After a timeout, so that the late reply is not taken for that of the next query."""
    if isinstance(resource, pyvisa.resources.SerialInstrument):
        _await_quiet(resource)
    elif isinstance(resource, pyvisa.resources.TCPIPSocket):
        _reopen(resource)
    else:
        # A simulator has no device clear.
        with contextlib.suppress(NotImplementedError):
            resource.clear()


def _reopen(resource: Any) -> None:
    kept = {}
    for name in _SETTINGS:
        with contextlib.suppress(pyvisa.VisaIOError, NotImplementedError):
            kept[name] = getattr(resource, name)
    resource.close()
    resource.open()
    for name, value in kept.items():
        setattr(resource, name, value)


def _await_quiet(resource: Any) -> None:
    timeout, resource.timeout = resource.timeout, _QUIET_MS
    try:
        with contextlib.suppress(pyvisa.VisaIOError):
            for _ in range(_MAX_STALE_BYTES):
                resource.read_bytes(1)
    finally:
        resource.timeout = timeout


def discard_waiting(resource: Any) -> None:
    """A serial line can bring a late reply at any time."""
    if isinstance(resource, pyvisa.resources.SerialInstrument) and resource.bytes_in_buffer:
        _await_quiet(resource)
