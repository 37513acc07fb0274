"""What only some protocols have."""

import hashlib
import json
import subprocess

import oven as ovens
import paho.mqtt.subscribe
import pytest
from asyncua import ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from asyncua.crypto.permission_rules import User, UserRole
from cable import Cable
from cryptography.x509.oid import ExtendedKeyUsageOID
from facility import Refused, eventually, labfabric, succeed, verdict
from wiring import Wiring, mosquitto, starter

COMPLETED = ("completed", None)


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        ("scpi-tcp", r"MEAS:TEMP?\n"),
        ("line-serial", r"TEMP?\r\n"),
        ("modbus-serial", "01 04 00 00 00 02 71 cb"),
        ("mqtt", "lab/oven/get"),
        ("http", "GET /state"),
        ("opcua", "read ns=2;s=Oven.Temperature"),
    ],
)
def test_a_probe_only_reads_and_a_stranger_is_never_commanded(
    kind, sent, facility, name, tmp_path, stack
):
    wiring, file = Wiring(kind, facility, tmp_path, stack), tmp_path / "oven.toml"
    file.write_text(succeed("profile", "new", wiring.protocol))
    shown = succeed("profile", "probe", file, wiring.address)
    for line in [
        f"sent      {sent}",
        "received  ",
        "chamber.temperature = 21.5 Cel",
        'door_closed = "closed"',
    ]:
        assert line in shown

    wiring.oven.model = "OTHER,PUMP,1"
    device = wiring.plug_in(name)
    assert verdict(device.purge(10)) == ("rejected", "MHS.DEVICE.OFFLINE")
    assert device.stop()["status"] == "failed"
    facility.clear()
    probed = labfabric("profile", "probe", file, wiring.address)
    assert probed.returncode == 1
    assert "not the instrument of this profile" in probed.stdout
    assert wiring.oven.log == []


def test_a_scpi_block_becomes_an_artifact_and_an_error_is_quoted(facility, name, tmp_path, stack):
    device = Wiring("scpi-tcp", facility, tmp_path, stack).plug_in(name)
    receipt = device.purge(10)
    digest = "sha256:" + hashlib.sha256(ovens.TRACE).hexdigest()
    assert (receipt["output"], receipt["artifacts"][0]["digest"]) == ({"trace": digest}, digest)
    to = ["-e", facility.url, "--token-file", facility.token_file]
    succeed("artifact", device.id, digest, "--out", tmp_path / "trace", *to)
    assert (tmp_path / "trace").read_bytes() == ovens.TRACE
    assert "Data out of range" in device.purge(ovens.TOO_MUCH)["error"]["message"]


def test_units_share_a_bus_and_a_silent_one_holds_up_no_stop(facility, name, tmp_path, stack):
    first, second = ovens.Oven(), ovens.Oven()
    cable = Cable(ovens.serve_modbus(first, second, rtu=True), tmp_path / "tty")
    stack.callback(cable.unplug)

    def unit(number, timeout_ms=1500):
        text = starter("modbus", timeout_ms).replace("unit = 1", f"unit = {number}")
        return facility.add_profile(f"{name}-{number}", text, f"serial://{cable.pty}")

    one, two = unit(1), unit(2)
    assert (
        verdict(one.write(setpoint=31))
        == verdict(two.write(setpoint=32, heating=True))
        == COMPLETED
    )
    assert (first.setpoint, second.setpoint) == (31, 32)
    assert verdict(one.write(setpoint=31.25)) == ("rejected", "MHS.CAPABILITY.INPUT_INVALID")

    # Each look at unit 3 would keep the bus for two minutes.
    absent = unit(3, timeout_ms=120_000)
    with pytest.raises(Refused):
        absent.rpc("mhs.resource.read", resource_id="chamber", deadline_ms=300)
    assert verdict(two.stop()) == COMPLETED
    assert not second.heating

    facility.entries["twin"] = facility.entries[one.name]
    facility.save()
    assert "same Modbus `unit`" in labfabric("reload", "--config", facility.file).stderr


