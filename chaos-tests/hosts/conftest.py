import signal

import pytest
from facility import Facility
from network import Host, Network

# The first process of a namespace ignores any signal that it does not handle.
signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    return Network(tmp_path_factory.mktemp("hosts"))


@pytest.fixture(scope="session")
def deployed(network):
    facility = Facility(network)
    try:
        facility.deploy()
        yield facility
    finally:
        for host in facility.hosts.values():
            host.switch_off()


@pytest.fixture
def facility(deployed):
    """One facility serves every test, and each finds it sound."""
    deployed.until_sound()
    yield deployed
    for name, host in deployed.hosts.items():
        print(f"--- {name}", *host.started[-1].said().splitlines()[-30:], sep="\n")


@pytest.fixture
def new_host(network):
    """Makes hosts that last for one test."""
    hosts = []

    def new_host(name, **options):
        hosts.append(Host(network, name, **options))
        return hosts[-1]

    yield new_host
    for host in hosts:
        host.switch_off()
