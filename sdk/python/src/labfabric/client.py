"""A client of one facility, through whichever of its members answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from . import data, ending, evidence, history, ledger, names, settings, stop, times
from .alarms import Alarms, Receivers
from .data import DataFrame, Labels, Turns
from .errors import MhsError, mistake
from .records import Json, Receipt, Status
from .session import TTL_S, Session
from .transport import BULK_PATIENCE_S, Transport

_MAX_LABELS = 8
#: It must not wait for a look-up, or fail with one. `Client.estop` takes short names.
_STOP = "mhs.safety.estop"


def connect(
    *urls: str | Iterable[str],
    token: str | None = None,
    token_file: settings.File | None = None,
    ca_file: settings.File | None = None,
) -> Client:
    """A client that fails over between `urls`. Nothing is sent until it is used.

    What is left out comes from `MHS_ENDPOINTS`, `MHS_TOKEN`, `MHS_TOKEN_FILE` and `MHS_CA_FILE`,
    and then from what `labfabric login` remembers.
    """
    return Client(Transport.to(settings.connection(urls, token, token_file, ca_file)))


class Client:
    """`connect` makes one. Threads may share it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._sessions: set[Session] = set()
        self._turns = Turns()
        self.alarms = Alarms(transport, self._id)
        self.receivers = Receivers(transport)

    def call(
        self,
        method: str,
        params: Mapping[str, Any] | None = None,
        *,
        patience_s: float | None = None,
    ) -> Json:
        """The result of any method of the API. A receipt of any status is a result.

        `patience_s` is how long each member may take: by default 15 s, or `deadline_ms` and 5 s.
        """
        params = dict(params or {})
        if isinstance(device := params.get("device_id"), str) and method != _STOP:
            params["device_id"] = self._id(device)
        return self._transport.call(method, params, patience_s)

    def hello(self) -> Json:
        """The endpoint's identity, versions, features and limits."""
        return self.call("mhs.hello")

    def devices(self, **conditions: str) -> list[Json]:
        """Summaries of the devices, by `mode`, `risk_class`, `tag` or `capability` if given."""
        if capability := conditions.get("capability"):
            conditions["capability"] = self._capability_id(capability)
        return list(self.call("mhs.devices.list", {"filter": conditions or None})["devices"])

    def describe(self, device: str) -> Json:
        """A device's manifest, with the limits that its bench enforces."""
        return self.call("mhs.devices.get", {"device_id": self._id(device), "include_state": False})

    def session(
        self,
        *devices: str,
        labels: Labels | None = None,
        mode: str | None = None,
        ttl_s: times.Duration = TTL_S,
    ) -> Session:
        """Opens a session on the devices, or on all that the token is granted."""
        labels = data.texts(labels)
        if ledger.current and len(labels) < _MAX_LABELS:
            labels.setdefault(ledger.RUN_LABEL, ledger.current.run_id)
        params = {
            "device_ids": self._ids(devices),
            "mode": mode,
            "ttl_s": times.whole_seconds(ttl_s),
            "x-fabric": {"labels": labels},
        }
        session = Session(self, self.call("mhs.session.open", params))
        self._sessions.difference_update([it for it in list(self._sessions) if it._is_closed])
        self._sessions.add(session)
        return session

    def estop(self, reason: str, *, device: str | None = None) -> Receipt:
        """Stops every device, or one. It raises unless each confirmed its safe state."""
        receipt = stop.estop(self._transport, str(reason), device)
        for session in list(self._sessions):
            session._reliance.note_off([receipt.device_id] if device else session.device_ids)
        return receipt

    def evidence(
        self,
        *,
        device: str | None = None,
        after: str | None = None,
        page_size: int = 1000,
        partial: bool = False,
    ) -> Iterator[Receipt]:
        """The facility's record, oldest first, from the receipt `after` if that id is given.

        With `device`, it is the chain of that device's whole bench. Unless `partial`, it raises
        after the last receipt if a bench could not be asked for its newest.
        """
        query = {"device_id": device and self._id(device), "since_receipt": after}
        return evidence.export(self._transport, query | {"limit": page_size}, partial=partial)

    def search(
        self,
        *,
        labels: Labels | None = None,
        device: str | None = None,
        principal: str | None = None,
        statuses: Status | Iterable[Status] | None = None,
        command_id: str | None = None,
        capability_id: str | None = None,
        since: times.Time | None = None,
        until: times.Time | None = None,
        renewals: bool = False,
        page_size: int = 100,
        partial: bool = False,
    ) -> Iterator[Receipt]:
        """The receipts that meet every condition. A time with no zone is local.

        They come newest first as the record took them, which between benches is not the order of
        time: `data` gives a run in its own order. Leases' `renewals` are left out unless asked for.
        Unless `partial`, it raises after the last receipt if the newest may be missing.
        """
        query = {
            "labels": data.texts(labels) or None,
            "device_id": device and self._id(device),
            "principal": principal,
            "statuses": statuses.split(",")
            if isinstance(statuses, str)
            else statuses and list(statuses),
            "command_id": command_id,
            "capability_id": capability_id and self._capability_id(capability_id),
            "since": None if since is None else times.instant(since),
            "until": None if until is None else times.instant(until),
            "renewals": renewals or None,
            "limit": page_size,
        }
        return evidence.search(self._transport, query, partial=partial)

    def data(
        self,
        *,
        plan: str | None = None,
        labels: Labels | None = None,
        readings: str | Iterable[str] = (),
        since: times.Time | None = None,
        until: times.Time | None = None,
        partial: bool = False,
    ) -> DataFrame:
        """The table of a plan, or of what was done under the labels: a row for each point.

        Each of the `readings`, such as "b1/bath.temperature", adds a column from history. Unless
        `partial`, it raises if the table is not whole. `attrs` has its `units`, `gaps` and `notes`.
        """
        query = _run_query(labels, since, until) | {
            "plan_id": plan,
            "readings": [readings] if isinstance(readings, str) else list(readings),
        }
        return data.table(self._transport, query, partial=partial)

    def runs(
        self,
        *,
        labels: Labels | None = None,
        since: times.Time | None = None,
        until: times.Time | None = None,
    ) -> list[Json]:
        """Each `key` and `value` of a label that has data, newest first. A plan has `plan`."""
        return data.runs(self._transport, _run_query(labels, since, until))

    def signatures(self, *, plan: str | None = None, labels: Labels | None = None) -> Json:
        """The `signatures` of a run, each checked against the record, and what a new one `covers`."""
        run = {"plan_id": plan, "labels": data.texts(labels)}
        listed: Json = self._transport.call("x-fabric.signatures.list", run, BULK_PATIENCE_S)
        return listed

    def sign(
        self,
        meaning: Literal["authorship", "review", "approval", "responsibility"],
        *,
        plan: str | None = None,
        labels: Labels | None = None,
        digest: str | None = None,
        reason: str | None = None,
    ) -> Json:
        """Signs off a run as it stands, or only if it still has the `digest` that you reviewed.

        If the facility requires a fresh sign-in, run `labfabric login --fresh` just before.
        """
        if digest is None:
            covers = self.signatures(plan=plan, labels=labels)["covers"]
            if covers is None:
                raise mistake("this run has no receipt", "`runs()` lists the runs.")
            digest = covers["digest"]
        run = {"plan_id": plan, "labels": data.texts(labels)}
        params = run | {"digest": digest, "meaning": meaning, "reason": reason}
        signed: Json = self._transport.call("x-fabric.signatures.add", params, BULK_PATIENCE_S)
        return signed

    def history(
        self,
        device: str,
        field: str,
        *,
        since: times.Time = "1h",
        until: times.Time | None = None,
        points: int | None = None,
        resource: str | None = None,
    ) -> DataFrame:
        """What a field has read, as a pandas DataFrame by time, with its unit in `attrs`.

        The columns are `value` and `quality`, and a gap is NaN. With `points`, they are the `min`,
        `mean`, `max`, `count` and `gaps` of that many equal spans. It warns if samples may be
        missing, as when the bench is offline.
        """
        query = {
            "device_id": self._id(device),
            "field": field,
            "resource": resource,
            "since": times.instant(since),
            "until": None if until is None else times.instant(until),
            "points": points,
        }
        return history.frame(self._transport, query)

    def artifact(self, device: str, digest: str) -> bytes:
        """A large output that a receipt names, checked against its digest.

        A device that has left the facility is named by its id, as the receipt has it.
        """
        return evidence.artifact(self._transport, self._id(device), digest)

    def close(self) -> None:
        """Closes its sessions, as `Session.close` does, and its connections."""
        self._end(Session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._end(lambda session: session._end(ending.reason_of(error)))

    def _end(self, end: Callable[[Session], None]) -> None:
        """Ends every session, even if one raises."""
        failures: list[MhsError] = []
        while self._sessions:
            try:
                end(self._sessions.pop())
            except MhsError as failure:
                failures.append(failure)
        for member in self._transport.members:
            member.close()
        if failures:
            raise failures[0]

    def _id(self, device: str) -> str:
        if device == "control":
            return f"{self.hello()['endpoint_id']}/control"
        return self._ids([device])[0]

    def _capability_id(self, name: str) -> str:
        if names.is_capability_id(name):
            return name
        listed = self.call("mhs.devices.list", {"detail": "full"})["devices"]
        known = {it["capability_id"] for device in listed for it in device["capabilities"]}
        return names.find_capability(name, known)

    def _ids(self, devices: Sequence[str]) -> list[str]:
        short = [name for name in devices if not names.is_device_id(name)]
        known = [it["device_id"] for it in self.devices()] if short else []
        found = {name: names.find_device(name, known, "the facility") for name in short}
        return [found.get(name, name) for name in devices]


def _run_query(labels: Labels | None, since: times.Time | None, until: times.Time | None) -> Json:
    return {
        "labels": data.texts(labels),
        "since": None if since is None else times.instant(since),
        "until": None if until is None else times.instant(until),
    }
