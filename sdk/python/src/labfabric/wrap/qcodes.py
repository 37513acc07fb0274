"""QCoDeS. An instrument's parameters exist only once its constructor has run."""

# mypy: disable-error-code="import-not-found,import-untyped"

import ast
import contextlib
import functools
import importlib.resources
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from qcodes import parameters, validators
from qcodes.instrument import ChannelTuple, Instrument, IPInstrument, VisaInstrument

from ..adapter import explain
from . import members, visa
from .driver import Driver, Inspection, Unusable, call, checking, method_of
from .members import KINDS, Member, Value

_MANUAL_GET, _MANUAL_SET = "_get_manual_parameter", "_set_manual_parameter"


def accepts(target: object) -> bool:
    return isinstance(target, type) and issubclass(target, Instrument)


class Wrapped(Driver):
    GIVEN = ("name", "address")

    def connect(self, address: str | None) -> None:
        given: dict[str, Any] = {"name": "wrapped"}
        if issubclass(self.target, IPInstrument):
            url = urlsplit(address or "")
            if url.scheme != "tcp":
                raise Unusable("the device needs an address such as tcp://HOST:PORT")
            given |= {"address": url.hostname, "port": url.port}
        elif issubclass(self.target, VisaInstrument) or self._takes("address"):
            given["address"] = visa.resource_name(address)
        self.instrument = self.target(**given | self.arguments(address))
        # Its name would otherwise stay taken, and the next connection be refused.
        self.target.remove_instance(self.instrument)

    def _takes(self, name: str) -> bool:
        return name in inspect.signature(self.target.__init__).parameters

    def missing_arguments(self) -> list[str]:
        has_port = issubclass(self.target, IPInstrument)
        return [it for it in super().missing_arguments() if not (has_port and it == "port")]

    def close(self) -> None:
        # A driver's own `close` may switch things, and a lost connection is no reason for that.
        if (resource := self.visa_resource()) is not None:
            resource.close()
        else:
            self.instrument.close()

    def visa_resource(self) -> Any:
        return self.instrument.visa_handle if isinstance(self.instrument, VisaInstrument) else None

    def permissions(self) -> dict[str, list[str]]:
        return visa.PERMISSIONS

    def read(self, path: str) -> object:
        owner, name = self.locate(path)
        return (_parameter(owner, name) or method_of(owner, name))()

    def command(self, path: str, *value: Any) -> object:
        owner, name = self.locate(path)
        parameter = _parameter(owner, name)
        if parameter is None:
            return call(method_of(owner, name), *value)
        with checking(*value):
            parameter.validate(*value)
        return parameter.set(*value)

    def inspect(self) -> Inspection:
        from . import stand_in

        self.require_arguments()
        # It asks for the identity only to print it.
        with mock.patch.object(Instrument, "connect_message"):
            run = stand_in.construct(self.target, self.connect, _simulated_answers)
        if run.error is not None:
            raise Unusable(
                f"the driver's constructor fails without its instrument ({explain(run.error)}); "
                "add --connect ADDRESS"
            )
        found = list(_members(self.instrument, "", set(), is_doubtful=bool(run.asked)))
        return Inspection(found, run.sent)

    def members(self) -> list[Member]:
        return list(_members(self.instrument, "", set(), is_doubtful=False))


def _simulated_answers(question: str) -> list[str]:
    """What the simulators that come with QCoDeS answer."""
    exchange = rf'q: *"{re.escape(question)}"\s+r: *"([^"{{]+)"'
    return list(dict.fromkeys(re.findall(exchange, _simulators())))


@functools.cache
def _simulators() -> str:
    files = sorted(importlib.resources.files("qcodes.instrument.sims").iterdir(), key=str)
    return "".join(it.read_text("utf-8") for it in files if it.name.endswith(".yaml"))


def _parameter(owner: Any, name: str) -> Any:
    """Asked first, because a driver may have a method of the same name."""
    return getattr(owner, "parameters", {}).get(name)


def _members(module: Any, prefix: str, seen: set[int], is_doubtful: bool) -> Iterator[Member]:
    if id(module) in seen:
        return
    seen.add(id(module))
    if isinstance(module, ChannelTuple):
        for index, channel in enumerate(module):
            name = channel.short_name if re.fullmatch(r"[A-Za-z]\w*", channel.short_name) else index
            yield from _members(channel, f"{prefix}{name}.", seen, is_doubtful)
        return
    source = _source(type(module))
    for name, parameter in module.parameters.items():
        # These two are QCoDeS's own.
        if not prefix and name in ("IDN", "timeout"):
            continue
        value = _value(prefix + name, parameter)
        if is_doubtful:
            value.doubt_range()
        if value.unit and not source.fixes_unit(name, parameter.unit, is_doubtful):
            value.unit, value.unit_hint = None, f"{parameter.unit}, and may change it"
        yield _member(value, parameter)
    yield from members.methods(type(module), prefix, _is_own)
    # A channel that is also in a list keeps its own name.
    children = sorted(module.submodules.items(), key=lambda it: isinstance(it[1], ChannelTuple))
    for name, child in children:
        yield from _members(child, f"{prefix}{name}.", seen, is_doubtful)


