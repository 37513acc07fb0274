import os
import socket

import pytest
from facility import Facility
from stand_in import StandIn


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch, tmp_path):
    monkeypatch.setenv("LABFABRIC_LOGIN", str(tmp_path / "login.json"))
    for name in [name for name in os.environ if name.startswith("MHS_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def facility(tmp_path_factory):
    facility = Facility(tmp_path_factory.mktemp("facility"))
    try:
        facility.open()
        yield facility
    finally:
        facility.close()


@pytest.fixture
def agent(facility):
    with facility.connect("agent") as client:
        yield client


@pytest.fixture
def operator(facility):
    with facility.connect("operator") as client:
        yield client


@pytest.fixture
def resetting(operator):
    """Releases every stop after the test."""
    yield
    with operator.session() as session:
        for device_id in session.device_ids:
            if session[device_id].status()["estop"]["engaged"]:
                params = {"device_id": device_id, "deadline_ms": 30_000}
                assert session.call("mhs.safety.reset", params)["status"] == "completed"


@pytest.fixture
def stand_in():
    started = []

    def start(answer, tls=None):
        started.append(StandIn(answer, tls))
        return started[-1]

    yield start
    for server in started:
        server.end()


@pytest.fixture
def dead_url():
    """An address of our own at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"
