"""The shared suite for each control system, and what is particular to it.

`test_control_systems.py` runs this file, in a network namespace.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import control_servers as servers
import pytest
from cable import Cable
from facility import Device, Facility, Refused, eventually, free_port, succeed, verdict
from test_suite import *
from test_suite import COMPLETED, UNKNOWN

if len(Path("/proc/net/route").read_text().splitlines()) > 1:
    raise RuntimeError("this file must run in a network namespace; see test_control_systems.py")

FAILED = ("failed", "MHS.DEVICE.FAILED")
BAKE = "x-cap.ourlab.bake.v1"
STARTERS = {"sila": "sila", "ca": "epics", "pva": "epics", "tango": "tango"}
# Each test has one of these, or "sila" or "tango", in its id, and is selected by that.
LONG_NAMES = {"ca": "channel-access", "pva": "pv-access"}
SETPOINTS = {"sila": "Oven/SetSetpoint", "ca": "Setpoint", "pva": "Setpoint", "tango": "setpoint"}


@pytest.fixture(scope="session")
def running_facility(tmp_path_factory):
    with contextlib.closing(Facility(tmp_path_factory.mktemp("lab"))) as it:
        yield it


@functools.cache
def starter(kind, timeout_ms=10_000):
    text = succeed("profile", "new", STARTERS[kind]).replace('"python3"', f'"{sys.executable}"')
    keys = (
        f'timeout_ms = {timeout_ms}\npatience_ms = 60000\npermissions.environment = ["PYTHONPATH"]'
    )
    text = text.replace("[adapter]\n", f"[adapter]\n{keys}\n")
    return text.replace("[stop]\n", "[stop]\nlatency_ms = 5000\n")


def add(facility, name, text, address, keys=""):
    folder = facility.folder.parent
    profile, key = folder / f"{name}.toml", folder / "key"
    profile.write_text(text)
    if not key.exists():
        succeed("keygen", key)
    signed_by = succeed("adapter", "sign", profile, "--key", key)
    return facility.add(name, f'profile = "{profile}"\naddress = "{address}"\n{keys}\n{signed_by}')


def reading(device, field):
    """The value, its quality, and the reason for that."""
    read = device.rpc("mhs.resource.read", resource_id=device.resource)
    note = read["x-fabric"]["readings"][field]
    return read["state"][field], note["quality"], note.get("reason", "")


def with_property(text, keys):
    return text.replace(
        "[[resource.action]]", f"[[resource.property]]\n{keys}\n\n[[resource.action]]", 1
    )


class Wiring:
    """One oven behind its server, and a cable to that."""

    def __init__(self, kind, facility):
        self.kind, self.facility, self.oven = kind, facility, servers.WatchedOven()
        serve = {
            "sila": servers.serve_sila,
            "ca": servers.serve_channel_access,
            "pva": servers.serve_pv_access,
            "tango": servers.serve_tango,
        }
        self.server, self.port = serve[kind](self.oven)
        self.lay_cable()

    def lay_cable(self):
        cables = {"ca": servers.EpicsCable, "pva": servers.PvAccessCable}
        self.cable = cables.get(self.kind, Cable)(self.port)
        host = f"127.0.0.1:{self.cable.port}"
        addresses = {"sila": f"http://{host}", "tango": f"tango://{host}/lab/oven/1#dbase=no"}
        self.address = addresses.get(self.kind, f"{self.kind}://{host}/{servers.PREFIX}")

    def plug_in(self, name, timeout_ms=2500, stop_commands=1, edit=lambda text: text):
        text = starter(self.kind, timeout_ms)
        # The suite waits this out for each value that an instrument ignores.
        text = text.replace("timeout_ms = 3000 }", "timeout_ms = 500 }")
        if stop_commands == 2:
            second = f'{{ to = "{SETPOINTS[self.kind]}", value = 25 }}'
            text = re.sub(r"\]\n$", f", {second}]\n", text)
        return add(self.facility, name, edit(text), self.address)


@pytest.fixture(scope="module")
def wirings(running_facility):
    made = {}
    yield lambda kind: made.get(kind) or made.setdefault(kind, Wiring(kind, running_facility))
    for wiring in made.values():
        wiring.cable.unplug()
        if wiring.server:
            wiring.server.stop()


@pytest.fixture(params=list(STARTERS), ids=LONG_NAMES.get)
def wired(request, wirings):
    return wirings(request.param)


def only(*kinds):
    return pytest.mark.parametrize("wired", kinds, indirect=True, ids=LONG_NAMES.get)


def test_work_is_not_taken_for_done_because_its_server_came_back_idle(wiring, name, calls):
    """To a client that reconnects by itself, a restarted server looks like one that has finished."""
    until = (
        'max_duration_ms = 600000\nuntil = { property = "heating", equals = false, every_ms = 50 }'
    )
    purge = 'capability = "x-cap.ourlab.purge.v1"'
    device = wiring.plug_in(name, edit=lambda text: text.replace(purge, f"{purge}\n{until}"))
    eventually(device.try_to_read)
    wiring.oven.heating = True
    purging = calls.submit(device.purge, 10)
    eventually(wiring.oven.purges)
    wiring.cable.unplug()
    wiring.oven.heating = False
    wiring.cable.mend()
    assert verdict(purging.result()) == UNKNOWN


def running(device):
    """The receipt of the command that is under way, if there is one."""
    listed = device.rpc("mhs.operations.list", state="running")["operations"]
    return listed[0] if listed else {}


@pytest.fixture
def calls():
    with ThreadPoolExecutor() as calls:
        yield calls


@only("sila")
def test_an_observable_command_is_followed_to_each_of_its_ends(wiring, name, calls):
    pressure = 'name = "pressure"\nunit = "hPa"\nwire.query = "Oven/Pressure"'
    device = wiring.plug_in(name, 10_000, edit=lambda text: with_property(text, pressure))
    device.await_values(pressure=1013.25)
    oven = wiring.oven

    def bake_until(percent):
        oven.bake = SimpleQueue()
        oven.bake.put(percent / 100)
        baking = calls.submit(device.call, BAKE, duration=7)
        eventually(lambda: baking.done() or running(device).get("progress") == {"percent": percent})
        assert not baking.done(), baking.result()
        return baking

    baking = bake_until(25)
    assert device.read()["heating"], "it can be read meanwhile"
    oven.bake.put(None)
    assert (verdict(baking.result()), baking.result()["output"]) == (COMPLETED, {"peak": 70})

    baking = bake_until(75)
    device.rpc("mhs.operations.cancel", operation_id=running(device)["operation_id"])
    assert baking.result()["status"] == "cancelled"
    assert not oven.heating
    oven.bake.put(None)

    baking = bake_until(50)
    oven.bake.put(RuntimeError("the element has burnt out"))
    assert verdict(baking.result()) == FAILED
    assert "the element has burnt out" in baking.result()["error"]["message"]
    assert not oven.heating, "failed work ends in the safe state"

    # A new session, since the last one would first be told that its output was cut.
    device = Device(wiring.facility, name)
    baking = bake_until(10)
    wiring.cable.unplug()
    assert verdict(baking.result()) == UNKNOWN
    oven.bake.put(None)
    wiring.cable.mend()


def test_a_sila_server_is_trusted_by_its_certificate(facility, name, tmp_path, stack):
    from sila2.server.encryption import generate_self_signed_certificate

    oven, certificates = servers.WatchedOven(), []
    for file in ["own.pem", "other.pem"]:
        key, certificate = generate_self_signed_certificate(servers.SILA_UUID, "127.0.0.1")
        (tmp_path / file).write_bytes(certificate)
        certificates.append({"private_key": key, "cert_chain": certificate})
    server, port = servers.serve_sila(oven, **certificates[0])
    stack.callback(server.stop)
    address = f"https://127.0.0.1:{port}"

    trust = f'credentials.ca_file = "{tmp_path}/other.pem"'
    with pytest.raises(Refused, match="UNAVAILABLE"):
        add(facility, name, starter("sila"), address, trust).read()
    device = add(facility, name, starter("sila"), address, trust.replace("other", "own"))
    device.await_values(setpoint=25)


@only("tango")
def test_a_tango_attribute_has_its_quality_and_its_own_limit(wiring, name):
    more = ['name = "state"\ntype = "string"\nwire.query = "State"']
    more += ['name = "asked"\nunit = "Cel"\nwire.query = "setpoint/set_point"']
    keys = "\n[[resource.property]]\n".join(more)
    device = wiring.plug_in(name, 10_000, edit=lambda text: with_property(text, keys))
    device.await_values(state="UNKNOWN")
    for celsius, shown, quality, why in [
        (9100, 9100, "UNCERTAIN", "ATTR_WARNING"),
        (9600, 9600, "UNCERTAIN", "ATTR_ALARM"),
        (-1, None, "BAD", "ATTR_INVALID"),
        (30, 30, "GOOD", ""),
    ]:
        wiring.oven.temperature = celsius
        value, given, reason = reading(device, "temperature")
        assert (value, given) == (shown, quality) and why in reason, reason

    assert verdict(device.write(setpoint=60)) == COMPLETED
    receipt = device.write(setpoint=115)
    assert verdict(receipt) == FAILED and "API_WAttrOutsideLimit" in receipt["error"]["message"]
    assert device.read()["asked"] == 60


class Ioc:
    """A real IOC of EPICS Base, which serves both protocols."""

    def __init__(self):
        self.ports = {"ca": free_port(), "pva": free_port()}
        self.start()

    def start(self):
        settings = {
            "EPICS_CA_SERVER_PORT": self.ports["ca"],
            "EPICS_PVA_BROADCAST_PORT": self.ports["pva"],
            "EPICS_PVA_SERVER_PORT": self.ports["pva"],
        }
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pvxslibs.ioc", "-d", Path(__file__).with_name("ioc.db")],
            env=os.environ | {key: str(port) for key, port in settings.items()},
            stdin=subprocess.PIPE,
            text=True,
        )

    def put(self, pv, value):
        """At the IOC's own shell."""
        print(f"ioc('dbpf OVEN:{pv} {value}')", file=self.process.stdin, flush=True)

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def ioc():
    ioc = Ioc()
    yield ioc
    ioc.kill()


