"""Each way to put the oven on a bench, with the starter that `profile new` prints."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import oven as ovens
from cable import Cable
from facility import UNSAMPLED, Facility, eventually, free_port, listens, succeed

CABLES = itertools.count()
ADAPTER_FACTS = """
[[resource]]
name = "process"
kind = "lab.process"
property = [
  { name = "pid", type = "integer", wire = { query = "state", pointer = "/pid" } },
  { name = "environment", type = "string", wire = { query = "state", pointer = "/environment" } },
]
"""


# A second command for the stop: it puts the setpoint back to where the oven starts.
SETPOINT_25 = {
    "scpi": '"SOUR:TEMP 25"',
    "line": '"SET 25"',
    "modbus": '{ to = "holding 40001", as = "int16", value = 250 }',
    "mqtt": '{ to = "lab/oven/set/setpoint", value = 25 }',
    "http": '{ to = "PATCH /state", value = { setpoint = 25 } }',
    "opcua": '{ to = "ns=2;s=Oven.Setpoint", value = 25, as = "float64" }',
    "adapter": '{ to = "set_setpoint", value = 25 }',
}


def starter(protocol, timeout_ms=1500, stop_commands=1):
    text = re.sub(r"(?m)^timeout_ms.*\n", "", succeed("profile", "new", protocol))
    if stop_commands == 2:
        stop = r"(?s)(\[stop\]\n.*wire\.send = \[[^\n]*)\]"
        text = re.sub(stop, rf"\1, {SETPOINT_25[protocol]}]", text)
    text = text.replace("timeout_ms = 2000 }", f"timeout_ms = {timeout_ms} }}")
    table = r"(?m)^\[(text|modbus|mqtt|http|opcua|adapter)\]\n"
    text = re.sub(table, rf"\g<0>timeout_ms = {timeout_ms}\n", text)
    return text.replace("[stop]\n", "[stop]\nlatency_ms = 5000\n")


@contextlib.contextmanager
def mosquitto(folder, settings="allow_anonymous true"):
    port, file = free_port(), folder / "mosquitto.conf"
    user = "user root" if os.getuid() == 0 else ""
    file.write_text(f"{user}\nset_tcp_nodelay true\nlistener {port} 127.0.0.1\n{settings}\n")
    program = shutil.which("mosquitto", path=os.environ["PATH"] + ":/usr/sbin")
    with subprocess.Popen([program, "-c", file], stderr=subprocess.DEVNULL) as broker:
        try:
            eventually(lambda: listens(port))
            yield port
        finally:
            broker.kill()


def sign_adapter(folder, text):
    """Returns the keys of its `[[device]]`."""
    shutil.copy(Path(__file__).with_name("oven_adapter.py"), folder / "oven.py")
    text = text.replace('"python3"', f'"{sys.executable}"')
    text = text.replace("environment = []", 'environment = ["PYTHONPATH"]')
    (folder / "oven.toml").write_text(text + ADAPTER_FACTS)
    if not (folder / "key").exists():
        succeed("keygen", folder / "key")
    signed_by = succeed("adapter", "sign", folder / "oven.toml", "--key", folder / "key")
    return f'profile = "{folder}/oven.toml"\n{signed_by}'


class Wiring:
    """One oven, one cable, and the device at its other end."""

    def __init__(self, kind, facility, folder, stack):
        self.kind, self.facility, self.folder = kind, facility, folder
        self.protocol, self.oven = kind.split("-")[0], ovens.Oven()
        self.port = self._serve(stack)
        self.lay_cable()
        stack.callback(lambda: self.cable.unplug())

    def lay_cable(self) -> None:
        """At a new address, the oven is a new instrument to its bench."""
        pty = self.folder / f"tty{next(CABLES)}" if self.kind.endswith("serial") else None
        self.cable = Cable(self.port, pty, echoes="echoing" in self.kind)
        schemes = {
            "mqtt": "mqtt",
            "opcua": "opc.tcp",
            "http": "http",
            "adapter": "http",
            "bridge": "http",
        }
        scheme = schemes.get(self.protocol, "tcp")
        self.address = f"serial://{pty}" if pty else f"{scheme}://127.0.0.1:{self.cable.port}"

    def _serve(self, stack):
        match self.protocol:
            case "scpi":
                return ovens.serve_text(ovens.ScpiOven, self.oven)
            case "line":
                return ovens.serve_text(ovens.LineOven, self.oven)
            case "modbus":
                return ovens.serve_modbus(self.oven, rtu=self.kind != "modbus-tcp")
            case "opcua":
                return ovens.serve_opcua(self.oven)
            case "http" | "adapter":
                return ovens.serve_http(self.oven)
            case "mqtt":
                port = stack.enter_context(mosquitto(self.folder))
                stack.callback(ovens.join_broker(self.oven, port).loop_stop)
                return port
        self.other = stack.enter_context(contextlib.closing(Facility(self.folder)))
        self.other.add_profile(
            "oven",
            starter("http", stop_commands=2),
            f"http://127.0.0.1:{ovens.serve_http(self.oven)}",
        )
        return urlsplit(self.other.url).port

    def plug_in(self, name, timeout_ms=1500, stop_commands=1, edit=lambda profile: profile):
        if self.protocol == "bridge":
            token = self.other.token_file
            manifest = succeed("bridge", "mhs://demo/b1/oven", self.address, "--secret-file", token)
            (self.folder / "oven.json").write_text(manifest)
            keys = (
                f'bridge.manifest = "{self.folder}/oven.json"\ncredentials.secret_file = "{token}"'
            )
        elif self.protocol == "adapter":
            keys = sign_adapter(self.folder, edit(starter("adapter", timeout_ms, stop_commands)))
        else:
            text = edit(starter(self.protocol, timeout_ms, stop_commands))
            if self.protocol == "modbus":
                text = text.replace("latency_ms = 5000", "")
            if self.kind == "modbus-rtu-over-tcp":
                text = text.replace("[modbus]\n", "[modbus]\nrtu_over_tcp = true\n")
            return self.facility.add_profile(name, text, self.address)
        return self.facility.add(name, f'address = "{self.address}"\n{UNSAMPLED}\n{keys}')
