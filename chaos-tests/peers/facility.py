"""A facility with its default settings, for a comparison to run against."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def facility(folder: Path, *options: str) -> Iterator[None]:
    """While it runs, `labfabric.connect()` reaches it as an agent."""
    up = [os.environ["LABFABRIC"], "up", "--json", "--port", "0", "--dir", str(folder), *options]
    with subprocess.Popen(up, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        try:
            url = json.loads(process.stdout.readline())["url"]
            os.environ.update(MHS_ENDPOINTS=url, MHS_TOKEN_FILE=str(folder / "agent.token"))
            yield
        finally:
            process.terminate()
