import labfabric
import pytest
from stand_in import result


def test_a_record_that_lacks_a_bench_does_not_end_as_if_it_were_whole(stand_in):
    page = result(receipts=[], **{"x-fabric": {"more": False, "pending": ["b2"], "seals": []}})
    with labfabric.connect(stand_in(page).url) as client:
        with pytest.raises(labfabric.MhsError, match="b2 could not be asked") as raised:
            list(client.evidence())
        assert raised.value.code == "MHS.EVIDENCE.TRUNCATED"
        assert list(client.evidence(partial=True)) == []


@pytest.mark.parametrize(
    ("reach", "says"),
    [({"pending": ["b2"]}, "b2 could not be asked"), ({"stale": True}, "has no leader")],
)
def test_a_search_that_may_have_missed_receipts_does_not_end_as_if_it_had_not(
    stand_in, reach, says
):
    page = result(receipts=[], cursor=None, **reach)
    with labfabric.connect(stand_in(page).url) as client:
        with pytest.raises(labfabric.MhsError, match=says) as raised:
            list(client.search())
        assert raised.value.code == "MHS.EVIDENCE.TRUNCATED"
        assert list(client.search(partial=True)) == []
