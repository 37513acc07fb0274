"""`labfabric run`, its ledger, and the check of a ledger against the record."""

import hashlib
import json
import signal
import sys

import pytest
from facility import PATIENCE_S, REPOSITORY, dose, eventually
from stand_in import DROP

OPENING = "import labfabric, sys\nlab = labfabric.connect()\n"
WRITE = "lab.session('b1/register')['register'].write"


def write_script(folder, body):
    (folder / "script.py").write_text(OPENING + body)
    return "script.py"


def ledger_in(folder):
    [file] = (folder / ".mhs-run").iterdir()
    return json.loads(file.read_text())


def verifier(facility, folder):
    """Exports the record, and gives a function that checks a ledger against it."""
    export = facility.command("operator", "evidence", "export", "--out", "all.jsonl", cwd=folder)
    assert export.returncode == 0, export.stderr

    def verify(ledger):
        (folder / "ledger.json").write_text(json.dumps(ledger))
        words = ["all.jsonl", "--trust", facility.layout["ca_file"], "--ledger", "ledger.json"]
        done = facility.command("viewer", "evidence", "verify", "--json", *words, cwd=folder)
        return done.returncode, json.loads(done.stdout)

    return verify


def test_the_example_runs_on_three_benches_and_its_ledger_is_in_the_record(
    facility, operator, tmp_path
):
    session = operator.session("b3/pump", "b2/psu", "b1/laser")
    doses = session["pump"].read()["doses"]
    script = REPOSITORY / "examples/experiment/experiment.py"
    run = facility.start("agent", "run", script, cwd=tmp_path)

    def next_request():
        assert run.poll() is None, run.log.read_text()
        return operator.call("x-fabric.approvals.list")["approvals"]

    [request] = eventually(next_request)
    assert session["laser"].read()["power"] != request["input"]["power"]
    words = ["approvals", "approve", request["approval_id"]]
    assert facility.command("operator", *words, cwd=tmp_path).returncode == 0
    assert run.wait(PATIENCE_S) == 0, run.log.read_text()

    assert "approved by operator:local" in run.log.read_text()
    assert session["pump"].read()["doses"] == doses + 1
    assert dict(session["psu"].read()) == {"voltage": 1.5, "enabled": False, "tripped": False}
    assert session["laser"].read()["power"] == 0
    ledger = ledger_in(tmp_path)
    devices = [it["device_id"].removeprefix("mhs://demo/") for it in ledger["receipts"]]
    assert devices == [
        "b1/stage",
        "b2/psu",
        "b3/pump",
        "b1/laser",
        "b3/thermo",
        "b1/laser",
        "b2/psu",
    ]
    labelled = {it.receipt_id for it in operator.search(labels={"run_id": ledger["run_id"]})}
    assert labelled >= set(ledger["receipt_ids"])
    code, verdict = verifier(facility, tmp_path)(ledger)
    assert (code, verdict["ledger"]) == (0, {"checked": 7, "pending": 0, "outcome": "completed"})


def test_a_script_from_another_system_runs_as_python_would_run_it(facility, tmp_path):
    folder = tmp_path / "my scripts é"
    folder.mkdir()
    (folder / "beside.py").write_text("VALUE = 12\n")
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder is not on the path')")
    (tmp_path / "token").symlink_to(facility.layout["token_files"]["agent"])
    body = f"import os\nos.chdir('/')\n{OPENING}from beside import VALUE\n"
    body += (
        f"if __name__ == '__main__':\n    print(sys.argv[1:])\n    {WRITE}({{'value': VALUE}})\n"
    )
    source = ("\ufeff" + body.replace("\n", "\r\n")).encode()
    (folder / "a b.py").write_bytes(source)

    words = ["--json", "--token-file", "token", "my scripts é/a b.py", "--json", "--", "x y"]
    done = facility.command("viewer", "run", *words, cwd=tmp_path)
    assert done.returncode == 0 and "['--json', '--', 'x y']" in done.stderr, done.stderr
    printed = json.loads(done.stdout)
    assert printed.pop("file") == str(tmp_path / f".mhs-run/{printed['run_id']}.json")
    assert printed == ledger_in(tmp_path)
    assert printed["script_sha256"] == hashlib.sha256(source).hexdigest()
    assert [it["endpoint_id"] for it in printed["endpoints"]] == ["mhs://demo"]
    assert [it["status"] for it in printed["receipts"]] == ["completed"]


