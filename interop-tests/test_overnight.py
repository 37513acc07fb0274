"""lewis's bath leaves its band with nobody there. aiosmtpd and a web server judge who was told."""

import asyncio
import datetime
import email
import email.policy
import ipaddress
import json
import os
import signal
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet
import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from test_julabo import Bath, eventually

PASSWORD = "correct horse battery"
HOOK_KEY = "T0000B0000XXXXXXXXXXXXXXXXXXXXXX"
GUIDANCE = "Öffne den Deckel <!channel>\r\nBcc: thief@lab.test\r\n.\r\nQUIT"
PLAN = """
version = 1
name = "night"
revision = "1"

[[step]]
name = "look"
device = "b1/julabo"
until = { field = "circulating", equals = false, timeout_ms = 60000 }
"""


def certificate_for_loopback(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=mail")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "mail.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (folder / "mail.key").write_bytes(private)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "mail.pem", folder / "mail.key")
    return context


class MailServer:
    """While it `stalls`, it takes no mail and says nothing. `refusals` has replies by address."""

    def __init__(self, **security):
        self.taken, self.stalled, self.stalls = [], [], False
        self.refusals = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.controller = Controller(
            self,
            hostname="127.0.0.1",
            port=self.port,
            server_hostname="mail.lab.test",
            ready_timeout=60,
            authenticator=self.authenticate,
            **security,
        )
        self.controller.start()

    def authenticate(self, _server, _session, _envelope, _mechanism, given):
        is_right = (given.login, given.password) == (b"lab", PASSWORD.encode())
        return AuthResult(success=is_right, handled=False)

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if reply := self.refusals.get(address):
            return reply
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        if self.stalls:
            self.stalled.append(mail)
            await asyncio.Event().wait()
        self.taken.append((envelope.rcpt_tos, mail))
        return "250 OK"

    def holding(self, address, text):
        mails = [mail for to, mail in self.taken if to == [address]]
        return [mail for mail in mails if text in mail.get_content()]


