import pytest
from signing_in import Lab, Provider, Terminal


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with Provider.start(tmp_path_factory.mktemp("provider")) as provider:
        yield provider


@pytest.fixture(scope="module")
def lab(tmp_path_factory, provider):
    with Lab.up(tmp_path_factory.mktemp("sign_in") / "lab", provider) as lab:
        yield lab


@pytest.fixture
def terminal(tmp_path, provider):
    return Terminal(tmp_path, provider)
