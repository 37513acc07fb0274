"""One address of the facility, and one HTTP exchange with it."""

import json
import os
import re
import select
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
#: An endpoint that refuses a request early stops reading it, and its answer says why.
_REFUSED_EARLY = (BrokenPipeError, ConnectionResetError)
#: The head of an answer as members send it: of success, with a length, on a connection that stays.
_PLAIN_HEAD = re.compile(
    rb"HTTP/1\.1 200 OK\r\n(?:content-length: (\d{1,5})\r\n"
    rb"|(?!content-length|transfer-encoding|connection)[a-z-]+: [^\r\n]*\r\n)*\r\n",
    re.IGNORECASE,
)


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
        # The settings have checked that the address and the token are single words of ASCII.
        headers = {"Host": address.authority, "Content-Type": "application/json"}
        lines = (f"{name}: {value}\r\n" for name, value in (headers | self._credentials).items())
        self._call_head = f"POST {address.prefix}/mhs/v1/rpc HTTP/1.1\r\n{''.join(lines)}".encode()

    def call(self, request: bytes, patience_s: float) -> Json:
        """The result of a JSON-RPC request.

        `http.client` takes longer over the headers than a facility over a command. So the request
        is written here, and `http.client` reads only an answer that is not of the plainest kind.
        """
        deadline = time.monotonic() + patience_s
        connection = self._reuse() or self._connect(min(patience_s, CONNECT_TIMEOUT_S))
        sock, length = connection.sock, b"Content-Length: %d\r\n\r\n" % len(request)
        with _closed_on_failure(connection), HTTPResponse(sock, method="POST") as response:
            sock.settimeout(patience_s)
            with suppress(*_REFUSED_EARLY):
                sock.sendall(self._call_head + length + request)
            answer, will_close = _plain_answer(response), False
            if answer is None:
                response.begin()
                stream = _successful(Stream(connection, sock, response), deadline)
                answer, will_close = _read(stream, deadline, MAX_ANSWER_BYTES), response.will_close
        self._give_back(connection, will_close)
        result = _result_of(answer)
        if result is None:
            raise Dropped("the answer is not JSON-RPC")
        return result

    def fetch(self, path: str, patience_s: float) -> bytes:
        """The whole answer to a GET."""
        deadline = time.monotonic() + patience_s
        stream = self.open(path, patience_s, {})
        with _closed_on_failure(stream.connection):
            answer = _read(stream, deadline, MAX_ANSWER_BYTES)
        self._give_back(stream.connection, stream.response.will_close)
        return answer

    def open(self, path: str, patience_s: float, headers: dict[str, str]) -> Stream:
        """Sends a GET, and gives its response if that has a status of success."""
        deadline = time.monotonic() + patience_s
        connection = self._reuse() or self._connect(min(patience_s, CONNECT_TIMEOUT_S))
        with _closed_on_failure(connection):
            sock = connection.sock
            sock.settimeout(patience_s)
            with suppress(*_REFUSED_EARLY):
                headers = self._credentials | headers
                connection.request("GET", self.address.prefix + path, headers=headers)
            return _successful(Stream(connection, sock, connection.getresponse()), deadline)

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

    def _give_back(self, connection: HTTPConnection, will_close: bool) -> None:
        if will_close or len(self._idle) >= _MAX_IDLE_CONNECTIONS:
            connection.close()
        else:
            self._idle.append((connection, time.monotonic(), os.getpid()))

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
    # Windows has no `poll`, and elsewhere `select` takes no descriptor past 1023.
    if not hasattr(select, "poll"):
        return bool(select.select([idle], [], [], 0)[0])
    poll = select.poll()
    poll.register(idle, select.POLLIN)
    return bool(poll.poll(0))


def _plain_answer(response: HTTPResponse) -> bytes | None:
    """Its body, if a plain answer has come in one piece. Otherwise it is left unread."""
    arrived = response.fp.peek()
    head = _PLAIN_HEAD.match(arrived)
    if head and head[1] and len(arrived) == head.end() + int(head[1]):
        return arrived[head.end() :]
    return None


def _successful(stream: Stream, deadline: float) -> Stream:
    status = stream.response.status
    if 200 <= status < 300:
        return stream
    with suppress(OSError, HTTPException, Dropped):
        _result_of(_read(stream, deadline, _MAX_REFUSAL_BYTES))
    # A gateway answers 5xx also when the endpoint behind it took the request.
    if status >= 500:
        raise Dropped(f"HTTP {status}")
    raise Unsent(f"HTTP {status}, so it is not an OpenMHS endpoint")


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
