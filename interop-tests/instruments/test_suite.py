"""What every protocol must do, through the facility's endpoint, on a cable that goes wrong."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from facility import Refused, eventually, verdict
from oven import TOO_MUCH
from wiring import Wiring

KINDS = [
    "scpi-tcp",
    "line-serial",
    "line-echoing-serial",
    "modbus-tcp",
    "modbus-serial",
    "modbus-echoing-serial",
    "modbus-rtu-over-tcp",
    "mqtt",
    "http",
    "opcua",
    "adapter",
    "bridge",
]
COMPLETED, UNKNOWN = ("completed", None), ("unknown", "MHS.OUTCOME.UNKNOWN")


@pytest.fixture(scope="module", params=KINDS)
def wired(request, running_facility, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Wiring(request.param, running_facility, tmp_path_factory.mktemp("oven"), stack)


@pytest.fixture
def wiring(wired, facility):
    wired.oven.renew()
    wired.cable.unplug()
    wired.lay_cable()
    yield wired
    wired.cable.mend()


@pytest.fixture
def device(wiring, name):
    device = wiring.plug_in(name)
    eventually(device.try_to_read)
    return device


def test_it_is_read_written_and_read_back(wiring, device):
    oven = wiring.oven
    oven.temperature = 8800.75
    assert device.read() == {"temperature": 8800.75, "setpoint": 25, "heating": False}

    receipt = device.write(setpoint=40.5, heating=True)
    assert verdict(receipt) == COMPLETED, receipt
    assert receipt["x-vendor"]["fabric"]["verification"] == "verified"
    assert verdict(device.purge(12.5)) == COMPLETED

    assert verdict(device.write(setpoint=120.1)) == ("rejected", "MHS.SAFETY.ENVELOPE_VIOLATION")
    assert verdict(device.stop()) == COMPLETED
    assert oven.log[:4] == [
        ("setpoint", 40.5),
        ("heating", True),
        ("purge", 12.5),
        ("heating", False),
    ]

    device.reset()
    assert verdict(device.write(setpoint=30)) == COMPLETED
    oven.door = "open"
    assert verdict(device.write(setpoint=50)) == ("rejected", "MHS.SAFETY.INTERLOCK_OPEN")
    # The open door may also have sent the oven to its safe state.
    assert ("setpoint", 30) in oven.log and ("setpoint", 50) not in oven.log

    oven.door = "shut"
    device.stop()
    device.reset()
    assert verdict(device.write(setpoint=50)) == COMPLETED


def test_what_it_refuses_or_ignores_has_failed(wiring, device):
    failed = ("failed", "MHS.DEVICE.FAILED")
    wiring.oven.is_stuck = True
    receipt = device.write(setpoint=60)
    assert verdict(receipt) == failed, receipt
    assert "setpoint" in receipt["error"]["message"]
    # Over MQTT this oven says nothing when it refuses.
    assert verdict(device.purge(TOO_MUCH)) == (UNKNOWN if wiring.kind == "mqtt" else failed)
    assert wiring.oven.purges() == []


@pytest.mark.parametrize("fault", ["hold", "garble", "unplug"])
def test_a_command_whose_reply_goes_wrong_is_unknown_and_never_sent_again(wiring, device, fault):
    oven, cable = wiring.oven, wiring.cable
    oven.after_purge = getattr(cable, fault)
    receipt = device.purge(10)
    assert verdict(receipt) == UNKNOWN, receipt
    with pytest.raises(Refused):
        device.read()
    assert device.status()["unreachable"]
    assert device.write(setpoint=70)["status"] == "rejected"

    oven.after_purge = lambda: None
    cable.mend()
    device.await_values(setpoint=25)
    assert not device.status()["unreachable"]
    device.settle()
    assert verdict(device.purge(20)) == COMPLETED
    assert oven.purges() == [10, 20]


def test_a_stop_that_does_not_reach_the_instrument_is_not_confirmed(wiring, device) -> None:
    wiring.oven.heating = True
    wiring.cable.ignores = lambda _request: True
    try:
        assert device.stop()["status"] == "failed"
        assert not device.status()["estop"]["confirmed"]
    finally:
        wiring.cable.ignores = lambda _request: False
    device.reset()
    assert not wiring.oven.heating


def test_a_late_reply_is_never_taken_for_the_next(wiring, device):
    wiring.cable.hold()
    with pytest.raises(Refused):
        device.read()
    wiring.oven.temperature = 99.5
    wiring.cable.deliver_with_the_next_request()
    device.await_values(temperature=99.5, setpoint=25, heating=False)


def test_a_stop_does_not_wait_for_a_command_s_reply(wiring, name):
    # Nothing here could wait out this timeout.
    oven, device = wiring.oven, wiring.plug_in(name, timeout_ms=120_000)
    eventually(device.try_to_read)
    oven.heating, oven.after_purge = True, wiring.cable.hold
    with ThreadPoolExecutor() as calls:
        purging = calls.submit(device.purge, 10)
        eventually(lambda: not wiring.cable.flowing.is_set())
        stopping = calls.submit(device.stop)
        try:
            eventually(lambda: not oven.heating, within_s=30)
        finally:
            wiring.cable.mend()
        assert purging.result()["status"] in ("unknown", "cancelled", "completed")
        stopping.result()
    device.reset()
    assert (device.read()["heating"], oven.purges()) == (False, [10])


def test_a_stop_s_second_command_does_not_wait_for_the_reply_to_its_first(wiring, name):
    oven, device = wiring.oven, wiring.plug_in(name, timeout_ms=120_000, stop_commands=2)
    eventually(device.try_to_read)
    oven.heating, oven.setpoint = True, 80
    wiring.cable.hold()
    with ThreadPoolExecutor() as calls:
        stopping = calls.submit(device.stop)
        try:
            eventually(lambda: (oven.heating, oven.setpoint) == (False, 25), within_s=30)
        finally:
            wiring.cable.mend()
        stopping.result()
    device.reset()
    assert device.read()["setpoint"] == 25
