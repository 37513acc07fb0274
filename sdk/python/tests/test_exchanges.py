"""One call's exchange: answers in every form that HTTP allows, and Ctrl-C in the middle of it."""

import signal
import socket
import threading

import labfabric
import pytest
from stand_in import HANG, result

BODY = result(answer=42)[1]
OK = b"HTTP/1.1 200 OK\r\n"
LENGTH = b"content-length: %d\r\n" % len(BODY)
CHUNKED = b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)


@pytest.mark.parametrize(
    ("pieces", "connections"),
    [
        ([OK + LENGTH + b"date: today\r\n\r\n" + BODY], 1),
        ([OK, LENGTH + b"\r\n" + BODY[:9], BODY[9:]], 1),
        ([OK + CHUNKED], 1),
        ([b"HTTP/1.1 100 Continue\r\n\r\n" + OK + LENGTH + b"\r\n" + BODY], 1),
        ([OK + LENGTH + b"Connection: close\r\n\r\n" + BODY], 2),
    ],
    ids=["plain", "in pieces", "chunked", "continued", "closing"],
)
def test_an_answer_is_read_in_any_form_and_its_connection_kept_if_it_may_be(pieces, connections):
    accepted = []

    def serve(peer):
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with peer:
            while peer.recv(65536):
                for piece in pieces:
                    peer.sendall(piece)

    def accept(server):
        for _ in range(connections):
            accepted.append(server.accept()[0])
            threading.Thread(target=serve, args=[accepted[-1]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, args=[server], daemon=True).start()
        with labfabric.connect(f"http://127.0.0.1:{server.getsockname()[1]}") as client:
            assert [client.call("mhs.hello") for _ in range(2)] == [{"answer": 42}] * 2
    assert len(accepted) == connections


def test_ctrl_c_while_a_short_command_is_unanswered_cancels_it(stand_in):
    device, cancelled = "mhs://f/b1/pump", threading.Event()
    binding = {"capability_id": "cap.actuation.pump.v1", "resource": "pump"}
    receipt = binding | {"receipt_id": "r", "device_id": device, "operation_id": "op_1"}
    command_ids = []

    def answer(request):
        command_id = request["params"].get("command_id")
        match request["method"]:
            case "mhs.session.open":
                return result(session_id="s", mode="simulated", device_ids=[device], ttl_s=30)
            case "mhs.devices.get":
                return result(device_id=device, capabilities=[binding])
            case "mhs.command":
                command_ids.append(command_id)
                if len(command_ids) == 1:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    return HANG
                assert cancelled.wait(60)
                return result(**receipt, command_id=command_id, status="cancelled")
            case "x-fabric.commands.get":
                return result(**receipt, command_id=command_id, status="running")
            case "mhs.operations.cancel":
                cancelled.set()
        return result()

    member = stand_in(answer)
    # A test run in the background ignores the signal.
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with labfabric.connect(member.url) as client, client.session() as session:
            with pytest.raises(KeyboardInterrupt):
                session["pump"].call("pump")
            assert cancelled.is_set()
    finally:
        signal.signal(signal.SIGINT, former)
    assert len(set(command_ids)) == 1


def test_what_a_signals_handler_raises_is_not_taken_for_the_commands_outcome(stand_in):
    device, command_ids = "mhs://f/b1/pump", []
    binding = {"capability_id": "cap.actuation.pump.v1", "resource": "pump"}
    receipt = binding | {"receipt_id": "r", "device_id": device, "status": "completed"}

    def answer(request):
        match request["method"]:
            case "mhs.session.open":
                return result(session_id="s", mode="simulated", device_ids=[device], ttl_s=30)
            case "mhs.devices.get":
                return result(device_id=device, capabilities=[binding])
            case "mhs.command":
                command_ids.append(request["params"]["command_id"])
                if len(command_ids) == 1:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                    return HANG
                return result(**receipt, command_id=command_ids[-1])
        return result()

    def give_up(*_):
        raise LookupError

    member = stand_in(answer)
    former = signal.signal(signal.SIGUSR1, give_up)
    try:
        # The session's end waits for the outcome, and must not raise that error again.
        with labfabric.connect(member.url) as client, client.session() as session:
            pump = session["pump"]
            with pytest.raises(LookupError):
                pump.call("pump")
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert len(set(command_ids)) == 1
