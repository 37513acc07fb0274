"""A session's devices as Bluesky's motors and detectors.

    voltage = Motor(session["b1/psu"], "voltage")
    thermo = Detector(session["b2/thermo"], call="temperature")
    RunEngine()(scan([thermo], voltage, 0, 5, 11))

Bluesky knows a device by its methods, so nothing here imports it.
"""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Callable, Mapping
from concurrent import futures
from datetime import datetime
from typing import Any, Self, Unpack

from . import names, waiting
from .device import CONFIGURE, Device, Options
from .errors import Cancelled, EstopEngaged, mistake
from .records import Json, Receipt
from .waiting import Job, Withdrawn

_DTYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
#: Bluesky's alarm severities, by a reading's quality. Any other quality is 2.
_SEVERITIES = {"GOOD": 0, "UNCERTAIN": 1}
_POLL_S = 0.02

_instruments: weakref.WeakSet[_Instrument] = weakref.WeakSet()


class Status:
    """A move or a measurement that is under way. A refusal is its `exception`."""

    def __init__(self, subject: str, work: Callable[[], object]) -> None:
        self._subject = subject
        self._job = Job(work)

    def __repr__(self) -> str:
        error = self.exception() if self.done else None
        return f"<{self._subject}: {error or ('done' if self.done else 'under way')}>"

    @property
    def done(self) -> bool:
        return self._job.outcome.done()

    @property
    def success(self) -> bool:
        return self.done and self.exception() is None

    def exception(self, timeout: float | None = 0.0) -> BaseException | None:
        """Why it failed, if it did. It raises `TimeoutError` if it has not ended by `timeout`."""
        return self._job.outcome.exception(timeout)

    def wait(self, timeout: float | None = None) -> None:
        """Returns at its end, or raises why it failed."""
        self._job.outcome.result(timeout)

    def add_callback(self, callback: Callable[[Self], None]) -> None:
        self._job.outcome.add_done_callback(lambda _: callback(self))


