import labfabric
import pytest


def test_a_person_signs_the_run_that_they_reviewed(agent, operator):
    run = {"signed": 1}
    with pytest.raises(labfabric.MhsError, match="no receipt"):
        operator.sign("review", labels=run)
    register = agent.session("b1/register", labels=run)["register"]
    register.write({"value": 1})
    reviewed = operator.signatures(labels=run)["covers"]["digest"]
    register.write({"value": 2})
    with pytest.raises(labfabric.MhsError, match="now give the digest"):
        operator.sign("review", labels=run, digest=reviewed)
    with pytest.raises(labfabric.MhsError, match="only a person"):
        agent.sign("review", labels=run)

    signed = operator.sign("review", labels=run, reason="as expected")
    assert (signed["signature"]["name"], signed["covers"]["receipts"]) == ("operator:local", 2)
    assert agent.signatures(labels=run)["signatures"] == [signed]
