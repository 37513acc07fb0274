"""A facility that is being watched, and an operator who gives it something to show."""

import contextlib
import http.client
import json
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[2]


def soon(probe):
    """The first true result of `probe`. A failed assertion in it counts as false until the end."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(AssertionError, OSError):
            if result := probe():
                return result
        time.sleep(0.2)
    result = probe()
    assert result
    return result


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def fetch(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(address, timeout=90)
    with contextlib.closing(connection):
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


class Watched:
    def __init__(self, folder):
        self.folder = folder
        self.layout = json.loads((folder / "facility.json").read_text())
        self.members = [urlsplit(it["url"]).netloc for it in self.layout["controls"]]
        self.session = self.rpc("mhs.session.open", ttl_s=600)["session_id"]

    def bearer(self, role):
        return "Bearer " + Path(self.layout["token_files"][role]).read_text().strip()

    def post(self, path, method, params, **headers):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers |= {"Authorization": self.bearer("operator"), "Content-Type": "application/json"}
        return json.loads(fetch(self.members[0], path, json.dumps(request), **headers)[1])

    def rpc(self, method, headers=None, **params):
        answer = self.post("/mhs/v1/rpc", method, params, **(headers or {}))
        return answer.get("result") or answer["error"]["data"]

    def act(self, method, device, **params):
        return self.rpc(
            method,
            session_id=self.session,
            device_id=f"mhs://demo/{device}",
            command_id="0" + secrets.token_hex(13).upper()[1:],
            deadline_ms=60_000,
            **params,
        )

    def set_voltage(self, volts, **params):
        patch = {"voltage": volts}
        return self.act("mhs.resource.write", "b1/psu", resource_id="output", patch=patch, **params)

    def metrics(self, query=""):
        status, text = fetch(
            self.members[0], f"/metrics{query}", Authorization=self.bearer("viewer")
        )
        assert status == 200, text
        return text


@contextlib.contextmanager
def watched(folder, controls=1, benches=1, **variables):
    size = f"--port 0 --controls {controls} --benches {benches} --json".split()
    inherited = {name: it for name, it in os.environ.items() if not name.startswith("OTEL_")}
    argv = [os.environ["LABFABRIC"], "up", "--dir", folder, *size]
    with subprocess.Popen(argv, env=inherited | variables, stdout=subprocess.PIPE) as up:
        try:
            assert b"mhs_ready" in up.stdout.readline()
            yield Watched(folder)
        finally:
            up.terminate()
