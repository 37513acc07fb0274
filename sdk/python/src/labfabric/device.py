"""One device, as a session uses it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from . import data, names, times, waiting
from .background import log
from .errors import ApprovalRequired, Interrupted, MhsError, RequestError, mistake
from .operation import Operation
from .records import Json, Reading, Receipt
from .transport import DEADLINE_MS, encode

if TYPE_CHECKING:
    from .session import Session

CONFIGURE = "cap.device.configure.v1"
_ASK_EVERY_S = 0.5


class Options(TypedDict, total=False):
    """What a write or a call may say beside its values."""

    #: Needed if the capability is bound to several resources.
    resource: str | None
    #: Asks an operator for a permit first, and waits for the decision.
    ask: bool
    permit_id: str | None
    #: Repeats an earlier command: it gives that one's receipt, and nothing acts again.
    command_id: str | None
    #: Refused unless the device is still at this revision.
    expected_revision: int | None
    #: How long one member may take to answer. It never cuts work short.
    deadline_ms: int
    #: They add to the session's, for this command alone.
    labels: data.Labels | None
    #: With False, a receipt that was rejected, failed or cancelled is returned and not raised.
    check: bool
    #: For a write: reaches the values in steps within the slew limit, as one long operation.
    ramp: bool
    #: Ramps, and takes at least this long.
    over: times.Duration | None


class Device:
    """`session["b1/psu"]` gives one."""

    def __init__(self, session: Session, manifest: Json) -> None:
        self.id: str = manifest["device_id"]
        #: Its mode, risk class, capabilities, effective limits and fidelity.
        self.manifest = manifest
        self._session = session

    def __repr__(self) -> str:
        return f"<Device {self.id}>"

    def read(
        self,
        resource: str | None = None,
        *,
        labels: data.Labels | None = None,
        keep: bool = True,
    ) -> Reading:
        """The state of a resource, or of the device's only one.

        If it or its session has labels, the bench keeps it as a receipt, unless `keep` is False.
        """
        labelled = self._labelled(labels) if keep else None
        params = {
            "resource_id": names.find_resource(self.manifest, resource),
            "x-fabric": labelled if keep else {"keep": False},
        }
        answer = self._ask("mhs.resource.read", params)
        if labelled and not answer.get("x-fabric", {}).get("receipt_id"):
            log.warning("A reading of %s may be missing from the record.", self.id)
        return Reading.of(answer)

    def status(self) -> Json:
        """Its `output` (None while it is off), last cut, stops, interlocks, budgets and lease."""
        return self._ask("mhs.safety.status", {})

    def write(
        self,
        values: Mapping[str, Any],
        *,
        on_progress: Callable[[Receipt], object] | None = None,
        **options: Unpack[Options],
    ) -> Receipt:
        """Sets writable fields, and waits for the outcome. Ctrl-C cancels a ramp."""
        if not any(it["capability_id"] == CONFIGURE for it in self.manifest["capabilities"]):
            message = f"{names.path_of(self.id)} has no writable field"
            raise RequestError("MHS.RESOURCE.NOT_WRITABLE", message, "Use `call`.")
        return self._send(CONFIGURE, values, options, not on_progress).wait(on_progress=on_progress)

    def call(
        self,
        capability: str,
        values: Mapping[str, Any] | None = None,
        *,
        on_progress: Callable[[Receipt], object] | None = None,
        **options: Unpack[Options],
    ) -> Receipt:
        """Has it act, and waits for the outcome however long the work takes. Ctrl-C cancels."""
        return self._send(capability, values, options, not on_progress).wait(
            on_progress=on_progress
        )

    def start(
        self, capability: str, values: Mapping[str, Any] | None = None, **options: Unpack[Options]
    ) -> Operation:
        """As `call`, but returns once the bench has taken the command."""
        operation = self._send(capability, values, options)
        operation._await_start()
        return operation

    def safe(self, *, command_id: str | None = None, deadline_ms: int = DEADLINE_MS) -> Receipt:
        """Takes it to its safe state, with no latch. It raises unless that state is confirmed."""
        params = {
            "device_id": self.id,
            "command_id": command_id or names.new_ulid(),
            "deadline_ms": deadline_ms,
            "x-fabric": self._labelled(None),
        }
        receipt = Receipt.of(self._session.call("x-fabric.devices.safe", params))
        if error := receipt.error:
            raise error
        self._session._reliance.let_go([self.id])
        return receipt

    def outcome(self, command_id: str) -> Receipt:
        """The present receipt of an earlier command, whatever its status. Nothing acts."""
        params = {"device_id": self.id, "command_id": command_id}
        return Receipt.of(self._session.client.call("x-fabric.commands.get", params))

    def reconcile(self, command_id: str) -> Receipt:
        """Reads the device to settle an unknown outcome. It stays `unknown` if that cannot tell."""
        params = {"device_id": self.id, "command_id": command_id, "deadline_ms": DEADLINE_MS}
        return Receipt.of(self._session.client.call("x-fabric.commands.reconcile", params))

    def _labelled(self, labels: data.Labels | None) -> Json | None:
        """A call's own labels, and its turn among the client's labelled calls."""
        own = data.texts(labels)
        if not own and not self._session.labels:
            return None
        return {"labels": own, "turn": self._session.client._turns.take()}

    def _ask(self, method: str, params: Json) -> Json:
        return self._session.call(
            method, params | {"device_id": self.id, "deadline_ms": DEADLINE_MS}
        )

    def _send(
        self,
        capability: str,
        values: Mapping[str, Any] | None,
        options: Options,
        is_only_awaited: bool = False,
    ) -> Operation:
        # A misspelt `expected_revision` must not let a command through.
        if strays := sorted(options.keys() - Options.__annotations__.keys()):
            known = ", ".join(Options.__annotations__)
            remediation = f"The device's own values go in a dict. The options are: {known}."
            raise mistake(f"there is no option {strays[0]!r}", remediation)
        if not isinstance(values, Mapping | None):
            raise mistake(f"the values are a {type(values).__name__}", "Give a dict of fields.")
        binding = names.find_binding(self.manifest, capability, options.get("resource"))
        action = {
            "capability_id": binding["capability_id"],
            "resource": binding["resource"],
            # A copy, so that what is sent is what was approved.
            "input": json.loads(encode(dict(values or {}))),
        }
        ramp = _ramp(options)
        must_ask = options.get("ask") and not self._has_taken(options.get("command_id"))
        params = {
            "session_id": self._session.id,
            "device_id": self.id,
            "command_id": options.get("command_id") or names.new_ulid(),
            "deadline_ms": options.get("deadline_ms", DEADLINE_MS),
            "expected_revision": options.get("expected_revision"),
            "permit_id": self._await_permit(action) if must_ask else options.get("permit_id"),
            "ramp": ramp,
            "lease": self._session._lease_on(self.id),
            "x-fabric": self._labelled(options.get("labels")),
        }
        method = "mhs.command"
        if action["capability_id"] == CONFIGURE:
            method = "mhs.resource.write"
            action = {"resource_id": action["resource"], "patch": action["input"]}
        is_long = ramp is not None or binding.get("constraints", {}).get("long_running")
        check, is_awaited = options.get("check", True), is_only_awaited and not is_long
        return self._session._operate(self, method, params | action, check, is_awaited)

    def _has_taken(self, command_id: str | None) -> bool:
        """Whether the bench would replay this id, for which it needs no permit."""
        try:
            earlier = self.outcome(command_id) if command_id else None
        except MhsError:
            return False
        if earlier is None:
            return False
        return earlier.status != "rejected" or isinstance(earlier.error, Interrupted)

    def _await_permit(self, action: Json) -> str:
        """Waits until operators decide, or the facility lets the request expire."""
        asked = None
        while True:
            try:
                permit = self._session.call("mhs.safety.permit", action | {"device_id": self.id})
                return str(permit["permit_id"])
            except ApprovalRequired as pending:
                approval_id = pending.details.get("approval_id")
                if approval_id is None:
                    raise
                if asked is None:
                    log.warning("Waiting: %s", pending.message)
                elif asked != approval_id:
                    message = "the request expired, or the device was stopped, before an approval"
                    raise ApprovalRequired(pending.code, message, pending.remediation) from None
                asked = approval_id
            waiting.sleep(_ASK_EVERY_S)


def _ramp(options: Options) -> Json | None:
    if (over := options.get("over")) is not None:
        return {"over_ms": round(times.seconds(over) * 1000)}
    if not isinstance(ramp := options.get("ramp", False), bool):
        raise mistake(f"ramp={ramp!r} is not True or False", 'Give its time as over="90s".')
    return {} if ramp else None
