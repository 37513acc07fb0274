"""A stop through a broker, when the way there or the instrument goes quiet."""

import contextlib
import re

import pytest
from facility import Facility, Refused, eventually, succeed, verdict
from wiring import Wiring, starter


@pytest.fixture
def wiring(facility, tmp_path, stack):
    return Wiring("mqtt", facility, tmp_path, stack)


def greetings(cable):
    """The CONNECT packets, which differ only in the client's id."""
    return [it for it in cable.requests if it[0] == 0x10 and b"MQTT" in it]


def test_a_command_that_is_held_up_cannot_act_after_a_stop(wiring, name):
    oven, cable, device = wiring.oven, wiring.cable, wiring.plug_in(name)
    eventually(device.try_to_read)
    cable.stall(b"set/heating")
    assert device.write(heating=True)["status"] == "unknown"
    device.stop()
    eventually(lambda: device.rpc("mhs.safety.status")["estop"]["confirmed"])
    cable.mend()
    device.reset()
    assert device.read()["heating"] is False
    assert ("heating", True) not in oven.log
    assert len(greetings(cable)) > 1 == len(set(greetings(cable)))


def test_a_probe_and_a_bench_of_the_same_name_have_ids_of_their_own(wiring, name, tmp_path):
    eventually(wiring.plug_in(name).try_to_read)
    (tmp_path / "oven.toml").write_text(starter("mqtt"))
    succeed("profile", "probe", tmp_path / "oven.toml", wiring.address)
    with contextlib.closing(Facility(tmp_path)) as twin:
        eventually(twin.add_profile(name, starter("mqtt"), wiring.address).try_to_read)
    assert len(set(greetings(wiring.cable))) == 3


def test_a_stop_is_published_to_an_instrument_that_no_longer_answers(wiring, name):
    device = wiring.plug_in(name)
    eventually(device.try_to_read)
    wiring.oven.heating, wiring.oven.is_mute = True, True
    with pytest.raises(Refused):
        device.read()
    assert verdict(device.stop())[0] == "failed"
    eventually(lambda: not wiring.oven.heating, within_s=30)


def test_a_state_published_before_the_acknowledgement_verifies_a_write(wiring, name):
    text = starter("mqtt").replace('refresh = "lab/oven/get"', "max_age_ms = 60000")
    text = re.sub(r"(?m)^identity.*\n", "", text)
    text = text.replace('required_for = ["cap.device.configure.v1"]', "required_for = []")
    text = text.replace('set/setpoint"', 'announce/setpoint"\nwire.ack = "done"')
    device = wiring.facility.add_profile(name, text, wiring.address)
    for setpoint in range(60, 65):
        receipt = device.write(setpoint=setpoint)
        assert receipt["x-vendor"]["fabric"]["verification"] == "verified", receipt
