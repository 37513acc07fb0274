"""The exceptions of the SDK, and the one place that maps an `MHS.*` code to its class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .records import Json, Receipt


class MhsError(Exception):
    """Something was refused, failed or is not known. Every other exception here is one."""

    def __init__(
        self,
        code: str,
        message: str,
        remediation: str = "",
        *,
        retryable: bool = False,
        details: Json | None = None,
        receipt: Receipt | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.remediation = remediation
        #: The same request cannot act twice, and may succeed later.
        self.retryable = retryable
        self.details: Json = details or {}
        #: The bench's receipt, if it gave one.
        self.receipt = receipt

    @property
    def reason(self) -> str | None:
        """The word that refines the code, where there is one."""
        return self.details.get("reason")

    def __str__(self) -> str:
        return f"{self.code}: {self.message.rstrip('.')}. {self.remediation}".rstrip()


class OutcomeUnknown(MhsError):
    """It may have acted. Look at the device; never send it again under a new command id."""

    @property
    def command_id(self) -> str | None:
        """The id to ask after, unless the call had none."""
        return self.receipt.command_id if self.receipt else self.details.get("command_id")

    @property
    def device_id(self) -> str | None:
        """The device that may have acted, if the call named one."""
        return self.receipt.device_id if self.receipt else self.details.get("device_id")


class Cancelled(MhsError):
    """The work began and was ended early: by a cancel, a stop, or its session's or lease's end."""


class Interrupted(MhsError):
    """The bench cut an output that this session had on, so this command was refused.

    If no command followed the cut, closing the session raises it.

    `details` has the `device_id`, the `cause` and the time `at`. If its `unconfirmed` is true, the
    instrument has not confirmed its safe state, and may still be on.

    A new command would pass now, and would act as if nothing had happened. One with the same
    `command_id` raises this again. It is no `DeviceError`, so that code which repeats those does
    not repeat this.
    """


class TransportError(MhsError):
    """No member served the call, and nothing acted."""


class AuthError(MhsError):
    """The token is not valid, or does not allow this."""


class SessionError(MhsError):
    """The session has ended, or does not cover this."""


class RequestError(MhsError):
    """The request is wrong: an address, a name, a field or a parameter."""


class DeviceError(MhsError):
    """The device is unknown, busy, offline or not ready, or it failed."""


class ConflictError(MhsError):
    """Someone was first: the revision has moved, or the command id is another command's."""


class LeaseConflict(ConflictError):
    """Another holds the device, or this lease has ended."""


class LimitError(MhsError):
    """A limit on rate, size or number was passed."""


class SafetyError(MhsError):
    """The bench's envelope refused it, or a safe state was not confirmed."""


class EnvelopeViolation(SafetyError):
    """A value, its rate of change or its running total is outside the limits."""


class InterlockOpen(SafetyError):
    """An interlock is open, or cannot be read."""


class EstopEngaged(SafetyError):
    """The device is stopped until someone resets it."""


class ApprovalRequired(SafetyError):
    """It needs a permit, and has no valid one."""


#: By a code without its `MHS.`, or else by the code's area.
_CLASSES: dict[str, type[MhsError]] = {
    "AUTH": AuthError,
    "CAPABILITY": RequestError,
    "CAPABILITY.OUTPUT_INVALID": DeviceError,
    "ADAPTER": DeviceError,
    "CONFLICT": ConflictError,
    "CONFLICT.LEASE_CONFLICT": LeaseConflict,
    "DEVICE": DeviceError,
    "LIMIT": LimitError,
    "OUTCOME.TIMEOUT": TransportError,
    "OUTCOME.UNKNOWN": OutcomeUnknown,
    "PROTOCOL": RequestError,
    "RESOURCE": RequestError,
    "RESOURCE.STATE_INVALID": DeviceError,
    "SAFETY": SafetyError,
    "SAFETY.APPROVAL_REQUIRED": ApprovalRequired,
    "SAFETY.CUMULATIVE_LIMIT": EnvelopeViolation,
    "SAFETY.ENVELOPE_VIOLATION": EnvelopeViolation,
    "SAFETY.ESTOP_ENGAGED": EstopEngaged,
    "SAFETY.INTERLOCK_OPEN": InterlockOpen,
    "SAFETY.PERMIT_INVALID": ApprovalRequired,
    "SESSION": SessionError,
    "TRANSPORT": TransportError,
}
_BY_STATUS: dict[str, type[MhsError]] = {"unknown": OutcomeUnknown, "cancelled": Cancelled}


def from_wire(error: Json, receipt: Receipt | None = None) -> MhsError:
    """The exception for the `data` of a JSON-RPC error, or for the `error` of `receipt`."""
    code: str = error["mhs_code"]
    name = code.removeprefix("MHS.")
    kind = _CLASSES.get(name) or _CLASSES.get(name.partition(".")[0], MhsError)
    if receipt:
        # A receipt's status says whether it acted, whatever its code says of the cause.
        kind = _BY_STATUS.get(receipt.status, DeviceError if kind is TransportError else kind)
    if (error.get("details") or {}).get("reason") == "interrupted" and kind is DeviceError:
        kind = Interrupted
    extras: dict[str, Any] = {k: error[k] for k in ("current_revision", "interlocks") if k in error}
    return kind(
        code,
        error.get("message", ""),
        error.get("remediation", ""),
        retryable=error.get("retryable") is True and kind not in (OutcomeUnknown, Interrupted),
        details=extras | (error.get("details") or {}),
        receipt=receipt,
    )


def mistake(message: str, remediation: str = "") -> RequestError:
    """The error for something that the caller gave, found before anything was sent."""
    return RequestError("MHS.PROTOCOL.INVALID_PARAMS", message, remediation)


def nonsense(message: str) -> TransportError:
    """The error for an answer that no OpenMHS endpoint would give."""
    remediation = "Check that the address is an OpenMHS endpoint."
    return TransportError("MHS.TRANSPORT.PROTOCOL_ERROR", message, remediation)
