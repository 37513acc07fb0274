"""Modbus units and serial servers that are not as the textbook has them."""

import oven as ovens
import pytest
from cable import Cable
from facility import Refused, eventually, verdict
from wiring import Wiring, starter

COMPLETED = ("completed", None)


def test_a_dead_connection_to_a_serial_server_is_replaced(facility, name, tmp_path, stack):
    wiring = Wiring("modbus-rtu-over-tcp", facility, tmp_path, stack)
    device = wiring.plug_in(name)
    eventually(device.try_to_read)
    wiring.oven.heating = True
    wiring.cable.stall(b"")
    assert device.read() == {"temperature": None, "setpoint": 25, "heating": True}
    device.stop()
    eventually(lambda: device.rpc("mhs.safety.status")["estop"]["confirmed"], within_s=30)
    assert not wiring.oven.heating


@pytest.mark.parametrize("fault", ["lost", "late"])
def test_a_unit_that_ignores_function_2_gets_back_in_step(facility, name, tmp_path, stack, fault):
    oven = ovens.Oven()
    cable = Cable(ovens.serve_modbus(oven, rtu=True), tmp_path / "tty")
    stack.callback(cable.unplug)
    cable.ignores = lambda frame: frame[1] == 2
    device = facility.add_profile(name, starter("modbus"), f"serial://{cable.pty}")
    eventually(device.try_to_read)

    if fault == "lost":
        cable.lose(b"\x01\x04")
    else:
        cable.hold()
    # The read fails, unless the unit is back in step in time for the other properties.
    assert (device.try_to_read() or {}).get("temperature") is None
    oven.temperature = 99.5
    if fault == "late":
        # The reply stays away until the marker of function 2 has been given up.
        with pytest.raises(Refused):
            device.read()
        cable.deliver_with_the_next_request()
    assert eventually(device.try_to_read) == {"temperature": 99.5, "setpoint": 25, "heating": False}


def function_codes(frames):
    """A stop's frame may arrive together with the read that it cuts into."""
    while frames:
        yield frames[7]
        frames = frames[6 + int.from_bytes(frames[4:6], "big") :]


def test_write_multiple_uses_functions_15_and_16_alone(facility, name, tmp_path, stack):
    wiring = Wiring("modbus-tcp", facility, tmp_path, stack)
    text = starter("modbus").replace("[modbus]\n", "[modbus]\nwrite_multiple = true\n")
    device = facility.add_profile(name, text, wiring.address)
    assert verdict(device.write(setpoint=55, heating=True)) == verdict(device.stop()) == COMPLETED
    # A stop that cuts into one of the bench's own reads is sent at once, and again for its answer.
    stops = len(wiring.oven.log) - 2
    assert stops in (1, 2)
    assert wiring.oven.log == [("setpoint", 55), ("heating", True)] + [("heating", False)] * stops
    functions = [it for sent in wiring.cable.requests for it in function_codes(sent)]
    assert [it for it in functions if it > 4] == [16, 15] + [15] * stops
