"""A run's table, as pandas and pyarrow read it. What the script saw is the judge."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest

REPOSITORY = Path(__file__).parents[1]
SDK = str(REPOSITORY / "sdk/python/src")
sys.path.insert(0, SDK)

import labfabric

PATIENCE_S = 600
POINTS = 40
LEVEL = "b1/register.set.value [1]"
ECHO = "b2/register.value [1]"
TEMPERATURE = "b2/thermo.temperature [Cel]"


class Facility:
    def __init__(self, folder):
        self.folder = folder
        self.layout = json.loads((folder / "lab/facility.json").read_text())
        self.urls = [member["url"] for member in self.layout["controls"]]

    def connect(self, role="agent", urls=None):
        return labfabric.connect(urls or self.urls, token_file=self.layout["token_files"][role])

    def run(self, *words, role="agent", code=0):
        """Runs the binary, which must exit with `code`."""
        environment = os.environ | {
            "MHS_ENDPOINTS": ",".join(self.urls),
            "MHS_TOKEN_FILE": self.layout["token_files"][role],
            "LABFABRIC_PYTHON": sys.executable,
            "PYTHONPATH": SDK,
            "MPLBACKEND": "Agg",
        }
        done = subprocess.run(
            [os.path.abspath(os.environ["LABFABRIC"]), *map(str, words)],
            env=environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            check=False,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def save(self, name, *words, code=0):
        self.run("data", *words, "--out", name, code=code)
        return self.folder / name


@pytest.fixture(scope="module")
def facility(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    argv = [os.environ["LABFABRIC"], "up", "--dir", folder / "lab", "--port", "0", "--benches", "2"]
    with subprocess.Popen(
        [*argv, "--json"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as up:
        try:
            assert b"mhs_ready" in up.stdout.readline()
            yield Facility(folder)
        finally:
            up.terminate()


@pytest.fixture
def lab(facility):
    with facility.connect() as lab:
        yield lab


def eventually(probe):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value


@pytest.fixture(scope="module")
def swept(facility):
    """What a script saw at each point. It calls at the even ones, and reads at the odd ones."""
    seen = []
    with (
        facility.connect() as lab,
        lab.session("b1/register", labels={"run": "sweep"}) as setting,
        lab.session("b2/thermo", labels={"run": "sweep"}) as measuring,
    ):
        for n in range(POINTS):
            written = setting["register"].write({"value": n / 100})
            if n % 2:
                reading = measuring["thermo"].read()
                value, receipt_id = reading["temperature"], reading.raw["x-fabric"]["receipt_id"]
            else:
                receipt = measuring["thermo"].call("temperature")
                value, receipt_id = receipt.output["temperature"], receipt.receipt_id
            seen.append((n / 100, value, f"{written.receipt_id} {receipt_id}"))
            if n == POINTS // 2:
                measuring["thermo"].read(keep=False)
    return seen


def points(table):
    called, read = (f"b2/thermo.{it}.temperature [Cel]" for it in ("temperature", "read"))
    measured = table[called].fillna(table[read])
    return list(zip(table[LEVEL], measured, table["receipts"], strict=True))


def test_a_script_on_two_benches_has_every_pair_right_in_each_format(facility, lab, swept):
    frame = lab.data(labels={"run": "sweep"})
    assert points(frame) == swept
    assert frame.attrs["units"][LEVEL] == "1"
    assert set(frame["quality"]) == {"GOOD"} and set(frame["mode"]) == {"simulated"}
    assert (frame["started_at"] <= frame["ended_at"]).all()

    csv = facility.save("sweep.csv", "--label", "run=sweep")
    assert points(pandas.read_csv(csv)) == [
        (pytest.approx(level), pytest.approx(value), ids) for level, value, ids in swept
    ]
    parquet = facility.save("sweep.parquet", "--label", "run=sweep")
    stored = pandas.read_parquet(parquet)
    assert points(stored) == swept
    assert list(stored.columns) == list(frame.columns)
    assert list(stored["ended_at"]) == list(frame["ended_at"])
    assert stored.attrs == {"units": frame.attrs["units"], "gaps": []}
    assert (
        str(pyarrow.parquet.read_schema(parquet).field("ended_at").type) == "timestamp[ms, tz=UTC]"
    )


def test_any_member_goes_on_with_a_table_as_it_was_at_its_first_page(facility, swept):
    query, receipts = {"labels": {"run": "sweep"}, "limit": 9}, []
    for page_number in range(100):
        with facility.connect(urls=[facility.urls[page_number % 3]]) as member:
            member.call("x-fabric.data.list")  # so that it has caught up
            page = member.call("x-fabric.data.get", query)
        receipts += [row[-1] for row in page["rows"]]
        if not page["cursor"]:
            break
        query["cursor"] = page["cursor"]
    assert receipts == [ids for _, _, ids in swept]


def test_a_kept_read_is_sealed_by_its_bench(facility, swept):
    facility.run("evidence", "export", "--out", "record.jsonl", role="operator")
    facility.run("evidence", "verify", "record.jsonl", "--trust", "lab/ca.pem")
    pages = map(json.loads, (facility.folder / "record.jsonl").read_text().splitlines())
    receipts = {it["receipt_id"]: it for page in pages for it in page["receipts"]}
    _, value, ids = swept[1]
    kept = receipts[ids.split()[1]]
    assert kept["output"]["state"] == {"temperature": value}
    assert kept["x-vendor"]["fabric"]["bench"] == "b2"


def test_a_reader_gets_only_the_devices_that_it_may_read(facility, swept):
    with facility.connect("operator") as operator:
        grant = ["--principal", "agent:half", "--device", "b2/*", "--ops", "read"]
        facility.run("grants", "add", "half", *grant, role="operator")
        created = facility.run("tokens", "create", "agent:half", "--json", role="operator")
        whole = operator.data(labels={"run": "sweep"})
    with labfabric.connect(facility.urls, token=json.loads(created.stdout)["token"]) as half:
        frame = half.data(labels={"run": "sweep"})
        listed = next(it for it in half.runs() if it["value"] == "sweep")
    assert LEVEL in whole and not [it for it in frame if it.startswith("b1/")]
    assert " ".join(frame["receipts"]).split() == [ids.split()[1] for _, _, ids in swept]
    assert frame.attrs["notes"] == ["This token may read only some of the devices"]
    assert listed["receipts"] == POINTS


def test_a_shell_script_has_its_order_and_its_text_stays_text(facility):
    text = '=HYPERLINK("x") <script>'
    for n, sample in enumerate([text, "007", "A3"]):
        labels = ["--label", "run=shell", "--label", f"sample={sample}"]
        facility.run("write", "b1/register", f"value={n}", *labels)
        facility.run("read", "b2/thermo", *labels)
    facility.run("write", "b1/register", "value=1e18", "--label", "run=shell", code=1)
    facility.run("read", "b2/thermo", "--label", "run=shell")

    saved = pandas.read_csv(facility.save("shell.csv", "--label", "run=shell"))
    assert list(saved[LEVEL]) == [0, 1, 2, 2] and saved[TEMPERATURE].notna().all()
    assert list(saved["sample"][:3]) == [f"'{text}", "'007", "A3"]
    assert list(saved["status"]) == ["completed"] * 3 + ["rejected"]
    exact = pandas.read_parquet(facility.save("shell.parquet", "--label", "run=shell"))
    assert list(exact["sample"][:3]) == [text, "007", "A3"]

    facility.run("evidence", "search", "--label", "run=shell", "--out", "receipts.html")
    for report in facility.save("shell.html", "--label", "run=shell"), "receipts.html":
        page = (facility.folder / report).read_text()
        assert page.count("<circle") == 4 and "&lt;script&gt;" in page and "<script" not in page
    assert TEMPERATURE in facility.run("data", "--label", "run=shell").stdout
    assert "run=shell" in facility.run("data").stdout

    before = (facility.folder / "shell.csv").read_bytes()
    mistyped = facility.run("data", "--label", "run=shel", "--out", "shell.csv", code=1)
    assert "nothing was set" in mistyped.stderr
    assert (facility.folder / "shell.csv").read_bytes() == before
    assert ".parquet" in facility.run("data", "--label", "run=shell", "-o", "x.xls", code=2).stderr


def test_own_labels_are_columns_and_a_script_run_twice_is_two_runs(facility, lab):
    for offset in 0, 10:
        with facility.connect() as script, script.session("b1/register", "b2/register") as session:
            session["b2/register"].read()
            for well in 1, 2:
                labels = {"plate": "P1", "well": well}
                session["b1/register"].write({"value": offset + well}, labels=labels)
                session["b2/register"].write({"value": -offset - well})
                session["b2/register"].read(labels=labels)
    frame = lab.data(labels={"plate": "P1"}, since="1h")
    assert frame[["run_number", "well", LEVEL, ECHO]].to_numpy().tolist() == [
        [1, 1, 1, -1],
        [1, 2, 2, -2],
        [2, 1, 11, -11],
        [2, 2, 12, -12],
    ]
    listed = {(it["key"], it["value"]): it["receipts"] for it in lab.runs(labels={"plate": "P1"})}
    assert listed == {("plate", "P1"): 8, ("well", "1"): 4, ("well", "2"): 4}


def test_an_action_has_its_input_and_begins_a_point(lab):
    with lab.session("b1/stage", "b2/thermo", labels={"run": "moved"}) as session:
        session["stage"].call("home")
        for position in 1, 2:
            session["thermo"].read()
            session["stage"].call("move", {"position": position})
        session["thermo"].read()
    frame = lab.data(labels={"run": "moved"})
    assert list(frame["b1/stage.input.position [mm]"].fillna(0)) == [0, 1, 2]
    assert frame[TEMPERATURE].notna().all()


def test_a_search_is_not_buried_under_renewals(facility, lab):
    with lab.session("b1/register", labels={"run": "leased"}) as session, session.lease() as lease:
        session.call("x-fabric.leases.renew", {"lease": lease.id})

    def has_renewal(**more):
        found = lab.search(labels={"run": "leased"}, **more)
        return any("lease_renewed" in it.capability_id for it in found)

    assert has_renewal(renewals=True) and not has_renewal()
    assert "not the order of time" in facility.run("evidence", "search", "-n", 1).stderr


def test_the_example_sweep_gives_a_table_and_a_plot(facility, lab):
    said = facility.run("run", REPOSITORY / "examples/sweep/sweep.py").stdout
    assert (facility.folder / "sweep.png").read_bytes().startswith(b"\x89PNG")
    newest = next(it for it in lab.runs() if it["key"] == "plan")
    assert newest["plan_name"] == "sweep" and f"{newest['value']} gave 300 points" in said
    table = pandas.read_csv(facility.save("plan.csv", "--plan", newest["value"]))
    assert list(table["level"]) == pytest.approx([n / 100 for n in range(300)])
    assert list(table["set.value [1]"]) == pytest.approx(list(table["level"]))
    assert table["measure.temperature [Cel]"].between(20, 22).all()


def test_a_plan_is_whole_only_once_it_has_ended_and_has_the_readings_of_its_time(facility, lab):
    eventually(lambda: len(lab.history("b1/thermo", "temperature", since="1h")))
    warm = {"field": "temperature", "min": 0, "timeout_ms": 60_000}
    plan = {
        "version": 1,
        "name": "grid",
        "revision": "1",
        "step": [
            {"name": "rows", "run": "row", "for": {"name": "y", "values": [10, 20]}},
            {"name": "wait", "delay_ms": 600_000},
        ],
        "routine": {
            "row": [
                {"name": "warm", "device": "b2/thermo", "until": warm},
                {"name": "cells", "run": "cell", "for": {"name": "x", "values": [1, 2]}},
            ],
            "cell": [
                {"name": "set", "device": "b1/register", "write": {"value": "${x + y}"}},
                {"name": "look", "device": "b1/register", "read": True},
            ],
        },
    }
    # These leave no room for the label `plan`.
    labels = {f"tag{n}": "x" for n in range(8)}
    with lab.session("b1/register", "b2/thermo", labels=labels) as session:
        running = session.submit(plan)
        try:
            eventually(
                lambda: (
                    running.data(partial=True).get("look.value [1]", pandas.Series()).count() == 4
                )
            )
            with pytest.raises(labfabric.MhsError, match="has not ended"):
                running.data()
            part = facility.save("part.parquet", "--plan", running.id, code=5)
            assert pandas.read_parquet(part).attrs["gaps"] == ["The plan has not ended"]
            part.write_text("older")
            kept = facility.run("data", "--plan", running.id, "--out", part.name, code=1)
            assert "so it stays" in kept.stderr and part.read_text() == "older"
            told = facility.run("data", "--plan", running.id, "--out", part.name, "--partial")
            assert "was replaced" in told.stderr and len(pandas.read_parquet(part))
        finally:
            running.cancel()
        with pytest.raises(labfabric.MhsError, match="cancelled"):
            running.wait()
        frame = running.data(readings="b1/thermo.temperature")
    grid = [[10, 1, 11], [10, 2, 12], [20, 1, 21], [20, 2, 22]]
    assert frame[["y", "x", "look.value [1]"]].to_numpy().tolist() == grid
    assert frame["warm.temperature [Cel]"].notna().all()
    history = lab.history("b1/thermo", "temperature", since="1h")["value"]
    expected = [history[history.index <= at].iloc[-1] for at in frame["ended_at"]]
    assert list(frame["history.b1/thermo.temperature [Cel]"]) == expected
    with pytest.raises(labfabric.MhsError, match="no DEVICE.FIELD"):
        lab.data(plan=running.id, readings="b1/thermo.temprature")
    with pytest.raises(labfabric.MhsError, match="no receipt of a plan"):
        lab.data(plan="01ARZ3NDEKTSV4RRFFQ69G5FAV")


def test_a_fields_history_is_a_frame_and_its_files_open_in_pandas(facility, lab):
    eventually(lambda: len(lab.history("b2/thermo", "temperature")) > 1)
    facility.run("history", "close", role="operator")
    files = pandas.read_parquet(facility.folder / "lab/c1/data/history")
    stored = files.query("device == 'mhs://demo/b2/thermo' and field == 'temperature'")
    stored = stored.sort_values("time")
    until = (stored["time"].max() + pandas.Timedelta(milliseconds=1)).to_pydatetime()

    frame = lab.history("b2/thermo", "temperature", until=until)
    assert frame.attrs["unit"] == "Cel"
    assert list(frame.index) == list(stored["time"])
    assert list(frame["value"].dropna()) == list(stored["value"].dropna())
    [span] = lab.history("b2/thermo", "temperature", until=until, points=1).to_dict("records")
    assert (span["min"], span["max"]) == (stored["value"].min(), stored["value"].max())
    lasted_ms = (stored["time"].diff() / pandas.Timedelta(milliseconds=1)).fillna(1)
    assert span["mean"] == pytest.approx((stored["value"] * lasted_ms).sum() / lasted_ms.sum())


def test_a_table_says_so_if_a_bench_cannot_be_asked_and_lacks_nothing_that_was_given(facility, lab):
    bench = next(it for it in facility.layout["benches"] if it["name"] == "b2")
    with lab.session("b2/thermo", labels={"run": "last"}) as session:
        seen = [session["thermo"].read()["temperature"] for _ in range(3)]
    with lab.session("b1/thermo") as session:
        step = {"name": "look", "device": "b1/thermo", "read": True}
        elsewhere = session.submit({"version": 1, "name": "look", "revision": "1", "step": [step]})
        elsewhere.wait()
    os.kill(bench["pid"], signal.SIGKILL)
    assert len(elsewhere.data()) == 1
    with pytest.raises(labfabric.MhsError, match="b2 could not be asked"):
        lab.data(labels={"run": "last"})
    assert list(lab.data(labels={"run": "last"}, partial=True)[TEMPERATURE]) == seen
