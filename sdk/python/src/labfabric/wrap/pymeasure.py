"""PyMeasure. A property keeps its commands and its range as its functions' default arguments."""

# mypy: disable-error-code="import-not-found,import-untyped"

import inspect
import re
from collections.abc import Iterator
from typing import Any

from pymeasure.instruments import Instrument, validators
from pymeasure.instruments.common_base import CommonBase, DynamicProperty

from ..adapter import NotFound
from . import members, units, visa
from .driver import Driver, Inspection, call, checking, method_of
from .isolation import ReachesOut, isolated
from .members import KINDS, Member, Value

_RANGES = (validators.strict_range, validators.truncated_range)
_SETS = (validators.strict_discrete_set, validators.truncated_discrete_set)
# How a property's first sentence states its type: "(bool)", or "A boolean property".
_STATED_KINDS = {
    "boolean": r"\(bool|[Bb]oolean (property|parameter)",
    "integer": r"\(int\b|\(integer|[Ii]nteger (property|parameter)",
    "number": r"\(float|[Ff]loating.point (property|parameter)",
    "string": r"\(str\b|\(string|[Ss]tring (property|parameter)",
}


def accepts(target: object) -> bool:
    return isinstance(target, type) and issubclass(target, Instrument)


class Wrapped(Driver):
    def connect(self, address: str | None) -> None:
        arguments = self.arguments(address)
        first = self._address_argument()
        given = [visa.resource_name(address)] if first and first not in arguments else []
        self.instrument = self.target(*given, **arguments)

    def _address_argument(self) -> str | None:
        """By PyMeasure's convention the first, unless the driver needs none."""
        first = list(inspect.signature(self.target.__init__).parameters.values())[1:2]
        is_address = first and (first[0].name == "adapter" or first[0].default is first[0].empty)
        return first[0].name if is_address else None

    def missing_arguments(self) -> list[str]:
        return [it for it in super().missing_arguments() if it != self._address_argument()]

    def close(self) -> None:
        self.instrument.adapter.close()

    def visa_resource(self) -> Any:
        adapter = getattr(self.instrument, "adapter", None)
        return getattr(adapter, "connection", None) if hasattr(adapter, "manager") else None

    def permissions(self) -> dict[str, list[str]]:
        return visa.PERMISSIONS

    def read(self, path: str) -> object:
        owner, name = self.locate(path)
        return getattr(owner, name) if _property(owner, name) else method_of(owner, name)()

    def command(self, path: str, *value: Any) -> object:
        owner, name = self.locate(path)
        # Python would take a misspelled name as a new attribute, and send nothing.
        if (found := _property(owner, name)) is None:
            return call(method_of(owner, name), *value)
        if found.fset is None:
            raise NotFound(f"the driver cannot set `{name}`")
        stated = _stated(owner, name, found)
        with checking(*value):
            if "validator" in stated:
                stated["validator"](*value, stated["values"])
        setattr(owner, name, *value)
        return None

    def inspect(self) -> Inspection:
        from . import stand_in

        try:
            run = stand_in.construct(self.target, self.connect)
        except ReachesOut:
            run = None
        if run is None or run.error is not None:
            # The class still has its properties, and the channels that it declares.
            with isolated():
                self.instrument = self.target.__new__(self.target)
                CommonBase.__init__(self.instrument)
        is_doubtful = run is None or run.error is not None or bool(run.asked)
        found = list(_members(self.instrument, "", set(), is_doubtful))
        return Inspection(found, run.sent if run else [])

    def members(self) -> list[Member]:
        return list(_members(self.instrument, "", set(), is_doubtful=False))


def _property(owner: object, name: str) -> property | None:
    found = inspect.getattr_static(type(owner), name, None)
    return found if isinstance(found, property) else None


def _stated(owner: object, name: str, found: Any) -> dict[str, Any]:
    """The arguments of `Instrument.control`. Empty for a property that was written by hand."""
    if not getattr(found.fget, "__qualname__", "").startswith("CommonBase.control."):
        return {}
    stated = dict(inspect.getclosurevars(found.fget).nonlocals)
    for function in (found.fget, found.fset):
        stated |= {it.name: it.default for it in inspect.signature(function).parameters.values()}
    if isinstance(found, DynamicProperty):
        stated |= {it: getattr(owner, f"{found.prefix}{name}_{it}", stated[it]) for it in stated}
    return stated


