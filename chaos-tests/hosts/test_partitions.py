"""A firewall cuts one member off from the others. It still reaches the bench and its clients."""

import itertools
import time

import pytest
from facility import BATH, ulid
from network import MEMBERS
from waiting import eventually

AUTHORITY_LEASE_S = 10
# No two writes are alike, so the bath's log shows what became of each.
SETPOINTS = (hundredths / 100 for hundredths in itertools.count(1000))


class Agent:
    def __init__(self, facility):
        self.facility, self.completed = facility, []
        opened = facility.rpc("c1", "mhs.session.open", role="agent", device_ids=[BATH], ttl_s=600)
        self.on_bath = {"session_id": opened["session_id"], "device_id": BATH}

    def ask(self, member, method, **params):
        usual = {"role": "agent", "resource_id": "bath", "deadline_ms": 30_000, **self.on_bath}
        return self.facility.answer(member, method, **usual, **params)

    def write(self, member, **patch):
        """`completed`, or the code of the refusal."""
        answer = self.ask(member, "mhs.resource.write", command_id=ulid(), patch=patch)
        if "error" in answer:
            return answer["error"]["data"]["mhs_code"]
        return (answer["result"].get("error") or {}).get("mhs_code", answer["result"]["status"])

    def set_next(self, member):
        setpoint = next(SETPOINTS)
        outcome = self.write(member, setpoint=setpoint)
        if outcome == "completed":
            self.completed.append(setpoint)
        return outcome


@pytest.mark.parametrize("role", ["follower", "leader"])
def test_a_member_that_is_cut_off_passes_no_command_after_its_lease_and_still_stops(facility, role):
    agent, bath = Agent(facility), facility.bath
    bath.setpoints_received.clear()
    assert agent.write("c1", circulating=True) == "completed"
    leader = facility.until_sound()
    cut = leader if role == "leader" else next(name for name in MEMBERS if name != leader)
    majority = [name for name in MEMBERS if name != cut]
    others = "{" + ", ".join(MEMBERS[name] for name in majority) + "}"

    with facility.hosts[cut].dropping(incoming=f"ip saddr {others}", outgoing=f"ip daddr {others}"):
        lease_end = time.monotonic() + AUTHORITY_LEASE_S
        assert agent.set_next(cut) == "completed"
        while time.monotonic() < lease_end:
            assert agent.set_next(cut) in ["completed", "MHS.TRANSPORT.UNAVAILABLE"]
            assert agent.set_next(majority[0]) == "completed"
        for survivor in majority * 2:
            assert agent.set_next(cut) == "MHS.TRANSPORT.UNAVAILABLE"
            assert agent.set_next(survivor) == "completed"
        assert not facility.is_ready(cut)
        assert agent.ask(cut, "mhs.resource.read")["result"]["state"]["circulating"]

        stop = facility.rpc(cut, "mhs.safety.estop", role="agent", reason=f"the {role} is alone")
        stopped = {it["device_id"]: it["status"] for it in stop["x-vendor"]["estop"]["devices"]}
        assert stopped[BATH] == "completed" and not bath.is_circulating
        assert agent.set_next(majority[0]) == "MHS.SAFETY.ESTOP_ENGAGED"

    facility.until_sound()
    eventually(lambda: stop["receipt_id"] in [it["receipt_id"] for it in facility.record()])
    session = facility.rpc(cut, "mhs.session.open", device_ids=[BATH])["session_id"]
    reset = facility.rpc(
        cut, "mhs.safety.reset", session_id=session, device_id=BATH, deadline_ms=30_000
    )
    assert reset["status"] == "completed", reset
    assert agent.set_next(cut) == "completed"

    assert bath.setpoints_received == agent.completed
    recorded = [
        receipt["x-vendor"]["fabric"]["input"].get("setpoint")
        for receipt in facility.record()
        if (receipt["session_id"], receipt["status"]) == (agent.on_bath["session_id"], "completed")
    ]
    assert list(filter(None, recorded)) == agent.completed
