"""A bench without a battery: it boots in 1970, and its clock is set while it works."""

import json
import time

from clock import Clock
from doctor import doctor
from facility import ulid
from waiting import eventually

TTL_S = 15
# An expiry travels to the bench as time remaining, so it can move by the time of a message.
SLACK_S = 1
BENCH = """version = 1
data_dir = "data"
device = [{ name = "leased", virtual = "register" }, { name = "laser", virtual = "laser" }]
"""
LASER, LEASED = "mhs://north/b5/laser", "mhs://north/b5/leased"
CURL = """curl -sS http://127.0.0.1:7410/mhs/v1/rpc -H 'Content-Type: application/json' \
    -H "Authorization: Bearer $(cat data/local.token)" """
PATIENT = {"deadline_ms": 30_000}
SET_POWER = {"device_id": LASER, "capability_id": "cap.optics.set_power.v1", "input": {"power": 1}}


def test_a_jump_from_1970_neither_shortens_nor_lengthens_a_life(facility, new_host):
    b5 = new_host("b5").plug_in("10.7.0.25")
    clock = Clock(b5, offset_s=60 - time.time())
    b5.start(f"{clock.prefix} {facility.prepare_bench(b5, BENCH)}")
    facility.until_linked("b5")

    def locally(method, **params):
        """A call at the bench's own endpoint, so that the bench alone judges it."""
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        return json.loads(b5.run(f"{CURL} -d '{request}'"))

    def write_locally():
        params = {"device_id": LEASED, "resource_id": "main", "patch": {"value": 1}, **PATIENT}
        answer = locally("mhs.resource.write", session_id=intruder, command_id=ulid(), **params)
        assert "result" in answer, answer
        return answer["result"]

    def as_agent(method, **params):
        return facility.answer("c1", method, role="agent", session_id=agent, **params)

    def new_permit():
        refusal = as_agent("mhs.safety.permit", ttl_s=TTL_S, **SET_POWER)["error"]["data"]
        approval = refusal["details"]["approval_id"]
        facility.rpc("c1", "x-fabric.approvals.decide", approval_id=approval, approve=True)
        return as_agent("mhs.safety.permit", ttl_s=TTL_S, **SET_POWER)["result"]["permit_id"]

    def use(permit):
        answer = as_agent(
            "mhs.command", command_id=ulid(), permit_id=permit, **SET_POWER, **PATIENT
        )
        return answer.get("result") or {"error": answer["error"]["data"]}

    intruder = locally("mhs.session.open")["result"]["session_id"]
    early = write_locally()
    assert early["status"] == "completed" and early["x-vendor"]["fabric"]["clock_unsynchronised"]
    report = doctor(b5, "--config bench.toml", prefix=clock.prefix)
    report.says("warning", "clocks", "says 1970-01-01")

    agent = facility.rpc("c1", "mhs.session.open", role="agent", device_ids=[LASER, LEASED])
    agent = agent["session_id"]
    asked = time.monotonic()
    brief = locally("mhs.session.open", ttl_s=TTL_S)["result"]["session_id"]
    assert "result" in as_agent("x-fabric.leases.acquire", device_ids=[LEASED], ttl_s=TTL_S)
    permits = [new_permit(), new_permit()]
    granted = time.monotonic()
    clock.set(0)

    late = use(permits[0])
    assert late.get("status") == "completed", late
    assert not late["x-vendor"]["fabric"].get("clock_unsynchronised")

    def lives():
        """Whether the lease holds, and whether the session does."""
        refusal = write_locally().get("error") or {}
        listed = locally("mhs.operations.list", session_id=brief)
        return [refusal.get("mhs_code") == "MHS.CONFLICT.LEASE_CONFLICT", "result" in listed]

    assert lives() == [True, True]

    def have_ended():
        began, alive = time.monotonic(), lives()
        assert all(alive) or time.monotonic() > asked + TTL_S - SLACK_S
        is_due = began > granted + TTL_S + SLACK_S
        assert not (is_due and any(alive))
        return is_due

    eventually(have_ended)
    assert use(permits[1])["error"]["mhs_code"] == "MHS.SAFETY.PERMIT_INVALID"
    assert early["receipt_id"] in [receipt["receipt_id"] for receipt in facility.record()]
