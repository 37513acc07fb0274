"""What the EPICS adapter concludes from a record after a put."""

import pytest
from labfabric.adapter import Failed
from labfabric.systems.epics.record import Record


def put(sent: float, then_holds: float) -> None:
    Record(then_holds, severity=0, alarm="", limits=(0, 100)).check_not_clamped(sent)


def test_a_put_past_the_limits_fails_unless_the_record_took_it() -> None:
    with pytest.raises(Failed, match="clamped 110"):
        put(110, then_holds=100)
    # A motor record keeps its former target.
    with pytest.raises(Failed, match="did not take 110"):
        put(110, then_holds=40)
    put(110.1, then_holds=110.099998)
    put(50, then_holds=0)
