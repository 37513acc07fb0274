"""A subscription's events, read from `/mhs/v1/events` at whichever member answers."""

from __future__ import annotations

import json
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from http.client import HTTPException, HTTPResponse
from typing import TYPE_CHECKING, Self
from urllib.parse import urlencode

from . import waiting
from .errors import AuthError, MhsError, SessionError, TransportError, nonsense
from .member import Member, Stream
from .records import Event
from .transport import PATIENCE_S

if TYPE_CHECKING:
    from .session import Session

MAX_EVENT_BYTES = 4 << 20
#: Reconnections in a row that bring nothing, before it gives up.
MAX_RECONNECTIONS = 10
#: Past this the stream is not read, so the bench drops events and reports a gap.
MAX_QUEUED = 1024
#: An endpoint sends a comment at least every 30 s, so a longer silence is a dead link.
_MAX_SILENCE_S = 45.0
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_NOTICE_CLOSING_S = 0.2


class Events:
    """An iterator of events, which ends when it is closed. `Session.events` makes one."""

    def __init__(self, session: Session, subscription_id: str, timeout_s: float | None) -> None:
        self._session = session
        self._subscription_id = subscription_id
        self._timeout_s = timeout_s
        self._last_id: str | None = None
        self._queue: queue.Queue[Event | MhsError] = queue.Queue(MAX_QUEUED)
        self._failure: MhsError | None = None
        self._closed = threading.Event()
        try:
            self._stream = self._connect()
        except MhsError:
            self._unsubscribe()
            raise
        threading.Thread(target=self._run, name="labfabric", daemon=True).start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        began = time.monotonic()
        while not self._closed.is_set():
            if self._failure:
                raise self._failure
            try:
                item = self._queue.get(timeout=min(_NOTICE_CLOSING_S, self._timeout_s or 1))
            except queue.Empty:
                waiting.check()
                if self._timeout_s is not None and time.monotonic() - began >= self._timeout_s:
                    raise TimeoutError(f"no event came in {self._timeout_s} s") from None
                continue
            if isinstance(item, Event):
                return item
            self._failure = item
        raise StopIteration

    def close(self) -> None:
        """Ends the subscription. Another thread may call it."""
        if not self._closed.is_set():
            self._closed.set()
            self._stream.interrupt()
            self._unsubscribe()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unsubscribe(self) -> None:
        # At the latest, it ends with its session.
        with suppress(MhsError):
            self._session.call("mhs.unsubscribe", {"subscription_id": self._subscription_id})

    def _connect(self) -> Stream:
        query = {"session_id": self._session.id, "subscription_id": self._subscription_id}
        headers = {"Accept": "text/event-stream"}
        if self._last_id:
            headers["Last-Event-ID"] = self._last_id

        def attempt(member: Member) -> Stream:
            return member.open(f"/mhs/v1/events?{urlencode(query)}", PATIENCE_S, headers)

        return self._session.client._transport.read(attempt)

    def _run(self) -> None:
        tries = 0
        try:
            while True:
                if self._relay():
                    tries = 0
                tries = self._reconnect(tries)
        except MhsError as error:
            self._offer(error)

    def _relay(self) -> bool:
        """Passes events on until the stream breaks. True if it was a good one."""
        began, has_brought = time.monotonic(), False
        with closing(self._stream) as stream, suppress(OSError, HTTPException):
            stream.sock.settimeout(_MAX_SILENCE_S)
            for frame_id, data in _frames(stream.response, self._closed.is_set):
                try:
                    event = Event.of(json.loads(data)["params"])
                except (ValueError, KeyError, TypeError, AttributeError) as error:
                    raise nonsense(f"an event cannot be read: {error!r}") from None
                self._last_id, has_brought = frame_id or self._last_id, True
                self._offer(event)
        # A stream that held for a while was good, however quiet its devices were.
        return has_brought or time.monotonic() - began > _LONGEST_PAUSE_S

    def _reconnect(self, tries: int) -> int:
        """Opens the next stream, and returns the number of tries so far."""
        while tries < MAX_RECONNECTIONS:
            pause_s = min(_FIRST_PAUSE_S * 2**tries, _LONGEST_PAUSE_S)
            # The script's own random numbers may be seeded, and must not be disturbed.
            if self._closed.wait(pause_s * random.SystemRandom().uniform(0.5, 1)):
                break
            tries += 1
            try:
                self._stream = self._connect()
                return tries
            except MhsError as error:
                if not error.retryable or isinstance(error, SessionError | AuthError):
                    raise
        raise TransportError(
            "MHS.TRANSPORT.CLOSED",
            f"the event stream broke, and {tries} tries to open it again failed",
            "Subscribe again, and read the device before acting.",
            retryable=True,
        )

    def _offer(self, item: Event | MhsError) -> None:
        while not self._closed.is_set():
            with suppress(queue.Full):
                return self._queue.put(item, timeout=_NOTICE_CLOSING_S)


def _frames(response: HTTPResponse, is_over: Callable[[], bool]) -> Iterator[tuple[str, bytes]]:
    """The id and the data of each server-sent event that arrives whole."""
    frame_id, data = "", b""
    while not is_over() and (line := response.readline(MAX_EVENT_BYTES + 1)):
        if len(data) + len(line) > MAX_EVENT_BYTES:
            raise nonsense(f"an event is over {MAX_EVENT_BYTES >> 20} MiB")
        match line.rstrip(b"\r\n").partition(b":"):
            case b"data", _, text:
                data += text + b"\n"
            case b"id", _, text:
                frame_id = text.strip().decode("ascii", "ignore")
            case b"", b"", _ if data:
                yield frame_id, data
                frame_id, data = "", b""
