"""Drivers of PyMeasure, QCoDeS, ophyd and PyLabRobot, from `labfabric wrap` to a bench."""

import contextlib
import os
import re
import socketserver
import subprocess
import sys
import threading
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from facility import SDK, Device, Facility, eventually, labfabric, succeed, verdict
from marks import MARK, fill

MANUAL = Path(__file__).parents[2] / "docs/wrapping.md"
# Only `wrap` is told where Python and the SDK are.
SHELL = os.environ | {"PYTHONPATH": str(SDK), "LABFABRIC_PYTHON": sys.executable}
USUAL = {
    "risk": '"R1"',
    "safe_state": '"It is off."',
    "notes": None,
    "physical": None,
    "safe": None,
}
COMPLETED = ("completed", None)
PAST_THE_LIMIT = ("rejected", "MHS.SAFETY.ENVELOPE_VIOLATION")


def wrap(folder: Path, name: str, *words: str) -> Path:
    succeed("wrap", *words, "--name", name, "--out", "drafts", cwd=folder, env=SHELL)
    return folder / f"drafts/{name}.toml"


def finish(draft: Path, answers: dict[str, str | None], safe: dict[str, str]) -> None:
    text = fill(draft.read_text(), USUAL | answers)
    for name, value in safe.items():
        text = text.replace(f'name = "{name}"\n', f'name = "{name}"\nsafe = {value}\n', 1)
    draft.write_text(text)


def add(facility: Facility, profile: Path, name: str, *words: str) -> Device:
    succeed("add", profile, *words, "--name", name, "--dir", facility.folder, timeout=300)
    device = Device(facility, name)
    eventually(device.try_to_read, 120)
    return device


def properties(draft: Path) -> dict[str, Any]:
    resources = tomllib.loads(draft.read_text())["resource"]
    return {it["wire"]["query"]: it for each in resources for it in each.get("property", [])}


def is_mark(value: object) -> bool:
    return isinstance(value, str) and value.startswith("FILL IN:")


def stop(device: Device) -> None:
    device.stop()
    eventually(lambda: device.status()["estop"]["confirmed"])


class Settings:
    """An instrument on a loopback port, which answers `NAME?` with what `NAME5` set."""

    def __init__(self, **values: str) -> None:
        self.values, self.heard = values, []
        #: The reply to this query comes only ahead of the next one.
        self.late: str | None = None
        instrument = self

        class Connection(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                owed = ""
                with contextlib.suppress(ConnectionError):
                    for line in self.rfile:
                        command = line.decode().strip()
                        owed += instrument.answer(command)
                        if command != instrument.late:
                            self.wfile.write(owed.encode())
                            owed = ""

        self.server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection)
        self.server.daemon_threads = True
        self.port = self.server.server_address[1]
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def answer(self, command: str) -> str:
        self.heard.append(command)
        name, rest = re.fullmatch(r"([A-Z]+) ?(.*)", command).groups()
        if rest == "?":
            return self.values[name] + "\n"
        self.values[name] = rest
        return ""

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()


def edit_as_the_manual_does(file: Path, difference: str) -> None:
    lines, at = file.read_text().splitlines(), 0
    for change in difference.splitlines():
        if change.startswith("+"):
            lines.insert(at, change[1:])
            at += 1
            continue
        shown = (re.sub(MARK, '"FILL IN: …"', it) for it in lines[at:])
        at += list(shown).index(change[1:])
        if change.startswith("-"):
            del lines[at]
        else:
            at += 1
    file.write_text("\n".join(lines) + "\n")


