"""What the adapters for control systems share: one connection, deadlines, and followed commands.

Nothing is cached and nothing is sent twice. A connection that was lost is never mended here: the
bench is told, and asks for a new one, so it knows that the server may have restarted.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Literal, Protocol

from labfabric.adapter import Adapter, Failed, NotFound, Offline, Silent, explain

#: Of the bench's timeout. The rest is for the answer, so that silence costs no restart.
_SHARE_OF_TIMEOUT = 0.8
POLL_S = 0.02
_LAST_WORD_S = 0.1


class Call:
    """One request of the bench's."""

    def __init__(self, params: dict[str, Any]) -> None:
        self.name: str = params["name"]
        self.is_stop: bool = params["stop"]
        self.is_followed: bool = params.get("follow", False)
        self.timeout_s: float = params["timeout_ms"] / 1000 * _SHARE_OF_TIMEOUT
        self.outcome: Future[object] = Future()
        #: A client sets this once a command that may take long is with the server.
        self.has_started = False
        self.percent: float | None = None
        self._deadline = time.monotonic() + self.timeout_s

    def time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def check_in_time(self) -> None:
        """To be called just before a command goes out. Later, it could overtake a stop."""
        if not self.time_left():
            raise Offline("the time for the command ran out before it was sent")


class Client(Protocol):
    """A connection to a server. Its methods may block, and run beside each other."""

    def is_connected(self) -> bool:
        """False for good once the connection has been lost. It must not block."""

    def read(self, call: Call) -> object: ...

    def command(self, call: Call, *value: Any) -> object: ...

    def close(self) -> None: ...


def graded(value: object, quality: Literal["UNCERTAIN", "BAD"], reason: str) -> object:
    """A reading that the server itself does not call good."""
    return {"x-quality": quality, "value": value, "reason": reason}


def serve(connect: Callable[[str, Call], Client]) -> None:
    """Serves a bench until it has gone. `connect` is given the device's address."""
    adapter = Adapter()
    relay = _Relay(connect)
    adapter.is_connected = relay.is_connected
    adapter.fallback(lambda method, _, *value: relay.answer(method, Call(adapter.params), *value))
    adapter.serve()
    # A client library's threads would keep the process alive.
    os._exit(0)


class _Relay:
    def __init__(self, connect: Callable[[str, Call], Client]) -> None:
        self._connect = connect
        self._client: Client | None = None
        #: The latest followed call of each command that the profile names.
        self._followed: dict[str, Call] = {}

    def is_connected(self) -> bool:
        client = self._client
        return client is not None and client.is_connected()

    def answer(self, method: str, call: Call, *value: object) -> object:
        if method == "connect":
            # The bench asks again if it gave up waiting for a connection that was then made.
            if not self.is_connected():
                self._reconnect(call)
            return None
        client = self._client
        if client is None or not client.is_connected():
            raise Offline("the connection was lost")
        if method == "progress":
            return self._progress(call.name)
        if call.is_followed:
            self._followed[call.name] = call
        work = client.read if method == "read" else client.command
        _in_background(call.outcome, lambda: work(call, *value))
        return self._await(client, call)

    def _reconnect(self, call: Call) -> None:
        self._disconnect()
        address = os.environ.get("LABFABRIC_ADDRESS")
        if not address:
            raise Offline("the device needs an address")
        try:
            self._client = self._connect(address, call)
        except Exception as error:
            raise Offline(explain(error)) from error

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        self._followed.clear()
        if client is not None:
            _in_background(Future(), client.close)

    def _await(self, client: Client, call: Call) -> object:
        while not wait([call.outcome], POLL_S).done:
            if call.is_followed and call.has_started:
                return None
            # The client may be about to say more exactly what happened.
            if not client.is_connected() and not wait([call.outcome], _LAST_WORD_S).done:
                raise Silent("the connection was lost")
            if not call.time_left() and not call.outcome.done():
                # A server that has lost its power closes nothing, so silence ends the connection.
                self._disconnect()
                raise Silent(f"nothing came in {call.timeout_s:.3g} s")
        return call.outcome.result()

    def _progress(self, name: str) -> object:
        call = self._followed.get(name)
        if call is None:
            raise NotFound("no such command is being followed")
        if not call.outcome.done():
            return {"done": False, "percent": call.percent}
        try:
            return {"done": True, "result": call.outcome.result()}
        except Silent:
            raise
        except Failed as error:
            return {"done": True, "failure": explain(error)}


def _in_background(outcome: "Future[object]", work: Callable[[], object]) -> None:
    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # noqa: BLE001 - it goes to whoever waits for the outcome
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
