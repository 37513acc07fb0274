import labfabric
import pytest
from facility import dose, eventually
from stand_in import HANG, result


def test_a_session_and_its_lease_outlive_their_terms_and_end_with_their_blocks(agent, operator):
    rival = operator.session("b3/register")["register"]
    with agent.session("b3/register", ttl_s=12) as session:
        with session.lease(ttl_s=12) as lease:
            # A lease of the same term that nobody renews tells when the first terms are over.
            params = {"device_ids": ["mhs://demo/b3/world"], "ttl_s": 13}
            clock = operator.session("b3/world").call("x-fabric.leases.acquire", params)["lease"]
            eventually(lambda: clock not in str(operator.call("x-fabric.leases.list")))

            assert session["register"].write({"value": 2}).status == "completed"
            assert (session.lost, lease.lost) == (None, None)
            with pytest.raises(labfabric.LeaseConflict):
                rival.write({"value": 3})
        assert rival.write({"value": 3}).status == "completed"
        assert session["register"].write({"value": 4}).status == "completed"
    with pytest.raises(labfabric.SessionError, match="CLOSED"):
        session["register"].read()


def test_a_lease_that_was_broken_refuses_its_holder(agent, operator):
    session = agent.session("b3/register")
    with session.lease("register", ttl_s=18) as lease:
        with pytest.raises(labfabric.LeaseConflict):
            operator.session("b3/register").lease()
        operator.call("x-fabric.leases.break", {"lease": lease.id, "reason": "my turn"})
        assert isinstance(eventually(lambda: lease.lost), labfabric.LeaseConflict)
        with pytest.raises(labfabric.LeaseConflict):
            session["register"].write({"value": 5})


def test_a_session_that_was_ended_elsewhere_is_reported_lost(agent):
    with agent.session("b3/register", ttl_s=18) as session:
        session.call("mhs.session.close")
        assert isinstance(eventually(lambda: session.lost), labfabric.SessionError)


def test_an_exception_takes_the_running_work_to_its_safe_state(agent):
    with pytest.raises(ZeroDivisionError), agent.session("b1/pump") as session:
        operation = session["pump"].start("pump", dose(100))
        raise ZeroDivisionError
    with pytest.raises(labfabric.Cancelled):
        operation.wait()
    assert agent.session("b1/pump")["pump"].read()["running"] is False


def test_heartbeats_leave_a_member_that_hangs_and_keep_up_with_a_watchdog(stand_in):
    device = "mhs://f/b1/arm"
    answer = result(
        session_id="s",
        mode="simulated",
        ttl_s=6,
        device_ids=[device],
        device_id=device,
        watchdog_ms=30,
    )
    first, second = stand_in(answer), stand_in(answer)
    with labfabric.connect(first.url, second.url) as client, client.session() as session:
        assert session["arm"].id == device
        first.answer = HANG
        # At the session's own pace, these would take longer than a test waits.
        eventually(lambda: len(second.requests) > 100)
    assert second.requests[0]["method"] == "mhs.session.heartbeat"
