"""ophyd. A device's signals are its properties, and a positioner also moves."""

# mypy: disable-error-code="import-not-found,import-untyped"

import inspect
from collections.abc import Iterator
from typing import Any

from ophyd import Device, Kind, Signal, sim
from ophyd.ophydobj import OphydObject
from ophyd.signal import EpicsSignalBase
from ophyd.status import StatusBase

from ..adapter import Failed, explain
from . import members
from .driver import WITHOUT_EPICS, Driver, Inspection, Unusable, call, checking, method_of
from .isolation import isolated
from .members import Member, Method, Value

_CONNECT_S = 5


def accepts(target: object) -> bool:
    """A beamline's own modules hold devices, and not only classes."""
    return issubclass(target if isinstance(target, type) else type(target), OphydObject)


class Wrapped(Driver):
    GIVEN = ("name", "prefix")

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        #: The status of each positioner's last move.
        self._moves: dict[int, Any] = {}

    def connect(self, address: str | None) -> None:
        self.instrument = self._build(self.target, address)
        if hasattr(self.instrument, "wait_for_connection"):
            self.instrument.wait_for_connection(timeout=_CONNECT_S)

    def _build(self, target: Any, address: str | None) -> Any:
        if not isinstance(target, type):
            return target
        given = {"name": "wrapped"}
        if address and address.startswith("ca://"):
            given["prefix"] = address.removeprefix("ca://").partition("/")[2]
        return target(**given | self.arguments(address))

    def close(self) -> None:
        if isinstance(self.target, type):
            self.instrument.destroy()

    def _uses_epics(self) -> bool:
        device: Any = self.target if isinstance(self.target, type) else type(self.target)
        parts = device.walk_components() if issubclass(device, Device) else ()
        classes = [device, *(it.item.cls for it in parts)]
        return any(issubclass(it, EpicsSignalBase) for it in classes)

    def environment(self) -> dict[str, str]:
        return {} if self._uses_epics() else WITHOUT_EPICS

    def permissions(self) -> dict[str, list[str]]:
        if not self._uses_epics():
            return {}
        # A search by UDP finds the IOC, which names its own TCP port.
        names = ("ADDR_LIST", "AUTO_ADDR_LIST", "SERVER_PORT", "REPEATER_PORT", "MAX_ARRAY_BYTES")
        return {"network": ["udp", "tcp"], "environment": [f"EPICS_CA_{it}" for it in names]}

    def read(self, path: str) -> object:
        owner, name = self.locate(path)
        if _is_positioner(owner) and name == "position":
            return owner.position
        if _is_positioner(owner) and name == "moving":
            return self._is_moving(owner)
        signal = _signal(owner, name)
        if signal is None:
            return method_of(owner, name)()
        # A monitor's last value may be from before a write, or from before the IOC went away.
        return signal.get(**{"use_monitor": False} if isinstance(signal, EpicsSignalBase) else {})

    def _is_moving(self, positioner: Any) -> bool:
        """A motor may say so only some time after its command."""
        move = self._moves.get(id(positioner))
        return bool(getattr(positioner, "moving", False)) or (move is not None and not move.done)

    def command(self, path: str, *value: Any) -> object:
        owner, name = self.locate(path)
        if _is_positioner(owner) and name == "move":
            with checking(*value):
                target = value[0]["position"] if isinstance(value[0], dict) else value[0]
                owner.check_value(target)
            self._moves[id(owner)] = owner.set(target)
            return None
        if (signal := _signal(owner, name)) is None:
            result = call(method_of(owner, name), *value)
            return result.wait() if isinstance(result, StatusBase) else result
        if not signal.write_access:
            raise Failed(f"`{name}` can only be read")
        with checking(*value):
            signal.check_value(*value)
        return signal.put(*value)

    def inspect(self) -> Inspection:
        self.require_arguments()
        is_class = isinstance(self.target, type)
        has_prefix = is_class and "prefix" in inspect.signature(self.target.__init__).parameters
        if not is_class and self._uses_epics():
            raise Unusable("this device is one of EPICS; add --connect, or name its class")
        with isolated():
            try:
                fake = sim.make_fake_device(self.target) if is_class else self.target
                self.instrument = self._build(fake, "ca:///STAND:IN:" if has_prefix else None)
            except Exception as error:
                raise Unusable(
                    f"the device cannot be built without its IOC ({explain(error)}); "
                    "add --connect ca://HOST/PREFIX"
                ) from error
            return Inspection(self.members())

    def members(self) -> list[Member]:
        if isinstance(self.instrument, Signal):
            return [_value("value", self.instrument)]
        return list(_members(self.instrument, ""))


def _signal(owner: Any, name: str) -> Any:
    signal = owner if isinstance(owner, Signal) and name == "value" else getattr(owner, name, None)
    return signal if isinstance(signal, Signal) else None


def _is_positioner(device: object) -> bool:
    return hasattr(type(device), "position") and hasattr(type(device), "set")


def _members(device: Any, prefix: str) -> Iterator[Member]:
    if _is_positioner(device):
        yield from _motion(device, prefix)
    for name in getattr(device, "component_names", ()):
        part = getattr(device, name)
        if not isinstance(part, Signal):
            yield from _members(part, f"{prefix}{name}.")
        elif not (_is_positioner(device) and name in ("position", "moving")):
            value = _value(prefix + name, part)
            if _is_positioner(device) and value.is_writable:
                value.caution = value.caution or "a write to a positioner may move it"
            yield value
    for name in ("stop", "trigger"):
        if hasattr(device, name):
            summary = members.first_sentence(inspect.getdoc(getattr(device, name)))
            yield Method(prefix + name, summary, caution="a method")


def _motion(positioner: Any, prefix: str) -> Iterator[Member]:
    position = Value(f"{prefix}position", "Where it is.", kind="number")
    target = Value("position", kind="number", is_writable=True, shown_by="position")
    unit = _attribute(positioner, "egu")
    for value in (position, target):
        value.state_unit(unit if isinstance(unit, str) else None)
    _apply_limits(target, positioner)
    yield position
    yield Value(f"{prefix}moving", "Whether a move is under way.", kind="boolean")
    yield Method(f"{prefix}move", "Moves to a position.", [target], runs_while="moving")


def _value(path: str, signal: Any) -> Value:
    is_fake = isinstance(signal, sim.FakeEpicsSignal)
    value = Value(path, is_writable=signal.write_access)
    value.is_writable &= not isinstance(signal, sim.FakeEpicsSignalRO)
    value.state_unit(signal.metadata.get("units"))
    if words := signal.metadata.get("enum_strs"):
        is_text = getattr(signal, "as_string", True)
        value.state_choices(words if is_text else range(len(words)))
    elif getattr(signal, "as_string", False):
        value.kind = "string"
    elif not is_fake:
        dtype = signal.describe()[signal.name]["dtype"]
        # A soft signal that starts at 1 takes 1.5 as well.
        is_soft = not isinstance(signal, EpicsSignalBase)
        value.kind = "number" if dtype == "integer" and is_soft else dtype
        if isinstance(signal.get(), bool):
            value.kind = "boolean"
        _apply_limits(value, signal)
    if value.kind == "array":
        value.is_writable, value.caution = False, "it may be large"
    elif signal.kind == Kind.omitted:
        value.caution = "ophyd leaves it out of readings"
    return value


def _apply_limits(value: Value, owner: Any) -> None:
    """To ophyd, equal limits are none."""
    low, high = _attribute(owner, "limits") or (0, 0)
    if low < high:
        value.state_range(low, high)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except Exception:  # noqa: BLE001 - without its IOC, a device fails in its own way
        return None