def test_the_manual_s_three_commands_guard_a_qcodes_instrument(
    facility: Facility, tmp_path: Path
) -> None:
    section = MANUAL.read_text().split("\n## ")[1]
    drafting, checking, adding = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    (difference,) = re.findall(r"```diff\n(.*?)```", section, re.DOTALL)
    (tmp_path / "labfabric").symlink_to(Path(os.environ["LABFABRIC"]).absolute())
    folder, shell = facility.folder.parent, SHELL | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def run(command: str, status: int = 0) -> str:
        options = {"cwd": folder, "env": shell, "text": True, "timeout": 300}
        ended = subprocess.run(["sh", "-c", command], capture_output=True, check=False, **options)
        assert ended.returncode == status, ended.stdout + ended.stderr
        return ended.stderr

    run(drafting)
    marks = run(checking, status=1).splitlines()[1:]
    assert len(marks) == difference.count("FILL IN:")
    assert re.fullmatch(r"smu.toml:\d+: volt.limit: write \{ min = …, max = … \}", marks[-2])
    assert "this is a draft" in run(adding, status=1)
    edit_as_the_manual_does(folder / "smu.toml", difference)
    right = (folder / "smu.toml").read_text()
    for wrong, cause in [
        ('"output", value = false', "did you mean `smua.output` or `smub.output`?"),
        ('"smua.output", value = true', "its `safe` value is false"),
    ]:
        (folder / "smu.toml").write_text(right.replace('"smua.output", value = false', wrong))
        assert cause in run(checking, status=1) and cause in run(adding, status=1)
    (folder / "smu.toml").write_text(right)
    run(checking)
    assert "INFO" not in run(adding)

    smu = Device(facility, "smu")
    assert eventually(smu.try_to_read, 120) == {"volt": 0, "output": False}
    receipt = smu.write(volt=2, output=True)
    assert verdict(receipt) == COMPLETED, receipt
    assert receipt["x-vendor"]["fabric"]["verification"] == "verified"
    assert verdict(smu.write(volt=20)) == PAST_THE_LIMIT
    assert smu.read() == {"volt": 2, "output": True}
    stop(smu)
    assert smu.read()["output"] is False


@pytest.fixture
def lock_ins() -> Iterator[list[Settings]]:
    both = [Settings(SLVL="0.004", FREQ="1000") for _ in range(2)]
    yield both
    for instrument in both:
        instrument.close()


def test_pymeasure_s_silent_clamp_ends_failed(
    facility: Facility, tmp_path: Path, lock_ins: list[Settings]
) -> None:
    options = ["--only", "sine_voltage,frequency", "--arg", r'read_termination="\n"']
    draft = wrap(tmp_path, "lockin", "pymeasure", "pymeasure.instruments.srs:SR830", *options)
    sine = properties(draft)["sine_voltage"]
    assert (sine["unit"], sine["limit"]["min"], sine["limit"]["max"]) == ("V", 0.004, 5)
    off = '[{ to = "sine_voltage", value = 0.004 }]'
    finish(draft, {"tolerance": "0.001", "wire.send": off}, safe={"sine_voltage": "0.004"})
    # Somebody takes the limit from another model's manual.
    draft.write_text(draft.read_text().replace("max = 5.0", "max = 50"))

    first, second = lock_ins
    left = add(facility, draft, "left", f"tcp://127.0.0.1:{first.port}")
    right = add(facility, draft, "right", f"TCPIP::127.0.0.1::{second.port}::SOCKET")
    assert verdict(left.write(sine_voltage=1.5)) == COMPLETED
    assert left.read() == {"sine_voltage": 1.5, "frequency": 1000}
    assert right.read()["sine_voltage"] == 0.004
    assert verdict(left.write(frequency=200_000)) == PAST_THE_LIMIT
    assert first.values["FREQ"] == "1000"

    clamped = left.write(sine_voltage=40)
    assert "SLVL5.000" in first.heard
    assert (clamped["status"], clamped["error"]["details"]["reason"]) == (
        "failed",
        "readback_mismatch",
    )
    stop(left)
    assert first.values["SLVL"] == "0.004"


HEATER = '''
from pymeasure.instruments import Instrument
from pymeasure.instruments.validators import strict_range


class Heater(Instrument):
    def __init__(self, adapter):
        super().__init__(adapter, "Heater", includeSCPI=False, read_termination="\\n")
        self.write("INIT 1")

    power = Instrument.control(
        "POW?", "POW %g", "Control the power in watts.", validator=strict_range, values=(0, 10)
    )
    temperature = Instrument.measurement("TEMP?", "Measure the temperature in degrees.")
    error = Instrument.measurement("ERR?", "Get the oldest error (int).")
    fan = Instrument.setting("FAN %d", "Set the fan.")

    @property
    def lid(self):
        """Get whether the lid is shut (bool)."""
        raise RuntimeError("this heater has no lid switch")

    def bake(self, minutes: float):
        raise RuntimeError(f"the timer is stuck at {minutes}")
'''


@pytest.fixture
def heater(tmp_path: Path) -> Iterator[Settings]:
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/heater.py").write_text(HEATER)
    with contextlib.closing(Settings(POW="0", TEMP="21.5", ERR="0")) as instrument:
        yield instrument


