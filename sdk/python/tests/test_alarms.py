import labfabric
import pytest
from facility import eventually


def test_an_operator_sets_and_acknowledges_an_alarm_and_an_agent_only_sees_it(
    facility, agent, operator
):
    def state():
        return {it["id"]: it["state"] for it in agent.alarms.list()}.get("odd")

    with pytest.raises(labfabric.MhsError, match="maximum"):
        operator.alarms.set("odd", "b1/register", "value", maximum=1)
    operator.alarms.set("odd", "b1/register", "value", max=-1e9, severity="info")
    eventually(lambda: state() == "active")
    stranger = {"principal": {"id": "agent:stranger", "kind": "agent"}}
    token = operator.call("x-fabric.tokens.create", stranger)["token"]
    with labfabric.connect(facility.urls, token=token) as other:
        seen = other.alarms.list() + other.call("x-fabric.status")["alarms"]
    assert "odd" not in [it["id"] for it in seen]
    with pytest.raises(labfabric.AuthError):
        agent.alarms.acknowledge("odd", "it is in my way")
    assert operator.alarms.acknowledge("odd", "seen")["state"] == "acknowledged"
    assert operator.alarms.shelve("odd", 60, "a repair")["shelved"]["note"]["reason"] == "a repair"
    operator.alarms.remove("odd")
    assert state() is None


def test_a_webhook_hears_of_what_waits_while_another_hangs(agent, operator, stand_in):
    hook, silent = stand_in((200, b"")), stand_in("hang")
    for name, server in [("a-silent", silent), ("desk", hook)]:
        operator.receivers.set(name, webhook={"url": server.url}, topics=["approvals"])
    operator.receivers.test("desk")
    with agent.session("b2/laser") as session:
        laser = session["laser"]
        asking = {"capability_id": "cap.optics.set_power.v1", "input": {"power": 2}}
        with pytest.raises(labfabric.ApprovalRequired):
            session.call("mhs.safety.permit", {"device_id": laser.id, **asking})
        eventually(lambda: silent.requests and len(hook.requests) == 2)
    [test], [waiting] = (it["notifications"] for it in hook.requests)
    assert (test["event"], waiting["event"]) == ("test", "waiting")
    assert waiting["device_ids"] == [laser.id]

    step = {"name": "load", "person": "Load the plate"}
    with agent.session("b1/register") as session:
        plan = session.submit({"version": 1, "name": "p", "revision": "1", "step": [step]})
        [task] = eventually(lambda: hook.requests[2:])[0]["notifications"]
        plan.cancel()
    assert (task["event"], task["id"]) == ("plan_waiting", plan.id)
    assert "Load the plate" in task["summary"]
    for receiver in operator.receivers.list():
        operator.receivers.remove(receiver["name"])
