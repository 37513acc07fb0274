"""An HTTP instrument that is swapped, away, behind TLS, or repeats its password."""

import base64
import json
import re
import socket
import ssl
import subprocess

import oven as ovens
import pytest
from facility import Refused, eventually, labfabric, verdict
from wiring import Wiring, starter

OFFLINE = ("rejected", "MHS.DEVICE.OFFLINE")


def without_identity(text):
    return re.sub(r"(?m)^identity.*\n", "", text)


def certify(file, is_ca=False):
    """Writes a self-signed certificate, and returns a server's context for it."""
    key = file.with_suffix(".key")
    options = (
        "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        f" -subj /CN={file.stem} -addext subjectAltName=IP:127.0.0.1"
        f" -addext basicConstraints=critical,CA:{str(is_ca).upper()}"
    )
    command = ["openssl", *options.split(), "-keyout", key, "-out", file]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file, key)
    return context


def test_a_stranger_that_takes_its_place_is_never_commanded(facility, name, tmp_path, stack):
    wiring = Wiring("http", facility, tmp_path, stack)
    device = wiring.plug_in(name)
    eventually(device.try_to_read)
    wiring.oven.model = "OTHER,FURNACE,1"
    assert verdict(device.purge(10)) == OFFLINE
    assert device.stop()["status"] == "failed"
    assert wiring.oven.log == []


def test_a_stranger_is_not_read_after_an_unanswered_request(facility, name, tmp_path, stack):
    wiring = Wiring("http", facility, tmp_path, stack)
    device = wiring.plug_in(name)
    eventually(device.try_to_read)
    wiring.cable.break_at(b"GET")
    wiring.oven.model = "OTHER,FURNACE,1"
    with pytest.raises(Refused):
        device.read()
    with pytest.raises(Refused, match="not the instrument of this profile"):
        device.read()


def test_a_command_that_got_no_connection_was_not_sent(facility, name, stack):
    # Once its queue is full, a listener leaves attempts to connect unanswered.
    full = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
    stack.enter_context(socket.create_connection(full.getsockname()))
    address = f"http://127.0.0.1:{full.getsockname()[1]}"
    device = facility.add_profile(name, without_identity(starter("http", 4000)), address)
    assert verdict(device.purge(10)) == OFFLINE


@pytest.mark.parametrize("latches", [True, False])
def test_a_command_that_arrives_after_the_safe_state_is_undone_with_an_alarm(
    facility, name, tmp_path, stack, latches: bool
) -> None:
    wiring = Wiring("http", facility, tmp_path, stack)
    oven, device = wiring.oven, wiring.plug_in(name, timeout_ms=5000)
    eventually(device.try_to_read)
    wiring.cable.stall(b'"heating":true')
    assert device.write(heating=True)["status"] == "unknown"
    assert wiring.cable.caught
    if not latches:
        # Whatever is recorded as its outcome, it is still on its way.
        device.settle()
    stopped = device.stop() if latches else device.act("x-fabric.devices.safe")
    assert verdict(stopped) == ("completed", None)

    oven.log.clear()
    wiring.cable.mend()
    eventually(lambda: oven.log[:2] == [("heating", True), ("heating", False)])
    [alarm] = eventually(
        lambda: [it for it in facility.receipts(name) if "stop_escaped" in json.dumps(it)]
    )
    assert "heating reads true" in json.dumps(alarm)
    if latches:
        assert device.status()["estop"]["escapes"] == 1


def test_a_secret_that_is_read_as_a_value_never_enters_the_record(facility, name, tmp_path) -> None:
    oven, token = ovens.Oven(), tmp_path / "token"
    token.write_text("open-s3same")
    oven.model += " for open-s3same"
    model = 'name = "model"\ntype = "string"\nwire = { query = "/state", pointer = "/model" }\n'
    table = "[[resource.property]]\n"
    text = starter("http").replace(table, table + model + table, 1)
    address = f"http://127.0.0.1:{ovens.serve_http(oven, 'Bearer open-s3same')}"
    device = facility.add_profile(name, text, address, f'credentials.secret_file = "{token}"')
    assert eventually(device.try_to_read)["model"] == f"{ovens.MODEL} for [secret]"
    assert verdict(device.write(setpoint=30)) == ("completed", None)
    assert "s3same" not in json.dumps(facility.receipts(name))


def test_a_password_in_its_basic_form_never_enters_the_record(facility, name):
    address = f"http://127.0.0.1:{ovens.serve_http(ovens.Oven(), 'something else')}"
    login = 'credentials = { user = "lab", secret_env = "OVEN_SECRET" }'
    device = facility.add_profile(name, starter("http"), address, login)
    assert "Basic [secret]" in device.purge(10)["error"]["message"]
    basic = base64.b64encode(b"lab:s3same").decode().rstrip("=")
    assert basic not in json.dumps(facility.receipts(name))


def test_a_reload_takes_up_a_replaced_ca_file(facility, name, tmp_path):
    right, trusted = tmp_path / "right.pem", tmp_path / "trusted.pem"
    certify(trusted)
    port = ovens.serve_http(ovens.Oven(), tls=certify(right), tells_length=True)
    keys = f'credentials.ca_file = "{trusted}"'
    device = facility.add_profile(name, starter("http"), f"https://127.0.0.1:{port}", keys)
    assert device.try_to_read() is None
    trusted.write_text(right.read_text())
    assert facility.reload()["changed"] == [device.id]
    assert eventually(device.try_to_read)["setpoint"] == 25


@pytest.mark.parametrize(("is_ca", "fix"), [(True, "CA:FALSE"), (False, "Content-Length")])
def test_a_fault_of_tls_comes_with_its_fix(tmp_path, is_ca, fix):
    profile, certificate = tmp_path / "oven.toml", tmp_path / "oven.pem"
    profile.write_text(starter("http", 20_000))
    port = ovens.serve_http(ovens.Oven(), tls=certify(certificate, is_ca))
    address = f"https://127.0.0.1:{port}"
    assert fix in labfabric("profile", "probe", profile, address, "--ca-file", certificate).stdout
