"""A real `labfabric up`, whose members a test may kill and start again."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import labfabric

REPOSITORY = Path(__file__).parents[3]
#: Only a failing test waits this long.
PATIENCE_S = 90


def eventually(probe):
    """The probe's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def dose(seconds):
    return {"volume": 10 * seconds, "flow_rate": 10, "direction": "forward"}


class Facility:
    def __init__(self, folder):
        self.binary = os.path.abspath(os.environ["LABFABRIC"])
        self.folder = folder
        self.processes = []

    def open(self):
        up = self.spawn([self.binary, "up", "--port", "0", "--json", "--dir", self.folder / "lab"])
        eventually(lambda: up.poll() is not None or "mhs_ready" in up.log.read_text())
        assert up.poll() is None, up.log.read_text()
        self.layout = json.loads((self.folder / "lab/facility.json").read_text())
        self.members = self.layout["controls"]
        self.urls = [member["url"] for member in self.members]

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def spawn(self, argv, **options):
        """Starts a program with its output in the file `.log`."""
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        process.log = log
        self.processes.append(process)
        return process

    def connect(self, role, urls=None):
        return labfabric.connect(urls or self.urls, token_file=self.layout["token_files"][role])

    def environment(self, role):
        return os.environ | {
            "MHS_ENDPOINTS": ",".join(self.urls),
            "MHS_TOKEN_FILE": self.layout["token_files"][role],
            "LABFABRIC_PYTHON": sys.executable,
        }

    def command(self, role, *words, cwd):
        """Runs the binary to its end."""
        return subprocess.run(
            [self.binary, *words],
            env=self.environment(role),
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            check=False,
        )

    def start(self, role, *words, cwd):
        return self.spawn([self.binary, *words], env=self.environment(role), cwd=cwd)

    @contextlib.contextmanager
    def killed(self, member):
        os.kill(member["pid"], signal.SIGKILL)
        try:
            yield
        finally:
            member["pid"] = self.spawn(member["argv"]).pid
            self.until_whole()

    @contextlib.contextmanager
    def frozen(self, member):
        os.kill(member["pid"], signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(member["pid"], signal.SIGCONT)
            self.until_whole()

    def until_whole(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def is_ready(url):
            with contextlib.suppress(OSError, labfabric.MhsError):
                direct.open(f"{url}/readyz", timeout=5).close()
                with self.connect("operator", [url]) as client:
                    return all(it["linked"] for it in client.call("x-fabric.status")["benches"])

        eventually(lambda: all(map(is_ready, self.urls)))
