from concurrent.futures import ThreadPoolExecutor

import labfabric
import pytest
from facility import PATIENCE_S, dose, eventually
from labfabric.background import in_background


def test_a_write_acts_once_and_only_at_the_expected_revision(agent):
    register = agent.session("b1/register")["register"]
    before = register.read().revision
    first = register.write({"value": 7, "label": "µ"}, expected_revision=before)
    assert dict(register.read()) == {"value": 7, "label": "µ"}
    again = register.write({"value": 7, "label": "µ"}, command_id=first.command_id)
    assert again.replayed and again.receipt_id == first.receipt_id
    with pytest.raises(labfabric.ConflictError, match="REVISION") as raised:
        register.write({"value": 8}, expected_revision=before)
    assert raised.value.details["current_revision"] == before + 1
    with pytest.raises(labfabric.ConflictError, match="COMMAND_ID_REUSE"):
        register.write({"value": 9}, command_id=first.command_id)


def test_a_refusal_carries_its_receipt_and_remediation(agent):
    psu = agent.session("b1/psu")["psu"]
    with pytest.raises(labfabric.EnvelopeViolation, match="12 V") as raised:
        psu.write({"voltage": 48})
    assert raised.value.remediation and raised.value.receipt.status == "rejected"
    assert psu.write({"voltage": 48}, check=False).error.code == raised.value.code


@pytest.mark.parametrize(
    ("act", "saying"),
    [
        (lambda it: it["b1/pmup"], "Did you mean 'b1/pump'"),
        (lambda it: it["psu"], "Name one: b1/psu, b2/psu"),
        (lambda it: it["pump"].call("pmup"), "Did you mean 'pump'"),
        (lambda it: it["pump"].call("pump", volume=5), "no option 'volume'"),
        (lambda it: it["pump"].call("pump", 5), "Give a dict"),
        (lambda it: it["pump"].write({"doses": 0}), "no writable field"),
        (lambda it: it["pump"].read("head"), "It has: pump"),
        (lambda it: it["b1/psu"].write({"voltage": float("nan")}), "cannot be sent as JSON"),
        (lambda it: it["b1/psu"].write({"voltage": {1}}), "it is a set"),
        (lambda it: it["b1/psu"].write({"volts": 1}), "FIELD_UNKNOWN"),
        (lambda it: it["b1/psu"].write({"voltage": "1" * 2_000_000}), "PAYLOAD_TOO_LARGE"),
        (lambda it: it.client.session(["b1/psu"]), "Give each by itself"),
    ],
)
def test_a_mistake_is_named(agent, act, saying):
    with pytest.raises(labfabric.MhsError, match=saying):
        act(agent.session("b1/psu", "b2/psu", "b1/pump"))


def test_work_that_outlasts_its_deadline_is_followed_to_its_end(agent):
    pump, seen = agent.session("b1/pump")["pump"], []
    receipt = pump.call("pump", dose(4), deadline_ms=3000, on_progress=seen.append)
    assert receipt.output == {"dispensed_volume": 40}
    assert seen and all(it.in_progress for it in seen)


def test_started_work_reports_progress_and_can_be_cancelled(agent):
    pump = agent.session("b1/pump")["pump"]
    operation = pump.start("pump", dose(100))
    eventually(lambda: pump.outcome(operation.command_id).progress.get("percent"))
    with pytest.raises(TimeoutError):
        operation.wait(timeout_s=0.1)
    with pytest.raises(labfabric.DeviceError, match="BUSY"):
        pump.start("pump", dose(1))
    assert operation.cancel().status == "cancelled"
    assert pump.read()["running"] is False
    with pytest.raises(labfabric.Cancelled):
        operation.wait()


def test_an_unknown_outcome_is_raised_even_unchecked_and_is_not_sent_again(agent, operator):
    pump = agent.session("b2/pump")["pump"]
    before = pump.read()["doses"]
    pump.call("fault_inject", {"fault": "lost_receipt", "enabled": True})
    with pytest.raises(labfabric.OutcomeUnknown) as raised:
        pump.call("pump", dose(0.1), check=False)
    unknown = {"device_id": raised.value.device_id, "command_id": raised.value.command_id}
    assert not raised.value.retryable
    assert pump.read()["doses"] == before + 1
    assert pump.reconcile(unknown["command_id"]).status == "unknown"
    operator.call("x-fabric.commands.resolve", unknown | {"applied": True, "reason": "weighed"})
    assert pump.outcome(unknown["command_id"]).status == "completed"


def test_a_gated_command_waits_for_the_operator(agent, operator):
    laser = agent.session("b2/laser")["laser"]
    with pytest.raises(labfabric.ApprovalRequired):
        laser.call("set_power", {"power": 3})

    def ask(power, approve):
        asking = pool.submit(laser.call, "set_power", {"power": power}, ask=True)
        [request] = eventually(lambda: operator.call("x-fabric.approvals.list")["approvals"])
        decision = {"approval_id": request["approval_id"], "approve": approve, "reason": "goggles"}
        operator.call("x-fabric.approvals.decide", decision)
        return asking.result(PATIENCE_S)

    pool = ThreadPoolExecutor()
    assert ask(3, approve=True).raw["approvals"][0]["principal"] == "operator:local"
    with pytest.raises(labfabric.AuthError, match="goggles"):
        ask(4, approve=False)
    assert laser.read()["power"] == 3


def test_threads_share_a_session(agent):
    register = agent.session("b2/register")["register"]
    with ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(lambda n: register.write({"value": n}), range(32)))
    assert [it.output["applied"]["value"] for it in receipts] == list(range(32))


def test_a_stop_cancels_work_and_latches(agent, resetting):
    session = agent.session("b3/pump", "b3/register")
    operation = session["pump"].start("pump", dose(100))
    assert agent.estop("a leak", device="b3/pump").status == "completed"
    with pytest.raises(labfabric.Cancelled):
        operation.wait()
    with pytest.raises(labfabric.EstopEngaged):
        session["pump"].call("pump", dose(1))
    assert session["register"].write({"value": 1}).status == "completed"


def test_a_stop_that_nobody_confirms_says_so(dead_url):
    with pytest.raises(labfabric.TransportError, match="physical emergency stop"):
        labfabric.connect(dead_url).estop("a leak")


def test_a_repeat_of_an_approved_command_asks_nobody_again(agent, operator):
    laser, command_id = agent.session("b3/laser")["laser"], labfabric.new_ulid()

    def light():
        return laser.call("set_power", {"power": 4}, ask=True, command_id=command_id)

    def pending():
        approvals = operator.call("x-fabric.approvals.list")["approvals"]
        return [it["approval_id"] for it in approvals if it["device_id"] == laser.id]

    first = in_background(light)
    [approval_id] = eventually(pending)
    operator.call("x-fabric.approvals.decide", {"approval_id": approval_id, "approve": True})
    receipt_id = first.result(PATIENCE_S).receipt_id
    repeat = in_background(light)
    eventually(lambda: repeat.done() or pending())
    assert not pending()
    assert (repeat.result().receipt_id, repeat.result().replayed) == (receipt_id, True)
