"""Real members that die or hang under a script."""

from concurrent.futures import ThreadPoolExecutor

import labfabric
import pytest
from facility import PATIENCE_S, dose, eventually


def leader_first(facility, operator):
    leader = eventually(lambda: operator.call("x-fabric.status")["leader"])
    return sorted(facility.members, key=lambda member: member["name"] != leader)


def test_killing_the_leader_in_mid_dose_costs_no_dose_lease_or_stream(facility, operator):
    members = leader_first(facility, operator)
    with (
        facility.connect("agent", [it["url"] for it in members]) as client,
        client.session("b1/pump", "b2/pump", "b1/register") as session,
        session.lease() as lease,
        session.events("register", timeout_s=PATIENCE_S) as events,
    ):
        pumps = session["b1/pump"], session["b2/pump"]
        before = [pump.read()["doses"] for pump in pumps]
        long = pumps[0].start("pump", dose(100), deadline_ms=120_000)
        short = pumps[1].start("pump", dose(3), deadline_ms=120_000)
        with facility.killed(members[0]):
            receipt = short.wait()
            assert receipt.output == {"dispensed_volume": 30}
            assert long.cancel().status == "cancelled"
            assert [pump.read()["doses"] - 1 for pump in pumps] == before
            assert next(events).is_gap
            session["register"].write({"value": 41})
            assert next(it for it in events if not it.is_gap).payload["value"] == 41
            assert (session.lost, lease.lost) == (None, None)
    assert len(list(operator.search(command_id=receipt.command_id, partial=True))) == 1


def test_with_no_other_member_the_outcome_is_unknown(facility, operator):
    member = leader_first(facility, operator)[-1]
    witness = operator.session("b1/pump")["pump"]
    before = witness.read()["doses"]
    with facility.connect("agent", [member["url"]]) as client:
        operation = client.session("b1/pump")["pump"].start("pump", dose(100), deadline_ms=60_000)
        eventually(lambda: witness.read()["running"])
        with facility.killed(member), pytest.raises(labfabric.OutcomeUnknown) as raised:
            operation.wait()
    assert raised.value.command_id == operation.command_id
    eventually(lambda: witness.outcome(operation.command_id).status == "cancelled")
    assert witness.read()["doses"] == before + 1


def test_a_member_that_hangs_does_not_hold_up_a_stop(facility, operator, resetting):
    *others, hanging = leader_first(facility, operator)
    urls = [it["url"] for it in (hanging, *others)]
    with (
        ThreadPoolExecutor() as pool,
        facility.connect("agent", urls) as client,
        facility.connect("viewer", urls[1:]) as viewer,
    ):
        register = viewer.session("b1/register")["register"]
        with facility.frozen(hanging):
            stopping = pool.submit(client.estop, "the lid is open")
            eventually(lambda: register.status()["estop"]["engaged"])
            assert not stopping.done()
        receipt = stopping.result(PATIENCE_S)
    assert (receipt.status, receipt.device_id) == ("completed", "mhs://demo/control")
