import labfabric
import pytest
from facility import eventually


def test_an_operator_sets_and_acknowledges_an_alarm_and_an_agent_only_sees_it(agent, operator):
    def state():
        return {it["id"]: it["state"] for it in agent.alarms.list()}.get("odd")

    with pytest.raises(labfabric.MhsError, match="maximum"):
        operator.alarms.set("odd", "b1/register", "value", maximum=1)
    operator.alarms.set("odd", "b1/register", "value", max=-1e9, severity="info")
    eventually(lambda: state() == "active")
    with pytest.raises(labfabric.AuthError):
        agent.alarms.acknowledge("odd", "it is in my way")
    assert operator.alarms.acknowledge("odd", "seen")["state"] == "acknowledged"
    assert operator.alarms.shelve("odd", 60, "a repair")["shelved"]["note"]["reason"] == "a repair"
    operator.alarms.remove("odd")
    assert state() is None


def test_a_webhook_hears_of_a_waiting_approval_while_another_hangs(agent, operator, stand_in):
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
    for receiver in operator.receivers.list():
        operator.receivers.remove(receiver["name"])