def test_a_retained_message_is_no_reading_and_no_command_is_retained(
    facility, name, tmp_path, stack
):
    passwords = tmp_path / "passwords"
    subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, "lab", "s3same"], check=True)
    port = stack.enter_context(mosquitto(tmp_path, f"password_file {passwords}"))
    oven = ovens.Oven()
    client = ovens.join_broker(oven, port, ("lab", "s3same"))
    stack.callback(client.loop_stop)
    stale = json.dumps(oven.state() | {"setpoint": 60})
    client.publish("lab/oven/state", stale, qos=1, retain=True).wait_for_publish(60)

    text = starter("mqtt").replace('refresh = "lab/oven/get"', "max_age_ms = 60000")
    text = text.replace('required_for = ["cap.device.configure.v1"]', "required_for = []")
    login = 'credentials = { user = "lab", secret_env = "OVEN_SECRET" }'
    device = facility.add_profile(name, text, f"mqtt://127.0.0.1:{port}", login)
    with pytest.raises(Refused, match="retained message is no reading"):
        device.read()
    assert device.write(setpoint=60)["status"] == "unknown"
    assert oven.log == [("setpoint", 60)]

    client.publish("lab/oven/state", json.dumps(oven.state()))
    assert eventually(device.try_to_read)["setpoint"] == 60

    # A broker hands a new subscriber what it has retained, in the order of the subscriptions.
    auth = {"username": "lab", "password": "s3same"}
    topics = ["lab/oven/set/#", "lab/oven/state"]
    kept = paho.mqtt.subscribe.simple(topics, hostname="127.0.0.1", port=port, auth=auth)
    assert kept.topic == "lab/oven/state"


def test_a_token_comes_from_a_file_and_never_enters_the_record(facility, name, tmp_path):
    oven, token = ovens.Oven(), tmp_path / "token"
    address = f"http://127.0.0.1:{ovens.serve_http(oven, 'Bearer s3same')}"
    token.write_text("wr0ng\n")
    device = facility.add_profile(
        name, starter("http"), address, f'credentials.secret_file = "{token}"'
    )
    assert "401" in device.purge(10)["error"]["message"]

    token.write_bytes("\ufeffs3same\r\n".encode())
    eventually(device.try_to_read)
    assert device.purge(10)["output"] == {"purged": 10}
    record = json.dumps(facility.receipts(name))
    assert "secret_file" in record
    assert "s3same" not in record and "wr0ng" not in record


def test_an_opc_ua_server_is_trusted_by_its_certificate_and_logged_in_to(facility, name, tmp_path):
    class Users:
        def get_user(self, _server, username=None, password=None, certificate=None):
            return User(role=UserRole.User) if (username, password) == ("lab", "s3same") else None

    async def secure(server):
        key, certificate, uri = tmp_path / "key.pem", tmp_path / "cert.der", "urn:oven:server"
        use = [ExtendedKeyUsageOID.SERVER_AUTH]
        await setup_self_signed_certificate(key, certificate, uri, "127.0.0.1", use, {})
        await server.set_application_uri(uri)
        await server.load_certificate(certificate)
        await server.load_private_key(key)
        server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
        server.iserver.set_user_manager(Users())

    oven = ovens.Oven()
    address = f"opc.tcp://127.0.0.1:{ovens.serve_opcua(oven, secure)}"
    text = starter("opcua", 20_000).replace('security = "none"', 'security = "sign_and_encrypt"')
    login = 'credentials = { user = "lab", secret_env = "OVEN_SECRET" }'
    device = facility.add_profile(name, text, address, login)
    profile = tmp_path / "secure.toml"
    profile.write_text(text)

    eventually(lambda: "opcua/trusted" in device.purge(10)["error"]["message"], within_s=180)
    for _ in range(3):
        probed = labfabric("profile", "probe", profile, address, "--pki-dir", tmp_path / "pki")
        assert "opcua/trusted" in probed.stdout
    [rejected] = facility.folder.glob("b1/**/opcua/rejected/*")
    rejected.rename(rejected.parents[1] / "trusted" / rejected.name)
    eventually(device.try_to_read)
    assert device.purge(20)["output"] == {"purged": 20}
    assert oven.purges() == [20]


@pytest.mark.parametrize("kind", ["modbus-tcp", "mqtt", "http", "opcua"])
def test_a_value_that_means_no_reading_is_bad_alone(kind, facility, name, tmp_path, stack):
    wiring = Wiring(kind, facility, tmp_path, stack)
    wiring.oven.temperature = -999.0
    text = starter(wiring.protocol).replace(
        "drifts = true", "drifts = true\nwire.no_value = [-999]"
    )
    device = facility.add_profile(name, text, wiring.address)
    assert eventually(device.try_to_read) == {"temperature": None, "setpoint": 25, "heating": False}
    reading = device.rpc("mhs.resource.read", resource_id="chamber")["x-fabric"]["readings"]
    assert [it for it in reading if reading[it]["quality"] == "BAD"] == ["temperature"]
    assert verdict(device.write(setpoint=30)) == COMPLETED
