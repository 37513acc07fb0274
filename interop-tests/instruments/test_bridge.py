"""A bridge on stdio, and one whose way to the other endpoint loses a request."""

import json
import os

import oven as ovens
import pytest
from facility import Device, eventually, succeed, verdict
from wiring import Wiring, starter

COMPLETED = ("completed", None)
BAKE = """
[[resource.action]]
capability = "x-cap.ourlab.bake.v1"
summary = "Heats until it switches off."
max_duration_ms = 700000
until = { property = "heating", equals = false, every_ms = 200 }
wire.send = [{ to = "PATCH /state", value = { heating = true } }]

[[interlock]]
"""


@pytest.fixture
def wiring(facility, tmp_path, stack):
    return Wiring("bridge", facility, tmp_path, stack)


def test_it_drives_an_endpoint_on_stdio(wiring, facility, name):
    oven, other, pinned = wiring.oven, wiring.other, wiring.folder / "oven.json"
    command = [os.environ["LABFABRIC"], "stdio", "-e", other.url, "--token-file", other.token_file]
    pinned.write_text(succeed("bridge", "mhs://demo/b1/oven", "--", *command))
    keys = f'bridge = {{ manifest = "{pinned}", command = {json.dumps(command)} }}'
    device = facility.add(name, keys)

    assert verdict(device.write(setpoint=50, heating=True)) == COMPLETED
    assert device.read() == {"temperature": 21.5, "setpoint": 50, "heating": True}
    assert device.purge(10)["output"] == {"purged": 10}
    assert verdict(device.purge(ovens.TOO_MUCH)) == ("failed", "MHS.DEVICE.FAILED")
    assert (verdict(device.stop()), oven.heating) == (COMPLETED, False)
    assert Device(other, "oven").rpc("mhs.safety.status")["estop"]["engaged"]
    device.reset()
    assert (verdict(device.write(setpoint=51)), oven.setpoint) == (COMPLETED, 51)


@pytest.mark.parametrize("method", [b"mhs.operations.get", b"mhs.session.heartbeat"])
def test_a_long_run_outlasts_a_lost_request(wiring, name, method):
    oven, cable = wiring.oven, wiring.cable
    text = starter("http").replace("[[interlock]]\n", BAKE)
    (wiring.other.file.parent / "oven.toml").write_text(text)
    wiring.other.reload()
    device = wiring.plug_in(name)
    eventually(device.try_to_read)
    bake = {"capability_id": "x-cap.ourlab.bake.v1", "input": {}, "deadline_ms": 2000}
    operation_id = device.act("mhs.command", **bake)["operation_id"]
    eventually(lambda: oven.heating)

    cable.break_at(method)
    [lost] = eventually(lambda: cable.caught)
    body, seen = lost[lost.index(b"{") :], len(cable.requests)
    eventually(lambda: any(body in it for it in cable.requests[seen:]), within_s=20)
    assert oven.log == [("heating", True)]

    def ended():
        receipt = device.rpc("mhs.operations.get", operation_id=operation_id)
        return receipt["status"] != "running" and receipt

    oven.heating = False
    assert verdict(eventually(ended)) == COMPLETED