IOC_PROPERTIES = """name = "trace"
type = "array"
unit = "V"
wire.query = "Trace"

[[resource.property]]
name = "cycles"
unit = "1"
limit = { min = 0, max = 1e12 }
wire = { query = "Cycles", set = "Cycles" }

[[resource.property]]
name = "purged"
unit = "mL"
wire.query = "Purge"

[[resource.property]]
name = "label"
type = "string"
wire = { query = "Label", set = "Label" }

[[resource.property]]
name = "accepted"
unit = "Cel"
drifts = true
wire = { query = "Temperature", accept_uncertain = true }
"""


@pytest.mark.parametrize("kind", ["ca", "pva"], ids=LONG_NAMES.get)
def test_an_ioc(facility, name, ioc, kind, calls):
    text = with_property(starter(kind, 2500), IOC_PROPERTIES)
    # With no readback, only the adapter can notice that a put was clamped.
    cool = 'field = "temperature", max = 200, max_age_ms = 60000, description = "It is cool."'
    guard = f"preconditions = [{{ {cool} }}]"
    text = text.replace("readback = { tolerance = 0.05, timeout_ms = 3000 }", guard)
    purge = 'capability = "x-cap.ourlab.purge.v1"'
    text = text.replace(purge, f"{purge}\nfollow_ms = 50\nmax_duration_ms = 600000")
    device = add(facility, name, text, f"{kind}://127.0.0.1:{ioc.ports[kind]}/OVEN:")
    eventually(lambda: (device.try_to_read() or {}).get("temperature"))
    assert device.read()["trace"] == [0.1, 2.5]

    assert verdict(device.write(setpoint=40.5, heating=True, cycles=3, label="run7")) == COMPLETED
    written = {"setpoint": 40.5, "heating": True, "cycles": 3, "label": "run7"}
    assert written.items() <= device.read().items()
    assert verdict(device.write(setpoint=121)) == ("rejected", "MHS.SAFETY.ENVELOPE_VIOLATION")
    for cycles in [2.5, 2**33]:
        assert verdict(device.write(cycles=cycles)) == FAILED
    assert device.read()["cycles"] == 3

    receipt = device.write(setpoint=110)
    assert verdict(receipt) == FAILED and "drive limit of 100" in receipt["error"]["message"]
    assert verdict(device.write(setpoint=30)) == COMPLETED

    for celsius, shown, quality, why in [
        (60, 60, "UNCERTAIN", "MINOR alarm HIGH"),
        (90, 90, "UNCERTAIN", "MAJOR alarm HIHI"),
        (-200, None, "BAD", "INVALID alarm LOLO"),
        (20, 20, "GOOD", ""),
    ]:
        ioc.put("Temperature", celsius)
        eventually(lambda: reading(device, "temperature")[:2] == (shown, quality))  # noqa: B023
        assert why in reading(device, "temperature")[2]
        assert reading(device, "accepted")[:2] == (shown, "GOOD" if shown else "BAD")
        expected = "completed" if quality == "GOOD" else "rejected"
        assert device.write(setpoint=35)["status"] == expected, "only GOOD meets a precondition"

    assert verdict(device.purge(1)) == COMPLETED
    ioc.put("Delay.ODLY", 600)
    ioc.put("Temperature", 22)
    eventually(lambda: device.read()["temperature"] == 22)
    purging = calls.submit(device.purge, 2)
    eventually(lambda: device.read()["purged"] == 2)
    assert running(device)
    assert device.read()["heating"]
    assert verdict(device.stop()) == COMPLETED
    assert purging.result()["status"] in ("cancelled", "unknown")
    assert not device.read()["heating"]
    device.settle()
    device.reset()

    # It is off when it dies, so a value that was kept would confirm the stop.
    ioc.kill()
    stopping = calls.submit(device.stop)
    assert device.try_to_read() is None
    assert stopping.result()["status"] == "failed"
    assert not device.status()["estop"]["confirmed"]
    ioc.start()
    device.reset()
    assert device.read()["setpoint"] == 25


@only("ca", "pva")
def test_a_misspelt_pv_spoils_no_other(wiring, name):
    device = wiring.plug_in(name, edit=lambda text: text.replace('"Temperature"', '"Tempreature"'))
    eventually(lambda: (device.try_to_read() or {}).get("setpoint"))
    assert reading(device, "temperature")[:2] == (None, "BAD")
    # The first search is long, and may give way to the check of an interlock.
    eventually(lambda: "no IOC answers a search" in reading(device, "temperature")[2])
    assert device.read()["setpoint"] == 25
