"""A lease that renews itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from .background import Renewal, log
from .errors import MhsError
from .records import Json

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
        self._renewal = Renewal(f"The lease {self.id}", ttl_s, self._renew)

    @property
    def lost(self) -> MhsError | None:
        """Why it ended before it was released, once a renewal has found that out."""
        return self._renewal.lost

    def release(self) -> None:
        """Frees the devices, and cancels work that still runs under the lease."""
        if self._is_released:
            return
        self._is_released = True
        self._renewal.stop()
        try:
            if not self.lost:
                self._session.call("x-fabric.leases.release", {"lease": self.id})
        except MhsError as error:
            log.warning("The lease %s was not released, and will expire: %s", self.id, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _renew(self, patience_s: float) -> None:
        self._session.call("x-fabric.leases.renew", {"lease": self.id}, patience_s=patience_s)
