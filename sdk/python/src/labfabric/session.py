"""A session that renews itself, and what lives in it: devices, leases and subscriptions."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from . import caller, ending, names, reliance, times, waiting
from .background import log
from .device import Device
from .errors import MhsError
from .events import Events
from .keeper import HEARTBEAT
from .lease import Lease, from_earlier_cells
from .operation import Operation
from .plan import Plan, Source, document
from .records import Json, Receipt
from .renewal import Renewal
from .transport import DEADLINE_MS, PATIENCE_S

if TYPE_CHECKING:
    from .client import Client

#: If the script's machine or network fails, its outputs go off within this time. It outlasts an
#: election, during which a renewal may wait for 8 s.
TTL_S = 30
#: How long closing waits for the receipts of the work that it has cancelled.
_LAST_RECEIPTS_S = 5.0


class Session:
    """`Client.session` makes one. It owns the outputs that its commands set."""

    # Without this, `for` and `in` would ask `__getitem__` for the devices 0, 1, 2.
    __iter__ = None

    def __init__(self, client: Client, opened: Json) -> None:
        self.client = client
        self.id: str = opened["session_id"]
        self.mode: str = opened["mode"]
        self.device_ids: list[str] = opened["device_ids"]
        self.labels: dict[str, str] = opened.get("x-fabric", {}).get("labels", {})
        self._lock = threading.Lock()
        self._devices: dict[str, Device] = {}
        self._leases: list[Lease] = []
        self._subscriptions: list[Events] = []
        self._operations: list[Operation] = []
        self._is_closed = False
        self._pid = os.getpid()
        self._reliance = reliance.Reliance()
        #: An exception that was being handled already is not why this session ends.
        self._earlier_exception = caller.current().exception
        subject, params = f"The session {self.id}", {"session_id": self.id}
        self._renewal = Renewal(subject, opened["ttl_s"], client._transport, HEARTBEAT, params)
        atexit.register(self._end_at_exit)

    @property
    def lost(self) -> MhsError | None:
        """Why it ended before it was closed, once a renewal has found that out."""
        if lost := self._renewal.lost:
            self._reliance.note_error(lost)
        return lost

    def __getitem__(self, name: str) -> Device:
        """One of its devices, by its id, as `bench/device`, or by a name that no other has."""
        device_id = names.find_device(name, self.device_ids, "the session")
        if device_id not in self._devices:
            manifest = self.client.describe(device_id)
            if watchdog_ms := manifest.get("watchdog_ms"):
                self._renewal.at_least_every(watchdog_ms / 3000)
            self._devices[device_id] = Device(self, manifest)
        return self._devices[device_id]

    def lease(
        self, *devices: str, ttl_s: times.Duration = TTL_S, reason: str | None = None
    ) -> Lease:
        """Reserves the devices, or all of the session's. It takes all of them or none.

        In a notebook, it takes over the lease that an earlier cell has on them.
        """
        device_ids, term_s = self._select(devices), times.whole_seconds(ttl_s)
        lease = from_earlier_cells(self, device_ids)
        if lease is None:
            params = {"device_ids": device_ids, "ttl_s": term_s, "reason": reason}
            lease = Lease(self, self.call("x-fabric.leases.acquire", params), term_s)
        with self._lock:
            others = [it for it in self._leases if not it._is_released and it is not lease]
            self._leases = [*others, lease]
        return lease

    def events(
        self,
        *devices: str,
        streams: str | Iterable[str] = "state",
        rate_hz: float | None = None,
        timeout_s: float | None = None,
    ) -> Events:
        """The events of the devices from now on, or those of all of the session's.

        If none comes for `timeout_s`, the iterator raises `TimeoutError`, and can be used again.
        """
        wanted = [streams] if isinstance(streams, str) else list(streams)
        entries: list[Any] = wanted
        if devices:
            selected = self._select(devices)
            entries = [{"stream": name, "device_id": it} for it in selected for name in wanted]
        params = {"streams": entries, "rate_hz": rate_hz, "deadline_ms": DEADLINE_MS}
        events = Events(self, self.call("mhs.subscribe", params)["subscription_id"], timeout_s)
        with self._lock:
            self._subscriptions = [it for it in self._subscriptions if not it._closed.is_set()]
            self._subscriptions.append(events)
        return events

    def preflight(self, plan: Source, inputs: Mapping[str, Any] | None = None) -> Json:
        """Checks a plan against twins of its devices: `ok`, `problems` and `notes`. Nothing acts."""
        params = {"plan": document(plan), "inputs": dict(inputs or {})}
        return self.call("x-fabric.plans.preflight", params)

    def submit(
        self,
        plan: Source,
        inputs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
        command_id: str | None = None,
    ) -> Plan:
        """Hands a plan to the cluster. With an earlier plan's id, it finds that plan again."""
        waiting.check()
        params = {
            "plan": document(plan),
            "inputs": dict(inputs or {}),
            "priority": priority,
            "command_id": command_id or names.new_ulid(),
            "deadline_ms": 1,
        }
        # Submitting may have to wait out an election, however short the wait for the plan's end.
        return Plan(
            self, Receipt.of(self.call("mhs.composition.run", params, patience_s=PATIENCE_S))
        )

    def plan(self, plan_id: str) -> Plan:
        """A plan that was submitted earlier and is still listed. This never starts one."""
        plan_id = self.client.call("x-fabric.plans.get", {"plan_id": plan_id})["plan_id"]
        params = {"operation_id": f"op_{plan_id}", "deadline_ms": DEADLINE_MS}
        return Plan(self, Receipt.of(self.call("mhs.operations.get", params)))

    def call(
        self,
        method: str,
        params: Mapping[str, Any] | None = None,
        *,
        patience_s: float | None = None,
    ) -> Json:
        """`Client.call`, with this session's id."""
        params = {**(params or {}), "session_id": self.id}
        try:
            return self.client.call(method, params, patience_s=patience_s)
        except MhsError as error:
            self._reliance.note_error(error)
            raise

    def close(self) -> None:
        """Ends it, and leaves its outputs as they are set. It raises if they did not stay so.

        In a `finally` or an `except` that an exception has entered, it abandons them instead.
        """
        self._end(self._failure())

    def abandon(self, reason: str) -> None:
        """Ends it, and takes the outputs that it owns to their safe state."""
        self._end(ending.in_brief(str(reason)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._end(ending.reason_of(error))

    def _failure(self) -> str | None:
        """What has gone wrong in the code that calls `close` or `release`, if anything has."""
        exception = caller.current().exception
        is_new = exception is not self._earlier_exception
        return ending.reason_of(exception if is_new else None) or ending.script.failure()

    def _end_at_exit(self) -> None:
        try:
            self.close()
        except MhsError as error:
            ending.script.error_at_exit = error
            log.error("%s", error)

    def _end(self, failure: str | None) -> None:
        """With a `failure`, the outputs are abandoned. Running work is cancelled either way."""
        with self._lock:
            # A forked child has a copy of the session, which is still its parent's.
            if self._is_closed or self._pid != os.getpid():
                return
            self._is_closed = True
        atexit.unregister(self._end_at_exit)
        # A lease ends with the session that acquired it. One that was taken over needs a release.
        # One that a later cell has taken is no longer this session's to end, or to call released.
        leases = [it for it in self._leases if it._session is self]
        for lease in [it for it in leases if it._acquirer is not self]:
            with suppress(MhsError):
                lease._end(failure)
        for lease in [it for it in leases if not it._is_released]:
            lease._is_released = True
            lease._renewal.stop()
        self._renewal.stop()
        for events in self._subscriptions:
            events.close()
        notes = self._renewal.lost or self._tell_facility(failure)
        if not isinstance(notes, MhsError):
            deadline = time.monotonic() + _LAST_RECEIPTS_S
            for operation in self._operations:
                if (left_s := deadline - time.monotonic()) > 0:
                    operation._settle(left_s)
        elif not self._renewal.lost:
            log.warning("The session was not closed, and will expire: %s", notes)
        if not failure:
            self._check_outputs(notes)

    def _tell_facility(self, failure: str | None) -> Json | MhsError:
        """Closes it there, and gives what the answer says of benches and outputs."""
        params = {"session_id": self.id, "x-fabric": {"abandon": failure} if failure else None}
        try:
            closed = self.client.call("mhs.session.close", params)
        except MhsError as error:
            # The first copy of this call arrived, and its answer was lost.
            return {} if error.code == "MHS.SESSION.CLOSED" else error
        if closed.get("summary", {}).get("operation_ids"):
            log.warning("The session is closed, but not all of its work has confirmed a stop.")
        notes: Json = closed.get("x-fabric", {})
        for device_id in notes.get("unconfirmed", []):
            log.warning("%s has NOT confirmed its safe state.", names.path_of(device_id))
        return notes

    def _check_outputs(self, notes: Json | MhsError) -> None:
        """Raises if the script may believe that something stayed on which did not, or will not."""
        devices = self._reliance.devices()
        if isinstance(notes, MhsError):
            if devices and not self._reliance.has_raised(notes):
                raise reliance.not_left_on("the session", devices, notes)
        elif cut := self._reliance.news_among(notes.get("cuts", [])):
            raise cut
        elif silence := reliance.unheard(devices, notes.get("unreachable", [])):
            raise reliance.not_left_on("the session", devices, silence)

    def _select(self, devices: Iterable[str]) -> list[str]:
        named = [names.find_device(name, self.device_ids, "the session") for name in devices]
        return named or self.device_ids

    def _lease_on(self, device_id: str) -> str | None:
        """A lost lease counts too: the bench must refuse what was meant to run under it."""
        held = (it for it in reversed(self._leases) if not it._is_released)
        return next((it.id for it in held if device_id in it.device_ids), None)

    def _operate(
        self, device: Device, method: str, params: Json, check: bool, is_awaited: bool
    ) -> Operation:
        waiting.check()
        transport = self.client._transport
        on_news = partial(self._reliance.note_outcome, device.manifest, params)
        with self._lock:
            operation = Operation(transport, method, params, check, on_news, is_awaited)
            self._operations = [it for it in self._operations if not it._is_over()] + [operation]
        return operation
