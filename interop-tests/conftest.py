import contextlib
import os
import signal
import subprocess

import pytest

# No test may find the facility that the user's own `labfabric login` remembers.
os.environ["LABFABRIC_LOGIN"] = "/nonexistent/login.json"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker and its fixtures, as do files that name the same `GROUP`.

    Claims share none, and each takes minutes.
    """
    for item in items:
        if item.path.name != "test_claims.py":
            group = getattr(item.module, "GROUP", item.path.stem)
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
def start(tmp_path):
    """Starts a program with its output in a file, and ends its whole group after the test."""
    started = []

    def start(name, *argv):
        log = tmp_path / f"{name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        started.append((process, log))
        return log

    yield start
    for process, log in reversed(started):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"--- {log.name}", *log.read_text().splitlines()[-20:], sep="\n")