class Hook(ThreadingHTTPServer):
    def __init__(self):
        self.status, self.documents = 200, []
        super().__init__(("127.0.0.1", 0), self.Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            document = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = self.server.status if self.path == f"/{HOOK_KEY}" else 404
            if status == 200:
                self.server.documents.append(document)
            self.send_response(status)
            self.end_headers()

    def heard(self, topic, event):
        told = [it for document in self.documents for it in document["notifications"]]
        return [it for it in told if (it["topic"], it["event"]) == (topic, event)]


class Lab:
    def __init__(self, start, folder, bath):
        self.folder = folder
        options = ["--dir", folder / "lab", "--port", "0", "--benches", "1", "--json"]
        attach = f"julabo=tcp://127.0.0.1:{bath.port}"
        said = start("up", os.environ["LABFABRIC"], "up", *options, "--attach", attach)
        assert "mhs_ready" in eventually(said.read_text)
        self.layout = json.loads((folder / "lab/facility.json").read_text())

    def attempt(self, words, *more):
        environment = os.environ | {
            "MHS_ENDPOINTS": ",".join(member["url"] for member in self.layout["controls"]),
            "MHS_TOKEN_FILE": self.layout["token_files"]["operator"],
        }
        argv = [os.path.abspath(os.environ["LABFABRIC"]), *words.split(), *more]
        options = {"capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(argv, env=environment, cwd=self.folder, check=False, **options)

    def run(self, words, *more):
        finished = self.attempt(words, *more)
        assert finished.returncode == 0, finished
        return finished.stdout

    def states(self):
        listed = json.loads(self.run("alarm list --json"))["alarms"]
        return {alarm["id"]: alarm["state"] for alarm in listed}

    def kill_leader(self):
        leader = eventually(lambda: json.loads(self.run("status --json"))["cluster"]["leader"])
        [member] = [it for it in self.layout["controls"] if it["name"] == leader]
        os.kill(member["pid"], signal.SIGKILL)


@pytest.fixture
def tls(tmp_path):
    return certificate_for_loopback(tmp_path)


@pytest.fixture
def mail(tls):
    """It insists on STARTTLS and a password."""
    server = MailServer(tls_context=tls, require_starttls=True, auth_required=True)
    yield server
    server.controller.stop()


@pytest.fixture
def smtps(tls):
    """It speaks TLS from the first byte."""
    server = MailServer(ssl_context=tls)
    yield server
    server.controller.stop()


@pytest.fixture
def hook():
    with Hook() as server:
        yield server
        server.shutdown()


def test_people_hear_of_the_night_though_the_leader_dies(start, tmp_path, mail, smtps, hook):
    bath = Bath(start)
    lab = Lab(start, tmp_path, bath)
    (tmp_path / "hook.secret").write_text(f"http://127.0.0.1:{hook.server_port}/{HOOK_KEY}\n")
    (tmp_path / "mail.secret").write_text("a wrong password\n")
    server = f"--smtp smtp://127.0.0.1:{mail.port} --server-ca mail.pem"
    server += " --user lab --password-file mail.secret"
    lab.run(f"notify set night --to night@lab.test --device b1/julabo {server}")
    refused = lab.attempt("notify test night")
    assert refused.returncode != 0 and "535" in refused.stderr, refused
    (tmp_path / "mail.secret").write_text(f"{PASSWORD}\n")
    lab.run("notify test night")
    assert mail.holding("night@lab.test", "A test of the receiver night")
    lab.run(f"notify set chief --to chief@lab.test --escalate-after 3s {server}")
    lab.run("notify set chat --webhook-file hook.secret")
    team = "--to left@lab.test --to grey@lab.test --to here@lab.test --device b1/julabo"
    team = f"notify set team {team} --smtp smtps://127.0.0.1:{smtps.port}"
    lab.run(team)
    assert lab.attempt("notify test team").returncode != 0 and not smtps.taken
    lab.run(f"{team} --server-ca mail.pem")
    lab.run("notify test team")
    smtps.refusals = {"left@lab.test": "550 No such user", "grey@lab.test": "450 Try later"}
    assert "550" in lab.attempt("notify test team").stderr

    limit = float(bath.ask("IN_PV_00")) + 0.1
    rule = f"alarm set too-warm b1/julabo temperature --max {limit} --no-data 1h --action safe"
    lab.run(rule, "--guidance", GUIDANCE)
    mail.stalls, hook.status = True, 503
    bath.ask("OUT_SP_00 40")
    bath.ask("OUT_MODE_05 1")
    eventually(lambda: bath.ask("IN_MODE_05") == "0")

    # The leader dies while it hands over the mail, and nothing has been delivered.
    eventually(lambda: mail.stalled)
    lab.kill_leader()
    mail.stalls = False
    [told, *_] = eventually(lambda: mail.holding("night@lab.test", "too-warm"))
    assert told["Subject"].startswith("[demo] ALARM too-warm (major) on b1/julabo: temperature is")
    assert told["Bcc"] is None
    lines = [line.strip() for line in told.get_content().splitlines()]
    assert lines[1:4] == ["Öffne den Deckel <!channel>", "Bcc: thief@lab.test", "."]

    # Nobody acknowledges, and the chat is down. Neither holds up the other receivers.
    eventually(lambda: mail.holding("chief@lab.test", "too-warm"))
    eventually(lambda: mail.holding("chief@lab.test", "chat:receiver"))
    both = ["too-warm", "chat:receiver"]
    eventually(lambda: [*map(lab.states().get, both)] == ["active"] * 2)
    assert "ALARM (reading) b1/julabo: temperature is" in lab.run("status")
    lab.run("alarm acknowledge too-warm --reason seen")
    lab.run("alarm acknowledge chat:receiver --reason seen")
    assert [*map(lab.states().get, both)] == ["acknowledged"] * 2

    # An address that is put off gets its mail later. That takes four attempts or more, and the
    # others get theirs only once from each leader.
    eventually(lambda: mail.holding("chief@lab.test", "team:receiver"))
    # Every caller may list that alarm, so it names no address.
    assert "grey@lab.test" not in lab.run("alarm list --json")
    del smtps.refusals["grey@lab.test"]
    eventually(lambda: smtps.holding("grey@lab.test", "ALARM too-warm"))
    assert 1 <= len(smtps.holding("here@lab.test", "ALARM too-warm")) <= 3

    hook.status = 200
    (tmp_path / "plan.toml").write_text(PLAN)
    lab.run("plan run plan.toml")
    eventually(lambda: hook.heard("plans", "completed"))
    assert hook.heard("alarms", "raised")[0]["guidance"].startswith(GUIDANCE)
    assert "&lt;!channel&gt;" in hook.documents[0]["text"]
    assert not mail.holding("night@lab.test", "chat:receiver")

    lab.run("history close")
    files = list((tmp_path / "lab").glob("c*/**/*.parquet"))
    rows = [row for file in files for row in pyarrow.parquet.read_table(file).to_pylist()]
    night = [row["value"] for row in rows if row["field"] == "temperature" and row["value"]]
    assert max(night) > limit

    lab.run("backup --out night.backup")
    decrypt = "age --decrypt --identity lab/root.key --output night.plain night.backup"
    subprocess.run(decrypt.split(), cwd=tmp_path, check=True)
    for file in [tmp_path / "night.plain", tmp_path / "up.log", *tmp_path.glob("lab/**/*.log")]:
        content = file.read_bytes()
        assert PASSWORD.encode() not in content and HOOK_KEY.encode() not in content, file
    record = lab.run("evidence search --capability x-cap.labfabric.receiver_set.v1 --json")
    assert "mail.secret" in record and PASSWORD not in record and HOOK_KEY not in record
