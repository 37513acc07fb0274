"""Each claim of the project's registry is earned again. `registry/renew` keeps these reports."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import compatibility
import pytest
from facility import SDK, Facility, labfabric, succeed
from simulators import Sinstrument, julabo, linkam

ROOT = Path(__file__).parents[2]
INDEX = ROOT / "registry/index"


@pytest.fixture
def earn(tmp_path):
    def earn(*arguments, profile=None):
        file = tmp_path / "report.json"
        environment = os.environ | {"PYTHONPATH": str(SDK)}
        ended = labfabric("conform", *arguments, "--out", file, env=environment, timeout=900)
        print(ended.stdout, ended.stderr)
        report = json.loads(file.read_text())
        assert [it["id"] for it in report["tests"] if it["status"] == "fail"] == []
        if os.environ.get("RENEW_CLAIMS"):
            about = ["--profile", profile, "--license", "Apache-2.0"] if profile else []
            succeed("registry", "add", INDEX, file, *about)
        records = [json.loads(it.read_text()) for it in INDEX.glob("records/claim-*.json")]
        (claim,) = (it for it in records if it["subject"]["id"] == report["subject"]["id"])
        filed = json.loads((INDEX / claim["report_url"]).read_text())
        assert report["level_achieved"] == filed["level_achieved"]
        assert not profile or report["subject"] == filed["subject"], "run registry/renew"
        return report

    return earn


def test_a_facility_reaches_cl4_and_passes_the_optional_tests(earn, tmp_path):
    with contextlib.closing(Facility(tmp_path, controls=3)) as facility:
        where = ["-e", facility.url, "--token-file", facility.token_file]
        succeed("write", "b1/register", "value=7", *where)
        succeed("evidence", "export", "--out", facility.file.with_name("past.jsonl"), *where)
        facility.entries = {
            "fuse": 'virtual = "fuse"',
            "past": 'replay = { evidence = "past.jsonl", device = "mhs://demo/b1/register" }',
        }
        facility.reload()
        agent = ["--token-file", facility.layout["token_files"]["agent"]]
        report = earn("-e", facility.url, *agent, "--approver-token-file", facility.token_file)
        assert (report["profile"], report["level_achieved"]) == ("MHS-Sim", "CL4")
        # TPT-020 only measures speed, and warns on a busy machine.
        assert {it["id"] for it in report["tests"] if it["status"] != "pass"} <= {"TPT-020"}
        for member in facility.layout["controls"]:
            assert facility.rpc("mhs.conformance.report", url=member["url"]) == report


@pytest.mark.parametrize("profile", ["psu", "pump"])
def test_a_profile_with_its_own_simulator(earn, profile):
    assert earn(profile, profile=profile)["level_achieved"] == "CL3"


@pytest.mark.parametrize("profile", ["julabo", "linkam-t95", "pace", "cryocon"])
def test_a_profile_with_anothers_simulator(earn, profile, start, tmp_path):
    simulator = {
        "julabo": lambda: julabo(start),
        "linkam-t95": lambda: linkam(start),
        "pace": lambda: Sinstrument(start, tmp_path, "Pace", "gepace"),
        "cryocon": lambda: Sinstrument(start, tmp_path, "CryoCon", "cryocon"),
    }[profile]()
    earn(profile, simulator.address, "--simulator", simulator.name, profile=profile)


def test_the_example_adapter(earn, start, tmp_path):
    manifest = Path(shutil.copytree(ROOT / "examples/adapter", tmp_path / "adapter"), "bath.toml")
    succeed("keygen", tmp_path / "author.key")
    succeed("adapter", "sign", manifest, "--key", tmp_path / "author.key")
    bath = julabo(start)
    earn(manifest, bath.address, "--simulator", bath.name, profile=manifest)


def test_the_index_is_built_and_the_matrix_is_written_from_it(tmp_path):
    succeed("registry", "verify", INDEX)
    rebuilt = succeed("registry", "build", shutil.copytree(INDEX, tmp_path / "index"), "--json")
    published = json.loads((INDEX / "index.json").read_text())
    assert json.loads(rebuilt)["index_digest"] == published["index_digest"]
    assert compatibility.page() == (ROOT / "docs/compatibility.md").read_text()
