"""What becomes of lewis's bath when whoever switched it on leaves. The judge is lewis itself."""

import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from test_julabo import Bath, eventually

ROOT = Path(__file__).parents[1]
SWITCH_ON = ["write", "b1/julabo", "circulating=true"]
SCRIPT = """import labfabric, time
with labfabric.connect() as lab, lab.session("b1/julabo") as session:
    session["julabo"].write({"circulating": True})
    time.sleep(600)
"""
PLAN = {
    "version": 1,
    "name": "soak",
    "revision": "1",
    "step": [
        {"name": "on", "device": "b1/julabo", "write": {"circulating": True}},
        {"name": "soak", "delay_ms": 600_000},
    ],
}


class Lab:
    """A facility with the bath attached, used from its command line."""

    def __init__(self, start, folder: Path, profile: Path | str = "julabo") -> None:
        self.bath, self.folder = Bath(start), folder
        options = ["--dir", folder / "lab", "--port=0", "--controls=1", "--benches=1", "--json"]
        options += ["--attach", f"{profile}=tcp://127.0.0.1:{self.bath.port}"]
        said = start("up", os.environ["LABFABRIC"], "up", *options)
        eventually(lambda: "mhs_ready" in said.read_text())
        layout = json.loads((folder / "lab/facility.json").read_text())
        self.url = layout["controls"][0]["url"]
        self.environment = os.environ | {
            "MHS_ENDPOINTS": self.url,
            "MHS_TOKEN_FILE": layout["token_files"]["operator"],
            "LABFABRIC_PYTHON": sys.executable,
            "PYTHONPATH": str(ROOT / "sdk/python/src"),
        }

    def start(self, *words: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [os.environ["LABFABRIC"], *words],
            env=self.environment,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def run(self, *words: str, code: int = 0) -> str:
        process = self.start(*words)
        said = process.communicate(timeout=120)[0]
        assert process.returncode == code, said
        return said

    def is_on(self) -> bool:
        return self.bath.ask("IN_MODE_05") == "1"


@pytest.fixture
def lab(start, tmp_path):
    return Lab(start, tmp_path)


@pytest.mark.parametrize(
    ("kill", "cause"),
    [(os.kill, "the script was killed"), (os.killpg, "expired")],
    ids=["the script alone", "with all of its children"],
)
def test_a_killed_script_leaves_the_bath_off(lab, kill, cause):
    (lab.folder / "soak.py").write_text(SCRIPT)
    with lab.start("run", "soak.py") as script:
        try:
            eventually(lab.is_on)
        finally:
            kill(script.pid, signal.SIGKILL)
    eventually(lambda: not lab.is_on())
    eventually(lambda: cause in lab.run("status", "julabo"))


def test_a_cancelled_plan_leaves_the_bath_off(lab):
    (lab.folder / "soak.json").write_text(json.dumps(PLAN))
    plan_id = "01J8ZQ3V6Y7M2N4P6R8S0T2V4Y"
    lab.run("plan", "run", "soak.json", "--detach", "--command-id", plan_id)
    eventually(lambda: "1 of 2" in lab.run("plan", "show", plan_id))
    assert lab.is_on() and "owned by a plan of operator:local" in lab.run("status", "julabo")
    lab.run("plan", "cancel", plan_id)
    eventually(lambda: not lab.is_on())


def test_an_operators_write_leaves_the_bath_on(lab):
    assert "left on" in lab.run(*SWITCH_ON)
    # A later session that nobody renews tells when the write's own would have expired.
    clock = lab.run("leases", "acquire", "b1/register", "--ttl", "35s").split()[0]
    eventually(lambda: clock not in lab.run("leases", "list"))
    assert lab.is_on() and "left on by operator:local" in lab.run("status", "julabo")
    lab.run("safe", "julabo")
    assert not lab.is_on()


def test_an_agent_needs_no_approval_to_make_hazardous_equipment_safe(start, tmp_path):
    profile = (ROOT / "drivers/profiles/julabo.toml").read_text().replace('"R1"', '"R3"')
    profile = profile.replace('name = "julabo"', 'name = "hot"\nwatchdog_ms = 60000')
    (tmp_path / "hot.toml").write_text(profile.replace("[stop]", '[stop]\nphysical = "the plug"'))
    lab = Lab(start, tmp_path, tmp_path / "hot.toml")
    agent = ["--token-file", "lab/agent.token"]
    lab.bath.ask("OUT_MODE_05 1")
    assert "APPROVAL_REQUIRED" in lab.run("session", "b1/hot", *agent, code=1)
    assert lab.is_on()
    lab.run("safe", "b1/hot", *agent)
    assert not lab.is_on()


def test_a_write_whose_close_is_lost_says_that_the_bath_will_go_off(lab):
    class LosesCloses(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if json.loads(body)["method"] == "mhs.session.close":
                return
            headers = {name: self.headers[name] for name in ("Authorization", "Content-Type")}
            request = Request(lab.url + self.path, body, headers)
            with build_opener(ProxyHandler({})).open(request) as answer:
                self.send_response(answer.status)
                self.end_headers()
                self.wfile.write(answer.read())

    with ThreadingHTTPServer(("127.0.0.1", 0), LosesCloses) as network:
        threading.Thread(target=network.serve_forever).start()
        try:
            said = lab.run(*SWITCH_ON, "-e", f"http://127.0.0.1:{network.server_port}", code=3)
        finally:
            network.shutdown()
    assert "completed" in said and "NOT left on" in said and "off" in said
    eventually(lambda: not lab.is_on())
