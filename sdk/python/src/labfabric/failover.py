"""When a call may go to another member, and what to report if none serves it. No I/O.

These are the rules of the Rust client, in `facade/src/client/failover.rs`.
"""

from enum import Enum, auto

from .errors import MhsError, OutcomeUnknown, TransportError, from_wire
from .methods import RETRY
from .records import Json


class NoAnswer(Exception):
    """One request to one member came to nothing. Its text says why, for a person."""


class Unsent(NoAnswer):
    """No endpoint took the request."""


class Untrusted(Unsent):
    """The endpoint's certificate was refused."""


class Dropped(NoAnswer):
    """The connection broke, or the answer was unreadable."""


class TimedOut(NoAnswer):
    """The request was sent, and no answer came in time."""


class Repeat(Enum):
    """What sending a call twice would do."""

    HARMLESS = auto()
    #: It acts, and a second copy replays or confirms the first.
    REPLAYS = auto()
    #: It acts, and might act again.
    NEVER = auto()


_UNKNOWN = "MHS.OUTCOME.UNKNOWN"
_TIMEOUT = "MHS.OUTCOME.TIMEOUT"
#: Refusals that did nothing, and that another member may not give.
_TRY_ANOTHER = frozenset(
    {
        "MHS.TRANSPORT.UNAVAILABLE",
        "MHS.DEVICE.OFFLINE",
        "MHS.DEVICE.NOT_READY",
        "MHS.INTERNAL.OVERLOADED",
    }
)


def repeat_of(method: str, params: Json) -> Repeat:
    """What a second copy of this call would do. Of an unknown method, the worst is assumed."""
    retry = RETRY.get(method)
    has_id = isinstance(params.get("command_id"), str)
    if retry == "Replays" or (retry == "ReplaysById" and has_id):
        return Repeat.REPLAYS
    return Repeat.HARMLESS if retry == "Harmless" else Repeat.NEVER


def unknown_outcome(message: str, params: Json, reason: str) -> OutcomeUnknown:
    """The error for a call with these params that may have acted."""
    details = {name: params[name] for name in ("command_id", "device_id") if params.get(name)}
    remediation = "Look at the present state before you repeat it."
    if command_id := params.get("command_id"):
        remediation = f"Ask for the outcome of {command_id}. Repeat it only under that command_id."
    return OutcomeUnknown(_UNKNOWN, message, remediation, details=details | {"reason": reason})


class Failover:
    """The attempts at one call so far. Its methods raise once no other member may be tried."""

    def __init__(self, repeat: Repeat, params: Json) -> None:
        self._repeat = repeat
        self._params = params
        self._in_doubt = False
        self._timed_out = False
        self._untrusted = False
        # A member's own word is worth more than the news that another is down.
        self._refusal: MhsError | None = None
        self._failures: list[str] = []

    def answered(self, address: str, result: Json) -> None:
        """Passes a result, unless it turns this copy away while an earlier one may yet arrive."""
        if self._in_doubt and result.get("status") == "rejected":
            refusal = from_wire(result["error"])
            if refusal.retryable:
                self._failures.append(f"{address}: {refusal.message}")
                raise self._unknown()

    def failed(self, address: str, failure: MhsError | NoAnswer) -> None:
        """Notes a failure, and returns if the next member should be tried."""
        if isinstance(failure, NoAnswer):
            self._failures.append(f"{address}: {failure}")
            self._timed_out |= isinstance(failure, TimedOut)
            self._untrusted |= isinstance(failure, Untrusted)
            may_have_acted, is_final = not isinstance(failure, Unsent), False
        elif failure.code == _UNKNOWN and failure.details.get("reason") == "damaged":
            # It is the bench's own word, and every member would pass on the same.
            raise failure from None
        else:
            self._failures.append(f"{address}: {failure.code}: {failure.message}")
            self._refusal = failure
            may_have_acted = failure.code in (_UNKNOWN, _TIMEOUT)
            is_final = failure.code != _UNKNOWN and failure.code not in _TRY_ANOTHER
        self._in_doubt |= may_have_acted and self._repeat is not Repeat.HARMLESS
        if is_final or (self._in_doubt and self._repeat is Repeat.NEVER):
            raise self.give_up() from None

    def give_up(self) -> MhsError:
        """The error once no member is left to try."""
        if self._in_doubt:
            return self._unknown()
        return self._refusal or TransportError(
            _TIMEOUT if self._timed_out else "MHS.TRANSPORT.UNAVAILABLE",
            f"no endpoint answered: {'; '.join(self._failures)}",
            "Name the API's CA with ca_file, and use a host name that it certified."
            if self._untrusted
            else "Check the address, and that the facility is running.",
            retryable=True,
        )

    def _unknown(self) -> OutcomeUnknown:
        message = f"the call may have acted, but its answer was lost: {'; '.join(self._failures)}"
        return unknown_outcome(message, self._params, "answer_lost")