def _is_own(base: type) -> bool:
    return not re.match(r"builtins|typing|qcodes\.(instrument\.|metadat|utils)", base.__module__)


class _Source:
    """What a driver's code says of its units. Some follow the instrument's mode."""

    def __init__(self, owner: type) -> None:
        self._reassigned: set[str] = set()
        #: Names with their units. A name that is computed is None.
        self._written: set[tuple[object, object]] = set()
        for module in {inspect.getmodule(it) for it in owner.__mro__ if _is_own(it)}:
            with contextlib.suppress(OSError, TypeError):
                self._add(inspect.getsource(module))  # type: ignore[arg-type]

    def _add(self, code: str) -> None:
        self._reassigned.update(re.findall(r"\.(\w+)\.unit = ", code))
        for node in (it for it in ast.walk(ast.parse(code)) if isinstance(it, ast.Call)):
            given = {"name": next(iter(node.args), None)} | {k.arg: k.value for k in node.keywords}
            name, unit = (given.get(it) for it in ("name", "unit"))
            if isinstance(unit, ast.Constant):
                self._written.add(
                    (name.value if isinstance(name, ast.Constant) else None, unit.value)
                )

    def fixes_unit(self, name: str, unit: str, is_doubtful: bool) -> bool:
        is_written = not self._written.isdisjoint([(name, unit), (None, unit)])
        return name not in self._reassigned and (is_written or not is_doubtful)


_source: Callable[[type], _Source] = functools.cache(_Source)


def _member(value: Value, parameter: Any) -> Member:
    source = parameter
    while isinstance(source, parameters.DelegateParameter) and source.source is not None:
        source = source.source
    getter = getattr(source, "get_raw", None)
    # With no `get_cmd`, QCoDeS answers with what was last set. That would pass any readback.
    is_remembered = getattr(getter, "__name__", "") == _MANUAL_GET
    is_sent = value.is_writable and getattr(source.set_raw, "__name__", "") != _MANUAL_SET
    if not parameter.gettable or is_remembered and is_sent:
        return members.setter(value)
    value.check_getter(getattr(getter, "cmd_str", ""))
    is_compound = isinstance(parameter, parameters.MultiParameter)
    if is_remembered:
        value.caution = members.ONLY_HELD
    elif is_compound or value.kind == "array":
        value.caution = "reading it may start a long measurement"
    return value


def _value(path: str, parameter: Any) -> Value:
    label = getattr(parameter, "label", "")
    summary = members.first_sentence(getattr(parameter, "_docstring", None) or label)
    value = Value(path, "" if summary == parameter.name else summary)
    value.is_writable = parameter.settable
    value.state_unit(getattr(parameter, "unit", None))
    if parameter.inverse_val_mapping:
        # Of several words for one code, only this one is ever read back.
        value.state_choices(parameter.inverse_val_mapping.values())
    else:
        _apply(value, parameter.vals)
    if isinstance(parameter, parameters.ArrayParameter):
        value.kind = "array"
    value.kind = value.kind or KINDS.get(getattr(parameter.get_parser, "__name__", ""))
    if value.kind is None and value.unit:
        value.kind = "number"
    return value


def _apply(value: Value, validator: Any) -> None:
    numeric = validators.Numbers | validators.Ints
    if isinstance(validator, validators.MultiType):
        ranges = [it for it in validator.validators if isinstance(it, numeric)]
        if len(ranges) == 1:
            _apply(value, ranges[0])
        elif ranges:
            value.kind, value.range_hint = "number", f"the driver takes {validator}"
    elif isinstance(validator, numeric):
        value.kind = "integer" if isinstance(validator, validators.Ints) else "number"
        value.state_range(validator.min_value, validator.max_value)
    elif isinstance(validator, validators.Enum | validators.OnOff | validators.Bool):
        value.state_choices(validator.valid_values)
    elif isinstance(validator, validators.Strings):
        value.kind = "string"
    elif isinstance(validator, validators.Arrays):
        value.kind, value.is_writable = "array", False