@pytest.mark.parametrize("line", ["socket", "serial"])
def test_a_driver_s_troubles_reach_its_user(
    facility: Facility, tmp_path: Path, heater: Settings, start: Any, line: str
) -> None:
    address, port = f"tcp://127.0.0.1:{heater.port}", tmp_path / "tty"
    if line == "serial":
        start("socat", "socat", f"PTY,link={port},rawer", f"TCP:127.0.0.1:{heater.port}")
        eventually(port.exists)
        address = f"serial://{port}"
    only = "power,temperature,lid,bake"
    draft = wrap(tmp_path, "heater", "pymeasure", "ours.heater:Heater", "--only", only)
    answers = {"type": '"number"', "unit": '"1"', "limit": "{ min = 1, max = 9 }", "readback": None}
    answers |= {"tolerance": "0", "wire.send": '[{ to = "power", value = 0 }]'}
    finish(draft, answers, safe={"power": "0"})
    draft.write_text(draft.read_text().replace("max = 10", "max = 20"))
    device = add(facility, draft, f"heater-{line}", address, "--no-probe")

    reading = device.rpc("mhs.resource.read", resource_id="main")
    assert reading["state"] == {"power": 0, "temperature": 21.5, "lid": None}
    assert "RuntimeError: this heater has no lid switch" in str(reading["x-fabric"]["readings"])
    refused = device.write(power=15)
    assert refused["status"] == "failed"
    assert "Value of 15 is not in range [0,10]" in refused["error"]["message"]

    # The temperature arrives after its timeout, and must not be taken for the power.
    assert verdict(device.write(power=3)) == COMPLETED
    heater.late = "TEMP?"
    assert device.read()["temperature"] is None
    heater.late = None
    assert device.read()["power"] == 3
    assert eventually(lambda: device.read()["temperature"]) == 21.5
    assert heater.heard.count("INIT 1") == 1

    broken = device.call("x-cap.pymeasure.bake.v1", minutes=2)
    assert broken["status"] == "unknown"
    assert "RuntimeError: the timer is stuck at 2" in broken["error"]["message"]
    stop(device)
    assert "ERR?" not in heater.heard


def test_a_draft_guesses_nothing_and_spares_a_person_s_work(
    tmp_path: Path, heater: Settings
) -> None:
    driver = ["pymeasure", "ours.heater:Heater"]
    draft = wrap(tmp_path, "heater", *driver)
    found = properties(draft)
    assert list(found) == ["power", "temperature", "lid"]
    assert is_mark(found["temperature"]["unit"]) and is_mark(
        found["power"]["readback"]["tolerance"]
    )
    assert "the driver sends: INIT 1" in draft.read_text()
    assert "#   error (read; reading it may clear or start something)" in draft.read_text()

    wrap(tmp_path, "heater", *driver, "--only", "error,fan")
    assert properties(draft)["error"]["sample"] is False
    (action,) = tomllib.loads(draft.read_text())["resource"][0]["action"]
    assert is_mark(action["input"][0]["readback"])

    edited = draft.read_text() + "# ours\n"
    draft.write_text(edited)
    for words, cause in [
        ([*driver, "--name", "heater", "--out", "drafts"], "has been edited"),
        ([*driver, "--only", "powr"], "did you mean power?"),
        (["pymeasure", "ours.heater:Cooler"], "has no attribute 'Cooler'"),
        (["pymeasure", "pathlib:Path"], "is no driver class of pymeasure"),
    ]:
        refused = labfabric("wrap", *words, cwd=tmp_path, env=SHELL)
        assert refused.returncode == 1 and cause in refused.stderr, refused.stderr
    assert draft.read_text() == edited


SOURCE = """
import socket

from qcodes.instrument import Instrument, VisaInstrument
from qcodes.validators import Numbers

RANGES = {"S10": 10, "S200": 200}


class Source(VisaInstrument):
    def __init__(self, name, address):
        super().__init__(name, address)
        highest = RANGES[self.ask("MODEL?")]
        self.add_parameter(
            "level", unit="V", get_cmd="LEV?", set_cmd="LEV {}", vals=Numbers(0, highest)
        )
        self.add_parameter("charge", unit="C", get_cmd="Q?", get_parser=float)
        self.add_parameter("gain", set_cmd="GAIN {}", vals=Numbers(1, 5))


# The stand-in replaces `socket.socket`, and not this.
_Socket = socket.socket


class Eager(Instrument):
    def __init__(self, name, port):
        super().__init__(name)
        _Socket().connect(("127.0.0.1", port))
"""


