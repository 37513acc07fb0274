"""A child process that stands in for a script's renewal threads, and outlives it by a moment.

A thread cannot run while compiled code holds Python's global lock, which may be for hours. So each
thread reports its turns here, and the child renews whatever is overdue. When the script dies, the
child abandons its sessions, so that its outputs go off without waiting for them to expire.
"""

import atexit
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent import futures
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .background import in_background, log
from .records import Json
from .settings import Connection
from .transport import Transport

HEARTBEAT = "mhs.session.heartbeat"
_KILLED = "the script was killed, or crashed"
#: A turn is overdue after this many periods.
_OVERDUE = 1.5
_LOOK_EVERY_S = 0.25
_MAX_UNREAD_REPORTS = 1024
_START = "import sys; sys.path.append(sys.argv[1]); from labfabric import keeper; keeper.main()"


@dataclass
class Turn:
    """The call that renews one session or lease, and how often it is made."""

    method: str
    params: Json
    period_s: float
    patience_s: float


class Keeper:
    """The script's side. Without a child, threads still renew, and a dead script's session expires."""

    _child: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._forget_child()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_child)
        atexit.register(self._end_child)

    def start(self) -> None:
        """Starts the child, unless it runs."""
        # In a program that embeds Python, `sys.executable` would start that program again.
        if not Path(sys.executable or "").name.lower().startswith(("python", "pypy")):
            return
        with self._lock:
            if self._child and self._child.poll() is None:
                return
            folder = str(Path(__file__).parents[1])
            try:
                self._child = subprocess.Popen(
                    [sys.executable, "-S", "-P", "-c", _START, folder, str(os.getpid())],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            except OSError as error:
                log.warning("Only a thread will renew the session: %s", error)
                return
            if self._child.stdin and os.name == "posix":
                os.set_blocking(self._child.stdin.fileno(), False)

    def report(self, key: str, connection: Connection, turn: Turn) -> None:
        """Says that the script's own thread is taking this turn."""
        self._send({"key": key, "connection": asdict(connection), "turn": asdict(turn)})

    def forget(self, key: str) -> None:
        self._send({"key": key})

    def _send(self, message: Json) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._lock:
            with suppress(OSError):
                if self._child and self._child.stdin and self._child.stdin.write(line) == len(line):
                    return
            # A child that missed a message might keep alive what the script has given up.
            self._end_child()

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            with child:
                child.kill()

    def _forget_child(self) -> None:
        """After a fork, the child that runs is the parent's."""
        self._lock = threading.Lock()
        self._child = None


keeper = Keeper()


class _Kept:
    """The child's view of one session or lease."""

    def __init__(self, connection: Connection, turn: Turn) -> None:
        self._transport = Transport.to(connection)
        self._renewing: futures.Future[Json] | None = None
        self.note(turn)

    def note(self, turn: Turn) -> None:
        self.turn = turn
        self.due = time.monotonic() + _OVERDUE * turn.period_s

    def renew(self) -> None:
        turn = self.turn
        if not self._renewing or self._renewing.done():
            self._renewing = self._call(turn.method, turn.params, turn.patience_s)

    def abandon(self) -> futures.Future[Json]:
        params = self.turn.params | {"x-fabric": {"abandon": _KILLED}}
        return self._call("mhs.session.close", params, None)

    def _call(self, method: str, params: Json, patience_s: float | None) -> futures.Future[Json]:
        return in_background(lambda: self._transport.call(method, params, patience_s))


def main() -> None:
    """The child. It takes the SDK's folder and the script's process id, and reads reports."""
    # These reach the script's whole group, and the script may handle them and go on.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    script, parent = int(sys.argv[2]), os.getppid()
    reports: queue.Queue[bytes] = queue.Queue(_MAX_UNREAD_REPORTS)
    in_background(lambda: _read_into(reports))
    kept: dict[str, _Kept] = {}
    while True:
        waits = [it.due - time.monotonic() for it in kept.values()]
        try:
            line = reports.get(timeout=max(min([_LOOK_EVERY_S, *waits]), 0.001))
            if not line.endswith(b"\n"):
                break
            _note(kept, json.loads(line))
        except queue.Empty:
            # A process that the script forked may still hold the pipe open.
            if os.getppid() != parent:
                break
        for it in kept.values():
            if it.due <= time.monotonic():
                it.due = time.monotonic() + it.turn.period_s
                if not _is_suspended(script):
                    it.renew()
    futures.wait([it.abandon() for it in kept.values() if it.turn.method == HEARTBEAT])
    os._exit(0)


def _read_into(reports: queue.Queue[bytes]) -> None:
    for line in sys.stdin.buffer:
        reports.put(line)
    reports.put(b"")


def _note(kept: dict[str, _Kept], report: Json) -> None:
    key = report["key"]
    if "turn" not in report:
        kept.pop(key, None)
    elif key in kept:
        kept[key].note(Turn(**report["turn"]))
    else:
        kept[key] = _Kept(Connection(**report["connection"]), Turn(**report["turn"]))


def _is_suspended(pid: int) -> bool:
    """A script that a signal has stopped watches nothing. Ctrl-Z stops this process as well."""
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except (OSError, IndexError):
        return False
    return state == b"T"