def _is_own(base: type) -> bool:
    library = r"pymeasure\.instruments\.(instrument|channel|common_base|generic_types)$"
    return not re.match(f"builtins|{library}", base.__module__)


def _members(owner: Any, prefix: str, seen: set[int], is_doubtful: bool) -> Iterator[Member]:
    seen.add(id(owner))
    names = (name for base in type(owner).__mro__ if _is_own(base) for name in vars(base))
    for name in dict.fromkeys(names):
        if (found := _property(owner, name)) and not name.startswith("_"):
            stated = _stated(owner, name, found)
            value = _value(prefix + name, found, stated)
            if is_doubtful and isinstance(found, DynamicProperty):
                value.doubt_range()
            is_readable = found.fget and stated.get("get_command", "") is not None
            yield value if is_readable else members.setter(value)
    yield from members.methods(type(owner), prefix, _is_own)
    for name, child in list(getattr(owner, "__dict__", {}).items()):
        if not name.startswith("_") and id(child) not in seen and _is_part(child, owner):
            yield from _members(child, f"{prefix}{name}.", seen, is_doubtful)


def _is_part(child: object, owner: object) -> bool:
    """A channel, or an axis of an older driver, which is a plain object of the driver's module."""
    modules = [it.__module__ for it in type(owner).__mro__ if _is_own(it)]
    has_properties = any(isinstance(it, property) for it in vars(type(child)).values())
    is_sibling = type(child).__module__ in modules and has_properties
    return isinstance(child, CommonBase) or is_sibling


def _value(path: str, found: property, stated: dict[str, Any]) -> Value:
    doc = getattr(found.fget or found.fset, "__doc__", None) or ""
    value = Value(path, members.first_sentence(doc))
    value.is_writable = found.fset is not None and stated.get("set_command", "") is not None
    value.unit = units.stated_in(value.summary)
    _apply_values(value, stated)
    value.kind = value.kind or _kind(value, stated)
    value.check_getter(str(stated.get("get_command", "")))
    if "deprecated" in doc.lower():
        value.caution = "deprecated"
    elif re.search(r"\b(list|array|tuple|dict\w*)\b", value.summary) and not value.choices:
        value.kind, value.caution = None, "it may be more than one value"
    return value


def _apply_values(value: Value, stated: dict[str, Any]) -> None:
    values, validator = stated.get("values", ()), stated.get("validator")
    if not hasattr(values, "__len__") or len(values) == 0:
        return
    if stated["map_values"] and isinstance(values, dict):
        # Of several words for one code, only the first is ever read back.
        codes = list(values.values())
        value.state_choices(key for at, key in enumerate(values) if codes.index(codes[at]) == at)
    elif stated["map_values"] or validator in _SETS:
        value.state_choices(values)
    elif validator in _RANGES:
        value.state_range(min(values), max(values))
    else:
        value.range_hint = f"the driver lists {values}"


def _kind(value: Value, stated: dict[str, Any]) -> str | None:
    for kind, pattern in _STATED_KINDS.items():
        if re.search(pattern, value.summary):
            return kind
    command = str(stated.get("set_command") or "")
    is_as_sent = _is_identity(stated.get("set_process"))
    if is_as_sent and re.search(r"%\d*[di]", command):
        return "integer"
    if value.range or value.unit or is_as_sent and re.search(r"%[-+\d.]*[efgEG]", command):
        return "number"
    # `float` is the default, under which a reply that is no number stays text.
    cast = stated.get("cast", float)
    is_as_cast = cast is not float and _is_identity(stated.get("get_process"))
    return KINDS.get(getattr(cast, "__name__", "")) if is_as_cast else None


def _is_identity(process: object) -> bool:
    return getattr(process, "__qualname__", "") == "CommonBase.<lambda>"
