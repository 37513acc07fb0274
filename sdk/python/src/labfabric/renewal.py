"""Keeps a session or a lease alive for as long as its script is."""

import threading
import time

from .background import log
from .errors import AuthError, LeaseConflict, MhsError, RequestError, SessionError
from .keeper import Turn, keeper
from .records import Json
from .transport import Transport

_LONGEST_PERIOD_S = 5.0
#: How long stopping waits for a renewal that is under way.
_LAST_RENEWAL_S = 2.0


class Renewal:
    """Repeats a call until it is stopped, or is told that there is nothing left to renew."""

    def __init__(
        self, subject: str, ttl_s: float, transport: Transport, method: str, params: Json
    ) -> None:
        """`subject` names the session or the lease, with its id."""
        self.lost: MhsError | None = None
        self._subject = subject
        self._transport = transport
        # A member that hangs must leave time to try the others before the term is over.
        patience_s = min(max(ttl_s / 4, 1.0), 15.0)
        self._turn = Turn(method, params, min(ttl_s / 6, _LONGEST_PERIOD_S), patience_s)
        self._is_stopped = False
        self._changed = threading.Condition()
        keeper.start()
        self._report()
        self._thread = threading.Thread(target=self._run, name="labfabric", daemon=True)
        self._thread.start()

    def at_least_every(self, period_s: float) -> None:
        with self._changed:
            self._turn.period_s = min(self._turn.period_s, max(period_s, 0.01))
            self._report()
            self._changed.notify()

    def stop(self) -> None:
        self._end()
        # A renewal that came after the end would be recorded as a refusal.
        self._thread.join(_LAST_RENEWAL_S)

    def _end(self) -> None:
        with self._changed:
            self._is_stopped = True
            keeper.forget(self._subject)
            self._changed.notify()

    def _report(self) -> None:
        with self._changed:
            if not self._is_stopped:
                keeper.report(self._subject, self._transport.connection, self._turn)

    def _run(self) -> None:
        began, is_failing, turn = time.monotonic(), False, self._turn
        while self._wait_for_turn(began):
            began = time.monotonic()
            self._report()
            try:
                self._transport.call(turn.method, turn.params, turn.patience_s)
                is_failing = False
            except (SessionError, AuthError, LeaseConflict, RequestError) as error:
                if not self._is_stopped:
                    self.lost = error
                    log.warning("%s is lost, and its outputs with it: %s", self._subject, error)
                self._end()
            except MhsError as error:
                if not is_failing:
                    log.warning("%s could not be renewed, and may expire: %s", self._subject, error)
                is_failing = True

    def _wait_for_turn(self, last: float) -> bool:
        with self._changed:
            while not self._is_stopped:
                left_s = last + self._turn.period_s - time.monotonic()
                if left_s <= 0:
                    return True
                self._changed.wait(left_s)
            return False
