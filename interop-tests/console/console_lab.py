"""A real `labfabric up`, and what agents and operators do to it from outside the browser."""

import contextlib
import json
import os
import random
import select
import signal
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path

#: Only a failing test waits this long.
PATIENCE_S = 60
DOSE = {"volume": 5, "flow_rate": 1000, "direction": "forward"}
#: A test that makes a certificate adds it.
TRUSTED = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
DIRECT = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUSTED)
)


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error)
        self.code = error["mhs_code"]


def device_id(path):
    return f"mhs://demo/{path}"


def new_command_id():
    return "0" + "".join(random.choices("0123456789ABCDEFGHJKMNPQRSTVWXYZ", k=25))


def eventually(probe):
    """The probe's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


class Caller:
    def __init__(self, url, token):
        self.url, self.token = url, token

    def call(self, method, /, **params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/mhs/v1/rpc", body.encode(), headers)
        with DIRECT.open(request, timeout=2 * PATIENCE_S) as response:
            answer = json.load(response)
        if "error" in answer:
            raise Refused(answer["error"]["data"])
        return answer["result"]

    def session(self, *paths, **labels):
        additions = {"x-fabric": {"labels": labels}}
        ids = list(map(device_id, paths))
        return self.call("mhs.session.open", device_ids=ids, **additions)["session_id"]

    def act(self, method, session, /, **params):
        usual = {"command_id": new_command_id(), "deadline_ms": PATIENCE_S * 1000}
        return self.call(method, session_id=session, **(usual | params))

    def command(self, path, capability, /, **fields):
        return self.act("mhs.command", self.session(path), capability_id=capability, input=fields)

    def write_register(self, bench, patch, **labels):
        session = self.session(f"{bench}/register", **labels)
        return self.act("mhs.resource.write", session, resource_id="main", patch=patch)

    def lose_next_reply(self, path):
        hook = "x-cap.mhs-test.fault_inject.v1"
        assert self.command(path, hook, fault="lost_receipt", enabled=True)["status"] == "completed"

    def state(self, path):
        return self.call("mhs.devices.get", device_id=device_id(path))["resources"][0]["state"]

    def latched(self):
        devices = self.call("mhs.safety.status", deadline_ms=5000)["devices"]
        return {status["device_id"] for status in devices if status["estop"]["engaged"]}

    def receipts(self, path):
        return self.call("x-fabric.evidence.search", device_id=device_id(path))["receipts"]

    def status(self, path):
        return self.call("mhs.safety.status", device_id=device_id(path), deadline_ms=5000)

    def settle_all(self):
        for it in self.call("x-fabric.commands.list")["commands"]:
            command = {"device_id": it["device_id"], "command_id": it["command_id"]}
            self.call("x-fabric.commands.resolve", applied=True, reason="looked", **command)

    def reset_all(self):
        session = self.session()
        for latched in self.latched():
            assert self.act("mhs.safety.reset", session, device_id=latched)["status"] == "completed"


class Lab:
    def __init__(self, folder):
        self.layout = json.loads((folder / "facility.json").read_text())
        self.url = self.layout["controls"][0]["url"]
        self.processes = {it["name"]: it for it in self.layout["controls"] + self.layout["benches"]}
        self.restarted = []
        self.operator, self.agent, self.viewer = (
            Caller(self.url, Path(self.layout["token_files"][role]).read_text().strip())
            for role in ("operator", "agent", "viewer")
        )

    @classmethod
    @contextlib.contextmanager
    def up(cls, folder, *options, controls=1, benches=2):
        argv = [os.environ["LABFABRIC"], "up", "--json", "--port=0", f"--dir={folder}"]
        argv += [f"--controls={controls}", f"--benches={benches}", *options]
        with contextlib.ExitStack() as stack:
            up = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            stack.enter_context(up)
            stack.callback(up.terminate)
            assert b"mhs_ready" in up.stdout.readline()
            lab = cls(folder)
            # It is the simulated supplies and pumps, so freezing it silences them.
            lab.processes["instruments"] = {"pid": up.pid}
            stack.callback(lab.end_restarted)
            yield lab

    def end_restarted(self):
        for process in self.restarted:
            process.kill()
            process.wait()

    def is_whole(self):
        with contextlib.suppress(OSError, Refused):
            DIRECT.open(f"{self.url}/readyz", timeout=5).close()
            status = self.operator.call("mhs.safety.status", deadline_ms=5000)
            return not status["x-fabric"]["unreachable"]

    @contextlib.contextmanager
    def killed(self, name):
        process = self.processes[name]
        # It holds its port and its data folder until it has ended, some time after the signal.
        ended = os.pidfd_open(process["pid"])
        os.kill(process["pid"], signal.SIGKILL)
        assert select.select([ended], [], [], PATIENCE_S)[0], f"{name} has not ended"
        os.close(ended)
        try:
            yield
        finally:
            with Path(process["dir"], "log").open("ab") as log:
                self.restarted.append(subprocess.Popen(process["argv"], stdout=log, stderr=log))
            process["pid"] = self.restarted[-1].pid
            eventually(lambda: self.is_whole() or self.restarted[-1].poll() is not None)
            assert self.restarted[-1].poll() is None, Path(process["dir"], "log").read_text()

    @contextlib.contextmanager
    def frozen(self, name):
        os.kill(self.processes[name]["pid"], signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.processes[name]["pid"], signal.SIGCONT)
            eventually(self.is_whole)
