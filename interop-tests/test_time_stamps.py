"""`openssl ts` as the RFC 3161 authority, and as the judge of the stamps in an export."""

import base64
import json
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest
from test_julabo import eventually

STAMPED = "x-cap.labfabric.time_stamped.v1"
KEYS = {"rsa": "rsa:2048", "ec": "ec -pkeyopt ec_paramgen_curve:P-384"}
CONFIG = """
[req]
distinguished_name = none
[none]
[issuer]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
[stamper]
extendedKeyUsage = critical, timeStamping
[tsa]
default_tsa = ours
[ours]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
certs = chain.pem
default_policy = 1.2.3.4.1
ess_cert_id_alg = sha256
digests = sha256
"""
# The second also gives its time to the millisecond.
OPTIONS = {
    "rsa": "signer_digest = sha512\n",
    "ec": "signer_digest = sha384\nclock_precision_digits = 3\ntsa_name = yes\naccuracy = secs:1\n",
}

Json = dict[str, Any]


def openssl(folder: Path, line: str, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    argv = ["openssl", *line.split()]
    return subprocess.run(argv, cwd=folder, input=given, capture_output=True, check=False)


class Authority:
    """A root, an issuer under it, and a time-stamping certificate from that."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.root = folder / kind, folder / kind / "root.pem"
        self.folder.mkdir()
        (self.folder / "tsa.cnf").write_text(CONFIG + OPTIONS[kind])
        (self.folder / "serial").write_text("01\n")
        for name, issuer in [("root", None), ("issuer", "root"), ("tsa", "issuer")]:
            line = f"req -x509 -config tsa.cnf -newkey {KEYS[kind]} -nodes -days 2"
            line += f" -subj /CN={kind}-{name} -keyout {name}.key -out {name}.pem"
            line += f" -extensions {'stamper' if name == 'tsa' else 'issuer'}"
            line += f" -CA {issuer}.pem -CAkey {issuer}.key" if issuer else ""
            openssl(self.folder, line).check_returncode()
        # As some authorities do, it sends its own certificate twice.
        chain = [(self.folder / f"{name}.pem").read_text() for name in ("tsa", "issuer")]
        (self.folder / "chain.pem").write_text("".join(chain))

    def answer(self, query: bytes) -> bytes:
        return openssl(self.folder, "ts -reply -config tsa.cnf -queryfile /dev/stdin", query).stdout

    def confirms(self, digest: str, token: str) -> bool:
        (self.folder / "stamp.der").write_bytes(base64.b64decode(token))
        line = f"ts -verify -digest {digest.removeprefix('sha256:')} -token_in -in stamp.der"
        return openssl(self.folder, f"{line} -CAfile root.pem").returncode == 0


class Lab:
    """A facility, and an HTTP server that answers its queries as `answer` says."""

    def __init__(self, folder: Path, url: str) -> None:
        self.folder, self.url = folder, url
        self.rsa, self.ec = Authority(folder, "rsa"), Authority(folder, "ec")
        self.answer: Callable[[bytes], bytes] = self.rsa.answer
        self.environment = dict(os.environ)

    def run(self, line: str, code: int = 0) -> str:
        argv = [os.environ["LABFABRIC"], *line.split()]
        done = subprocess.run(
            argv, env=self.environment, cwd=self.folder, capture_output=True, text=True, check=False
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    def set_authority(self, more: str = "", url: str = "", code: int = 0) -> str:
        text = f"version = 1\n[time_stamps]\nurl = '{url or self.url}'\nevery_s = 1\n{more}"
        (self.folder / "facility.toml").write_text(text)
        return self.run("settings facility.toml", code)

    def export(self) -> list[Json]:
        self.run("evidence export --out record.jsonl")
        pages = (self.folder / "record.jsonl").read_text().splitlines()
        return [receipt for page in pages for receipt in json.loads(page)["receipts"]]

    def until_stamped(self) -> list[Json]:
        """The record, once its last receipt is a stamp of all the others."""

        def is_stamped() -> bool:
            record[:] = self.export()
            last = record[-1]
            return last["capability_id"] == STAMPED and of(last)["head"]["seq"] == len(record) - 1

        record: list[Json] = []
        eventually(is_stamped)
        return record

    def verify(self, *authorities: Authority) -> Json:
        roots = "".join(f" --tsa-root {it.root}" for it in authorities)
        return json.loads(
            self.run(f"evidence verify record.jsonl --trust lab/ca.pem --json{roots}")
        )

    def alarm(self) -> str:
        alarms = json.loads(self.run("alarm list --json"))["alarms"]
        return "".join(it["message"] for it in alarms if it["id"] == "authority:time_stamp")


def of(receipt: Json) -> Json:
    return receipt["x-vendor"]["fabric"]["input"]


def by_authorities(verified: Json) -> dict[str, int]:
    return {it["by"]: it["seq"] for it in verified["proven"] if it["kind"] == "authority"}


@pytest.fixture
def lab(start: Callable[..., Path], tmp_path: Path) -> Iterator[Lab]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            assert self.headers["Content-Type"] == "application/timestamp-query"
            answer = lab.answer(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if answer else 503)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        lab = Lab(tmp_path, f"http://127.0.0.1:{server.server_port}/tsa")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = ["--dir", tmp_path / "lab", "--port=0", "--controls=1", "--benches=1", "--json"]
        said = start("up", os.environ["LABFABRIC"], "up", *options)
        eventually(lambda: "mhs_ready" in said.read_text())
        layout = json.loads((tmp_path / "lab/facility.json").read_text())
        lab.environment["MHS_ENDPOINTS"] = layout["controls"][0]["url"]
        lab.environment["MHS_TOKEN_FILE"] = layout["token_files"]["operator"]
        yield lab
        server.shutdown()


def test_openssl_issues_the_stamps_and_verifies_those_in_an_export(lab: Lab) -> None:
    assert "https://" in lab.set_authority(url="tsa.example", code=1)
    assert "password" in lab.set_authority(url="http://me:secret@127.0.0.1:1", code=1)
    lab.set_authority()
    lab.run("write b1/register value=1")
    by_rsa = lab.until_stamped()
    lab.answer = lab.ec.answer
    lab.run("write b1/register value=2")
    record = lab.until_stamped()

    stamps = [(n, of(it)) for n, it in enumerate(record) if it["capability_id"] == STAMPED]
    for place, stamp in stamps:
        right, wrong = (lab.rsa, lab.ec) if place < len(by_rsa) else (lab.ec, lab.rsa)
        digest = record[stamp["head"]["seq"] - 1]["evidence"]["digest"]
        assert right.confirms(digest, stamp["token"])
        assert not wrong.confirms(digest, stamp["token"])
        assert not right.confirms(record[place]["evidence"]["digest"], stamp["token"])

    both = lab.verify(lab.rsa, lab.ec)
    assert by_authorities(both) == {"CN=rsa-tsa": len(by_rsa) - 1, "CN=ec-tsa": len(record) - 1}
    assert both["stamps"]["verified"] == len(stamps)
    one = lab.verify(lab.rsa)
    assert by_authorities(one) == {"CN=rsa-tsa": len(by_rsa) - 1}
    assert "CN=ec-tsa does not hold" in one["stamps"]["fault"]
    assert by_authorities(lab.verify()) == {}

    verify = "evidence verify record.jsonl --trust lab/ca.pem"
    assert f"{len(stamps)} NOT checked" in lab.run(verify)
    said = lab.run(f"{verify} --tsa-root {lab.ec.root}")
    assert f"up to receipt {len(record) - 1} of {len(record)}" in said
    assert "by the authority CN=ec-tsa" in said
    assert "no time stamp proves" in lab.run(f"{verify} --tsa-root lab/ca.pem", code=1)
    assert "no certificate" in lab.run(f"{verify} --tsa-root facility.toml", code=2)


def test_an_authority_that_fails_is_an_alarm_and_holds_up_nothing(lab: Lab) -> None:
    is_asked, may_answer = threading.Event(), threading.Event()

    def hang(_query: bytes) -> bytes:
        is_asked.set()
        may_answer.wait(120)
        return b""

    lab.answer = hang
    lab.set_authority(f"root_pem = '''{lab.rsa.root.read_text()}'''")
    assert is_asked.wait(120)
    lab.run("write b1/register value=1")
    lab.export()
    may_answer.set()
    eventually(lambda: "not being time-stamped" in lab.alarm())

    def forge(query: bytes) -> bytes:
        answer = lab.rsa.answer(query)
        return answer[:-1] + bytes([answer[-1] ^ 1])

    def other_nonce(query: bytes) -> bytes:
        # The query ends with the nonce, and three bytes that ask for certificates.
        return lab.rsa.answer(query[:-4] + bytes([query[-4] ^ 1]) + query[-3:])

    faults: list[tuple[Callable[[bytes], bytes], str]] = [
        (lambda _: b"", "answered 503"),
        (lambda _: b"<html>", "not an RFC 3161"),
        (lambda _: bytes(100_000), "is over"),
        (lambda _: lab.rsa.answer(b"no query"), "the authority refused"),
        (forge, "has signed it"),
        (other_nonce, "another digest or request"),
        (lab.ec.answer, "does not hold against"),
    ]
    for lab.answer, words in faults:
        eventually(lambda words=words: words in (lab.folder / "lab/c1/log").read_text())
    assert all(receipt["capability_id"] != STAMPED for receipt in lab.export())

    lab.answer = lab.rsa.answer
    record = lab.until_stamped()
    assert by_authorities(lab.verify(lab.rsa)) == {"CN=rsa-tsa": len(record) - 1}
    eventually(lambda: not lab.alarm())
