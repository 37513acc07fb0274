"""Changing a bench's devices while it runs."""

import hashlib
import json
import os
import signal
import socket

import oven as ovens
import pytest
from facility import Device, Refused, eventually, labfabric, verdict
from wiring import Wiring, starter

COMPLETED = ("completed", None)


@pytest.fixture
def oven():
    oven = ovens.Oven()
    oven.address = f"tcp://127.0.0.1:{ovens.serve_text(ovens.LineOven, oven)}"
    return oven


def configurations(facility, name):
    """The files of each configuration in the record, by the digest that receipts name."""
    found = {}
    for receipt in facility.receipts(name):
        if files := receipt["x-vendor"].get("configuration"):
            canonical = json.dumps(files, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
            found["sha256:" + hashlib.sha256(canonical.encode()).hexdigest()] = files
    return found


def test_a_device_comes_changes_and_goes_while_another_works(facility, name, oven):
    pump = Device(facility, "pump")
    dose = {"volume": 1000, "flow_rate": 1, "direction": "forward"}
    dosing = pump.act(
        "mhs.command", capability_id="cap.actuation.pump.v1", input=dose, deadline_ms=500
    )

    text = starter("line")
    device = facility.add_profile(name, text, oven.address)
    for member in facility.layout["controls"]:
        assert facility.rpc("mhs.devices.get", url=member["url"], device_id=device.id)
    before = device.write(setpoint=100, heating=True)

    narrower = text.replace("max = 120", "max = 90")
    (facility.file.parent / f"{name}.toml").write_text(narrower)
    expected = {"added": [], "changed": [device.id], "removed": [], "cluster_knows": True}
    assert facility.reload() == expected | {"sent_to_safe_state": [device.id]}
    after = device.write(setpoint=100)
    assert verdict(after) == ("rejected", "MHS.SAFETY.ENVELOPE_VIOLATION")

    files = configurations(facility, name)
    named = [files[it["x-vendor"]["fabric"]["configuration"]] for it in (before, after)]
    assert [it["profile"] for it in named] == [text, narrower]
    assert oven.address in named[0]["device"]

    assert device.write(heating=True)["error"]["details"]["reason"] == "interrupted"
    assert device.write(heating=True)["error"]["details"]["kind"] == "setting"
    assert verdict(device.write(setpoint=90, heating=True)) == COMPLETED
    facility.clear()
    assert not oven.heating
    assert facility.receipts(name)[-1]["capability_id"] == "x-cap.labfabric.removed.v1"
    with pytest.raises(Refused):
        device.read()

    assert (
        pump.rpc("mhs.operations.get", operation_id=dosing["operation_id"])["status"] == "running"
    )
    facility.file.write_text(
        facility.original.replace('name = "pump"', 'name = "pump"\nwatchdog_ms = 60000')
    )
    assert "is carrying out a command" in labfabric("reload", "--config", facility.file).stderr
    cancelled = pump.rpc("mhs.operations.cancel", operation_id=dosing["operation_id"])
    assert cancelled["status"] == "cancelled"


@pytest.mark.parametrize("setpoint", [40, 100])
def test_a_site_limit_takes_effect_on_sighup_and_cuts_only_what_exceeds_it(
    facility, name, oven, setpoint: int
):
    device = facility.add_profile(name, starter("line"), oven.address)
    assert verdict(device.write(setpoint=setpoint, heating=True)) == COMPLETED
    limits = f"version = 1\n[devices.{name}]\nsetpoint = {{ max = 50 }}\n"
    (facility.file.parent / "limits.toml").write_text(limits)
    facility.file.write_text('site_limits = "limits.toml"\n' + facility.file.read_text())
    os.kill(facility.layout["benches"][0]["pid"], signal.SIGHUP)

    eventually(lambda: any("site_limits" in it for it in configurations(facility, name).values()))
    if setpoint > 50:
        eventually(lambda: not oven.heating and device.status()["output"] is None)
        assert device.write(setpoint=45)["error"]["details"]["reason"] == "interrupted"
    assert device.write(setpoint=60)["error"]["details"]["bound"] == 50
    assert oven.heating == (setpoint <= 50)


def test_a_new_comment_is_recorded_and_leaves_the_instrument_alone(facility, name, oven):
    text = starter("line")
    device = facility.add_profile(name, text, oven.address)
    assert verdict(device.write(heating=True)) == COMPLETED
    edited = text.replace("risk = ", "# Agreed with the safety officer.\nrisk   = ")
    (facility.file.parent / f"{name}.toml").write_text(edited)
    reloaded = facility.reload()
    assert oven.log == [("heating", True)]
    assert (reloaded["changed"], reloaded["sent_to_safe_state"]) == ([device.id], [])
    assert [it["profile"] for it in configurations(facility, name).values()] == [text, edited]

    facility.entries.clear()
    facility.save()
    assert (
        f"sent to safe state: {device.id}" in labfabric("reload", "--config", facility.file).stdout
    )


@pytest.mark.parametrize(
    ("state", "code"),
    [
        ("is latched", "MHS.SAFETY.ESTOP_ENGAGED"),
        ("unknown outcome", "MHS.DEVICE.PRECONDITION_UNMET"),
    ],
)
def test_a_new_name_sheds_no_latch_and_no_unknown_outcome(
    facility, name, tmp_path, stack, state, code: str
):
    wiring = Wiring("http", facility, tmp_path, stack)
    device = wiring.plug_in(name)
    if state == "is latched":
        device.stop()
    else:
        wiring.cable.break_at(b"POST")
        assert device.purge(10)["status"] == "unknown"
    facility.entries = {f"{name}-new": facility.entries[name]}
    assert facility.reload()["added"] == [f"{device.id}-new"]
    renamed = Device(facility, f"{name}-new")
    assert verdict(renamed.purge(10)) == ("rejected", code)

    if state == "is latched":
        renamed.reset()
    renamed.settle()
    assert verdict(renamed.purge(20)) == COMPLETED
    assert wiring.oven.purges() == [20]


def test_every_member_knows_each_of_many_quick_reloads(facility, name):
    for count in range(20):
        facility.entries = {f"{name}-{count}": 'virtual = "register"'}
        [added] = facility.reload()["added"]
        for member in facility.layout["controls"]:
            devices = facility.rpc("mhs.devices.list", url=member["url"])["devices"]
            assert [it["device_id"] for it in devices if name in it["device_id"]] == [added]


def test_a_latch_outlasts_a_change_and_a_removal(facility, name, oven):
    text = starter("line")
    facility.add_profile(name, text, oven.address).stop()
    latched = ("rejected", "MHS.SAFETY.ESTOP_ENGAGED")
    assert verdict(facility.add_profile(name, text + "# new\n", oven.address).purge(10)) == latched
    facility.clear()
    assert verdict(facility.add_profile(name, text, oven.address).purge(10)) == latched


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            'profile = "gone.toml"\nmode = "hardware"\naddress = "tcp://127.0.0.1:9"',
            "no such profile",
        ),
        (
            'profile = "julabo"\nmode = "hardware"\naddress = "http://127.0.0.1:9"',
            "needs an address like",
        ),
        (
            'profile = "julabo"\nmode = "hardware"\naddress = "serial:///dev/null"',
            "only units with addresses can share",
        ),
        ("virtual = register", "not TOML"),
    ],
)
def test_a_bad_file_changes_nothing(facility, name, oven, keys, cause):
    device = facility.add_profile(name, starter("line"), oven.address)
    facility.entries = {
        "good": 'profile = "psu"\nmode = "hardware"\naddress = "serial:///dev/null"',
        "bad": keys,
    }
    facility.save()
    refused = labfabric("reload", "--config", facility.file)
    assert refused.returncode == 1
    assert cause in refused.stderr and "bench.toml:" in refused.stderr
    assert verdict(device.write(setpoint=30)) == COMPLETED
    assert facility.receipts("good") == []


def test_files_saved_on_windows_are_the_same_configuration(facility, name, oven):
    text = starter("line").replace('"Oven"', '"Four à tubes №2"')
    facility.add_profile(name, text, oven.address)
    for file in [facility.file, facility.file.parent / f"{name}.toml"]:
        file.write_bytes(("\ufeff" + file.read_text().replace("\n", "\r\n")).encode())
    assert labfabric("reload", "--config", facility.file).stdout == "nothing has changed\n"


def test_an_instrument_that_hangs_holds_up_neither_its_bench_nor_another_device(
    facility, name, oven
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        facility.add_profile(f"{name}-hung", starter("line", 120_000), address)
        device = facility.add_profile(name, starter("line"), oven.address)
        assert verdict(device.write(heating=True)) == verdict(device.stop()) == COMPLETED
