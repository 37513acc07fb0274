"""A bridge on stdio, and one whose way to the other endpoint loses a request."""

import json
import os
import time

import oven as ovens
import pytest
from facility import Device, eventually, labfabric, succeed, verdict
from wiring import Wiring, starter

COMPLETED = ("completed", None)
# For how long the other endpoint keeps the bridge's session with no heartbeat.
SESSION_S = 30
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
    seen = wiring.folder / "environment"
    command = ["sh", "-c", 'env > "$0"; exec "$@"', str(seen), *command]
    keys = f'bridge = {{ manifest = "{pinned}", command = {json.dumps(command)} }}'
    login = 'credentials.secret_env = "OVEN_SECRET"'
    facility.add_profile(f"{name}-neighbour", starter("http"), wiring.address, login)
    device = facility.add(name, keys)

    assert verdict(device.write(setpoint=50, heating=True)) == COMPLETED
    assert device.read() == {"temperature": 21.5, "setpoint": 50, "heating": True}
    assert device.purge(10)["output"] == {"purged": 10}
    assert verdict(device.purge(ovens.TOO_MUCH)) == ("failed", "MHS.DEVICE.FAILED")
    assert (verdict(device.stop()), oven.heating) == (COMPLETED, False)
    assert Device(other, "oven").rpc("mhs.safety.status")["estop"]["engaged"]
    device.reset()
    assert (verdict(device.write(setpoint=51)), oven.setpoint) == (COMPLETED, 51)
    variables = {line.partition("=")[0] for line in seen.read_text().splitlines()}
    assert "PYTHONPATH" in variables
    assert not variables & {"OVEN_SECRET", "LABFABRIC_JOIN_TOKEN"}


def test_an_output_stays_on_for_as_long_as_the_bridge_is_there(wiring, facility, name) -> None:
    oven, device = wiring.oven, wiring.plug_in(name)
    eventually(device.try_to_read)
    assert verdict(device.write(heating=True)) == COMPLETED
    facility.rpc("mhs.session.close", session_id=device.session_id)
    time.sleep(SESSION_S + 5)
    assert oven.log == [("heating", True)]

    wiring.cable.unplug()
    eventually(lambda: not oven.heating, within_s=SESSION_S + 30)
    wiring.cable.mend()
    device = Device(facility, name)
    eventually(lambda: device.status()["output"] is None)
    assert device.write(heating=True)["error"]["details"]["reason"] == "interrupted"
    assert verdict(device.write(heating=True)) == COMPLETED


def test_an_owner_is_told_once_of_a_cut_that_both_endpoints_made(wiring, name) -> None:
    oven, device = wiring.oven, wiring.plug_in(name)
    eventually(device.try_to_read)
    assert verdict(device.write(heating=True)) == COMPLETED
    oven.door = "open"
    eventually(lambda: not oven.heating and device.status()["last_cut"])
    oven.door = "shut"
    eventually(lambda: device.status()["output"] is None)
    assert device.write(heating=True)["error"]["details"]["reason"] == "interrupted"
    receipt = device.write(heating=True)
    assert verdict(receipt) == COMPLETED, receipt


def test_a_hold_that_the_other_endpoint_would_not_keep_is_refused(wiring, facility, name) -> None:
    wiring.plug_in(name)
    facility.entries[name] += '\nwhen_abandoned = "hold"'
    facility.save()
    assert "set it there" in labfabric("validate", facility.file).stdout

    wiring.other.entries["oven"] += '\nwhen_abandoned = "hold"'
    wiring.other.reload()
    device = wiring.plug_in(name)
    manifest = facility.rpc("mhs.devices.get", device_id=device.id, include_state=False)
    assert manifest["x-fabric"]["when_abandoned"] == "hold"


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


def test_a_cancelled_dose_says_how_much_went_in_at_the_other_endpoint(
    wiring, facility, name
) -> None:
    other, pinned = wiring.other, wiring.folder / "pump.json"
    login = ["--secret-file", other.token_file]
    pinned.write_text(succeed("bridge", "mhs://demo/b1/pump", other.url, *login))
    facility.entries[name] = (
        f'mode = "simulated"\naddress = "{other.url}"\nbridge.manifest = "{pinned}"\n'
        f'credentials.secret_file = "{other.token_file}"'
    )
    facility.reload()
    pump = Device(facility, name)
    dose = {"volume": 1000, "flow_rate": 1, "direction": "forward"}
    asked = {"capability_id": "cap.actuation.pump.v1", "input": dose, "deadline_ms": 2000}
    operation_id = pump.act("mhs.command", **asked)["operation_id"]
    eventually(lambda: pump.read()["running"])
    receipt = pump.rpc("mhs.operations.cancel", operation_id=operation_id)
    assert receipt["status"] == "cancelled", receipt
    assert 0 < receipt["output"]["dispensed_volume"] < 1000
    assert verdict(pump.call("cap.actuation.pump.v1", **dose | {"flow_rate": 1000})) == COMPLETED
