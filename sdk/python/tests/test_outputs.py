"""An output stays on if its script ends well, and goes off if it does not."""

import signal
import subprocess
import sys

import labfabric
import pytest
from facility import PATIENCE_S, dose, eventually
from stand_in import refusal, result

PSU, ON = "b3/psu", {"enabled": True}
#: The session lasts longer than a test waits, so its expiry explains nothing.
OPENING = f"""import labfabric, sys, time
lab = labfabric.connect()
session = lab.session('{PSU}', ttl_s=600)
session['psu'].write({ON})
"""
HOLD_THE_GLOBAL_LOCK = "import ctypes\nctypes.PyDLL(None).sleep"


@pytest.fixture
def psu(agent):
    """The supply in a session that only looks. It is off again after the test."""
    psu = agent.session(PSU)["psu"]
    yield psu
    psu.safe()
    # This takes any news of a cut, which would otherwise refuse the next test's first command.
    psu.write({"voltage": 0.1}, check=False)
    psu.safe()


def owner_of(psu):
    output = psu.status()["output"]
    assert psu.read()["enabled"] is (output is not None)
    return output and output["state"]


def cause_of_cut(psu):
    assert owner_of(psu) is None
    return psu.status()["last_cut"]["cause"]


def is_recorded(client, receipt):
    return any(client.search(command_id=receipt.command_id))


def start(facility, folder, source, runner="python"):
    (folder / "script.py").write_text(source)
    words = [sys.executable] if runner == "python" else [facility.binary, "run"]
    return facility.spawn([*words, "script.py"], env=facility.environment("agent"), cwd=folder)


def until_it_says(process, text):
    eventually(lambda: text in process.log.read_text() or process.poll() is not None)
    assert text in process.log.read_text(), process.log.read_text()


def test_a_block_that_ends_well_leaves_the_output_on_until_somebody_asks_for_safe(agent, psu):
    with agent.session(PSU) as session:
        session["psu"].write(ON)
        assert owner_of(psu) == "owned"
    assert (owner_of(psu), psu.status()["output"]["principal"]) == ("left_on", "agent:demo")
    assert psu.safe().status == "completed"
    assert (owner_of(psu), psu.status()["estop"]["engaged"]) == (None, False)


@pytest.mark.parametrize("block", ["client", "session", "lease"])
@pytest.mark.parametrize(
    "error", [ValueError("no\nsample \udc80" * 500), KeyboardInterrupt(), SystemExit(2)]
)
def test_an_exception_that_leaves_a_block_switches_the_output_off(facility, psu, block, error):
    with facility.connect("agent") as client:
        session = client.session(PSU)
        blocks = {"client": client, "session": session, "lease": session.lease()}
        with pytest.raises(type(error)), blocks[block]:
            session["psu"].write(ON)
            raise error
        eventually(lambda: psu.status()["output"] is None)
        assert type(error).__name__ in cause_of_cut(psu)


def test_a_successful_exit_through_the_blocks_leaves_the_output_on(agent, psu):
    with pytest.raises(SystemExit), agent.session(PSU) as session, session.lease():
        session["psu"].write(ON)
        sys.exit(0)
    assert owner_of(psu) == "left_on"


def test_a_close_on_the_way_out_of_a_failure_switches_the_output_off(agent, psu):
    session = agent.session(PSU)
    with pytest.raises(ZeroDivisionError):
        try:
            session["psu"].write(ON)
            raise ZeroDivisionError
        finally:
            session.close()
    assert "ZeroDivisionError" in cause_of_cut(psu)


