"""Simulators that others wrote as Python objects, each served on a loopback port."""

import importlib
import socketserver
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import Mock

from pyvisa_sim.parser import get_devices

# Importing any part of LabMCP imports its MCP server, whose framework the simulators do not use.
sys.modules.setdefault("fastmcp", Mock())
sys.modules.setdefault("fastmcp.exceptions", Mock(ToolError=Exception))


class Hosted:
    """`model` is the simulator itself, so a test can see what it did and stage faults in it."""

    def __init__(self, model: Any, respond: Callable[[bytes], bytes]) -> None:
        class Connection(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                while received := self.request.recv(4096):
                    self.request.sendall(respond(received))

        self.model = model
        self.server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection)
        self.server.daemon_threads = True
        self.address = f"tcp://127.0.0.1:{self.server.server_address[1]}"
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()


def labmcp(package: str, maker: str, *arguments: Any, ends: tuple[str, str] = ("\n", "\n")):
    """`ends` are the terminators of a command and of a reply."""
    model = getattr(importlib.import_module(f"labmcp_{package}.simulator"), maker)(*arguments)
    transport = importlib.import_module("labmcp").SimulatedTransport
    line = transport(model, write_termination=ends[0], read_termination=ends[1])

    def respond(received: bytes) -> bytes:
        line.write_bytes(received)
        return line._read(1 << 20, timeout=0)

    return Hosted(model, respond)


def qcodes(file: str) -> Hosted:
    """QCoDeS only supplies the file, which pyvisa-sim plays."""
    folder = Path(sys.prefix, "sims/qcodes/instrument/sims")
    devices = get_devices(folder / file, bundled=False)
    model = devices[devices.list_resources()[0]]

    def respond(received: bytes) -> bytes:
        for line in received.splitlines(keepends=True):
            model.write(line)
        return b"".join(iter(lambda: model.read()[0], b""))

    return Hosted(model, respond)
