"""The adapter's side of the conversation with a bench.

An adapter only talks to its instrument. Limits, interlocks and the record are the bench's.
"""

import base64
import enum
import io
import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from . import _libraries

__all__ = ["Adapter", "Busy", "Failed", "NotFound", "Offline", "Silent", "explain"]

_PROTOCOL = 1
_NOT_FOUND = -32601
_CRASHED = -32603
_MAX_CAUSES = 16

_Function = TypeVar("_Function", bound=Callable[..., object])
_Message = dict[str, Any]


class Failed(Exception):
    """The instrument said that it failed. Any other exception makes the outcome unknown."""

    code = 1


class Busy(Failed):
    """The instrument is occupied, and did nothing."""

    code = 2


class Offline(Failed):
    """The instrument cannot be reached, and nothing was sent."""

    code = 3


class Silent(Failed):
    """The instrument did not answer. What became of a command is unknown."""

    code = 4


class NotFound(Failed):
    """The manifest names a function that the adapter does not have."""

    code = _NOT_FOUND


def explain(error: BaseException) -> str:
    """An exception as the user is told of it. Libraries often hide a denial behind their own."""
    text = str(error)
    if len(error.args) > 1 and text == str(error.args):
        text = "; ".join(map(str, error.args))
    if not isinstance(error, Failed):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        cause = cause and (cause.__cause__ or cause.__context__)
        if isinstance(cause, PermissionError) and str(cause) not in text:
            return f"{text} ({cause})"
    return text


def _plain(value: object) -> object:
    """What JSON has for an enum's member, or for NumPy's numbers and arrays."""
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is no value that a bench can take")


class Adapter:
    """Functions run one at a time, in order. Only a stop's may run beside another."""

    def __init__(self) -> None:
        #: Set while a stop waits for a function to return. A slow function should watch it.
        self.stopping = threading.Event()
        #: If this is set, the bench calls the fallback with "connect" whenever it returns false.
        self.is_connected: Callable[[], bool] | None = None
        self._thread = threading.local()
        self._functions: dict[tuple[str, str], Callable[..., object]] = {}
        self._fallback: Callable[..., object] | None = None
        self._waiting: queue.SimpleQueue[tuple[_Message, int]] = queue.SimpleQueue()
        self._stops = 0
        self._is_working = False
        self._writing = threading.Lock()
        self._deciding = threading.Lock()
        # Whatever a library prints must not reach the bench as a message.
        self._out = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        # The process ends by a kill, which would lose what waits in a buffer.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)

    def query(self, function: _Function) -> _Function:
        """Offers a function that only reads. It returns JSON values, or bytes for a block."""
        self._functions["read", function.__name__] = function
        return function

    def command(self, function: _Function) -> _Function:
        """Offers a function that acts. A table in `value` gives it keyword arguments."""
        self._functions["command", function.__name__] = function
        return function

    def fallback(self, function: _Function) -> _Function:
        """Offers a function for all other names.

        It gets "read" or "command", the name, and the value if there is one.
        """
        self._fallback = function
        return function

    @property
    def params(self) -> _Message:
        """All that the bench sent with the call that this thread is answering."""
        return dict(self._thread.params)

    def serve(self) -> None:
        """Returns when the bench has gone."""
        threading.Thread(target=self._work, daemon=True).start()
        for line in sys.stdin.buffer:
            request = json.loads(line)
            if request["method"] in ("hello", "ping"):
                facts = {"protocol": _PROTOCOL, "libraries": _libraries.loaded()}
                if self.is_connected:
                    facts["connected"] = self.is_connected()
                self._send(request, {"result": facts})
                continue
            if request["method"] == "command" and request["params"]["stop"]:
                self._overtake(request)
            self._waiting.put((request, self._stops))

    def _overtake(self, stop: _Message) -> None:
        """Runs a stop at once beside a function that is at work. It runs again after that."""
        with self._deciding:
            self._stops += 1
            self.stopping.set()
            if self._is_working:
                threading.Thread(target=self._answer, args=(stop,), daemon=True).start()

    def _work(self) -> None:
        while True:
            request, stops = self._waiting.get()
            with self._deciding:
                is_current = stops == self._stops
                if not is_current and not request["params"]["stop"]:
                    continue
                if is_current:
                    self.stopping.clear()
                self._is_working = True
            answer = self._answer(request)
            self._is_working = False
            self._send(request, answer)

    def _answer(self, request: _Message) -> _Message:
        try:
            result = self._call(request["method"], request["params"])
            if isinstance(result, bytes):
                result = base64.b64encode(result).decode()
            # JSON has no NaN or infinity. To a bench, null is a reading with no value.
            text = json.dumps(result, default=_plain)
            return {"result": json.loads(text, parse_constant=lambda _: None)}
        except Failed as error:
            return {"error": {"code": error.code, "message": explain(error)}}
        except Exception as error:  # noqa: BLE001 - any of them makes the outcome unknown
            traceback.print_exc()
            return {"error": {"code": _CRASHED, "message": explain(error)}}

    def _call(self, method: str, params: _Message) -> object:
        self._thread.params = params
        function = self._functions.get((method, params["name"]))
        if function is None:
            if self._fallback is None:
                raise NotFound("the adapter has no such function")
            values = [params["value"]] if "value" in params else []
            return self._fallback(method, params["name"], *values)
        if "value" not in params:
            return function()
        value = params["value"]
        return function(**value) if isinstance(value, dict) else function(value)

    def _send(self, request: _Message, answer: _Message) -> None:
        with self._writing:
            message = {"jsonrpc": "2.0", "id": request["id"], **answer}
            print(json.dumps(message), file=self._out, flush=True)
