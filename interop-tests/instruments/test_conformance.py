"""The conformance suite can fail, and leaves hardware alone."""

import json

import crooked
import pytest
from facility import labfabric
from simulators import julabo


def conform(facility, url, folder, *options):
    where = ["-e", url, "--token-file", facility.token_file, "--out", folder]
    ended = labfabric("conform", "--json", *where, *options, timeout=600)
    report = json.loads(ended.stdout)
    assert (ended.returncode == 0) == (report["level_achieved"] == report["level_claimed"])
    return report


def failures(report):
    return {it["id"] for it in report["tests"] if it["status"] == "fail"}


@pytest.mark.parametrize(
    ("fault", "test", "tried", "reached"),
    [
        (crooked.loses_ids, "PROTO-004", "CL1", "CL0"),
        (crooked.forgets_command_ids, "OP-003", "CL2", "CL1"),
        (crooked.ignores_revisions, "OP-005", "CL2", "CL1"),
        (crooked.ignores_limits, "SAFE-014", "CL3", "CL2"),
        (crooked.never_latches, "SAFE-040", "CL3", "CL2"),
        (crooked.claims_to_be_certified, "SAFE-050", "CL3", "CL2"),
        (crooked.hides_refusals, "EVID-001", "CL4", "CL3"),
        (crooked.verifies_anything, "EVID-010", "CL4", "CL3"),
    ],
)
def test_a_broken_endpoint_misses_its_level(facility, tmp_path, fault, test, tried, reached):
    devices = ["--device", "b1/psu", "--device", "b1/world"]
    with crooked.crooked(facility.url, fault) as url:
        report = conform(facility, url, tmp_path, *devices, "--level", tried)
    assert test in failures(report)
    assert report["level_achieved"] == reached, failures(report)


def test_hardware_gets_no_command_unless_that_is_allowed(facility, name, start, tmp_path):
    bath = julabo(start)
    facility.add(name, f'profile = "julabo"\naddress = "{bath.address}"')
    report = conform(facility, facility.url, tmp_path, "--device", name)
    assert (report["profile"], report["level_achieved"]) == ("MHS-Device", "CL1")
    assert not failures(report)
    assert "--allow-actuation was not given" in json.dumps(report["tests"])
    assert "IN_SP_00" in bath.log.read_text()
    assert "OUT_" not in bath.log.read_text()


def test_a_stop_that_somebody_repeats_is_not_reset(facility, name, tmp_path):
    facility.entries[name] = 'virtual = "register"'
    facility.reload()
    device = {"device_id": f"mhs://demo/b1/{name}", "deadline_ms": 30_000}

    def interfere(request, pass_on):
        answer = pass_on(request)
        if "ESTOP_ENGAGED" in json.dumps(answer):
            facility.rpc("mhs.safety.estop", reason="a hand in the machine", **device)
        return answer

    with crooked.crooked(facility.url, interfere) as url:
        report = conform(facility, url, tmp_path, "--device", name, "--level", "CL3")
    (latch,) = (it for it in report["tests"] if it["id"] == "SAFE-040")
    assert "its revision moved" in latch["detail"], "which the other stop did"
    assert "somebody else has stopped" in json.dumps(report["tests"])
    assert facility.rpc("mhs.safety.status", **device)["estop"]["engaged"]
    assert "safety_reset" not in json.dumps([it["capability_id"] for it in facility.receipts(name)])


def test_reading_alone_reaches_cl1_and_a_misspelt_fixture_is_refused(facility, tmp_path):
    assert conform(facility, facility.url, tmp_path, "--read-only")["level_achieved"] == "CL1"
    (tmp_path / "f.json").write_text('[{"device": "pump", "capability": "cap.actuation.pmup.v1"}]')
    where = ["-e", facility.url, "--token-file", facility.token_file]
    ended = labfabric("conform", "--fixtures", "f.json", *where, cwd=tmp_path)
    assert ended.returncode != 0 and "b1/pump does not have" in ended.stderr
