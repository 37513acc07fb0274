import threading
from datetime import UTC, datetime, timedelta
from itertools import islice

import labfabric
import pytest
from facility import PATIENCE_S


def test_each_change_is_an_event_in_order(agent):
    session = agent.session("b1/register", "b2/register")
    with session.events("b1/register", timeout_s=PATIENCE_S) as events:
        session["b2/register"].write({"value": 100})
        for value in (101, 102, 103):
            session["b1/register"].write({"value": value})
        assert [event.payload["value"] for event in islice(events, 3)] == [101, 102, 103]
    assert list(events) == []


def test_a_quiet_stream_times_out_and_closing_ends_a_wait(agent):
    session = agent.session("b1/register")
    with session.events(timeout_s=0.1) as events, pytest.raises(TimeoutError):
        next(events)
    events = session.events(timeout_s=PATIENCE_S)
    threading.Thread(target=session.close).start()
    assert list(events) == []


def test_closed_streams_give_their_places_back(agent):
    session = agent.session("b1/thermo")
    for _ in range(16):
        with session.events(streams="telemetry", timeout_s=PATIENCE_S) as events:
            assert next(events).stream == "telemetry"


def test_a_stream_fails_when_its_session_is_ended_elsewhere(agent):
    session = agent.session("b1/register")
    events = session.events(timeout_s=PATIENCE_S)
    session.call("mhs.session.close")
    with pytest.raises(labfabric.SessionError):
        list(events)


def test_evidence_is_paged_through_in_both_directions(agent, operator):
    labels = {"run": labfabric.new_ulid()}
    register = agent.session("b2/register", labels=labels)["register"]
    ids = [register.write({"value": value}).receipt_id for value in range(7)]

    found = agent.search(labels=labels, statuses="completed", device="b2/register", page_size=2)
    assert [it.receipt_id for it in found] == ids[::-1]
    assert list(agent.search(labels=labels, since=datetime.now(UTC) + timedelta(hours=1))) == []

    later = [it.receipt_id for it in operator.evidence(after=ids[0], page_size=2)]
    assert [it for it in later if it in ids] == ids[1:]
    chain = [it.raw["evidence"]["seq"] for it in operator.evidence(device="b2/psu", page_size=9)]
    assert chain == list(range(1, len(chain) + 1)) and len(chain) > 9
