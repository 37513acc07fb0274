"""The outputs that a script counts on, so that it does not end well after they went off."""

import threading
from collections.abc import Iterable

from . import names
from .errors import Cancelled, Interrupted, LeaseConflict, MhsError, TransportError
from .records import Json, Receipt


class Reliance:
    """One session's. It only decides whether an end raises: what goes off is up to the benches."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: The devices that would go off with their owner, each with the lease that it was set under.
        self._on: dict[str, str | None] = {}
        #: The devices that the script knows to have gone off.
        self._known_off: set[str] = set()
        self._codes_raised: set[str] = set()

    def note_outcome(self, manifest: Json, params: Json, outcome: Receipt | MhsError) -> None:
        """What the script was shown of the command with these params."""
        device_id, lease = params["device_id"], params.get("lease")
        error = outcome.error if isinstance(outcome, Receipt) else outcome
        if error:
            self.note_error(error)
        if isinstance(error, LeaseConflict) and lease:
            self.note_off(self.devices(lease))
        elif isinstance(error, Cancelled):
            self.note_off([device_id])
        elif isinstance(outcome, Receipt) and outcome.status != "rejected":
            with self._lock:
                if outcome.status == "completed" and _switches_off(manifest, params):
                    self._on.pop(device_id, None)
                    return
                self._known_off.discard(device_id)
                if _goes_off_with_owner(manifest):
                    self._on[device_id] = lease

    def note_error(self, error: MhsError) -> None:
        self._codes_raised.add(error.code)

    def note_off(self, devices: Iterable[str]) -> None:
        """The script has been told that these went off, or has caused it."""
        with self._lock:
            for device_id in devices:
                self._on.pop(device_id, None)
                self._known_off.add(device_id)

    def let_go(self, devices: Iterable[str]) -> None:
        """These no longer depend on the session. An earlier cut is still news."""
        with self._lock:
            for device_id in devices:
                self._on.pop(device_id, None)

    def devices(self, lease: str | None = None) -> list[str]:
        """Those that may be on: all, or those set under `lease`."""
        with self._lock:
            return [it for it, under in self._on.items() if lease in (None, under)]

    def has_raised(self, error: MhsError) -> bool:
        """Whether an earlier call has told the script of this end of its session."""
        return error.code in self._codes_raised and not isinstance(error, TransportError)

    def news_among(self, cuts: list[Json]) -> Interrupted | None:
        """The error for the cuts of which no command has told the script."""
        news = [it for it in cuts if it["device_id"] not in self._known_off]
        if not news:
            return None
        message = "; ".join(map(_in_words, news))
        details = {name: news[0][name] for name in ("device_id", "cause", "at")}
        details["unconfirmed"] = news[0].get("unconfirmed", False)
        return Interrupted(
            "MHS.DEVICE.PRECONDITION_UNMET",
            message,
            "The session is closed. What it did after that time could not count on this output.",
            details=details | {"reason": "interrupted"},
        )


def _in_words(cut: Json) -> str:
    device, at, cause = names.path_of(cut["device_id"]), cut["at"], cut["cause"]
    if cut.get("unconfirmed"):
        doubt = "has NOT confirmed that, and may still be on"
        return f"{device} was sent to its safe state at {at}, {doubt}: {cause}"
    return f"{device} was switched off at {at}: {cause}"


def not_left_on(subject: str, devices: Iterable[str], cause: MhsError) -> MhsError:
    """The error for a script that ends in order, but whose outputs do not stay as it set them."""
    paths = ", ".join(map(names.path_of, devices))
    message = (
        f"{subject} did not end in order, so what it set on {paths} has gone to the safe state, "
        f"or will when it expires: {cause.message}"
    )
    remediation = "See `labfabric status` for what is on, and when it was cut."
    return type(cause)(cause.code, message, remediation, details=cause.details)


def unheard(devices: Iterable[str], silent_benches: Iterable[str]) -> MhsError | None:
    """The error if a bench that did not hear of an end has one of the devices."""
    benches = {names.path_of(it).partition("/")[0] for it in devices} & set(silent_benches)
    message = f"{', '.join(sorted(benches))} could not be told"
    return TransportError("MHS.TRANSPORT.UNAVAILABLE", message) if benches else None


def _goes_off_with_owner(manifest: Json) -> bool:
    safety = manifest.get("safety", {})
    stop, safe_state = safety.get("estop", {}), safety.get("safe_state", {})
    has_output = stop.get("native") or safe_state.get("achieved_by")
    return bool(has_output) and manifest.get("x-fabric", {}).get("when_abandoned") != "hold"


def _switches_off(manifest: Json, params: Json) -> bool:
    """Whether it is a write of every safe value that the device has."""
    safe_values = manifest.get("x-fabric", {}).get("safe_values", {})
    return bool(safe_values) and all(
        resource == params.get("resource_id") and values.items() <= params["patch"].items()
        for resource, values in safe_values.items()
    )