@pytest.mark.parametrize("runner", ["python", "labfabric run"])
@pytest.mark.parametrize(
    ("last_line", "cause"),
    [
        ("pass", None),
        ("sys.exit(0)", None),
        ("try: sys.exit(1)\nexcept SystemExit: pass", None),
        ("1 / 0", "ZeroDivisionError"),
        ("import atexit; atexit.register(lab.close); 1 / 0", "ZeroDivisionError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("sys.exit('no sample')", "no sample"),
        ("raise SystemExit(3)", "xit"),
    ],
)
def test_a_script_with_no_block_is_judged_by_its_end(
    facility, psu, tmp_path, runner, last_line, cause
):
    script = start(facility, tmp_path, OPENING + last_line, runner)
    assert (script.wait(PATIENCE_S) == 0) is (cause is None), script.log.read_text()
    assert cause in cause_of_cut(psu) if cause else owner_of(psu) == "left_on"


@pytest.mark.parametrize("runner", ["python", "labfabric run"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_script_is_switched_off_before_its_session_expires(
    facility, psu, tmp_path, runner, number
):
    script = start(facility, tmp_path, f"{OPENING}print('on', flush=True)\ntime.sleep(600)", runner)
    until_it_says(script, "on")
    script.send_signal(number)
    eventually(lambda: psu.status()["output"] is None)
    assert "agent:demo abandoned it" in cause_of_cut(psu)


def test_a_script_keeps_its_session_and_lease_while_compiled_code_holds_the_global_lock(
    facility, psu, tmp_path
):
    source = OPENING.replace("600)", "5)\nlease = session.lease(ttl_s=5)")
    source += f"{HOLD_THE_GLOBAL_LOCK}(12)\nassert session['psu'].read()['enabled']"
    script = start(facility, tmp_path, source)
    assert script.wait(PATIENCE_S) == 0, script.log.read_text()
    assert owner_of(psu) == "left_on"


def test_a_watchdog_is_fed_while_compiled_code_holds_the_global_lock(stand_in):
    device = "mhs://f/b1/arm"
    opened = {"session_id": "s", "mode": "simulated", "ttl_s": 600, "device_ids": [device]}
    member = stand_in(result(**opened, device_id=device, watchdog_ms=60))
    source = f"import labfabric\nlabfabric.connect('{member.url}').session()['arm']\n"
    with subprocess.Popen([sys.executable, "-c", f"{source}{HOLD_THE_GLOBAL_LOCK}(600)"]) as script:
        try:
            eventually(lambda: len(member.requests) > 100)
        finally:
            script.kill()
    eventually(lambda: any("x-fabric" in it["params"] for it in member.requests[100:]))


@pytest.mark.parametrize(
    "last_line", ["session['psu'].write({'voltage': 1})", "session.close()", ""]
)
def test_a_script_whose_session_expired_does_not_go_on_as_if_its_output_were_on(
    facility, psu, tmp_path, last_line
):
    source = OPENING.replace("600", "5") + "import signal\nsignal.raise_signal(signal.SIGSTOP)\n"
    script = start(facility, tmp_path, source + last_line, "labfabric run")
    eventually(lambda: psu.status()["output"])
    eventually(lambda: psu.status()["output"] is None)
    script.send_signal(signal.SIGCONT)
    assert script.wait(PATIENCE_S) == 1
    assert "MHS.SESSION.EXPIRED" in script.log.read_text()
    assert owner_of(psu) is None


def test_a_block_whose_lease_was_broken_does_not_end_as_if_its_output_were_on(agent, operator, psu):
    with (
        pytest.raises(labfabric.LeaseConflict, match="safe state"),
        agent.session(PSU) as session,
        session.lease() as lease,
    ):
        session["psu"].write(ON)
        operator.call("x-fabric.leases.break", {"lease": lease.id, "reason": "my turn"})
    assert "my turn" in cause_of_cut(psu)


@pytest.mark.parametrize(
    "closed",
    [refusal("MHS.TRANSPORT.UNAVAILABLE"), result(**{"x-fabric": {"unreachable": ["b3"]}})],
)
def test_a_close_that_the_bench_did_not_hear_is_an_error_if_something_is_on(
    facility, agent, psu, stand_in, closed
):
    def member(request):
        if request["method"] == "mhs.session.close":
            return closed
        return result(**agent.call(request["method"], request["params"]))

    with facility.connect("agent", [stand_in(member).url]) as client:
        with client.session(PSU, "b3/register") as session:
            session["register"].write({"value": 1})
            session["psu"].write(ON)
            session["psu"].write({"enabled": False})
        with client.session(PSU) as session:
            session["psu"].write(ON)
            session["psu"].safe()
            assert session["psu"].write({"voltage": 999}, check=False).status == "rejected"
        with (
            pytest.raises(labfabric.TransportError, match=f"{PSU} has gone to the safe state"),
            client.session(PSU) as session,
        ):
            session["psu"].write(ON)


@pytest.mark.parametrize("last", ["nothing", "write", "safe"])
def test_a_cut_that_no_command_met_is_raised_by_the_end_of_the_block(agent, operator, psu, last):
    with pytest.raises(labfabric.Interrupted) as told, agent.session(PSU) as session:
        session["psu"].write(ON)
        operator.session(PSU)["psu"].safe()
        if last == "write":
            session["psu"].write({"enabled": False})
        elif last == "safe":
            session["psu"].safe()
    assert told.value.receipt is None, "a switch-off was refused"
    assert told.value.details["device_id"] == psu.id
    assert "operator:local" in told.value.details["cause"]


def test_a_script_that_stops_its_own_device_ends_well(agent, psu, resetting):
    with agent.session(PSU) as session:
        session["psu"].write(ON)
        agent.estop("the experiment is over", device=PSU)
    assert not psu.read()["enabled"]


def test_a_script_that_has_heard_of_its_broken_lease_is_not_told_again(agent, operator, psu):
    with agent.session(PSU) as session, session.lease() as lease:
        session["psu"].write(ON)
        operator.call("x-fabric.leases.break", {"lease": lease.id, "reason": "my turn"})
        with pytest.raises(labfabric.LeaseConflict):
            session["psu"].write({"voltage": 1})
    assert "my turn" in cause_of_cut(psu)


def test_the_next_command_after_a_cut_raises_once_on_any_device(agent, operator, psu):
    with agent.session(PSU, "b2/register") as session:
        session["psu"].write(ON)
        cut = operator.session(PSU)["psu"].safe()
        # Another bench hears of a cut from the record.
        eventually(lambda: is_recorded(agent, cut))
        before = session["register"].read()["value"]
        chosen = labfabric.new_ulid()
        with pytest.raises(labfabric.Interrupted) as told:
            session["register"].write({"value": before + 1}, command_id=chosen)
        assert "new `command_id`" in told.value.remediation
        with pytest.raises(labfabric.Interrupted):
            session["register"].write({"value": before + 1}, command_id=chosen, ask=True)
        assert not (told.value.retryable or isinstance(told.value, labfabric.DeviceError))
        assert told.value.details["device_id"] == psu.id
        assert session["register"].read()["value"] == before
        session["register"].write({"value": before + 1})


def test_a_cut_that_the_instrument_has_not_confirmed_is_not_called_off(facility, agent, stand_in):
    def member(request):
        answer = agent.call(request["method"], request["params"])
        if request["method"] == "mhs.session.close":
            cut = {"at": "noon", "cause": "a door", "unconfirmed": True}
            answer["x-fabric"] = {"cuts": [cut | {"device_id": f"mhs://demo/{PSU}"}]}
        return result(**answer)

    with (
        facility.connect("agent", [stand_in(member).url]) as client,
        pytest.raises(labfabric.Interrupted, match="may still be on: a door") as told,
        client.session(PSU),
    ):
        pass
    assert told.value.details["unconfirmed"] is True


def test_a_cancelled_dose_says_who_cancelled_it_why_and_how_much_went_in(agent):
    pump = agent.session("b2/pump")["pump"]
    operation = pump.start("pump", dose(100))
    eventually(lambda: pump.read()["running"])
    receipt = operation.cancel("the vial is full")
    assert "by agent:demo" in str(receipt.error) and "the vial is full" in str(receipt.error)
    assert receipt.output["dispensed_volume"] < 1000


def test_asking_to_switch_off_waits_for_nobody(agent):
    session = agent.session("b3/laser")
    off = {"device_id": session["laser"].id, "capability_id": "cap.optics.set_power.v1"}
    permit = session.call("mhs.safety.permit", off | {"input": {"power": 0}})
    assert [it["method"] for it in permit["approvals"]] == ["policy_rule"]
    assert session["laser"].call("set_power", {"power": 0}, ask=True).status == "completed"
