"""The ledger of a run (CORE-141): what its clients were told, and what they were not."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from .errors import AuthError, MhsError, OutcomeUnknown
from .names import endpoint_of, new_ulid
from .records import Json, Receipt

FOLDER = ".mhs-run"
#: The label by which a run's receipts are found in the record.
RUN_LABEL = "run_id"
_KEPT = ("receipt_id", "command_id", "endpoint_id", "device_id", "capability_id", "status")


class Ledger:
    """Any thread may add to it."""

    def __init__(self, folder: Path, about: Json) -> None:
        self.run_id = new_ulid()
        self.path = folder / FOLDER / f"{self.run_id}.json"
        self._about = about | {"started_at": _now()}
        self._lock = threading.Lock()
        self._endpoints: dict[str, str | None] = {}
        self._receipts: dict[str | tuple[str, str], Json] = {}
        self._unanswered: dict[object, tuple[str, Json]] = {}

    def sending(self, ticket: object, target: str, method: str, params: Json) -> None:
        """A request that acts counts as lost from now until it is answered."""
        entry = {
            "method": method,
            "code": "MHS.OUTCOME.UNKNOWN",
            "command_id": params.get("command_id"),
            "device_id": params.get("device_id"),
            "may_have_effect": True,
        }
        with self._lock:
            self._endpoints.setdefault(target, None)
            self._unanswered[ticket] = target, entry

    def answered(self, ticket: object) -> None:
        with self._lock:
            self._unanswered.pop(ticket, None)

    def learn(self, target: str, result: Json) -> None:
        """Takes from a result its endpoint's id and, if it is one, the receipt."""
        with self._lock:
            match result:
                case {"endpoint_id": str(endpoint_id)}:
                    self._endpoints[target] = endpoint_id
                case {"device_ids": [str(device_id), *_]}:
                    self._endpoints[target] = endpoint_of(device_id)
                case _:
                    self._endpoints.setdefault(target, None)
            if all(name in result for name in _KEPT):
                self._keep(Receipt.of(result))

    def _keep(self, receipt: Receipt) -> None:
        entry = {name: receipt.raw[name] for name in _KEPT}
        if operation_id := receipt.raw.get("operation_id"):
            entry["operation_id"] = operation_id
        if error := receipt.raw.get("error"):
            entry["error_code"] = error["mhs_code"]
        command = receipt.device_id, receipt.command_id
        self._receipts[command if receipt.in_progress else receipt.receipt_id] = entry

    def write(self, outcome: str, error: Json | None, exit_code: int | None) -> Json:
        """Replaces the file, whole or not at all, and returns what it now holds."""
        with self._lock:
            receipts = _without_superseded(list(self._receipts.values()))
            document = {
                "ledger_version": 1,
                "run_id": self.run_id,
                **self._about,
                "ended_at": None if exit_code is None else _now(),
                "outcome": outcome,
                "error": error,
                "exit_code": exit_code,
                "sdk": {"name": "labfabric", "version": _version(), "spec": "0.9"},
                "endpoints": [
                    {"endpoint_id": endpoint_id, "target": target, "transport": "http"}
                    for target, endpoint_id in self._endpoints.items()
                ],
                "receipt_ids": [entry["receipt_id"] for entry in receipts],
                "receipts": receipts,
                "lost": [
                    entry | {"endpoint_id": self._endpoints[target]}
                    for target, entry in self._unanswered.values()
                ],
            }
        self.path.parent.mkdir(exist_ok=True)
        draft = self.path.with_suffix(".tmp")
        with draft.open("w", encoding="utf-8") as file:
            json.dump(document, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)
        return document


#: The ledger of this process, under `labfabric run`.
current: Ledger | None = None


@contextmanager
def noting(target: str, method: str, params: Json, acts: bool) -> Iterator[Callable[[Json], None]]:
    """Stands around one call, and gives the function that takes its result."""
    ledger = current
    if ledger is None:
        yield lambda result: None
        return
    # The answer to a second copy of a command accounts for the first, too.
    command = method, params.get("device_id"), params.get("command_id")
    ticket = command if acts and all(isinstance(it, str) for it in command) else object()
    if method == "mhs.safety.reset":
        message = "a code file never resets a stop"
        raise AuthError("MHS.AUTH.FORBIDDEN", message, "Have a person run `labfabric reset`.")
    if acts:
        ledger.sending(ticket, target, method, params)
    try:
        yield lambda result: ledger.learn(target, result)
    except MhsError as error:
        if not isinstance(error, OutcomeUnknown):
            ledger.answered(ticket)
        raise
    ledger.answered(ticket)


def _without_superseded(entries: list[Json]) -> list[Json]:
    """A receipt of running work is kept only if the command's outcome was never seen."""
    running = ("accepted", "running")
    ended = {
        (it["device_id"], it["command_id"])
        for it in entries
        if it["status"] not in (*running, "rejected")
    }
    return [
        it
        for it in entries
        if it["status"] not in running or (it["device_id"], it["command_id"]) not in ended
    ]


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _version() -> str | None:
    try:
        return metadata.version("labfabric")
    except metadata.PackageNotFoundError:
        return None
