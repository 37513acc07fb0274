"""A cable between a bench and an instrument, on which a test makes things go wrong."""

import contextlib
import socket
import subprocess
import threading

from facility import eventually, free_port


class Cable:
    """Replies can be held back or garbled, one request stalled or lost, and the plug pulled."""

    def __init__(self, target_port, pty=None, echoes=False):
        """With `echoes`, it returns what the bench sends, as many RS-485 adapters do."""
        self.echoes = echoes
        self.target_port, self.pty, self.port = target_port, pty, free_port()
        self.flowing = threading.Event()
        self.sockets, self.socat = [], None
        self.garbling = self.late = False
        self.requests, self.caught, self.trap = [], [], None
        self.ignores = lambda _request: False
        self.unstalled = threading.Event()
        self.mend()

    def stall(self, part):
        """The next request that has `part` waits for `mend`, with all behind it on its connection."""
        self.unstalled.clear()
        self.trap = part, lambda data: self.unstalled.wait() and data

    def lose(self, part):
        self.trap = part, lambda _data: b""

    def break_at(self, part):
        def fail(_data):
            raise ConnectionResetError

        self.trap = part, fail

    def hold(self):
        self.flowing.clear()

    def deliver_with_the_next_request(self):
        self.late = True

    def garble(self):
        self.garbling = True

    def unplug(self):
        plugged, self.sockets = self.sockets, []
        for each in plugged:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        if socat := self.socat:
            self.socat = None
            socat.kill()
            socat.wait()
            self.pty.unlink(missing_ok=True)
        self.flowing.set()

    def mend(self):
        self.garbling = self.late = False
        self.flowing.set()
        self.unstalled.set()
        if self.sockets:
            return
        listener = socket.create_server(("127.0.0.1", self.port))
        self.sockets.append(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        if self.pty:
            ends = [f"pty,link={self.pty},raw,echo=0", f"tcp:127.0.0.1:{self.port},nodelay"]
            self.socat = subprocess.Popen(["socat", *ends])
            eventually(self.pty.exists)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                far = socket.create_connection(("127.0.0.1", self.target_port))
                self.sockets += [near, far]
                for ends in [(near, far, self._request, self.echoes), (far, near, self._reply)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, treat, echoes=False):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if echoes:
                    source.sendall(data)
                sink.sendall(treat(data))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def _request(self, data):
        if self.late:
            self.late = False
            self.flowing.set()
        self.requests.append(data)
        if (trap := self.trap) and trap[0] in data:
            self.trap = None
            self.caught.append(data)
            return trap[1](data)
        return b"" if self.ignores(data) else data

    def _reply(self, data):
        self.flowing.wait()
        return b"\xf7\x00?\xfe garbage\r\n" if self.garbling else data
