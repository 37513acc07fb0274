"""A driver class with its arguments, and what each library must add to run and inspect it."""

import abc
import contextlib
import importlib
import inspect
import json
import os
import pkgutil
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import urlsplit

from ..adapter import Failed, NotFound, explain
from .members import Member, Value, required

LIBRARIES = ("pymeasure", "qcodes", "ophyd", "pylabrobot")
#: Importing ophyd starts an EPICS client, which opens ports, unless this is set.
WITHOUT_EPICS = {"OPHYD_CONTROL_LAYER": "dummy"}


class Unusable(Exception):
    """The message says why there is no driver or no draft, and what to do."""


@dataclass
class Inspection:
    members: list[Member]
    #: What the constructor sent.
    greeting: list[str] = field(default_factory=list)


class Driver(abc.ABC):
    #: The constructor's arguments that `connect` gives.
    GIVEN: ClassVar[tuple[str, ...]] = ()
    #: The methods that a profile may not call.
    RESERVED: ClassVar[tuple[str, ...]] = ()

    def __init__(self, target: Any, arguments: Sequence[str]) -> None:
        self.target = target
        self.instrument: Any = None
        self._arguments = dict(it.split("=", 1) for it in arguments)

    @abc.abstractmethod
    def connect(self, address: str | None) -> None:
        """Sets `instrument`."""

    @abc.abstractmethod
    def inspect(self) -> Inspection:
        """With no instrument."""

    @abc.abstractmethod
    def members(self) -> list[Member]:
        """Those of `instrument`."""

    @abc.abstractmethod
    def read(self, path: str) -> object: ...

    @abc.abstractmethod
    def command(self, path: str, *value: Any) -> object:
        """Sets a property, or calls a method."""

    @abc.abstractmethod
    def close(self) -> None:
        """Gives up the connection."""

    def visa_resource(self) -> Any:
        return None

    def permissions(self) -> dict[str, list[str]]:
        """What it needs beyond its address."""
        return {}

    def environment(self) -> dict[str, str]:
        """The variables that must be set before its library is imported."""
        return {}

    def commands(self, members: Sequence[Member]) -> list[str]:
        """What a profile may set or call: those of `members`, and the methods that it inherits."""
        found = {it.path for it in members if not isinstance(it, Value) or it.is_writable}
        kind = self.target if isinstance(self.target, type) else type(self.target)
        functions = inspect.getmembers_static(kind, inspect.isfunction)
        found |= {name for name, _ in functions if not name.startswith("_")}
        return sorted(found.difference(self.RESERVED))

    def missing_arguments(self) -> list[str]:
        if not isinstance(self.target, type):
            return []
        names = (it.name for it in required(self.target.__init__))  # type: ignore[misc]
        return [it for it in names if it not in self._arguments and it not in self.GIVEN]

    def require_arguments(self) -> None:
        if missing := self.missing_arguments():
            options = " ".join(f"--arg {it}=VALUE" for it in missing)
            raise Unusable(f"the driver needs more arguments; add {options}")

    def arguments(self, address: str | None) -> dict[str, Any]:
        return {key: parse_argument(text, address) for key, text in self._arguments.items()}

    def locate(self, path: str) -> tuple[Any, str]:
        """The object that has a member, and the member's name there."""
        *way, name = path.split(".")
        owner = self.instrument
        for step in way:
            try:
                owner = owner[int(step)] if step.isdigit() else getattr(owner, step)
            except (AttributeError, LookupError):
                raise NotFound(f"the driver has no `{step}`") from None
        return owner, name


def load(library: str, name: str, arguments: Sequence[str], address: str | None) -> Driver:
    for argument in arguments:
        if not re.match(r"\w+=", argument):
            raise Unusable(f"{argument!r} is no argument of a driver; write KEY=VALUE")
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise Unusable(f"{name!r} names no driver; write MODULE:CLASS")
    if host := re.match(r"ca://([^/]+)/", address or ""):
        # EPICS clients read these once, when they are imported.
        os.environ.update(EPICS_CA_ADDR_LIST=host[1], EPICS_CA_AUTO_ADDR_LIST="NO")
    try:
        module = importlib.import_module(f"{__package__}.{library}")
    except ImportError as error:
        remedy = f"install the SDK with its extra, as in `pip install './sdk/python[{library}]'`"
        raise Unusable(f"{error}; {remedy}") from error
    try:
        target = pkgutil.resolve_name(name)
    except Exception as error:
        raise Unusable(f"{name} cannot be imported: {explain(error)}") from error
    if not module.accepts(target):
        raise Unusable(f"{name} is no driver class of {library}")
    driver: Driver = module.Wrapped(target, arguments)
    return driver


def method_of(owner: object, name: str) -> Any:
    method = getattr(owner, name, None)
    if not callable(method):
        raise NotFound(f"the driver has no property or method `{name}`")
    return method


def call(method: Any, *value: Any) -> Any:
    """A table gives the method keyword arguments."""
    return method(**value[0]) if value and isinstance(value[0], dict) else method(*value)


@contextlib.contextmanager
def checking(*value: Any) -> Iterator[None]:
    """Around a library's check of a value. Nothing has been sent yet, so the outcome is known."""
    if not value:
        raise Failed("this is a property, so its command needs a `value`")
    try:
        yield
    except (TypeError, ValueError) as error:
        raise Failed(explain(error)) from error


def parse_argument(text: str, address: str | None) -> Any:
    if re.fullmatch(r"[\w.]+:[\w.]+\(\)", text):
        return pkgutil.resolve_name(text.removesuffix("()"))()
    for key in re.findall(r"\{(address|host|port|path)\}", text):
        url = urlsplit(address if address and "://" in address else "")
        part = {"address": address, "host": url.hostname, "port": url.port, "path": url.path}[key]
        if not part:
            raise Unusable(f"the device has no address with a {key}, which its driver needs")
        text = text.replace(f"{{{key}}}", str(part))
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
