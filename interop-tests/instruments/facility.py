"""A facility of one bench, whose devices a test changes as an operator would."""

import http.client
import json
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

SDK = Path(__file__).parents[2] / "sdk/python/src"
USED_PORTS: set[int] = set()
# For an instrument whose requests a test counts, or spoils one by one.
UNSAMPLED = "sample_ms = 0"


def eventually(probe, within_s=60):
    deadline = time.monotonic() + within_s
    while not (result := probe()):
        assert time.monotonic() < deadline, f"not within {within_s} s"
        time.sleep(0.05)
    return result


def free_port():
    """Never the same one twice: a latch stays with an address, and would meet a later test."""
    for _ in range(100):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in USED_PORTS:
            USED_PORTS.add(port)
            return port
    raise AssertionError("no port is free")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def labfabric(*arguments, timeout=120, **options):
    command = [os.environ["LABFABRIC"], *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, check=False, **options
    )


def succeed(*arguments, **options):
    ended = labfabric(*arguments, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


class Refused(Exception):
    pass


class Facility:
    def __init__(self, folder, controls=1):
        self.folder, self.log = folder / "lab", folder / "up.log"
        options = f"--port 0 --benches 1 --controls {controls} --json".split()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [os.environ["LABFABRIC"], "up", "--dir", self.folder, *options],
                env=os.environ | {"PYTHONPATH": str(SDK), "OVEN_SECRET": "s3same"},
                stdout=subprocess.PIPE,
                stderr=log,
            )
        assert b"mhs_ready" in self.process.stdout.readline(), self.log.read_text()
        self.layout = json.loads((self.folder / "facility.json").read_text())
        self.url = self.layout["controls"][-1]["url"]
        self.token_file = self.layout["token_files"]["operator"]
        self.file = self.folder / "b1/bench.toml"
        self.original, self.entries = self.file.read_text(), {}

    def close(self):
        self.process.terminate()
        self.process.communicate(timeout=60)

    def rpc(self, method, url=None, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        token = Path(self.token_file).read_text().strip()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        connection = http.client.HTTPConnection(urlsplit(url or self.url).netloc, timeout=90)
        connection.request("POST", "/mhs/v1/rpc", json.dumps(request), headers)
        with connection.getresponse() as response:
            answer = json.load(response)
        if "error" in answer:
            raise Refused(answer["error"]["message"])
        return answer["result"]

    def save(self):
        tables = [f'[[device]]\nname = "{name}"\n{keys}\n' for name, keys in self.entries.items()]
        self.file.write_text("\n".join([self.original, *tables]))

    def reload(self):
        self.save()
        return json.loads(succeed("reload", "--config", self.file, "--json"))

    def add(self, name, keys):
        self.entries[name] = f'mode = "hardware"\narmed = true\n{keys}'
        self.reload()
        return Device(self, name)

    def add_profile(self, name, text, address, keys=""):
        (self.file.parent / f"{name}.toml").write_text(text)
        keys = f'profile = "{name}.toml"\naddress = "{address}"\n{UNSAMPLED}\n{keys}'
        return self.add(name, keys)

    def clear(self):
        self.entries.clear()
        self.reload()

    def receipts(self, name):
        """Every one of a device. The record is shared, and its length depends on earlier tests."""
        pages = [self.rpc("mhs.evidence.export", limit=10_000)]
        while pages[-1]["x-fabric"]["more"]:
            last = pages[-1]["receipts"][-1]["receipt_id"]
            pages.append(self.rpc("mhs.evidence.export", since_receipt=last, limit=10_000))
        receipts = (it for page in pages for it in page["receipts"])
        return [it for it in receipts if it["device_id"] == f"mhs://demo/b1/{name}"]


class Device:
    """An operator's session on one device."""

    def __init__(self, facility, name):
        self.facility, self.name, self.id = facility, name, f"mhs://demo/b1/{name}"
        self.session_id = facility.rpc("mhs.session.open", device_ids=[self.id])["session_id"]
        manifest = facility.rpc("mhs.devices.get", device_id=self.id, include_state=False)
        self.resource = manifest["resources"][0]["resource_id"]

    def rpc(self, method, **params):
        target = {"session_id": self.session_id, "device_id": self.id, "deadline_ms": 60_000}
        return self.facility.rpc(method, **(target | params))

    def act(self, method, **params):
        return self.rpc(method, command_id="0" + secrets.token_hex(13).upper()[1:], **params)

    def read(self):
        return self.rpc("mhs.resource.read", resource_id=self.resource)["state"]

    def try_to_read(self):
        try:
            return self.read()
        except Refused:
            return None

    def await_values(self, **expected):
        """While its line recovers, a field may have no value. It must never have a wrong one."""

        def has_all():
            state = self.try_to_read() or dict.fromkeys(expected)
            given = {name: state[name] for name in expected if state[name] is not None}
            assert given == {name: expected[name] for name in given}
            return len(given) == len(expected)

        eventually(has_all)

    def write(self, **patch):
        return self.act("mhs.resource.write", resource_id=self.resource, patch=patch)

    def call(self, capability, **inputs):
        return self.act("mhs.command", capability_id=capability, input=inputs)

    def purge(self, volume):
        return self.call("x-cap.ourlab.purge.v1", volume=volume)

    def status(self):
        return self.rpc("mhs.safety.status")

    def stop(self):
        return self.rpc("mhs.safety.estop", reason="a test")

    def reset(self):
        eventually(lambda: self.status()["estop"]["confirmed"])
        eventually(lambda: self.act("mhs.safety.reset")["status"] == "completed")

    def settle(self):
        for command in self.facility.rpc("x-fabric.commands.list", device_id=self.id)["commands"]:
            asked = {"device_id": self.id, "command_id": command["command_id"]}
            self.facility.rpc("x-fabric.commands.resolve", **asked, applied=True, reason="seen")


def verdict(receipt):
    return receipt["status"], receipt.get("error", {}).get("mhs_code")
