"""Keeps a constructor that is being inspected away from every real instrument."""

import contextlib
import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

_REACHING_OUT = {
    "socket.bind": "a network port",
    "socket.connect": "a network connection",
    "socket.sendto": "a network connection",
    "socket.getaddrinfo": "a network connection",
    "socket.gethostbyname": "a network connection",
    "subprocess.Popen": "another program",
    "ctypes.dlopen": "its vendor's library",
}

_is_isolated = False


class ReachesOut(BaseException):
    """No `except Exception` in a driver can hide it."""


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _is_isolated:
        return
    if event in _REACHING_OUT:
        raise ReachesOut(_REACHING_OUT[event])
    if event == "open" and re.match(r"/dev/(?!null$|urandom$)", str(arguments[0])):
        raise ReachesOut("a device file")


sys.addaudithook(_audit)


@contextlib.contextmanager
def isolated() -> Iterator[list[logging.LogRecord]]:
    """Within it nothing is opened, waited for or printed. What is logged goes in the list."""
    global _is_isolated
    logged: list[logging.LogRecord] = []
    _is_isolated = True
    try:
        with (
            mock.patch("time.sleep", lambda _: None),
            mock.patch("logging.Logger.handle", logged.append),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield logged
    finally:
        _is_isolated = False
