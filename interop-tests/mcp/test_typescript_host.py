"""The official TypeScript client, on stdio and over HTTP. `host.mjs` has its steps."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_it_lists_reads_doses_is_refused_follows_cancels_and_stops(facility, transport, tmp_path):
    # Node looks for an import beside the script.
    script = shutil.copy(Path(__file__).with_name("host.mjs"), tmp_path)
    (tmp_path / "node_modules").symlink_to(os.environ["MCP_NODE_MODULES"])
    before = [facility.state(pump)["doses"] for pump in ("b1/pump", "b2/pump")]
    subprocess.run(
        ["node", script, transport, facility.urls[-1]],
        env={**os.environ, "MHS_TOKEN": facility.token("agent")},
        check=True,
        timeout=180,
    )
    assert facility.state("b1/pump") == {"doses": before[0] + 2, "running": False}
    assert facility.state("b2/pump") == {"doses": before[1] + 1, "running": False}
    facility.reset("b2/pump")
