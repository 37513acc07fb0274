"""lewis's Julabo bath through a facility's endpoint. The judge is what lewis itself saw."""

import http.client
import json
import os
import re
import secrets
import socket
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

DEVICE = "mhs://demo/b1/julabo"


def eventually(probe, within_s=120):
    deadline = time.monotonic() + within_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"not within {within_s} s"
        time.sleep(0.05)
    return result


class Bath:
    """The simulated instrument, seen from its own side."""

    def __init__(self, start):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        adapter = f"julabo-version-1: {{bind_address: 127.0.0.1, port: {self.port}}}"
        lewis = Path(__file__).with_name("run_lewis.py")
        self.log = start("lewis", sys.executable, lewis, "julabo", "-o", "debug", "-p", adapter)
        eventually(lambda: "Listening on" in self.log.read_text())

    def ask(self, request):
        """Speaks to the instrument directly, as its front panel would."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=30) as line:
            line.sendall(f"{request}\r".encode())
            return line.makefile().readline().strip()

    def setpoints_received(self):
        sent = re.findall(r"Got request b'OUT_SP_00 ?([^']*)'", self.log.read_text())
        return [float(value) for value in sent]


class Agent:
    """A session on the attached bath, at the last member of a new facility."""

    def __init__(self, start, folder, address):
        options = ["--dir", folder, "--port", "0", "--benches", "1", "--json"]
        said = start("up", os.environ["LABFABRIC"], "up", *options, "--attach", f"julabo={address}")
        assert "mhs_ready" in eventually(said.read_text)
        layout = json.loads((folder / "facility.json").read_text())
        self.host = urlsplit(layout["controls"][-1]["url"]).netloc
        self.token = Path(layout["token_files"]["agent"]).read_text().strip()
        self.session_id = self.rpc(
            "mhs.session.open",
            principal={"id": "interop", "kind": "service"},
            device_ids=[DEVICE],
            capabilities=[],
            mode="hardware",
            ttl_s=600,
        )["session_id"]

    def rpc(self, method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.token}"}
        connection = http.client.HTTPConnection(self.host, timeout=60)
        connection.request("POST", "/mhs/v1/rpc", json.dumps(request), headers)
        with connection.getresponse() as response:
            answer = json.load(response)
        assert "result" in answer, answer
        return answer["result"]

    def on_bath(self, method, **params):
        target = {"session_id": self.session_id, "device_id": DEVICE, "resource_id": "bath"}
        return self.rpc(method, deadline_ms=30_000, **target, **params)

    def read(self):
        return self.on_bath("mhs.resource.read")["state"]

    def write(self, **patch):
        ulid = "0" + secrets.token_hex(13).upper()[1:]
        return self.on_bath("mhs.resource.write", command_id=ulid, patch=patch)


@pytest.fixture
def bath(start):
    return Bath(start)


@pytest.fixture(params=["tcp", "serial"])
def agent(request, start, bath, tmp_path):
    address = f"tcp://127.0.0.1:{bath.port}"
    if request.param == "serial":
        port = tmp_path / "ttyBath"
        start("socat", "socat", f"pty,link={port},raw,echo=0", f"tcp:127.0.0.1:{bath.port}")
        eventually(port.exists)
        address = f"serial://{port}"
    return Agent(start, tmp_path / "lab", address)


def test_the_bath_is_read_set_and_read_back(bath, agent):
    bath.ask("OUT_SP_00 31.25")
    state = agent.read()
    assert (state["setpoint"], state["temperature"]) == (31.25, float(bath.ask("IN_PV_00")))

    receipt = agent.write(setpoint=40.5)
    assert (receipt["status"], receipt["mode"]) == ("completed", "hardware"), receipt
    assert receipt["x-vendor"]["fabric"]["verification"] == "verified"
    assert bath.ask("IN_SP_00") == "40.5"
    assert agent.read()["setpoint"] == 40.5
    assert bath.setpoints_received() == [31.25, 40.5]


def test_a_setpoint_past_the_limit_never_reaches_the_bath(bath, agent):
    # lewis would take each of these: its own range is 0 to 100.
    for setpoint, bound in [(80.01, 80), (95, 80), (4.99, 5)]:
        receipt = agent.write(setpoint=setpoint)
        assert receipt["status"] == "rejected", receipt
        error = receipt["error"]
        assert error["mhs_code"] == "MHS.SAFETY.ENVELOPE_VIOLATION"
        assert error["details"]["bound"] == bound

    # The line keeps its order, so anything sent earlier stands in the log before this.
    assert agent.write(setpoint=80)["status"] == "completed"
    assert bath.setpoints_received() == [80]


def test_a_facility_stop_switches_the_bath_off(bath, agent):
    assert agent.write(circulating=True)["status"] == "completed"
    assert bath.ask("IN_MODE_05") == "1"
    stop = agent.rpc("mhs.safety.estop", reason="interop")
    assert stop["status"] == "completed", stop
    assert bath.ask("IN_MODE_05") == "0"
