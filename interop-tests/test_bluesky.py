"""Bluesky's own RunEngine and plans, on two benches. The instruments' state is the judge."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import bluesky.plan_stubs as stubs
import event_model
import numpy
import pytest
from bluesky import RunEngine, plans, protocols
from bluesky.utils import FailedStatus, RunEngineInterrupted

REPOSITORY = Path(__file__).parents[1]
SDK = str(REPOSITORY / "sdk/python/src")
sys.path.insert(0, SDK)

import labfabric
from labfabric.bluesky import Detector, Motor

#: Only a failing test waits this long.
PATIENCE_S = 300


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bluesky") / "lab"
    argv = [os.environ["LABFABRIC"], "up", "--dir", folder, "--port", "0", "--benches", "2"]
    with subprocess.Popen(
        [*argv, "--json"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as up:
        try:
            assert b"mhs_ready" in up.stdout.readline()
            yield json.loads((folder / "facility.json").read_text())
        finally:
            up.terminate()


@pytest.fixture
def lab(layout):
    urls = [member["url"] for member in layout["controls"]]
    with labfabric.connect(urls, token_file=layout["token_files"]["agent"]) as lab:
        yield lab


class Engine(RunEngine):
    """It keeps its documents, and holds each to Bluesky's schema."""

    def __init__(self):
        super().__init__(context_managers=[])
        self.documents = []
        self.subscribe(self.keep)

    def keep(self, name, document):
        event_model.schema_validators[event_model.DocumentNames(name)].validate(document)
        self.documents.append((name, document))

    def all(self, name):
        return [document for kind, document in self.documents if kind == name]

    def column(self, key):
        return [event["data"][key] for event in self.all("event")]

    def pause_once(self, holds):
        def watch():
            deadline = time.monotonic() + PATIENCE_S
            while not holds() and time.monotonic() < deadline:
                time.sleep(0.05)
            self.request_pause()

        threading.Thread(target=watch, daemon=True).start()


def test_the_example_scans_across_two_benches(layout, lab, tmp_path):
    argv = [os.environ["LABFABRIC"], "run", "--python", sys.executable]
    argv += ["-e", layout["controls"][0]["url"], "--token-file", layout["token_files"]["agent"]]
    run = subprocess.run(
        [*argv, REPOSITORY / "examples/bluesky/bluesky_scan.py"],
        env=os.environ | {"PYTHONPATH": SDK},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    rows = [line.split("|") for line in run.stdout.splitlines() if line.startswith("|")][1:]
    assert [float(row[3]) for row in rows] == [0, 2.5, 5]
    assert all(float(row[4]) > -273 for row in rows)
    measured = lab.search(labels={"scan": "example"}, capability_id="temperature", since="1h")
    assert [it.device_id for it in measured] == ["mhs://demo/b2/thermo"] * 3
    assert not list(lab.search(labels={"scan": "example"}, statuses="rejected,failed"))


def test_plans_set_trigger_read_and_describe(lab):
    session, engine = lab.session("b1/register", "b2/stage", "b2/psu"), Engine()
    level = Motor(session["register"], "value", name="level")
    x = Motor(session["stage"], "position", call="move", values={"speed": 100}, name="x")
    supply = Detector(session["psu"])
    for protocol in (protocols.Readable, protocols.Stageable, protocols.Stoppable):
        assert isinstance(x, protocol) and isinstance(supply, protocol)
    session["stage"].call("home")

    engine(plans.grid_scan([supply], level, 1, 2, 2, x, 0, 3, 2))
    assert engine.column("level") == [1, 1, 2, 2] and engine.column("x") == [0, 3, 0, 3]
    assert engine.column("b2_psu_tripped") == [False] * 4
    (descriptor,) = engine.all("descriptor")
    assert descriptor["data_keys"]["x"]["units"] == "mm"
    assert descriptor["configuration"]["x"]["data"]["x_session_id"] == session.id

    engine(plans.rel_scan([], x, -1, 1, 2))
    assert engine.column("x")[4:] == [2, 4] and x.position == 3
    with pytest.raises(labfabric.RequestError, match="Did you mean 'value'"):
        Motor(session["register"], "valeu")


def test_two_motors_of_one_device_take_turns_and_a_stop_ends_both(lab):
    supply, engine = lab.session("b1/psu")["psu"], Engine()
    voltage = Motor(supply, "voltage", name="v", over=0.5)
    switch = Motor(supply, "enabled", name="on")
    target = voltage.position + 0.5
    engine(plans.list_scan([], voltage, [target], switch, [True]))
    assert (engine.column("v"), engine.column("on")) == ([target], [True])
    supply.write({"enabled": False})

    slow = Motor(supply, "voltage", over="10m")
    moves = [slow.set(12), switch.set(True)]
    slow.stop()
    assert all(isinstance(it.exception(), labfabric.Cancelled) for it in moves)
    assert switch.position is False


def test_a_refusal_fails_the_run_and_switches_the_supply_off(lab):
    engine = Engine()
    with (
        pytest.raises(FailedStatus, match="above the limit") as failed,
        lab.session("b2/psu") as session,
    ):
        session["psu"].write({"enabled": True})
        engine(plans.list_scan([], Motor(session["psu"], "voltage", name="v"), [0.5, 48, 1]))
    assert isinstance(failed.value.__cause__, labfabric.EnvelopeViolation)
    assert engine.column("v") == [0.5] and engine.all("stop")[0]["exit_status"] == "fail"
    state = lab.session("b2/psu")["psu"].read()
    assert (state["voltage"], state["enabled"]) == (0.5, False)


def test_a_pause_stops_a_move_which_resumes_and_an_abort_ends_it(lab):
    stage, engine = lab.session("b1/stage")["stage"], Engine()
    stage.call("home")
    speed = numpy.array(1.0)
    x = Motor(stage, "position", call="move", values={"speed": speed})
    engine.pause_once(lambda: x.position > 0)
    with pytest.raises(RunEngineInterrupted):
        engine(plans.list_scan([], x, [100]))
    engine.abort()
    assert engine.all("stop")[0]["exit_status"] == "abort"
    assert 0 < x.position < 100 and not stage.read()["moving"]

    def further():
        yield from stubs.checkpoint()
        yield from stubs.mv(x, 100)

    start = x.position
    engine.pause_once(lambda: x.position > start)
    with pytest.raises(RunEngineInterrupted):
        engine(further())
    assert not stage.read()["moving"]
    speed.fill(100)
    engine.resume()
    assert x.position == 100


def test_a_run_does_not_resume_with_the_supply_that_its_pause_switched_off(lab):
    supply, engine = lab.session("b2/psu")["psu"], Engine()
    voltage = Motor(supply, "voltage", over="10m")
    start = voltage.position
    supply.write({"enabled": True})
    engine.pause_once(lambda: voltage.position > start)
    with pytest.raises(RunEngineInterrupted):
        engine(plans.list_scan([], voltage, [12]))
    assert not supply.read()["enabled"] and voltage.position < 12
    with pytest.raises(FailedStatus, match="cancelled"):
        engine.resume()
    assert not engine.all("event")


def test_no_run_begins_on_a_device_that_is_stopped(lab):
    probe, engine = Detector(lab.session("b1/thermo")["thermo"], call="temperature"), Engine()
    lab.estop("a test", device="b1/thermo")
    with pytest.raises(labfabric.EstopEngaged):
        engine(plans.count([probe]))
    assert not engine.documents
