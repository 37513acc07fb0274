"""SiLA 2, EPICS and Tango. Their servers search and send beacons, so they get a network that has
nothing but loopback. The tests themselves are in `control_systems.py`.
"""

import subprocess
import sys
from pathlib import Path


def test_in_a_network_of_their_own(tmp_path):
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    tests = ["--basetemp", tmp_path / "inner", Path(__file__).with_name("control_systems.py")]
    with_loopback = ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]
    # With process ids of their own, no server outlives the test.
    namespaces = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    alone = ["unshare", *namespaces, *with_loopback]
    subprocess.run([*alone, *pytest, *tests], timeout=900, check=True)
