"""Sends one command and follows it to its outcome."""

import math
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

from . import waiting
from .background import in_background, log
from .ending import in_brief
from .errors import MhsError, OutcomeUnknown
from .failover import unknown_outcome
from .records import Json, Receipt
from .transport import DEADLINE_MS, Transport

_POLL_S = 0.2
#: How long running work may be out of sight before its outcome is unknown.
MAX_BLIND_S = 60.0
#: How long Ctrl-C waits for the device's safe state.
_CANCEL_PATIENCE_S = 30.0


class Operation:
    """A command that was sent. `Device.start` makes one.

    The call stays open on a thread, while the command is asked after by its id. So progress and
    cancelling need not wait for a first answer. A short command that its caller only waits for is
    sent on the caller's own thread, which is much quicker.
    """

    def __init__(
        self,
        transport: Transport,
        method: str,
        params: Json,
        check: bool,
        on_news: Callable[[Receipt | MhsError], None],
        is_awaited: bool,
    ) -> None:
        """`on_news` gets the receipts of running work that are given out, and the outcome once.

        One that `is_awaited` is sent by `wait`, which must be called next.
        """
        self.command_id: str = params["command_id"]
        self._transport = transport
        self._params = params
        self._check = check
        self._on_news = on_news
        self._is_told = False
        self._answer = futures.Future[Receipt]()
        #: Whoever takes the call out of here makes it.
        self._unsent: list[Callable[[], Receipt]] = [
            lambda: Receipt.of(transport.call(method, params))
        ]
        if not (is_awaited and waiting.can_block()):
            in_background(self._unsent.pop(), self._answer)
        self._outcome: Receipt | MhsError | None = None
        self._blind_since: float | None = None

    def wait(
        self,
        timeout_s: float | None = None,
        on_progress: Callable[[Receipt], object] | None = None,
    ) -> Receipt:
        """Its outcome. After `timeout_s` it raises `TimeoutError`, and the work goes on."""

        def report(running: Receipt) -> bool:
            if on_progress:
                on_progress(running)
            return False

        return self._checked(self._follow_or_cancel(report, timeout_s, on_progress is not None))

    def cancel(self, reason: str | None = None) -> Receipt:
        """Ends the work and waits for the safe state. Work that ended first keeps its outcome."""
        return self._cancel(reason, None)

    def _await_start(self) -> None:
        self._checked(self._follow_or_cancel(lambda running: True, None, is_watched=True))

    def _is_over(self) -> bool:
        return self._outcome is not None

    def _settle(self, timeout_s: float) -> None:
        with suppress(MhsError, TimeoutError):
            self._follow(lambda running: False, timeout_s, is_watched=False)

    def _checked(self, receipt: Receipt) -> Receipt:
        error = receipt.error
        if error and (self._check or isinstance(error, OutcomeUnknown)):
            raise error
        return receipt

    def _cancel(self, reason: str | None, timeout_s: float | None) -> Receipt:
        receipt = self._follow(lambda running: True, timeout_s, is_watched=True)
        if receipt.in_progress:
            params = {
                "session_id": self._params["session_id"],
                "operation_id": receipt.raw["operation_id"],
                "deadline_ms": DEADLINE_MS,
                "x-fabric": {"reason": in_brief(reason)} if reason else None,
            }
            self._transport.call("mhs.operations.cancel", params)
            receipt = self._follow(lambda running: False, timeout_s, is_watched=False)
        if isinstance(error := receipt.error, OutcomeUnknown):
            raise error
        return receipt

    def _follow_or_cancel(
        self, is_enough: Callable[[Receipt], bool], timeout_s: float | None, is_watched: bool
    ) -> Receipt:
        try:
            return self._follow(is_enough, timeout_s, is_watched)
        except waiting.Withdrawn as withdrawn:
            self._give_up(str(withdrawn))
            raise
        except KeyboardInterrupt:
            log.warning(
                "Cancelling. Press Ctrl-C again to leave without waiting for the safe state."
            )
            self._give_up("the script was interrupted")
            raise

    def _give_up(self, reason: str) -> None:
        try:
            self._cancel(reason, _CANCEL_PATIENCE_S)
        except (MhsError, TimeoutError) as error:
            log.warning("The command %s may still be running: %s", self.command_id, error)

    def _follow(
        self, is_enough: Callable[[Receipt], bool], timeout_s: float | None, is_watched: bool
    ) -> Receipt:
        """The outcome, or the first receipt of running work that `is_enough`."""
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        self._send_if_unsent()
        while True:
            pause_s = min(_POLL_S, max(deadline - time.monotonic(), 0))
            if not self._answer.done():
                futures.wait([self._answer], pause_s)
                waiting.check()
            elif not self._has_outcome():
                waiting.sleep(pause_s)
            is_answered = self._answer.done()
            running = None
            if (is_answered and not self._has_outcome()) or (is_watched and not is_answered):
                running = self._ask(is_answered)
            if self._outcome and not self._is_told:
                self._is_told = True
                self._on_news(self._outcome)
            if isinstance(self._outcome, MhsError):
                raise self._outcome
            if self._outcome:
                return self._outcome
            if running and is_enough(running):
                self._on_news(running)
                return running
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the command {self.command_id} has not ended in {timeout_s} s")

    def _send_if_unsent(self) -> None:
        try:
            call = self._unsent.pop()
        except IndexError:
            return
        try:
            answer = call()
        except MhsError as error:
            self._answer.set_exception(error)
        except BaseException:
            # Ctrl-C, or whatever else a signal's handler raised, has cost the connection. A second
            # copy of the command gets the first's answer.
            in_background(call, self._answer)
            raise
        else:
            self._answer.set_result(answer)

    def _has_outcome(self) -> bool:
        """Once the call is answered: takes the answer as the outcome, unless the work goes on."""
        if self._outcome is None:
            try:
                answer = self._answer.result()
            except MhsError as error:
                self._outcome = error
            else:
                # A command that outlasts its deadline is `unknown` and keeps running (CORE-100).
                code = answer.raw.get("error", {}).get("mhs_code")
                is_late = answer.status == "unknown" and code == "MHS.OUTCOME.TIMEOUT"
                self._outcome = None if answer.in_progress or is_late else answer
        return self._outcome is not None

    def _ask(self, is_answered: bool) -> Receipt | None:
        """The receipt of the work, if that is seen to be running."""
        params = {name: self._params[name] for name in ("device_id", "command_id")}
        asked_at = time.monotonic()
        try:
            receipt = Receipt.of(self._transport.call("x-fabric.commands.get", params))
        except MhsError as error:
            if is_answered:
                self._blind_since = self._blind_since or asked_at
                if time.monotonic() - self._blind_since > MAX_BLIND_S:
                    message = f"the command was running, and is out of sight: {error.message}"
                    self._outcome = unknown_outcome(message, self._params, "out_of_sight")
            return None
        self._blind_since = None
        if receipt.in_progress:
            return receipt
        # Before the answer, this may be the receipt of another command that had the same id.
        if is_answered:
            self._outcome = receipt
        return None
