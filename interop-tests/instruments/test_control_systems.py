"""SiLA 2, EPICS and Tango. Their servers search and send beacons, so each gets a network that has
nothing but loopback. The tests themselves are in `control_systems.py`.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

KINDS = ["sila", "channel-access", "pv-access", "tango"]


def run_alone(kind, folder):
    # With process ids of its own, no server outlives the run.
    namespaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    with_loopback = ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]
    tests = [Path(__file__).with_name("control_systems.py"), "-k", kind, "--basetemp", folder]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    return subprocess.run(
        ["unshare", *namespaces, *with_loopback, *command],
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Those that were selected. They mostly wait for timeouts, so they run side by side."""
    own = [it for it in request.session.items if it.path == request.path]
    kinds = [it.callspec.params["kind"] for it in own]
    with ThreadPoolExecutor(len(kinds)) as pool:
        yield {it: pool.submit(run_alone, it, tmp_path_factory.mktemp(it)) for it in kinds}


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_the_shared_suite_and_its_own_tests(runs, kind):
    ended = runs[kind].result()
    print(ended.stdout, ended.stderr)
    assert ended.returncode == 0
