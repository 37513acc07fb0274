"""What the facility answers: receipts, readings and events. Each keeps its whole document."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from . import errors

Json: TypeAlias = dict[str, Any]
Status: TypeAlias = Literal[
    "accepted", "running", "completed", "failed", "rejected", "cancelled", "unknown"
]


@dataclass(frozen=True)
class Receipt:
    """The bench's record of one command."""

    receipt_id: str = field(repr=False)
    command_id: str
    device_id: str
    capability_id: str
    status: Status
    output: Any
    #: This answers a repeated command id: nothing acted again.
    replayed: bool = field(repr=False)
    #: `percent` and `message`, while it runs.
    progress: Json = field(repr=False)
    raw: Json = field(repr=False)

    @classmethod
    def of(cls, raw: Json) -> Self:
        """Reads a receipt's JSON document."""
        return cls(
            raw["receipt_id"],
            raw["command_id"],
            raw["device_id"],
            raw["capability_id"],
            raw["status"],
            raw.get("output"),
            raw.get("replayed", False),
            raw.get("progress", {}),
            raw,
        )

    @property
    def in_progress(self) -> bool:
        """Whether its outcome is still to come."""
        return self.status in ("accepted", "running")

    @property
    def error(self) -> errors.MhsError | None:
        """Why it did not complete, as the exception to raise."""
        if self.status == "completed" or self.in_progress:
            return None
        cancellation = self.raw.get("cancellation", {})
        cause = cancellation.get("reason", "no reason was given")
        by = f" by {who}" if (who := cancellation.get("requested_by")) else ""
        cancelled = {
            "mhs_code": "MHS.OUTCOME.ABORTED",
            "message": f"the command was cancelled{by}: {cause}",
            "remediation": "Read the device before going on.",
        }
        return errors.from_wire(self.raw.get("error") or cancelled, self)


@dataclass(frozen=True)
class Reading(Mapping[str, Any]):
    """The state of one resource. `reading["voltage"]` is one of its fields."""

    state: Json
    #: The device's revision, for `expected_revision`.
    revision: int
    sampled_at: str
    raw: Json = field(repr=False)

    @classmethod
    def of(cls, raw: Json) -> Self:
        """Reads a result of `mhs.resource.read`."""
        return cls(raw["state"], raw["revision"], raw["sampled_at"], raw)

    def __getitem__(self, name: str) -> Any:
        return self.state[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.state)

    def __len__(self) -> int:
        return len(self.state)


@dataclass(frozen=True)
class Event:
    """One event of a subscription."""

    stream: str
    seq: int
    device_id: str | None
    payload: Any
    #: Events were missed here. Read the state again.
    is_gap: bool
    raw: Json = field(repr=False)

    @classmethod
    def of(cls, raw: Json) -> Self:
        """Reads the params of an `mhs.event`."""
        is_gap = raw.get("type") == "gap"
        return cls(raw["stream"], raw["seq"], raw.get("device_id"), raw["payload"], is_gap, raw)
