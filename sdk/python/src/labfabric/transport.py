"""Sends a call to one member after another, until one serves it."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from . import ledger, settings
from .errors import MhsError, mistake
from .failover import Dropped, Failover, NoAnswer, Repeat, repeat_of
from .member import Member
from .records import Json

#: The `deadline_ms` of a call that needs one and was given none.
DEADLINE_MS = 10_000
#: How long past its `deadline_ms` an answer may arrive.
GRACE_S = 5.0
#: How long a call without a deadline may take. It covers an election.
PATIENCE_S = 15.0
#: How long a page of evidence or an artifact may take.
BULK_PATIENCE_S = 120.0
_MAX_DEADLINE_MS = 600_000

T = TypeVar("T")


class Transport:
    """The members of one facility. It remembers which of them answered last."""

    def __init__(self, members: Sequence[Member], connection: settings.Connection) -> None:
        self.members = members
        self.connection = connection
        self._preferred = 0
        self._target = ",".join(str(member.address) for member in members)

    @classmethod
    def to(cls, connection: settings.Connection) -> Self:
        """Nothing is sent until it is used."""
        addresses = settings.addresses(connection.urls)
        needs_tls = any(it.scheme == "https" for it in addresses)
        tls = settings.tls(connection.ca_file) if needs_tls else None
        return cls([Member(it, connection.token, tls) for it in addresses], connection)

    def call(self, method: str, params: Json, patience_s: float | None = None) -> Json:
        """A method's result. Every attempt sends the same bytes, and so the same command id."""
        params = {name: value for name, value in params.items() if value is not None}
        request = encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        patience_s = patience_s or _patience_s(params)
        repeat = repeat_of(method, params)
        failover = Failover(repeat, params)
        acts = repeat is not Repeat.HARMLESS
        with ledger.noting(self._target, method, params, acts) as note:
            member, result = self._fail_over(failover, lambda it: it.call(request, patience_s))
            note(result)
            failover.answered(str(member.address), result)
        return result

    def read(self, attempt: Callable[[Member], T]) -> T:
        """Fails over a request that changes nothing."""
        return self._fail_over(Failover(Repeat.HARMLESS, {}), attempt)[1]

    def _fail_over(self, failover: Failover, attempt: Callable[[Member], T]) -> tuple[Member, T]:
        first, count = self._preferred, len(self.members)
        turns = deque(((first + step) % count, True) for step in range(count))
        while turns:
            index, is_first_turn = turns.popleft()
            member = self.members[index]
            try:
                answer = attempt(member)
            except (MhsError, NoAnswer) as failure:
                # A kept connection may have gone stale while its member stayed well.
                if is_first_turn and isinstance(failure, Dropped):
                    turns.append((index, False))
                if isinstance(failure, MhsError):
                    self._preferred = index
                failover.failed(str(member.address), failure)
            else:
                self._preferred = index
                return member, answer
        raise failover.give_up()


def encode(document: Json) -> bytes:
    """Strict JSON, or an error that names the value that has no such form."""
    try:
        return _ENCODER.encode(document).encode()
    except (TypeError, ValueError, RecursionError) as error:
        remediation = "Use finite numbers, text, booleans, lists and dicts."
        raise mistake(f"a value cannot be sent as JSON: {error}", remediation) from None


def _plain(value: Any) -> Any:
    # The arrays and scalars of `array` and NumPy.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it is a {type(value).__name__}")


_ENCODER = json.JSONEncoder(allow_nan=False, default=_plain, separators=(",", ":"))


def _patience_s(params: Json) -> float:
    match params.get("deadline_ms"):
        case int(deadline_ms) if deadline_ms > 0:
            return min(deadline_ms, _MAX_DEADLINE_MS) / 1000 + GRACE_S
    return PATIENCE_S
