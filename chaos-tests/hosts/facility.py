"""The facility `north`, deployed step by step as docs/deployment.md says."""

import http.client
import json
import re
import secrets
import ssl

import manual
from bath import Bath
from network import MEMBERS, Host, shell
from waiting import eventually

BATH = "mhs://north/b1/bath"


def ulid():
    return "0" + secrets.token_hex(13).upper()[1:]


class Institution:
    """The CA that clients trust, which is not the facility's."""

    NEW = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 90"

    def __init__(self, folder):
        self.certificate, self.key = folder / "institution-ca.pem", folder / "institution-ca.key"
        shell(f"""{self.NEW} -subj /CN=Institution -addext keyUsage=critical,keyCertSign \
            -out {self.certificate} -keyout {self.key}""")

    def certify(self, host):
        name = f"{host.name}.lab.example"
        shell(f"""{self.NEW} -subj /CN={name} -CA {self.certificate} -CAkey {self.key} \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{name} \
            -out {host.home}/api.pem -keyout {host.home}/api.key""")


class Facility:
    def __init__(self, network):
        self.institution = Institution(network.folder)
        self.trust = ssl.create_default_context(cafile=self.institution.certificate)
        self.hosts = {name: Host(network, name).plug_in(ip) for name, ip in MEMBERS.items()}
        self.hosts["b1"] = Host(network, "b1").plug_in("10.7.0.21")
        self.c1, self.bath = self.hosts["c1"], Bath()

    def deploy(self):
        first = self.create()
        self.serve_api(first)
        for name in ["c2", "c3"]:
            self.add_member(self.hosts[name])
        self.add_bath()
        self.until_sound()

    def create(self):
        self.c1.run(manual.line("labfabric init"))
        member = self.c1.start(manual.line("labfabric control --config /srv/c1"))
        eventually(lambda: member.has_said("taking commands"))
        return member

    def serve_api(self, member):
        self.institution.certify(self.c1)
        self.equip(self.c1)
        config = self.c1.home / "control.toml"
        api = manual.block("[api]")
        config.write_text(re.sub(r"^\[api\]\n.*\n", api, config.read_text(), flags=re.MULTILINE))
        member.terminate()
        self.c1.start(manual.line("labfabric control --config /srv/c1"))
        eventually(lambda: self.c1.attempt(manual.block("export MHS_ENDPOINTS")).returncode == 0)

    def add_member(self, host):
        def typed(start):
            return manual.line(start).replace("c2", host.name)

        seeds = [f"{name}.lab.example:7401" for name in MEMBERS if name != host.name]
        config = (self.c1.home / "control.toml").read_text().replace("c1.", f"{host.name}.")
        (host.home / "control.toml").write_text(config.replace("seeds = []", f"seeds = {seeds}"))
        self.institution.certify(host)
        self.operate(typed("labfabric join-token control"))
        self.hand_over(f"{host.name}.join", host)
        host.start(typed("labfabric control --config control.toml"))
        eventually(lambda: self.is_ready(host.name))

    def add_bath(self):
        b1 = self.hosts["b1"]
        written = manual.block('profile = "julabo"')
        config = re.sub(r'serial://[^"]*', f"serial://{self.bath.port}", written)
        bench = b1.start(self.prepare_bench(b1, config))
        eventually(lambda: self.attempt(manual.line("labfabric read")).returncode == 0)
        assert "HARDWARE_DISABLED" in self.attempt("labfabric write bath setpoint=9 --json").stdout
        (b1.home / "bench.toml").write_text(config + "armed = true\n")
        bench.terminate()
        b1.start(manual.line("labfabric node"))

    def prepare_bench(self, host, config):
        """Does all that comes before a bench's first start, and returns the command for that."""
        (host.home / "bench.toml").write_text(config)
        self.operate(manual.line("labfabric join-token bench").replace("b1", host.name))
        self.hand_over(f"{host.name}.join", host)
        host.run(manual.line("labfabric validate"))
        return manual.line("labfabric node").replace("b1", host.name)

    def hand_over(self, file, host):
        (self.c1.home / file).rename(host.home / file)

    def equip(self, host):
        """Gives a host what a client needs, and returns the options that use it."""
        (host.home / "institution-ca.pem").write_text(self.institution.certificate.read_text())
        (host.home / "viewer.token").write_text(self.token("viewer"))
        return "--ca-file institution-ca.pem --token-file viewer.token"

    def attempt(self, command):
        """Types a command into the operator's shell, on c1."""
        exports = re.findall(r"^export .*", manual.block("export MHS_ENDPOINTS"), re.MULTILINE)
        return self.c1.attempt("\n".join([*exports, command]))

    def operate(self, command):
        finished = self.attempt(command)
        assert finished.returncode == 0, (command, finished.stdout, finished.stderr)
        return finished.stdout

    def token(self, role):
        return (self.c1.home / f"{role}.token").read_text().strip()

    def request(self, member, *request):
        host = f"{member}.lab.example"
        connection = http.client.HTTPSConnection(host, 7400, context=self.trust, timeout=60)
        try:
            connection.request(*request)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def is_ready(self, member):
        try:
            return self.request(member, "GET", "/readyz")[0] == 200
        except OSError:
            return False

    def answer(self, member, method, role="operator", **params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        bearer = f"Bearer {self.token(role)}"
        headers = {"Content-Type": "application/json", "Authorization": bearer}
        return json.loads(self.request(member, "POST", "/mhs/v1/rpc", body, headers)[1])

    def rpc(self, member, method, **params):
        answer = self.answer(member, method, **params)
        assert "result" in answer, answer
        return answer["result"]

    def links_of(self, bench):
        """The members that have a link to the bench."""
        statuses = {member: self.rpc(member, "x-fabric.status") for member in MEMBERS}
        return {
            member
            for member, status in statuses.items()
            if any(it["name"] == bench and it["linked"] for it in status["benches"])
        }

    def until_linked(self, bench):
        eventually(lambda: self.links_of(bench) == set(MEMBERS))

    def until_sound(self):
        """Waits for three voters that agree on a leader and reach b1. Returns the leader."""

        def agreed_leader():
            statuses = [self.rpc(member, "x-fabric.status") for member in MEMBERS]
            seen = [it["online"] and it["voter"] for each in statuses for it in each["controls"]]
            leaders = {status["leader"] for status in statuses}
            return seen == [True] * 9 and len(leaders) == 1 and leaders.pop()

        eventually(lambda: all(map(self.is_ready, MEMBERS)))
        self.until_linked("b1")
        return eventually(agreed_leader)

    def record(self):
        """The facility's receipts, verified. Benches of earlier tests are gone, but not b1."""
        exported = self.attempt("labfabric evidence export --out record.jsonl")
        assert exported.returncode in (0, 5) and "b1" not in exported.stderr, exported.stderr
        self.operate("labfabric evidence verify record.jsonl --trust ca.pem --partial")
        pages = (self.c1.home / "record.jsonl").read_text().splitlines()
        return [receipt for page in pages for receipt in json.loads(page)["receipts"]]
