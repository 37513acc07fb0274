"""The adapter of every wrapped driver. A manifest's names are the driver's own."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ..adapter import Adapter, Failed, Offline, Silent, explain
from ..simulators import world
from . import simulator
from .driver import Driver, load

_MAX_CAUSES = 16


def serve(library: str, driver: str, modules: Mapping[str, str | None] | None = None) -> None:
    """Serves a driver, with the program's arguments as its constructor's.

    `modules` has the file of each module that is not installed, or None for a plain folder.
    """
    sys.meta_path.append(_Finder(modules or {}))
    if library in simulator.SIMULATORS:
        takes_snapshots = simulator.NO_SNAPSHOTS not in sys.argv
        world.serve(lambda: simulator.load(library, driver, sys.argv[1:]), takes_snapshots)
        return
    adapter = Adapter()
    address = os.environ.get("LABFABRIC_ADDRESS")
    connection = _Connection(load(library, driver, sys.argv[1:], address), address, adapter)
    adapter.is_connected = lambda: connection.is_open
    adapter.fallback(connection.answer)
    adapter.serve()


def _single_value(result: Any) -> object:
    """What a method returned, if it can be an action's output. NumPy's numbers can."""
    if getattr(result, "shape", None) == () and hasattr(result, "item"):
        result = result.item()
    return result if isinstance(result, bool | int | float | str) else None


class _Finder:
    """Imports by file, since a confined adapter cannot search the folder that those are in."""

    def __init__(self, files: Mapping[str, str | None]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return None
        if file := self._files[name]:
            return importlib.util.spec_from_file_location(name, os.path.abspath(file))
        return importlib.machinery.ModuleSpec(name, None, is_package=True)


class _Connection:
    """Keeps a driver connected, and its replies in step with its queries."""

    def __init__(self, driver: Driver, address: str | None, adapter: Adapter) -> None:
        self.is_open = False
        self._driver = driver
        self._address = address
        self._stopping = adapter.stopping
        self._is_out_of_step = False
        self._may_reply_late = False
        self._calls = 0
        self._idle = threading.Condition()

    def answer(self, method: str, path: str, *value: Any) -> object:
        with self._turn(may_overtake=method == "command") as is_alone:
            if method == "connect":
                self._open()
                return None
            if is_alone:
                self._get_in_step()
            if not self.is_open:
                raise Offline("the driver has lost its connection")
            try:
                if method == "read":
                    return self._read(path)
                result = self._driver.command(path, *value)
                return _single_value(result)
            except Exception as error:
                self._is_out_of_step |= self._may_reply_late
                if self._note_silence(error):
                    raise Silent(explain(error)) from error
                # A getter that objects spoils only its own value. A command may have acted.
                if method == "read" and not isinstance(error, Failed):
                    raise Failed(explain(error)) from error
                raise

    def _read(self, path: str) -> object:
        value = self._driver.read(path)
        if not self._may_reply_late:
            return value
        from . import visa

        # If another reply follows, the one that was just read belonged to an earlier query.
        resource = self._driver.visa_resource()
        is_doubtful = visa.has_sent_more(resource, resource.timeout)
        self._may_reply_late = False
        return self._driver.read(path) if is_doubtful else value

    def _open(self) -> None:
        """A constructor may reset its instrument, so it runs again only if nothing less helps."""
        if self.is_open:
            return
        with contextlib.suppress(Exception):
            self._driver.close()
        try:
            self._driver.connect(self._address)
        except Exception as error:
            raise Offline(explain(error)) from error
        self.is_open, self._is_out_of_step = True, False

    @contextlib.contextmanager
    def _turn(self, may_overtake: bool) -> Iterator[bool]:
        """Only a stop runs beside another call. What follows waits for both."""
        with self._idle:
            overtakes = self._calls > 0 and may_overtake and self._stopping.is_set()
            if overtakes:
                self._is_out_of_step = True
            else:
                self._idle.wait_for(lambda: self._calls == 0)
            self._calls += 1
        try:
            yield not overtakes
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    def _get_in_step(self) -> None:
        is_out_of_step, self._is_out_of_step = self._is_out_of_step, False
        resource = self._driver.visa_resource() if self.is_open else None
        if resource is None or not is_out_of_step:
            return
        from . import visa

        try:
            self._may_reply_late = visa.discard_replies(resource)
        except Exception as error:
            self.is_open = False
            raise Offline(explain(error)) from error

    def _note_silence(self, error: BaseException) -> bool:
        """Whether the line to the instrument failed, and not the driver."""
        cause: BaseException | None = error
        for _ in range(_MAX_CAUSES):
            # PyVISA's errors have a name for their code.
            code = getattr(cause, "abbreviation", None)
            if isinstance(cause, TimeoutError) or code == "VI_ERROR_TMO":
                self._is_out_of_step = True
                return True
            if isinstance(cause, OSError) or code:
                self.is_open = False
                return True
            cause = cause and (cause.__cause__ or cause.__context__)
        return False