class _Instrument:
    """What a motor and a detector have in common."""

    parent = None

    def __init__(self, device: Device, name: str) -> None:
        self.name = name
        self.device = device
        self._statuses: list[Status] = []
        self._is_stop_planned = False
        _instruments.add(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def stage(self) -> list[Self]:
        """Keeps a run from beginning while the device is stopped or cannot be reached."""
        if self.device.status()["estop"]["engaged"]:
            message = f"{names.path_of(self.device.id)} is stopped"
            raise EstopEngaged("MHS.SAFETY.ESTOP_ENGAGED", message, "Have a person reset it.")
        return [self]

    def unstage(self) -> list[Self]:
        """Cancels what is still under way. What has been set stays the session's."""
        self.stop(success=False)
        return [self]

    def stop(self, *, success: bool = False) -> None:
        """Cancels what is under way, and waits for the safe state. An idle device stays as it is."""
        if not self._under_way():
            return
        # A move that waits for its turn must not begin because this one has ended.
        jobs = []
        for peer in self._peers():
            peer._is_stop_planned = success
            jobs += [it._job for it in peer._under_way()]
        for job in jobs:
            job.withdraw("Bluesky stopped the device")
        futures.wait([job.outcome for job in jobs])

    def read_configuration(self) -> Json:
        """What ties a run to the facility's record, and says whether the device was real."""
        now = datetime.now().timestamp()
        return {key: {"value": it, "timestamp": now} for key, it in self._configuration().items()}

    def describe_configuration(self) -> Json:
        return {key: self._data_key("", {}, it) for key, it in self._configuration().items()}

    def _configuration(self) -> dict[str, str]:
        mode, session_id = self.device.manifest["mode"], self.device._session.id
        return {f"{self.name}_mode": mode, f"{self.name}_session_id": session_id}

    def _under_way(self) -> list[Status]:
        return [it for it in self._statuses if not it.done]

    def _peers(self) -> list[_Instrument]:
        """The motors of its device, or the detectors. It is one of them."""
        return [it for it in _instruments if it.device is self.device and type(it) is type(self)]

    def _begin(self, subject: str, work: Callable[[], object]) -> Status:
        """A plan sets its motors all at once, but those of one device must take turns."""
        earlier = [it for peer in self._peers() for it in peer._under_way()]

        def work_in_turn() -> None:
            try:
                while not all(it.done for it in earlier):
                    waiting.sleep(_POLL_S)
            except Withdrawn:
                if self._is_stop_planned:
                    return
                raise _unsent("it was stopped") from None
            if failed := next((it for it in earlier if not it.success), None):
                raise _unsent(f"{failed._subject} failed") from failed.exception()
            work()

        self._is_stop_planned = False
        status = Status(f"{subject} {self.name}", work_in_turn)
        self._statuses = [*self._under_way(), status]
        return status

    def _act(self, capability: str, values: Json, options: Options) -> Receipt | None:
        """None if a pause cut it short, and the plan can do it again when it resumes."""
        binding = names.find_binding(self.device.manifest, capability, options.get("resource"))
        # A cancel switches the device off, and a plan that resumed would not know what it had lost.
        can_repeat = binding.get("x-fabric", {}).get("idempotent") and self._is_off()
        operation = None
        try:
            operation = self.device._send(capability, values, options | {"check": True})
            try:
                return operation.wait()
            except Withdrawn:
                # It has been cancelled by now, unless it ended first.
                return operation.wait(timeout_s=0)
        except (Withdrawn, Cancelled) as ending:
            if self._is_stop_planned and (can_repeat or operation is None):
                return None
            if isinstance(ending, Cancelled):
                raise
            raise _unsent("it was stopped") from None

    def _is_off(self) -> bool:
        return self.device.status()["output"] is None

    def _read_state(self, resource: str, *, keep: bool = True) -> Json:
        """Bluesky's readings, by field."""
        reading = self.device.read(resource, keep=keep)
        details = reading.raw.get("x-fabric", {}).get("readings", {})
        return {
            field: _reading(value, {"sampled_at": reading.sampled_at} | details.get(field, {}))
            for field, value in reading.items()
        }

    def _state_schema(self, resource: str) -> Json:
        resources = self.device.manifest["resources"]
        found = next(it for it in resources if it["resource_id"] == resource)
        return dict(found["state_schema"].get("properties", {}))

    def _data_key(self, field: str, schema: Json, value: Any) -> Json:
        declared = schema.get("type")
        is_known = declared in ("integer", *_DTYPES.values())
        key = {
            "source": f"{self.device.id}#{field}".rstrip("#"),
            "dtype": declared if is_known else _DTYPES.get(type(value), "number"),
            "shape": _shape(value),
        }
        unit = schema.get("x-mhs-unit") or schema.get("items", {}).get("x-mhs-unit")
        return key | ({"units": unit} if unit not in (None, "1") else {})


class Motor(_Instrument):
    """One number that a plan sets: a writable field, or with `call` an input of that capability.

    A field with a slew limit is ramped, unless `ramp=False`. `values` go with every move.
    `readback` is the state field that shows the position, if it is not named like `field`.
    """

    def __init__(
        self,
        device: Device,
        field: str,
        *,
        call: str | None = None,
        values: Mapping[str, Any] | None = None,
        readback: str | None = None,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(device, name or f"{_name_of(device)}_{field}")
        binding = names.find_binding(device.manifest, call or CONFIGURE, options.get("resource"))
        self._capability: str = binding["capability_id"]
        self._resource: str = binding["resource"]
        self._field, self._readback, self._values = field, readback or field, dict(values or {})
        names.find_field(device.manifest, field, binding["input_schema"].get("properties", {}))
        names.find_field(device.manifest, self._readback, self._state_schema(self._resource))
        if "command_id" in options:
            raise mistake("a motor takes no command_id", "Each move is a command of its own.")
        if not call and field in binding.get("x-fabric", {}).get("slew", {}):
            options.setdefault("ramp", True)
        self._options = options

    @property
    def hints(self) -> Json:
        return {"fields": [self.name]}

    @property
    def position(self) -> Any:
        """As the instrument reports it now."""
        return self._read_state(self._resource, keep=False)[self._readback]["value"]

    def set(self, value: Any) -> Status:
        values = self._values | {self._field: value}
        return self._begin("set", lambda: self._act(self._capability, values, self._options))

    def read(self) -> Json:
        return {self.name: self._read_state(self._resource)[self._readback]}

    def describe(self) -> Json:
        schema = self._state_schema(self._resource)[self._readback]
        return {self.name: self._data_key(self._readback, schema, None)}


class Detector(_Instrument):
    """A resource's state, or with `call` what that capability gives for `values`.

    Each field is a column `NAME_FIELD`. `fields` chooses among them.
    """

    def __init__(
        self,
        device: Device,
        *,
        call: str | None = None,
        values: Mapping[str, Any] | None = None,
        fields: list[str] | None = None,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(device, name or _name_of(device))
        self._call, self._values, self._options = call, dict(values or {}), options
        if call:
            binding = names.find_binding(device.manifest, call, options.get("resource"))
            self._resource: str = binding["resource"]
            self._schema: Json = binding.get("output_schema", {}).get("properties", {})
        else:
            self._resource = names.find_resource(device.manifest, options.get("resource"))
            self._schema = self._state_schema(self._resource)
        if "command_id" in options:
            raise mistake("a detector takes no command_id", "Each trigger is a command of its own.")
        self._fields = [names.find_field(device.manifest, it, self._schema) for it in fields or []]
        #: Bluesky's readings of the last measurement, by field.
        self._measured: Json = {}
        self._is_unread = False

    @property
    def hints(self) -> Json:
        """The numbers, which Bluesky's live tables and plots show."""
        fields = self._fields or self._schema
        numbers = [it for it in fields if self._schema.get(it, {}).get("type") == "number"]
        return {"fields": [f"{self.name}_{field}" for field in numbers]}

    def stage(self) -> list[Self]:
        self._is_unread = False
        return super().stage()

    def trigger(self) -> Status:
        self._is_unread = False
        return self._begin("trigger", self._measure)

    def read(self) -> Json:
        """What the last trigger measured. If that has been read, it measures again."""
        if not self._is_unread:
            self._measure()
        self._is_unread = False
        absent = _reading(None, {"quality": "BAD"})
        return {f"{self.name}_{it}": self._measured.get(it, absent) for it in self._fields}

    def describe(self) -> Json:
        """An array's shape shows only in a measurement, so it makes one if there has been none."""
        if not self._measured:
            self._measure()
        keys = {}
        for field in self._fields:
            schema, value = self._schema.get(field, {}), self._measured.get(field, {}).get("value")
            keys[f"{self.name}_{field}"] = self._data_key(field, schema, value)
        return keys

    def _measure(self) -> None:
        if not self._call:
            measured = self._read_state(self._resource)
        elif receipt := self._act(self._call, self._values, self._options):
            output = receipt.output or {}
            if digest := output.get("x-fabric", {}).get("artifact"):
                output = json.loads(self.device._session.client.artifact(self.device.id, digest))
            detail = {"sampled_at": receipt.raw["ended_at"]}
            measured = {field: _reading(value, detail) for field, value in output.items()}
        else:
            return
        # An output's schema also has fields that this instrument never gives.
        columns = [field for field, it in measured.items() if type(it["value"]) in _DTYPES]
        self._fields = self._fields or columns
        self._measured, self._is_unread = measured, True


def _unsent(cause: str) -> Cancelled:
    return Cancelled("MHS.OUTCOME.ABORTED", f"{cause}, so nothing was sent")


def _name_of(device: Device) -> str:
    return names.path_of(device.id).replace("/", "_").replace("-", "_").replace(".", "_")


def _reading(value: Any, detail: Json) -> Json:
    """An event has no place for a quality, so a value that is `BAD` becomes NaN."""
    quality, at = detail.get("quality", "GOOD"), detail.get("sampled_at")
    return {
        "value": math.nan if value is None or quality == "BAD" else value,
        "timestamp": (datetime.fromisoformat(at) if at else datetime.now()).timestamp(),
        "alarm_severity": _SEVERITIES.get(quality, 2),
    }


def _shape(value: Any) -> list[int]:
    return [len(value), *_shape(value[0] if value else None)] if isinstance(value, list) else []
