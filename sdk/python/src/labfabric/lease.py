"""A lease that renews itself."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Self

from . import ending, reliance
from .background import log
from .errors import AuthError, LeaseConflict, MhsError, SessionError
from .records import Json
from .renewal import Renewal

if TYPE_CHECKING:
    from .session import Session


class Lease:
    """`Session.lease` makes one. Until it is released, the session's commands carry it."""

    def __init__(self, session: Session, granted: Json, ttl_s: int) -> None:
        self.id: str = granted["lease"]
        self.epoch: int = granted["epoch"]
        #: The devices that were asked for, and their neighbours.
        self.device_ids: list[str] = granted["device_ids"]
        self._session = session
        self._is_released = False
        self._reliance = session._reliance
        self._renewal = Renewal(
            f"The lease {self.id}",
            ttl_s,
            session.client._transport,
            "x-fabric.leases.renew",
            {"session_id": session.id, "lease": self.id},
        )

    @property
    def lost(self) -> MhsError | None:
        """Why it ended before it was released, once a renewal has found that out."""
        if lost := self._renewal.lost:
            self._reliance.note_off(self._reliance.devices(self.id))
        return lost

    def release(self) -> None:
        """Frees the devices, cancels work that still runs under it, and leaves outputs as set.

        It raises if they do not stay so. In a `finally` or an `except` that an exception has
        entered, it abandons them instead.
        """
        self._end(self._session._failure())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._end(ending.reason_of(error))

    def _end(self, failure: str | None) -> None:
        # A forked child has a copy of the lease, which is still its parent's.
        if self._is_released or self._session._pid != os.getpid():
            return
        self._is_released = True
        self._renewal.stop()
        devices = self._reliance.devices(self.id)
        error = self._renewal.lost or self._tell_facility(failure, devices)
        if not (error or failure):
            self._reliance.let_go(devices)
            return
        self._reliance.note_off(devices)
        is_session_over = isinstance(error, SessionError | AuthError)
        if error and devices and not failure:
            if is_session_over and self._reliance.has_raised(error):
                return
            self._reliance.note_error(error)
            raise reliance.not_left_on("the lease", devices, error)
        if error and not self._renewal.lost:
            log.warning("The lease %s was not released, and will expire: %s", self.id, error)
            if failure and devices and not isinstance(error, LeaseConflict):
                # Or a later orderly close of the session would leave the lease's outputs on.
                self._session.abandon(failure)

    def _tell_facility(self, failure: str | None, devices: list[str]) -> MhsError | None:
        params = {
            "session_id": self._session.id,
            "lease": self.id,
            "x-fabric": {"abandon": failure} if failure else None,
        }
        try:
            released = self._session.client.call("x-fabric.leases.release", params)
        except MhsError as error:
            return error
        return reliance.unheard(devices, released.get("pending", []))