def test_what_depends_on_the_instrument_is_marked_and_it_is_not_asked(
    tmp_path: Path, heater: Settings
) -> None:
    (tmp_path / "source.py").write_text(SOURCE)
    found = properties(wrap(tmp_path, "source", "qcodes", "source:Source"))
    # QCoDeS would read the gain back from its own memory.
    assert list(found) == ["level", "charge"]
    assert found["level"]["unit"] == "V"
    assert is_mark(found["level"]["limit"]) and is_mark(found["charge"]["unit"])

    eager = ["qcodes", "source:Eager", "--arg", f"port={heater.port}"]
    refused = labfabric("wrap", *eager, cwd=tmp_path, env=SHELL)
    assert "opens a network connection; add --connect" in refused.stderr


def test_an_ophyd_axis_moves_and_stops(facility: Facility, tmp_path: Path) -> None:
    draft = wrap(tmp_path, "axis", "ophyd", "ophyd.sim:SynAxis", "--only", "move,velocity,stop")
    assert properties(draft)["position"]["unit"] == "mm"
    answers = {"limit": "{ min = -10, max = 10 }", "tolerance": "0.001", "unit": '"mm/s"'}
    answers |= {"max_duration_ms": "120000", "wire.send": '["stop"]'}
    finish(draft, answers, safe={"moving": "false"})
    axis = add(facility, draft, "axis")

    assert verdict(axis.write(velocity=2.5)) == COMPLETED
    assert verdict(axis.call("x-cap.ophyd.move.v1", position=11)) == PAST_THE_LIMIT
    command = axis.call("x-cap.ophyd.move.v1", position=4)["command_id"]

    def ending() -> Any:
        own = (it for it in facility.receipts("axis") if it["command_id"] == command)
        return next((it for it in own if it["status"] not in ("accepted", "running")), None)

    assert verdict(eventually(ending)) == COMPLETED
    assert ending()["x-vendor"]["fabric"]["verification"] == "verified"
    assert axis.read() == {"position": 4, "moving": False, "velocity": 2.5}
    stop(axis)
    assert axis.call("x-cap.ophyd.move.v1", position=1)["status"] == "rejected"


def test_a_pylabrobot_chatterbox_heats_and_stops(facility: Facility, tmp_path: Path) -> None:
    driver = "pylabrobot.temperature_controlling.chatterbox:TemperatureControllerChatterboxBackend"
    draft = wrap(tmp_path, "block", "pylabrobot", driver, "--arg", "dummy_temperature=21")
    readback = '{ state_field = "get_current_temperature", tolerance = 0.5, timeout_ms = 30000 }'
    answers = {"limit": "{ min = 4, max = 95 }", "readback": readback, "unit": '"Cel"'}
    finish(draft, answers | {"wire.send": '["deactivate"]'}, safe={})
    block, heat = add(facility, draft, "block"), "x-cap.pylabrobot.set_temperature.v1"

    assert block.read() == {"get_current_temperature": 21}
    receipt = block.call(heat, temperature=37)
    assert verdict(receipt) == COMPLETED
    assert receipt["x-vendor"]["fabric"]["verification"] == "verified"
    assert verdict(block.call(heat, temperature=120)) == PAST_THE_LIMIT
    assert block.read() == {"get_current_temperature": 37}
    stop(block)
    logs = list(facility.folder.parent.rglob("*log"))
    eventually(lambda: any("Deactivating the temperature" in it.read_text() for it in logs))


DOCSTRINGS = {
    "Control the level in volts.": "V",
    "Control the level in mA (float).": "mA",
    "Measure the bath in degrees Celsius.": "Cel",
    "Control the rate in nanometers per second, from 0 to 5.": "nm/s",
    "Control the power in dBm.": "dB{mW}",
    "Control the phase in degrees.": None,
    "Measure the bath in C.": None,
    "Control the level in V or A.": None,
    "Control the level in volts, or in amps in current mode.": None,
    "Control the gain in A mode.": None,
    "Control the field in kilogauss squared.": None,
}


def test_a_docstring_gives_a_unit_only_if_it_leaves_no_doubt(tmp_path: Path) -> None:
    lines = ["from pymeasure.instruments import Instrument", "class Meter(Instrument):"]
    lines += [
        f"    p{at} = Instrument.measurement('X?', {it!r})" for at, it in enumerate(DOCSTRINGS)
    ]
    (tmp_path / "meter.py").write_text("\n".join(lines))
    found = properties(wrap(tmp_path, "meter", "pymeasure", "meter:Meter", "--arg", "name=m"))
    units = {it["summary"]: None if is_mark(it["unit"]) else it["unit"] for it in found.values()}
    assert units == DOCSTRINGS
