"""The rules of failing over, against members that misbehave on cue."""

import labfabric
import pytest
from labfabric import failover, methods
from stand_in import DROP, HANG, refusal, result

COMMAND = {"command_id": labfabric.new_ulid(), "device_id": "mhs://f/b1/pump"}
DONE = result(status="completed")
OFFLINE = refusal("MHS.DEVICE.OFFLINE")
UNKNOWN = refusal("MHS.OUTCOME.UNKNOWN")


def rejected(code, retryable):
    return result(status="rejected", error={"mhs_code": code, "retryable": retryable})


def call(urls, method, params=None, **options):
    with labfabric.connect(urls) as client:
        return client.call(method, params, **options)


def test_each_generated_retry_class_has_its_rule():
    Repeat = failover.Repeat
    with_and_without_id = {
        "Harmless": (Repeat.HARMLESS, Repeat.HARMLESS),
        "Replays": (Repeat.REPLAYS, Repeat.REPLAYS),
        "ReplaysById": (Repeat.REPLAYS, Repeat.NEVER),
        "Never": (Repeat.NEVER, Repeat.NEVER),
    }
    assert set(methods.RETRY.values()) == set(with_and_without_id)
    for method, retry in methods.RETRY.items():
        found = failover.repeat_of(method, COMMAND), failover.repeat_of(method, {})
        assert found == with_and_without_id[retry], method


@pytest.mark.parametrize(
    "fault",
    [DROP, OFFLINE, UNKNOWN, (502, b"gateway"), (404, b"?"), (302, b""), (200, b"<html>")],
)
def test_a_command_goes_to_the_next_member_unchanged(stand_in, dead_url, fault):
    first, second = stand_in(fault), stand_in(DONE)
    with labfabric.connect(dead_url, first.url, second.url) as client:
        assert client.call("mhs.command", COMMAND) == {"status": "completed"}
        assert first.requests == second.requests
        assert second.requests[0]["params"] == COMMAND
        client.call("mhs.hello")
    assert len(first.requests) == 1


@pytest.mark.parametrize("fault", [DROP, UNKNOWN, (504, b"")])
@pytest.mark.parametrize(
    "then", [DROP, OFFLINE, refusal("MHS.SESSION.EXPIRED"), rejected("MHS.DEVICE.BUSY", True)]
)
def test_once_a_command_may_have_acted_every_failure_is_unknown(stand_in, fault, then):
    with pytest.raises(labfabric.OutcomeUnknown) as raised:
        call([stand_in(fault).url, stand_in(then).url], "mhs.command", COMMAND)
    error = raised.value
    assert (error.command_id, error.device_id) == tuple(COMMAND.values())
    assert not error.retryable and error.command_id in error.remediation


def test_a_lasting_rejection_settles_a_command_in_doubt(stand_in):
    urls = [stand_in(DROP).url, stand_in(rejected("MHS.SAFETY.ENVELOPE_VIOLATION", False)).url]
    assert call(urls, "mhs.command", COMMAND)["status"] == "rejected"


@pytest.mark.parametrize("method", ["mhs.safety.reset", "mhs.command", "x-new.method"])
def test_a_call_that_could_act_twice_is_sent_once(stand_in, dead_url, method):
    first, second = stand_in(DROP), stand_in(DONE)
    with pytest.raises(labfabric.OutcomeUnknown):
        call([dead_url, first.url, second.url], method)
    assert (len(first.requests), second.requests) == (1, [])


def test_a_refusal_that_every_member_would_give_ends_the_call(stand_in):
    second = stand_in(DONE)
    with pytest.raises(labfabric.AuthError, match="Wait"):
        call([stand_in(refusal("MHS.AUTH.FORBIDDEN")).url, second.url], "mhs.command", COMMAND)
    assert second.requests == []


def test_a_command_that_was_never_sent_is_not_unknown(stand_in, dead_url):
    with pytest.raises(labfabric.TransportError, match=dead_url) as raised:
        call([dead_url], "mhs.command", COMMAND)
    assert raised.value.retryable
    with pytest.raises(labfabric.DeviceError, match="OFFLINE"):
        call([stand_in(OFFLINE).url, dead_url], "mhs.command", COMMAND)


def test_a_bench_that_is_away_is_asked_for_once_at_each_member(stand_in):
    members = [stand_in(OFFLINE), stand_in(OFFLINE)]
    with pytest.raises(labfabric.DeviceError, match="OFFLINE"):
        call([member.url for member in members], "mhs.command", COMMAND)
    assert [len(member.requests) for member in members] == [1, 1]


def test_silence_is_a_timeout_for_a_read_and_unknown_for_a_command(stand_in):
    urls = [stand_in(HANG).url]
    with pytest.raises(labfabric.TransportError, match="MHS.OUTCOME.TIMEOUT"):
        call(urls, "mhs.hello", patience_s=0.3)
    with pytest.raises(labfabric.OutcomeUnknown):
        call(urls, "mhs.command", COMMAND, patience_s=0.3)


def test_a_lone_member_that_drops_a_connection_gets_one_more_try(stand_in):
    answers = iter([DROP, DONE])
    member = stand_in(lambda request: next(answers))
    assert call([member.url], "mhs.command", COMMAND) == {"status": "completed"}


@pytest.mark.parametrize("is_lost", [True, False])
def test_running_work_is_followed_until_it_ends_or_is_lost(stand_in, monkeypatch, is_lost):
    monkeypatch.setattr("labfabric.operation.MAX_BLIND_S", 0.3)
    device = COMMAND["device_id"]
    binding = {"capability_id": "cap.actuation.pump.v1", "resource": "pump"}
    receipt = COMMAND | binding | {"receipt_id": labfabric.new_ulid()}
    answers = {
        "mhs.session.open": result(session_id="s", mode="simulated", device_ids=[device], ttl_s=30),
        "mhs.devices.get": result(device_id=device, capabilities=[binding]),
        "mhs.command": result(
            **receipt, status="unknown", error={"mhs_code": "MHS.OUTCOME.TIMEOUT"}
        ),
        "x-fabric.commands.get": DROP if is_lost else result(**receipt, status="completed"),
    }
    member = stand_in(lambda request: answers.get(request["method"], result()))
    with labfabric.connect(member.url) as client, client.session() as session:
        if is_lost:
            with pytest.raises(labfabric.OutcomeUnknown, match="out of sight"):
                session["pump"].call("pump")
        else:
            assert session["pump"].call("pump").status == "completed"
    assert [it["method"] for it in member.requests].count("mhs.command") == 1
