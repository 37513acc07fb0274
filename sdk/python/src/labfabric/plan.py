"""A plan that the cluster runs. It goes on when the script ends."""

from __future__ import annotations

import json
import math
import os
import time
import tomllib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from . import waiting
from .background import log
from .data import DataFrame
from .errors import AuthError, MhsError, SessionError, mistake
from .failover import unknown_outcome
from .records import Json, Receipt
from .settings import File
from .transport import DEADLINE_MS

if TYPE_CHECKING:
    from .session import Session

#: A plan's document, or its file in TOML or JSON.
Source: TypeAlias = Mapping[str, Any] | File

_MAX_FILE_BYTES = 1 << 20
_POLL_S = 0.2
#: How long a plan may be out of sight. The cluster ends one after as long without a leader.
_MAX_BLIND_S = 120.0
_AWAITED = {
    "awaiting_approval": "approval",
    "awaiting_decision": "decision",
    "awaiting_person": "confirmation",
}


def document(source: Source) -> Json:
    """The plan as it goes on the wire. The facility checks it."""
    if isinstance(source, Mapping):
        return dict(source)
    try:
        # `open` would take a number for a file descriptor, and close it.
        with open(os.fspath(source), "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MiB")
        text = content.decode("utf-8-sig")
        return dict(json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text))
    except (OSError, TypeError, ValueError) as error:
        raise mistake(f"cannot read the plan {source}: {error}") from None


class Plan:
    """`Session.submit` makes one, and `Session.plan` finds one again."""

    def __init__(self, session: Session, submitted: Receipt) -> None:
        self.id = submitted.command_id
        self._session = session
        self._receipt = submitted

    def state(self) -> Json:
        """Its `state`, its latest `steps`, their `results`, and whom it waits for."""
        return self._steer("get", None)

    def data(self, *, readings: str | Iterable[str] = (), partial: bool = False) -> DataFrame:
        """Its table, as `Client.data` gives it. With `partial`, also while it runs."""
        return self._session.client.data(plan=self.id, readings=readings, partial=partial)

    def pause(self, reason: str | None = None) -> Json:
        """Lets the present step end, and begins no other."""
        return self._steer("pause", reason)

    def resume(self, reason: str | None = None) -> Json:
        """Lets a paused plan go on."""
        return self._steer("resume", reason)

    def cancel(self, reason: str | None = None, *, skip_finally: bool = False) -> Json:
        """Stops the running steps, runs `finally`, switches its outputs off, and undoes nothing."""
        return self._steer("cancel", reason, **({"skip_finally": True} if skip_finally else {}))

    def confirm(
        self, task: int, values: Mapping[str, float] | None = None, note: str | None = None
    ) -> Json:
        """As an operator, says that you have done the entry of its `tasks` with this `number`."""
        params = {"plan_id": self.id, "task": task, "values": dict(values or {}), "note": note}
        return self._session.client.call("x-fabric.plans.confirm", params)

    def wait(
        self,
        timeout_s: float | None = None,
        on_progress: Callable[[Receipt], object] | None = None,
    ) -> Receipt:
        """Its receipt if it completes, else that receipt's exception. The session must be open.

        Neither Ctrl-C nor the `TimeoutError` after `timeout_s` ends the plan.
        """
        seen_at = time.monotonic()
        deadline = seen_at + (math.inf if timeout_s is None else timeout_s)
        params = {"operation_id": self._receipt.raw["operation_id"], "deadline_ms": DEADLINE_MS}
        awaited = None
        while self._receipt.in_progress:
            before, awaited = awaited, _AWAITED.get(self._receipt.output["state"])
            if awaited and awaited != before:
                log.warning(
                    "Waiting for an operator's %s: `labfabric plan show %s`", awaited, self.id
                )
            if on_progress:
                on_progress(self._receipt)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the plan {self.id} has not ended in {timeout_s} s")
            waiting.sleep(_POLL_S)
            try:
                self._receipt = Receipt.of(self._session.call("mhs.operations.get", params))
                seen_at = time.monotonic()
            except MhsError as error:
                may_pass = error.retryable and not isinstance(error, SessionError | AuthError)
                if not may_pass or time.monotonic() - seen_at > _MAX_BLIND_S:
                    message = f"the plan is out of sight, and may be running: {error.message}"
                    lost = unknown_outcome(message, {"command_id": self.id}, "out_of_sight")
                    raise lost from error
        if failure := self._receipt.error:
            raise failure
        return self._receipt

    def _steer(self, verb: str, reason: str | None, **more: bool) -> Json:
        params = {"plan_id": self.id, "reason": reason, **more}
        return self._session.client.call(f"x-fabric.plans.{verb}", params)
