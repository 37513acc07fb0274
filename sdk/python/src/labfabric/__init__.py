"""Drive the instruments of a Labfabric facility from Python.

MHS.SAFETY.NOT_CERTIFIED: limits and stops here are software. Keep the physical ones.
"""

from .client import Client, connect
from .device import Device, Options
from .errors import (
    ApprovalRequired,
    AuthError,
    Cancelled,
    ConflictError,
    DeviceError,
    EnvelopeViolation,
    EstopEngaged,
    InterlockOpen,
    Interrupted,
    LeaseConflict,
    LimitError,
    MhsError,
    OutcomeUnknown,
    RequestError,
    SafetyError,
    SessionError,
    TransportError,
)
from .events import Events
from .lease import Lease
from .names import new_ulid
from .operation import Operation
from .plan import Plan
from .records import Event, Json, Reading, Receipt
from .session import Session

__all__ = [
    "ApprovalRequired",
    "AuthError",
    "Cancelled",
    "Client",
    "ConflictError",
    "Device",
    "DeviceError",
    "EnvelopeViolation",
    "EstopEngaged",
    "Event",
    "Events",
    "InterlockOpen",
    "Interrupted",
    "Json",
    "Lease",
    "LeaseConflict",
    "LimitError",
    "MhsError",
    "Operation",
    "Options",
    "OutcomeUnknown",
    "Plan",
    "Reading",
    "Receipt",
    "RequestError",
    "SafetyError",
    "Session",
    "SessionError",
    "TransportError",
    "connect",
    "new_ulid",
]
