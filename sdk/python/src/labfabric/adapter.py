"""The adapter's side of the conversation with a bench.

An adapter only talks to its instrument. Limits, interlocks and the record are the bench's.
"""

import base64
import io
import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

__all__ = ["Adapter", "Busy", "Failed", "Offline"]

_PROTOCOL = 1
_NOT_FOUND = -32601
_CRASHED = -32603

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


class _NotFound(Failed):
    code = _NOT_FOUND


class Adapter:
    """Functions run one at a time, in order. Only a stop's may run beside another."""

    def __init__(self) -> None:
        #: Set while a stop waits for a function to return. A slow function should watch it.
        self.stopping = threading.Event()
        self._functions: dict[tuple[str, str], Callable[..., object]] = {}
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

    def serve(self) -> None:
        """Returns when the bench has gone."""
        threading.Thread(target=self._work, daemon=True).start()
        for line in sys.stdin.buffer:
            request = json.loads(line)
            if request["method"] in ("hello", "ping"):
                self._send(request, {"result": {"protocol": _PROTOCOL}})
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
            return {"result": json.loads(json.dumps(result), parse_constant=lambda _: None)}
        except Failed as error:
            return {"error": {"code": error.code, "message": str(error)}}
        except Exception as error:  # noqa: BLE001 - any of them makes the outcome unknown
            traceback.print_exc()
            return {"error": {"code": _CRASHED, "message": type(error).__name__}}

    def _call(self, method: str, params: _Message) -> object:
        function = self._functions.get((method, params["name"]))
        if function is None:
            raise _NotFound("the adapter has no such function")
        if "value" not in params:
            return function()
        value = params["value"]
        return function(**value) if isinstance(value, dict) else function(value)

    def _send(self, request: _Message, answer: _Message) -> None:
        with self._writing:
            message = {"jsonrpc": "2.0", "id": request["id"], **answer}
            print(json.dumps(message), file=self._out, flush=True)
