"""A lease that renews itself."""

from __future__ import annotations

import os
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Self

from . import caller, ending, names, reliance
from .background import log
from .errors import AuthError, LeaseConflict, MhsError, SessionError
from .records import Json
from .renewal import Renewal

if TYPE_CHECKING:
    from .session import Session

#: Every lease of this process that its session still has.
_leases: weakref.WeakSet[Lease] = weakref.WeakSet()


def from_earlier_cells(session: Session, device_ids: list[str]) -> Lease | None:
    """The lease that an earlier cell of a notebook has on these devices, now the session's.

    One that has only some of them is released. Another thread's or token's stays in the way.
    """
    here, token = caller.current(), session.client._transport.connection.token
    for lease in list(_leases):
        is_held = not (lease._is_released or lease._renewal.lost)
        is_own = lease._session.client._transport.connection.token == token
        shared = set(device_ids) & set(lease.device_ids)
        if not (is_held and is_own and shared and here.follows(lease._cell)):
            continue
        if shared == set(device_ids):
            if lease._pass_to(session):
                return lease
        elif not lease._has_work():
            paths = ", ".join(map(names.path_of, lease.device_ids))
            log.warning("Releasing an earlier cell's lease on %s. What it set stays on.", paths)
            lease._end(None)
    return None


def _present_cell() -> FrameType | None:
    return next(iter(caller.current().cells), None)


class Lease:
    """`Session.lease` makes one. Until it is released, the session's commands carry it."""

    def __init__(self, session: Session, granted: Json, ttl_s: int) -> None:
        self.id: str = granted["lease"]
        self.epoch: int = granted["epoch"]
        #: The devices that were asked for, and their neighbours.
        self.device_ids: list[str] = granted["device_ids"]
        self._session = self._acquirer = session
        self._cell = _present_cell()
        self._is_released = False
        self._reliance = session._reliance
        self._renewal = Renewal(
            f"The lease {self.id}",
            ttl_s,
            session.client._transport,
            "x-fabric.leases.renew",
            {"session_id": session.id, "lease": self.id},
        )
        _leases.add(self)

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

    def _pass_to(self, session: Session) -> bool:
        """False if it has ended, which its renewals may not have found out yet."""
        try:
            session.client.call(
                "x-fabric.leases.renew", {"session_id": session.id, "lease": self.id}
            )
        except LeaseConflict:
            return False
        if session is not self._session:
            # What becomes of these outputs is no longer news to the earlier cell's session.
            self._reliance.note_off(self.device_ids)
        self._session, self._reliance, self._cell = session, session._reliance, _present_cell()
        return True

    def _has_work(self) -> bool:
        """Whether a release would cancel something."""
        listed = self._session.call("mhs.operations.list", {"state": "running"})["operations"]
        return any(it["device_id"] in self.device_ids for it in listed)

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
