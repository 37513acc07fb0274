"""Work on threads that never keep the process alive: one call, or renewals."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from .errors import AuthError, LeaseConflict, MhsError, RequestError, SessionError

log = logging.getLogger("labfabric")

_LONGEST_PERIOD_S = 5.0
#: How long stopping waits for a renewal that is under way.
_LAST_RENEWAL_S = 2.0

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts `work` at once, on a thread of its own."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001
            future.set_exception(error)

    threading.Thread(target=run, name="labfabric", daemon=True).start()
    return future


class Renewal:
    """Renews a session or a lease until it is stopped, or is told that there is nothing left."""

    def __init__(self, subject: str, ttl_s: float, renew: Callable[[float], object]) -> None:
        """`renew` takes how long one member may take to answer."""
        self.lost: MhsError | None = None
        self._subject = subject
        self._renew = renew
        # A member that hangs must leave time to try the others before the term is over.
        self._patience_s = min(max(ttl_s / 4, 1.0), 15.0)
        self._period_s = min(ttl_s / 6, _LONGEST_PERIOD_S)
        self._is_stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="labfabric", daemon=True)
        self._thread.start()

    def at_least_every(self, period_s: float) -> None:
        with self._changed:
            self._period_s = min(self._period_s, max(period_s, 0.01))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()
        # A renewal that came after the end would be recorded as a refusal.
        self._thread.join(_LAST_RENEWAL_S)

    def _run(self) -> None:
        began, is_failing = time.monotonic(), False
        while self._wait_for_turn(began):
            began = time.monotonic()
            try:
                self._renew(self._patience_s)
                is_failing = False
            except (SessionError, AuthError, LeaseConflict, RequestError) as error:
                if not self._is_stopped:
                    self.lost = error
                    log.warning("%s is lost: %s", self._subject, error)
                return
            except MhsError as error:
                if not is_failing:
                    log.warning("%s could not be renewed, and may expire: %s", self._subject, error)
                is_failing = True

    def _wait_for_turn(self, last: float) -> bool:
        with self._changed:
            while not self._is_stopped and (left_s := last + self._period_s - time.monotonic()) > 0:
                self._changed.wait(left_s)
            return not self._is_stopped
