"""Cells that are run again, and the command line's spellings."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import labfabric
import pytest
from labfabric import times

CELL = """
lab = facility.connect(role)
clients.append(lab)
session = lab.session(*devices)
lease = session.lease()
"""


@pytest.fixture
def notebook(facility):
    """Runs a cell as a kernel does: as top-level code, in one namespace."""
    names = {"facility": facility, "clients": []}

    def run(cell, *devices, role="agent"):
        names.update(role=role, devices=devices)
        exec(cell, names)  # noqa: S102
        return names

    yield run
    for client in reversed(names["clients"]):
        client.close()


def test_a_cell_that_is_run_again_takes_its_lease_over_with_its_outputs(notebook, operator):
    first = notebook(CELL + "session['psu'].write({'enabled': True})", "b3/psu")["lease"].id
    for cell in (CELL, "lease = session.lease()"):
        names = notebook(cell, "b3/psu")
        assert names["lease"].id == first
    supply = operator.session("b3/psu")["psu"]
    assert supply.status()["output"]["state"] == "owned"
    assert names["session"]["psu"].write({"enabled": True}).status == "completed"
    names["session"].abandon("the notebook is done")
    assert not supply.read()["enabled"] and not supply.status().get("lease")


def test_closing_an_earlier_cells_session_never_drops_a_lease_in_silence(notebook):
    first, second, third = (notebook(CELL, "b3/register")["session"] for _ in range(3))
    second.close()
    assert third["register"].status()["lease"]
    first.close()
    with pytest.raises(labfabric.LeaseConflict):
        third["register"].write({"value": 1})


def test_a_cell_that_is_edited_or_whose_lease_was_broken_gets_a_new_one(notebook, operator):
    notebook(CELL, "b3/register")
    wider = notebook(CELL, "b3/register", "b3/world")["lease"]
    assert len(wider.device_ids) == 2
    operator.call("x-fabric.leases.break", {"lease": wider.id, "reason": "my turn"})
    names = notebook(CELL, "b3/register", "b3/world")
    assert names["session"]["register"].write({"value": 1}).status == "completed"


def test_a_lease_still_keeps_out_its_own_cell_a_thread_and_another_token(notebook, agent):
    with pytest.raises(labfabric.LeaseConflict):
        notebook(CELL + "lab.session(*devices).lease()", "b3/register")
    with pytest.raises(labfabric.LeaseConflict):
        notebook(CELL, "b3/register", role="operator")
    with ThreadPoolExecutor() as threads, pytest.raises(labfabric.LeaseConflict):
        threads.submit(agent.session("b3/register").lease).result()


def test_times_are_spelt_as_on_the_command_line():
    for ago in ("8h", "480m", timedelta(hours=8)):
        then = datetime.fromisoformat(times.instant(ago))
        age = datetime.now(UTC) - then
        assert timedelta(hours=8) <= age < timedelta(hours=8, minutes=5)
    for day in ("2026-01-31", date(2026, 1, 31), "2026-01-31T01:00:00+01:00"):
        assert datetime.fromisoformat(times.instant(day)) == datetime(2026, 1, 31, tzinfo=UTC)
    for wrong in ("2026", "-8h", "yesterday", "", 8, "9" * 30 + "d"):
        with pytest.raises(labfabric.RequestError):
            times.instant(wrong)


def test_short_names_and_times_ago_work_in_every_call(agent):
    with agent.session("b1/register", ttl_s="2m") as session:
        written = session["register"].write({"value": 4})
    short = {"device": "b1/register", "capability_id": "configure"}
    assert next(agent.search(since="8h", **short)).receipt_id == written.receipt_id
    assert not list(agent.search(until="8h", **short))
    assert next(agent.search(device="control")).device_id == "mhs://demo/control"
    assert len(agent.devices(capability="pump")) == 3
    assert agent.call("mhs.devices.get", {"device_id": "b1/psu"})["device_id"].endswith("b1/psu")


def test_a_ramp_reports_progress_and_a_cancelled_one_says_how_far_it_got(agent):
    with agent.session("b3/psu") as session:
        supply, seen = session["psu"], []
        start = supply.read()["voltage"]
        with pytest.raises(labfabric.EnvelopeViolation, match="a ramp takes"):
            supply.write({"voltage": start + 2.5})
        supply.write({"voltage": start + 2.5}, ramp=True, on_progress=seen.append)
        assert supply.read()["voltage"] == pytest.approx(start + 2.5) and seen
        supply.write({"enabled": True})
        ended = supply.start("configure", {"voltage": 12}, over="10m").cancel()
        assert ended.status == "cancelled" and not supply.read()["enabled"]
        assert ended.output["reached"]["voltage"] == pytest.approx(start + 2.5, abs=2)
        supply.write({"voltage": start}, ramp=True)
