"""What becomes of lewis's bath when the MCP host that switched it on is killed."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
from test_julabo import eventually
from test_walking_away import Lab

# The official client. The shell only notes the server's process id, and then becomes the server.
HOST = """import anyio, sys
from mcp import Client, StdioServerParameters

async def main():
    noting_its_id = ["-c", 'echo $$ >server.pid && exec "$@"', "sh", *sys.argv[1:]]
    async with Client(StdioServerParameters(command="sh", args=noting_its_id)) as client:
        switch_on = {"device_id": "b1/julabo", "patch": {"circulating": True}}
        result = await client.call_tool("mhs__write", switch_on)
        print(result.content[0].text.splitlines()[-1], flush=True)
        await anyio.sleep(600)

anyio.run(main)
"""


@pytest.mark.parametrize(
    ("kills_server", "cause"),
    [(False, "has gone"), (True, "expired")],
    ids=["the host alone", "with its server"],
)
def test_a_killed_host_leaves_the_bath_off(
    start: Callable[..., Path], tmp_path: Path, kills_server: bool, cause: str
) -> None:
    lab = Lab(start, tmp_path)
    token_file = json.loads((tmp_path / "lab/facility.json").read_text())["token_files"]["agent"]
    server = [os.environ["LABFABRIC"], "mcp", "--endpoint", lab.url, "--token-file", token_file]
    argv = [sys.executable, "-c", HOST, *server]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as host:
        try:
            assert "b1/julabo is on, and holds while this host is connected" in next(host.stdout)
            assert lab.is_on() and "owned by agent:demo" in lab.run("status", "julabo")
            if kills_server:
                os.kill(int((tmp_path / "server.pid").read_text()), signal.SIGKILL)
        finally:
            host.kill()
    eventually(lambda: not lab.is_on())
    eventually(lambda: cause in lab.run("status", "julabo"))
