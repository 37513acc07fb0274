"""One address of the facility, and one HTTP exchange with it."""

import json
import os
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection

from .errors import AuthError, from_wire
from .failover import Dropped, TimedOut, Unsent, Untrusted
from .records import Json
from .settings import Address

CONNECT_TIMEOUT_S = 3.0
MAX_ANSWER_BYTES = 256 << 20
_MAX_REFUSAL_BYTES = 1 << 20
_MAX_IDLE_CONNECTIONS = 4
#: Well under the time after which an endpoint closes an idle connection.
_MAX_IDLE_S = 10.0


@dataclass
class Stream:
    """A response whose body is still to be read."""

    connection: HTTPConnection
    sock: socket.socket
    response: HTTPResponse

    def interrupt(self) -> None:
        """Ends a read that another thread is waiting in."""
        with suppress(OSError):
            socket.socket.shutdown(self.sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self.response.close()
        self.connection.close()


class Member:
    """Any thread may use it: an exchange has its connection to itself.

    An exchange that fails raises `NoAnswer`, or the member's own refusal as an `MhsError`.
    """

    def __init__(self, address: Address, token: str | None, tls: ssl.SSLContext | None) -> None:
        if token and address.scheme == "http" and not address.is_loopback:
            raise AuthError(
                "MHS.AUTH.TRANSPORT_INSECURE",
                f"a token is not sent to {address} unencrypted",
                "Use an https:// address. Plain HTTP is for loopback only.",
            )
        self.address = address
        self._tls = tls if address.scheme == "https" else None
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}
        self._idle: deque[tuple[HTTPConnection, float, int]] = deque()

    def call(self, request: bytes, patience_s: float) -> Json:
        """The result of a JSON-RPC request."""
        result = _result_of(self.fetch("/mhs/v1/rpc", patience_s, request))
        if result is None:
            raise Dropped("the answer is not JSON-RPC")
        return result

    def fetch(self, path: str, patience_s: float, body: bytes | None = None) -> bytes:
        """The whole answer to a GET or, with `body`, a POST."""
        deadline = time.monotonic() + patience_s
        stream = self.open(path, patience_s, {"Content-Type": "application/json"}, body)
        with _closed_on_failure(stream.connection):
            answer = _read(stream, deadline, MAX_ANSWER_BYTES)
        if stream.response.will_close or len(self._idle) >= _MAX_IDLE_CONNECTIONS:
            stream.close()
        else:
            self._idle.append((stream.connection, time.monotonic(), os.getpid()))
        return answer

    def open(
        self, path: str, patience_s: float, headers: dict[str, str], body: bytes | None = None
    ) -> Stream:
        """Sends a request, and gives its response if that has a status of success."""
        deadline = time.monotonic() + patience_s
        connection = self._reuse() or self._connect(min(patience_s, CONNECT_TIMEOUT_S))
        with _closed_on_failure(connection):
            sock = connection.sock
            sock.settimeout(patience_s)
            verb = "GET" if body is None else "POST"
            # An endpoint that refuses a request early stops reading it, and its answer says why.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(
                    verb, self.address.prefix + path, body, self._credentials | headers
                )
            stream = Stream(connection, sock, connection.getresponse())
            status = stream.response.status
            if 200 <= status < 300:
                return stream
            with suppress(OSError, HTTPException, Dropped):
                _result_of(_read(stream, deadline, _MAX_REFUSAL_BYTES))
            # A gateway answers 5xx also when the endpoint behind it took the request.
            if status >= 500:
                raise Dropped(f"HTTP {status}")
            raise Unsent(f"HTTP {status}, so it is not an OpenMHS endpoint")

    def close(self) -> None:
        """Closes the idle connections."""
        while connection := self._reuse():
            connection.close()

    def _connect(self, patience_s: float) -> HTTPConnection:
        host, port = self.address.host, self.address.port
        connection = (
            HTTPSConnection(host, port, timeout=patience_s, context=self._tls)
            if self._tls
            else HTTPConnection(host, port, timeout=patience_s)
        )
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            failure = Untrusted if isinstance(error, ssl.SSLCertVerificationError) else Unsent
            raise failure(error.strerror or str(error)) from None
        return connection

    def _reuse(self) -> HTTPConnection | None:
        while True:
            try:
                connection, idle_since, pid = self._idle.pop()
            except IndexError:
                return None
            # After a fork, the parent would be reading answers from the same socket.
            is_fresh = pid == os.getpid() and time.monotonic() - idle_since < _MAX_IDLE_S
            if is_fresh and not _was_hung_up(connection.sock):
                return connection
            connection.close()


def _was_hung_up(idle: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(idle, selectors.EVENT_READ)
        return bool(selector.select(0))


@contextmanager
def _closed_on_failure(connection: HTTPConnection) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        connection.close()
        if isinstance(error, TimeoutError):
            raise TimedOut("no answer in time") from None
        if isinstance(error, OSError | HTTPException):
            raise Dropped(str(error) or type(error).__name__) from None
        raise


def _read(stream: Stream, deadline: float, max_bytes: int) -> bytes:
    body = bytearray()
    with stream.response as response:
        while response.length != 0 and not response.isclosed():
            stream.sock.settimeout(max(deadline - time.monotonic(), 0.001))
            body += response.read1(1 << 16)
            if len(body) > max_bytes:
                raise Dropped(f"the answer is over {max_bytes >> 20} MiB")
        if response.length:
            raise Dropped("the answer was cut short")
    return bytes(body)


def _result_of(body: bytes) -> Json | None:
    """The result of a JSON-RPC response, or None if `body` is not one. It raises an error's."""
    try:
        answer = json.loads(body)
    except (ValueError, RecursionError):
        return None
    match answer:
        case {"error": {"message": str(message), "data": {"mhs_code": str()} as data}}:
            raise from_wire({**data, "message": message})
        case {"result": dict(result)}:
            return result
    return None
