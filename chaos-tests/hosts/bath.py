"""A Julabo bath on a pty. Its own log of what it was told is the judge."""

import os
import threading
import tty


class Bath:
    def __init__(self):
        # Holding the bench's end open keeps the line alive while the bench restarts.
        self.line, self.bench_end = os.openpty()
        tty.setraw(self.bench_end)
        self.port = os.ttyname(self.bench_end)
        self.state = {"SP_00": "20.00", "PV_00": "21.5", "MODE_05": "0"}
        self.setpoints_received = []
        threading.Thread(target=self.serve, daemon=True).start()

    @property
    def is_circulating(self):
        return self.state["MODE_05"] == "1"

    def serve(self):
        unread = b""
        while received := os.read(self.line, 1024):
            *commands, unread = (unread + received).split(b"\r")
            for command in commands:
                if reply := self.obey(*command.decode().split()):
                    os.write(self.line, f"{reply}\r\n".encode())

    def obey(self, command, value=None):
        if command == "VERSION":
            return "JULABO FP50"
        direction, _, register = command.partition("_")
        if direction == "IN":
            return self.state[register]
        self.state[register] = value
        if register == "SP_00":
            self.setpoints_received.append(float(value))
        return None
