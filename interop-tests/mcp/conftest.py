import json
import os
import subprocess
from pathlib import Path

import httpx2
import pytest


class Facility:
    """What a host is given, and an operator's view from outside MCP."""

    def __init__(self, folder):
        self.binary = os.environ["LABFABRIC"]
        self.layout = json.loads((folder / "facility.json").read_text())
        self.urls = [member["url"] for member in self.layout["controls"]]

    def token(self, role):
        return Path(self.layout["token_files"][role]).read_text().strip()

    def rpc(self, method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"Authorization": f"Bearer {self.token('operator')}"}
        url = f"{self.urls[0]}/mhs/v1/rpc"
        answer = httpx2.post(
            url, json=request, headers=headers, timeout=120, trust_env=False
        ).json()
        assert "result" in answer, answer
        return answer["result"]

    def state(self, device):
        """The device's first resource, as its instrument reports it."""
        session = self.rpc("mhs.session.open", device_ids=[f"mhs://demo/{device}"])["session_id"]
        manifest = self.rpc(
            "mhs.devices.get", device_id=f"mhs://demo/{device}", include_state=False
        )
        resource = manifest["resources"][0]["resource_id"]
        read = self.rpc(
            "mhs.resource.read", session_id=session, resource_id=resource, deadline_ms=60_000
        )
        return read["state"]

    def reset(self, device):
        session = self.rpc("mhs.session.open", device_ids=[f"mhs://demo/{device}"])["session_id"]
        receipt = self.rpc("mhs.safety.reset", session_id=session, deadline_ms=60_000)
        assert receipt["status"] == "completed", receipt


@pytest.fixture(scope="module")
def facility(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp") / "lab"
    argv = [
        os.environ["LABFABRIC"],
        "up",
        "--dir",
        folder,
        "--port",
        "0",
        "--benches",
        "2",
        "--json",
    ]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as up:
        try:
            assert b"mhs_ready" in up.stdout.readline()
            yield Facility(folder)
        finally:
            up.terminate()


@pytest.fixture
def anyio_backend():
    return "asyncio"
