"""The simulators that others wrote of the bundled profiles' instruments."""

import json
import sys
from pathlib import Path

from facility import eventually, free_port, listens

RUN_LEWIS = Path(__file__).parents[1] / "run_lewis.py"


class Lewis:
    name = "lewis 1.4.0"

    def __init__(self, start, device, protocol):
        self.port = free_port()
        self.address = f"tcp://127.0.0.1:{self.port}"
        adapter = f"{protocol}: {{bind_address: 127.0.0.1, port: {self.port}}}"
        self.log = start("lewis", sys.executable, RUN_LEWIS, device, "-o", "debug", "-p", adapter)
        eventually(lambda: "Listening on" in self.log.read_text())


def julabo(start):
    return Lewis(start, "julabo", "julabo-version-1")


def linkam(start):
    return Lewis(start, "linkam_t95", "stream")


class Sinstrument:
    """On a port and on a pty at once."""

    def __init__(self, start, folder, kind, package):
        self.port, self.pty = free_port(), folder / "tty"
        self.address, self.name = f"tcp://127.0.0.1:{self.port}", f"{package}.simulator"
        ways = {"tcp": f"127.0.0.1:{self.port}", "serial": str(self.pty)}
        transports = [{"type": way, "url": url} for way, url in ways.items()]
        device = {"name": kind, "class": kind, "package": self.name, "transports": transports}
        (folder / "server.json").write_text(json.dumps({"devices": [device]}))
        start("sinstruments", sys.executable, "-m", "sinstruments", "-c", folder / "server.json")
        eventually(lambda: listens(self.port) and self.pty.exists())
