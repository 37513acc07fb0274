"""PyLabRobot. A backend has only methods, most of them coroutines."""

# mypy: disable-error-code="import-not-found,import-untyped"

import asyncio
import inspect
import re
import threading
from typing import Any

from pylabrobot.machines.backend import MachineBackend
from pylabrobot.machines.machine import Machine

from ..adapter import NotFound
from . import members
from .driver import Driver, Inspection, call, method_of
from .members import Member, Method, Value

_GETTER = re.compile(r"(?:get|read|request)_(?:current_)?(\w+)|(is_\w+)")
# `stop` closes the connection, and need not switch anything off.
_LIFECYCLE = ("setup", "stop", "serialize")


def accepts(target: object) -> bool:
    return isinstance(target, type) and issubclass(target, MachineBackend | Machine)


class Wrapped(Driver):
    RESERVED = _LIFECYCLE

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def _run(self, function: Any, *value: Any) -> Any:
        """On the one loop, to which a backend ties its locks and tasks."""

        async def run() -> Any:
            result = call(function, *value)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def connect(self, address: str | None) -> None:
        self.instrument = self._run(lambda: self.target(**self.arguments(address)))
        self._run(self.instrument.setup)

    def close(self) -> None:
        self._run(self.instrument.stop)

    def read(self, path: str) -> object:
        return self._run(method_of(*self.locate(path)))

    def command(self, path: str, *value: Any) -> object:
        if path in _LIFECYCLE:
            raise NotFound(f"`{path}` is for the connection; name a method that acts")
        return self._run(method_of(*self.locate(path)), *value)

    def inspect(self) -> Inspection:
        return Inspection(self.members())

    def members(self) -> list[Member]:
        found = [
            it for it in members.methods(self.target, "", _is_own) if it.name not in _LIFECYCLE
        ]
        values = {it.name: _as_value(it) for it in found}
        # Those of the machine's kind, such as a shaker's. A backend may have hundreds of its own.
        kinds = [it for it in self.target.__mro__ if inspect.isabstract(it)]
        for method in found:
            is_usual = issubclass(self.target, Machine) or any(
                method.name in vars(it) for it in kinds
            )
            is_foreign = not self.target.__module__.startswith("pylabrobot.")
            caution = "" if is_usual or is_foreign or not kinds else "only this model has it"
            if "deprecated" in method.summary.lower():
                caution = "deprecated"
            method.caution = caution
            if value := values[method.name]:
                value.caution = caution or value.caution
            _pair(method, values)
        return [values[it.name] or it for it in found]


def _is_own(base: type) -> bool:
    library = r"pylabrobot\.(machines|resources|serializer)\b"
    return not re.match(f"builtins|abc|{library}", base.__module__)


def _as_value(method: Method) -> Value | None:
    if method.inputs or method.output is None or not _GETTER.fullmatch(method.name):
        return None
    value = method.output
    value.path, value.summary = method.path, method.summary
    value.check_getter()
    return value


def _pair(method: Method, values: dict[str, Value | None]) -> None:
    """`get_speed` shows what `set_speed` did. `get_current_speed` may only get there later."""
    getter = "get_" + method.name.removeprefix("set_")
    if method.name.startswith("set_") and len(method.inputs) == 1 and values.get(getter):
        method.inputs[0].shown_by = getter
