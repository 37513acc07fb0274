"""The bundled profiles, against the simulators that others wrote of their instruments."""

import socket

import pytest
from facility import eventually, verdict
from simulators import Sinstrument, linkam

COMPLETED = ("completed", None)


def ask(port, request, end=b"\n"):
    """Speaks to the instrument directly, as its front panel would."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as line:
        line.sendall(request + end)
        return line.recv(1024).strip(end)


@pytest.fixture(params=["tcp", "serial"])
def simulate(request, start, facility, name, tmp_path):
    def simulate(profile, kind, package):
        it = Sinstrument(start, tmp_path, kind, package)
        address = it.address if request.param == "tcp" else f"serial://{it.pty}"
        return it.port, facility.add(name, f'profile = "{profile}"\naddress = "{address}"')

    yield simulate
    # It would lead to the next test's pty, and hand that this instrument's latch.
    (tmp_path / "tty").unlink(missing_ok=True)


def test_the_pressure_controller(simulate):
    port, pace = simulate("pace", "Pace", "gepace")
    assert 34.5 < pace.read()["pressure"] < 35.6
    assert verdict(pace.write(setpoint=1.25, controlling=True)) == COMPLETED
    assert ask(port, b"SOUR1:PRES?;OUTP1:STAT?") == b"SOUR1:PRES 1.25;OUTP1:STAT 1"
    assert verdict(pace.stop()) == COMPLETED
    assert ask(port, b"OUTP1:STAT?") == b"OUTP1:STAT 0"


def test_the_cryostat_controller(simulate):
    port, cryocon = simulate("cryocon", "CryoCon", "cryocon")
    assert verdict(cryocon.write(setpoint=77.35)) == COMPLETED
    assert verdict(cryocon.call("x-cap.cryocon.engage.v1")) == COMPLETED
    assert ask(port, b"LOOP? 1:SETP;:CONT?") == b"77.350;ON"
    # The simulator's sensor is faulty in one reading of three.
    eventually(lambda: cryocon.read()["temperature"] is None)
    assert 11 < eventually(lambda: cryocon.read()["temperature"]) < 15
    assert verdict(cryocon.stop()) == COMPLETED
    assert ask(port, b"CONT?") == b"OFF"


def test_the_heating_stage(start, facility, name):
    port = linkam(start).port
    stage = facility.add(name, f'profile = "linkam-t95"\naddress = "tcp://127.0.0.1:{port}"')
    assert stage.read() == {"temperature": 24, "status": "stopped"}
    assert verdict(stage.call("x-cap.linkam.ramp.v1", rate=150, target=26.5)) == COMPLETED
    eventually(lambda: stage.read() == {"temperature": 26.5, "status": "at_target"})
    assert verdict(stage.stop()) == COMPLETED
    assert ask(port, b"T", b"\r")[0] == 0x01

    stage.reset()
    assert verdict(stage.call("x-cap.linkam.ramp.v1", rate=0.5, target=5)) == COMPLETED
    eventually(lambda: stage.read()["status"] == "cooling")
    assert stage.status()["output"]["state"] == "owned"
    # Somebody else stops it at the instrument.
    ask(port, b"E", b"\r")
    eventually(lambda: stage.read()["status"] == "stopped")
    assert "at its panel" in stage.status()["last_cut"]["cause"]
    told = stage.call("x-cap.linkam.ramp.v1", rate=0.5, target=5)
    assert told["error"]["details"]["reason"] == "interrupted"
    assert verdict(stage.call("x-cap.linkam.ramp.v1", rate=0.5, target=5)) == COMPLETED
    eventually(lambda: stage.read()["status"] == "cooling")
    assert verdict(stage.stop()) == COMPLETED
    assert ask(port, b"T", b"\r")[0] == 0x01
