import contextlib
import itertools

import pytest
from facility import Facility

NUMBERS = itertools.count(1)


@pytest.fixture(scope="module")
def running_facility(tmp_path_factory):
    """It ends with each file, because idle processes slow the tests of the other files."""
    with contextlib.closing(Facility(tmp_path_factory.mktemp("Labor für Öfen"), controls=3)) as it:
        yield it


@pytest.fixture
def facility(running_facility):
    """The test's devices are removed after it."""
    seen = len(running_facility.log.read_text())
    yield running_facility
    print(running_facility.log.read_text()[seen:][-4000:])
    running_facility.clear()


@pytest.fixture
def name():
    """A device's latch and history outlast it, so each test has a name of its own."""
    return f"oven{next(NUMBERS)}"


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
