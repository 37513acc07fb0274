"""An adapter for a Julabo bath behind a serial-to-Ethernet converter."""

import os
import socket
import time
from urllib.parse import urlsplit

from labfabric.adapter import Adapter, Offline

ADDRESS = urlsplit(os.environ["LABFABRIC_ADDRESS"])
TIMEOUT_S = 1.0
#: The bath answers no command, and needs this long after each.
GAP_S = 0.3

adapter = Adapter()


def connect() -> socket.socket:
    """One connection for each request, so that a late reply is never taken for the next."""
    try:
        return socket.create_connection((ADDRESS.hostname, ADDRESS.port or 4001), TIMEOUT_S)
    except OSError as error:
        raise Offline(str(error)) from error


def ask(query: str) -> str:
    with connect() as line, line.makefile(encoding="ascii", newline="\r\n") as replies:
        line.sendall(f"{query}\r".encode())
        reply = replies.readline(100)
    if not reply.endswith("\r\n"):
        raise ValueError(f"the reply to {query} is cut off")
    return reply.strip()


def tell(command: str) -> None:
    with connect() as line:
        line.sendall(f"{command}\r".encode())
        time.sleep(GAP_S)


@adapter.query
def temperature() -> float:
    return float(ask("IN_PV_00"))


@adapter.query
def setpoint() -> float:
    return float(ask("IN_SP_00"))


@adapter.query
def circulating() -> bool:
    return {"0": False, "1": True}[ask("IN_MODE_05")]


@adapter.command
def set_setpoint(celsius: float) -> None:
    tell(f"OUT_SP_00 {celsius:.2f}")


@adapter.command
def set_circulating(on: bool) -> None:
    tell(f"OUT_MODE_05 {on:d}")


adapter.serve()
