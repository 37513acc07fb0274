"""The files of `deploy/`, in a real Prometheus that scrapes a busy facility."""

import json
import re
import shutil
import subprocess
from urllib.parse import urlencode

from watched import ROOT, fetch, soon, unused_address, watched

RULES = ROOT / "deploy/prometheus"


def promtool(*arguments, **options):
    ended = subprocess.run(
        ["promtool", *arguments], capture_output=True, text=True, check=False, **options
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_every_alert_is_tested_and_leads_to_its_section_of_the_runbook():
    promtool("test", "rules", "alerts.test.yml", cwd=RULES)
    rules = (RULES / "alerts.yml").read_text()
    alerts = re.findall(r"alert: (\w+)", rules)
    tested = re.findall(r"- alertname: (\w+)", (RULES / "alerts.test.yml").read_text())
    assert alerts == tested
    headings = re.findall(r"^## (.+)", (ROOT / "docs/runbook-alerts.md").read_text(), re.MULTILINE)
    assert len(headings) == len(alerts)
    links = [f"docs/runbook-alerts.md#{it.lower().replace(' ', '-')}" for it in headings]
    assert re.findall(r"runbook_url: (\S+)", rules) == links


def keep_busy(lab):
    for bench in "b1", "b2":
        for value in 1, 1e12:
            write = {"resource_id": "main", "patch": {"value": value}}
            lab.act("mhs.resource.write", f"{bench}/register", **write)
    lab.rpc("mhs.safety.estop", device_id="mhs://demo/b1/stage")
    lab.rpc("a.method.that.somebody.made.up")


def dashboard_queries():
    for file in sorted((ROOT / "deploy/grafana").glob("*.json")):
        for panel in json.loads(file.read_text())["panels"]:
            for target in panel["targets"]:
                yield target["expr"].replace("$__rate_interval", "1m").replace("$bench", "b1")


def test_prometheus_finds_every_process_and_answers_every_dashboard(start, tmp_path):
    with watched(tmp_path / "lab", controls=3, benches=2) as lab:
        folder = shutil.copytree(RULES, tmp_path / "prometheus")
        shutil.copy(lab.folder / "viewer.token", folder)
        config = folder / "prometheus.yml"
        text = config.read_text().replace("15s", "1s")
        config.write_text(re.sub(r"127.0.0.1:740(\d)", lambda it: lab.members[int(it[1])], text))
        address = unused_address()
        flags = [f"--web.listen-address={address}", f"--storage.tsdb.path={folder / 'data'}"]
        start("prometheus", "env", "-C", folder, "prometheus", f"--config.file={config}", *flags)

        def values(query, by="instance"):
            status, text = fetch(address, "/api/v1/query?" + urlencode({"query": query}))
            assert status == 200, text
            series = [it for it in json.loads(text)["data"]["result"] if it["value"][1] != "NaN"]
            return {it["metric"].get(by): float(it["value"][1]) for it in series}

        soon(lambda: values("up") == dict.fromkeys(["c1", "c2", "c3", "b1", "b2"], 1))
        assert lab.set_voltage(1.5)["status"] == "completed"
        door = {"capability_id": "x-cap.mhs-test.set_door.v1", "input": {"state": "open"}}
        assert lab.act("mhs.command", "b2/laser", **door)["status"] == "completed"
        fault = {"fault": "lost_receipt", "enabled": True}
        lab.act(
            "mhs.command", "b2/pump", capability_id="x-cap.mhs-test.fault_inject.v1", input=fault
        )
        dose = {"volume": 1, "flow_rate": 100, "direction": "forward"}
        lost = lab.act("mhs.command", "b2/pump", capability_id="cap.actuation.pump.v1", input=dose)
        assert lost["status"] == "unknown"

        def all_have_data():
            keep_busy(lab)
            queries = list(dashboard_queries())
            assert [it for it in queries if not values(it)] == []
            return len(queries) > 40

        soon(all_have_data)
        device = "labfabric_device"
        for query, by, expected in [
            ("labfabric_device_latched == 1", device, {"b1/stage": 1}),
            ("labfabric_device_unsettled > 0", device, {"b2/pump": 1}),
            ("labfabric_interlock_closed", device, {"b1/laser": 1, "b2/laser": 0}),
            ('labfabric_reading{labfabric_unit="V"}', device, {"b1/psu": 1.5, "b2/psu": 0}),
            ("sum by (instance) (labfabric_device_online)", "instance", {"b1": 7, "b2": 7}),
            ('sum(labfabric_raft_role{labfabric_state="leader"})', "instance", {None: 1}),
            ("labfabric_evidence_unreplicated", "instance", {"b1": 0, "b2": 0}),
        ]:
            soon(lambda query=query, by=by, expected=expected: values(query, by) == expected)

        scraped = lab.metrics() + lab.metrics("?bench=b1")
        assert 'rpc_method="_OTHER"' in scraped and "made.up" not in scraped
        for query in "", "?bench=b1":
            promtool("check", "metrics", input=lab.metrics(query))
        served = set(re.findall(r"# TYPE (\w+?)(?:_total|_seconds|_bytes)? ", scraped))
        served.add("labfabric_raft_lag")  # Only the leader has it.
        manual = (ROOT / "docs/telemetry.md").read_text()
        described = re.findall(r"`((?:labfabric|rpc\.server)\.[\w.]+)`", manual)
        assert served - {"target_info"} == {it.replace(".", "_") for it in described}
        expressions = re.findall("expr: .*", (RULES / "alerts.yml").read_text())
        alerted = re.findall(r"labfabric_\w+", " ".join(expressions))
        assert [it for it in alerted if it not in scraped and it not in served] == []


def test_metrics_are_for_those_who_may_read_every_device(tmp_path):
    with watched(tmp_path / "lab") as lab:
        principal = {"id": "agent:new", "kind": "agent"}
        token = lab.rpc("x-fabric.tokens.create", principal=principal)["token"]
        for path in "/metrics", "/metrics?bench=b1", "/metrics/targets":
            assert fetch(lab.members[0], path, Authorization=f"Bearer {token}")[0] == 403
        viewer = lab.bearer("viewer")
        status, text = fetch(lab.members[0], "/metrics?bench=b9", Authorization=viewer)
        assert status >= 400 and "b9" in text
