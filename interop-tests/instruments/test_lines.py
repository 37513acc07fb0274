"""What one verified write puts on an instrument's cable, and what its receipt says of the rest."""

import re
import socketserver
import threading
from pathlib import Path

import pytest
from facility import eventually, succeed, verdict
from wiring import Wiring

OVEN = (Path(__file__).parents[2] / "chaos-tests/peers/oven.toml").read_text()
COMPLETED = ("completed", None)


class TextOven(socketserver.ThreadingTCPServer):
    """`NAME?` reads an entry, and `NAME VALUE` sets it without a word."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Connection)
        self.entries = {"*IDN": "ACME,OVEN", "LID": "1", "TEMP": "21.5", "SET": "20.0"}
        self.heard = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class Connection(socketserver.StreamRequestHandler):
    def handle(self):
        for line in (it.decode().strip() for it in self.rfile):
            self.server.heard.append(line)
            if line.endswith("?"):
                self.wfile.write(f"{self.server.entries.get(line[:-1], '0')}\n".encode())
            else:
                name, _, self.server.entries[name] = line.partition(" ")


def plug_in_oven(facility, name, stack, spare=0):
    oven = stack.enter_context(TextOven())
    stack.callback(oven.shutdown)
    more = (
        f'[[resource.property]]\nname = "p{it}"\nunit = "V"\nwire.query = "P{it}?"\n'
        for it in range(spare)
    )
    profile = OVEN.replace("timeout_ms = 500", "timeout_ms = 30000") + "".join(more)
    device = facility.add_profile(name, profile, f"tcp://127.0.0.1:{oven.server_address[1]}")
    eventually(device.try_to_read)
    return oven, device


def heard_for_writes(write, heard):
    """Count the least of them: the bench also looks at an oven that it has set, at its own times."""
    each = []
    for setpoint in range(30, 36):
        heard.clear()
        receipt = write(setpoint=setpoint)
        each.append(list(heard))
        assert receipt["x-vendor"]["fabric"]["verification"] == "verified", receipt
    return each


@pytest.mark.parametrize("spare", [0, 27])
def test_a_write_checks_the_lid_sets_and_reads_back(facility, name, stack, spare):
    oven, device = plug_in_oven(facility, name, stack, spare)
    each = heard_for_writes(device.write, oven.heard)
    # The lid is also read every 50 ms. The first write learns that the oven says nothing to a command.
    assert all("LID?" in lines for lines in each)
    others = [[re.sub(r" \S+", "", it) for it in lines if it != "LID?"] for lines in each]
    assert min(others, key=len) == ["SET", "SET?"]
    assert [it for it in others[0] if it != "HEAT?"][-3:] == ["SET", "*IDN?", "SET?"]


def test_a_receipt_and_a_replay_pass_no_older_reading_off_as_new(facility, name, stack, tmp_path):
    oven, device = plug_in_oven(facility, name, stack)
    device.write(setpoint=30)
    oven.entries["TEMP"] = "77.7"
    receipt = device.write(setpoint=40)
    fabric = receipt["x-vendor"]["fabric"]
    read, carried = fabric["state"]["chamber"], fabric.get("carried", {"state": {"chamber": {}}})
    assert "temperature" not in read and read["setpoint"] == 40
    assert read | carried["state"]["chamber"] == {"setpoint": 40, "heating": False}
    assert carried.get("read_at", "") <= receipt["ended_at"]

    to = ["-e", facility.url, "--token-file", facility.token_file]
    succeed("evidence", "export", "--out", tmp_path / "export.jsonl", *to)
    replay = f'replay = {{ evidence = "{tmp_path}/export.jsonl", device = "{device.id}" }}'
    facility.entries[f"{name}-replay"] = replay
    facility.reload()
    played = facility.rpc("mhs.devices.get", device_id=f"{device.id}-replay")["resources"][0]
    assert played["state"] == {"temperature": None, "setpoint": 40, "heating": False}


def test_while_anyone_subscribes_a_write_reads_the_whole_state(facility, name, stack):
    oven, device = plug_in_oven(facility, name, stack)
    device.rpc("mhs.subscribe", streams=["state"])

    def write_is_whole():
        oven.entries["TEMP"] = str(float(oven.entries["TEMP"]) + 1)
        fabric = device.write(setpoint=float(oven.entries["TEMP"]))["x-vendor"]["fabric"]
        warmth = fabric["state"]["chamber"].get("temperature")
        return "carried" not in fabric and warmth == float(oven.entries["TEMP"])

    eventually(write_is_whole)


def count(marker):
    return lambda chunks: b"".join(chunks).count(marker)


# With no interlock to ask for, a write asks for the setting first, to see that the oven is there.
@pytest.mark.parametrize(
    ("kind", "requests_in", "most"),
    [
        ("line-serial", count(b"\n"), 3),
        # Its profile also has the error queue asked before and after, and `*OPC?`.
        ("scpi-tcp", count(b"\n"), 6),
        ("modbus-tcp", len, 3),
        ("modbus-serial", len, 3),
        ("opcua", count(b"MSGF"), 3),
        ("mqtt", count(b"lab/oven/"), 3),
        # Each request may reach another instrument, so a command asks for the identity first.
        ("http", count(b" HTTP/1.1\r\n"), 4),
        ("adapter", count(b" HTTP/1.1\r\n"), 3),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_each_protocol_asks_only_for_the_setting(
    kind, requests_in, most, facility, name, tmp_path, stack
):
    wiring = Wiring(kind, facility, tmp_path, stack)
    without_interlock = re.compile(r"(?ms)^\[\[interlock\]\].*?(?=^\[|\Z)")
    device = wiring.plug_in(name, 30_000, edit=lambda it: without_interlock.sub("", it))
    eventually(device.try_to_read)
    each = heard_for_writes(device.write, wiring.cable.requests)
    assert min(map(requests_in, each)) == most, each
    assert verdict(device.write(heating=False)) == COMPLETED