@pytest.mark.parametrize(
    ("body", "exit_code", "outcome", "saying"),
    [
        (f"{WRITE}({{'value': 1e12}})", 1, "rejected", "EnvelopeViolation"),
        ("1 / 0", 1, "error", 'script.py", line 3'),
        ("def (", 1, "error", "SyntaxError"),
        ("sys.exit(7)", 7, "exited", "exited"),
        ("sys.exit('no sample')", 1, "exited", "no sample"),
        ("sys.exit()", 0, "completed", "completed"),
        ("labfabric.connect(sys.argv[1]).hello()", 3, "error", "no endpoint answered"),
        ("labfabric.connect(token='wrong').hello()", 4, "error", "UNAUTHENTICATED"),
        ("lab.call('mhs.safety.reset')", 4, "error", "never resets"),
    ],
)
def test_the_exit_code_and_the_ledger_say_how_it_ended(
    facility, tmp_path, dead_url, body, exit_code, outcome, saying
):
    done = facility.command("agent", "run", write_script(tmp_path, body), dead_url, cwd=tmp_path)
    ledger = ledger_in(tmp_path)
    assert (done.returncode, ledger["exit_code"]) == (exit_code, exit_code), done.stderr
    assert (ledger["outcome"], ledger["lost"]) == (outcome, [])
    assert saying in done.stderr


def test_a_lost_answer_is_in_the_ledger(facility, tmp_path, stand_in):
    script = write_script(tmp_path, "lab.call('mhs.command', {'command_id': 'C'})")
    done = facility.command("agent", "run", "-e", stand_in(DROP).url, script, cwd=tmp_path)
    [lost] = ledger_in(tmp_path)["lost"]
    assert (done.returncode, lost["command_id"], lost["may_have_effect"]) == (3, "C", True)


def test_nothing_runs_unless_the_script_the_sdk_and_the_ledger_are_usable(facility, tmp_path):
    (tmp_path / "wide.py").write_text("print(1)", encoding="utf-16")
    (tmp_path / ".mhs-run").touch()
    (tmp_path / "bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S -E "$@"\n')
    (tmp_path / "bare").chmod(0o755)
    script = write_script(tmp_path, "print('ran')")
    for words, cause in [
        (["missing.py"], "cannot read missing.py"),
        (["wide.py"], "UTF-16"),
        ([script], "cannot write the ledger"),
        (["--python", "./bare", script], "No module named 'labfabric'"),
    ]:
        done = facility.command("agent", "run", *words, cwd=tmp_path)
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_the_work(facility, operator, tmp_path, number):
    pump = operator.session("b3/pump")["pump"]
    script = write_script(tmp_path, f"lab.session('b3/pump')['pump'].call('pump', {dose(100)})")
    run = facility.start("agent", "run", script, cwd=tmp_path)
    eventually(lambda: pump.read()["running"])
    run.send_signal(number)
    assert run.wait(PATIENCE_S) == 130
    assert pump.read()["running"] is False
    ledger = ledger_in(tmp_path)
    assert (ledger["outcome"], ledger["lost"]) == ("interrupted", [])
    assert [it["status"] for it in ledger["receipts"]] == ["cancelled"]


def test_work_that_a_script_leaves_running_is_cancelled_and_recorded(facility, tmp_path):
    script = write_script(tmp_path, f"lab.session('b3/pump')['pump'].start('pump', {dose(100)})")
    assert facility.command("agent", "run", script, cwd=tmp_path).returncode == 0
    assert [it["status"] for it in ledger_in(tmp_path)["receipts"]] == ["cancelled"]


def test_a_killed_run_leaves_a_ledger_that_leads_to_its_receipts(facility, operator, tmp_path):
    body = f"{WRITE}({{'value': 1}})\nimport signal\nsignal.raise_signal(signal.SIGKILL)"
    facility.command("agent", "run", write_script(tmp_path, body), cwd=tmp_path)
    ledger = ledger_in(tmp_path)
    assert ledger["outcome"] == "unclosed"
    assert len(list(operator.search(labels={"run_id": ledger["run_id"]}))) == 1


def test_a_ledger_that_differs_from_the_record_does_not_verify(facility, tmp_path):
    script = write_script(tmp_path, f"{WRITE}({{'value': 1e12}}, check=False)")
    assert facility.command("agent", "run", script, cwd=tmp_path).returncode == 0
    ledger, verify = ledger_in(tmp_path), verifier(facility, tmp_path)
    assert verify(ledger)[0] == 0

    def reasons(endpoints=ledger["endpoints"], **change):
        receipts = [ledger["receipts"][0] | change]
        code, verdict = verify(ledger | {"endpoints": endpoints, "receipts": receipts})
        assert (code, verdict["valid"]) == (1, False)
        return verdict["error"]["data"]["reasons"]

    assert reasons(status="completed") == ["mismatched_receipts"]
    assert reasons(receipt_id=ledger["run_id"]) == ["missing_receipts"]
    elsewhere = reasons(endpoints=[], endpoint_id="mhs://other")
    assert elsewhere == ["endpoint_not_in_ledger", "no_receipts_for_endpoint"]
    assert verify(ledger | {"ledger_version": 2})[0] == 2
    record = tmp_path / "all.jsonl"
    record.write_text(record.read_text().replace('"rejected"', '"completed"'))
    assert reasons() == ["chain_invalid"]
