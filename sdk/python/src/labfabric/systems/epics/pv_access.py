"""PV Access, through p4p."""

# mypy: disable-error-code="import-not-found,import-untyped"
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from p4p import Value
from p4p.client.thread import Context, Disconnected, RemoteError

from labfabric.adapter import Failed, Silent
from labfabric.systems.epics.record import Record, Searches, is_number, whole, widen
from labfabric.systems.relay import Call

#: p4p's codes for integers, and `struct`'s.
_INTEGERS = dict(zip("bBhHiIlL", "bBhHiIqQ", strict=True))


class PvAccess:
    def __init__(self, search_list: str, prefix: str) -> None:
        settings = {"EPICS_PVA_ADDR_LIST": search_list, "EPICS_PVA_AUTO_ADDR_LIST": "NO"}
        self._context = Context("pva", conf=settings, useenv=False, nt=False)
        self._prefix = prefix
        self._searches = Searches()
        self._is_lost = False
        self._found: dict[str, threading.Event] = {}
        self._monitors: list[Any] = []

    def is_connected(self) -> bool:
        return not self._is_lost

    def close(self) -> None:
        self._is_lost = True
        self._context.close()

    def read(self, call: Call) -> object:
        return self._get(self._find(call, is_put=False), call).reading()

    def command(self, call: Call, *value: Any) -> None:
        name = self._find(call, is_put=True)
        if not value:
            raise Failed("a put needs a `value`")

        def fill(request: Any) -> None:
            try:
                _assign(request, value[0])
            except (KeyError, TypeError, ValueError) as error:
                raise Failed(f"the value does not fit the PV's type: {error}") from error
            call.check_in_time()
            call.has_started = True

        with self._translated():
            self._context.put(
                name,
                fill,
                # A stop must not wait for the completion of the put that it is meant to stop.
                wait=not call.is_stop,
                # Only the name of an enumeration's choice needs the present value.
                get=isinstance(value[0], str),
                timeout=None if call.is_followed else call.timeout_s,
            )
        if is_number(value[0]) and not call.is_stop:
            self._get(name, call).check_not_clamped(value[0])

    def _find(self, call: Call, is_put: bool) -> str:
        name, new = self._prefix + call.name, threading.Event()
        found = self._found.setdefault(name, new)

        def note(event: object) -> None:
            if not isinstance(event, Disconnected):
                found.set()
            elif found.is_set():
                self._is_lost = True

        if found is new:
            # p4p reconnects by itself, and only a monitor is told. Its values are not used.
            monitor = self._context.monitor(name, note, "field(alarm)", notify_disconnect=True)
            self._monitors.append(monitor)
        elif not found.is_set():
            self._context.hurryUp()
        self._searches.wait(found.wait, call, is_put)
        return name

    def _get(self, name: str, call: Call) -> Record:
        with self._translated():
            pv = self._context.get(name, timeout=call.timeout_s)
        value = pv.get("value", pv)
        limits = [pv.get(f"control.limit{end}", 0) for end in ("Low", "High")]
        if isinstance(value, Value):
            value = value["index"] if value.getID() == "enum_t" else value.todict()
        elif pv.type()["value"] == "f":
            value, *limits = map(widen, [value, *limits])
        elif hasattr(value, "tolist"):
            value = value.tolist()
            if pv.type()["value"] == "af":
                value = [widen(it) for it in value]
        severity, alarm = pv.get("alarm.severity", 0), pv.get("alarm.message", "")
        return Record(value, severity, alarm, (limits[0], limits[1]))

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except RemoteError as error:
            raise Failed(str(error)) from error
        except (Disconnected, TimeoutError) as error:
            self._is_lost = True
            raise Silent("the connection was lost") from error


def _assign(request: Any, value: Any) -> None:
    if isinstance(value, dict):
        for field, item in value.items():
            request[field] = item
    elif "value.index" in request:
        choices = request["value.choices"] or []
        if isinstance(value, str) and value not in choices:
            raise Failed(f"the PV's choices are {', '.join(choices)}")
        request["value.index"] = choices.index(value) if value in choices else whole(value, "H")
    else:
        code = _INTEGERS.get(str(request.type()["value"]))
        request["value"] = whole(value, code) if code else value
