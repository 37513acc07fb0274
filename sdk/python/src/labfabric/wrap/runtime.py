"""The adapter of every wrapped driver. A manifest's names are the driver's own."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ..adapter import Adapter, Failed, Offline, explain
from .driver import Driver, load

#: For so long, a failure to connect also answers the next calls, as those of one read.
_RETRY_AFTER_S = 1.0
_MAX_CAUSES = 16


def serve(library: str, driver: str, modules: Mapping[str, str | None] | None = None) -> None:
    """Serves a driver, with the program's arguments as its constructor's.

    `modules` has the file of each module that is not installed, or None for a plain folder.
    """
    adapter = Adapter()
    sys.meta_path.append(_Finder(modules or {}))
    connection = _Connection(load(library, driver, sys.argv[1:]), adapter.stopping)
    # A constructor may take longer than a call, so it runs within the time for starting.
    with contextlib.suppress(Offline):
        connection.open()
    adapter.fallback(connection.answer)
    adapter.serve()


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

    def __init__(self, driver: Driver, stopping: threading.Event) -> None:
        self._driver = driver
        self._stopping = stopping
        self._is_open = False
        self._failure: tuple[float, str] | None = None
        self._is_out_of_step = False
        self._was_out_of_step = False
        self._calls = 0
        self._idle = threading.Condition()

    def open(self) -> None:
        # A stop tries again, however late the last failure was.
        if self._failure and time.monotonic() < self._failure[0] and not self._stopping.is_set():
            raise Offline(self._failure[1])
        try:
            self._driver.connect(os.environ.get("LABFABRIC_ADDRESS"))
        except Exception as error:
            self._failure = (time.monotonic() + _RETRY_AFTER_S, explain(error))
            raise Offline(self._failure[1]) from error
        self._is_open, self._failure = True, None

    def answer(self, method: str, path: str, *value: Any) -> object:
        with self._turn(may_overtake=method == "command") as is_alone:
            if is_alone:
                self._prepare()
            elif not self._is_open:
                raise Offline("the driver is not connected yet")
            try:
                if method == "read":
                    return self._driver.read(path)
                result = self._driver.command(path, *value)
                return result if isinstance(result, bool | int | float | str) else None
            except Exception as error:
                is_silence = self._note(error)
                # A getter that objects spoils only its own value. A command may have acted.
                if method == "read" and not is_silence and not isinstance(error, Failed):
                    raise Failed(explain(error)) from error
                raise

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

    def _prepare(self) -> None:
        """A constructor may reset its instrument, so it runs again only if nothing less helps."""
        is_out_of_step, self._is_out_of_step = self._is_out_of_step, False
        self._was_out_of_step |= is_out_of_step
        resource = self._driver.visa_resource() if self._is_open else None
        if resource is not None and self._was_out_of_step:
            from . import visa

            try:
                (visa.discard_replies if is_out_of_step else visa.discard_waiting)(resource)
            except Exception:  # noqa: BLE001 - whatever it is, a new connection is the remedy
                self._is_open = False
        if not self._is_open:
            with contextlib.suppress(Exception):
                self._driver.close()
            self.open()

    def _note(self, error: BaseException) -> bool:
        """Whether the line to the instrument failed, and not the driver."""
        cause: BaseException | None = error
        for _ in range(_MAX_CAUSES):
            # PyVISA's errors have a name for their code.
            code = getattr(cause, "abbreviation", None)
            if isinstance(cause, TimeoutError) or code == "VI_ERROR_TMO":
                self._is_out_of_step = True
                return True
            if isinstance(cause, OSError) or code:
                self._is_open = False
                return True
            cause = cause and (cause.__cause__ or cause.__context__)
        return False
