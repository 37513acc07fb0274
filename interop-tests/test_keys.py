"""`age` opens a backup, and OpenSSL judges what an issuing key can certify."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from test_julabo import eventually


def test_age_opens_a_backup_and_openssl_follows_the_chain_to_no_host(
    start: Callable[..., Path], tmp_path: Path
) -> None:
    labfabric, lab = os.environ["LABFABRIC"], tmp_path / "lab"
    size = ["--controls", "1", "--benches", "1"]
    said = start("up", labfabric, "up", "--dir", lab, "--port", "0", *size, "--json")
    url = json.loads(eventually(said.read_text))["url"]
    environment = {**os.environ, "MHS_ENDPOINTS": url, "MHS_TOKEN_FILE": "lab/operator.token"}

    def run(line: str, succeeds: bool = True) -> str:
        argv = [labfabric if word == "labfabric" else word for word in line.split()]
        done = subprocess.run(
            argv, check=False, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (done.returncode == 0) == succeeds, done
        return done.stdout + done.stderr

    def check_chains() -> None:
        run("labfabric write b1/register value=1")
        run("labfabric evidence export --out record.jsonl")
        notes = json.loads((tmp_path / "record.jsonl").read_text())["x-fabric"]
        for signed in [notes["seals"][0], notes["signature"]]:
            (tmp_path / "chain.pem").write_text(signed["certificate"])
            run("openssl verify -CAfile lab/ca.pem -untrusted chain.pem chain.pem")

        held = json.loads((lab / "c1/data/authority.json").read_text())
        (tmp_path / "issuer.pem").write_text(held["certificate_pem"])
        (tmp_path / "issuer.key").write_text(held["key_pem"])
        for host in ["DNS:c1.lab.example", "IP:127.0.0.1"]:
            run(
                "openssl req -x509 -nodes -newkey ed25519 -keyout api.key -out api.pem -subj /CN=c1"
                f" -CA issuer.pem -CAkey issuer.key -addext subjectAltName={host}"
            )
            verify = "openssl verify -CAfile lab/ca.pem -untrusted issuer.pem api.pem"
            assert "subtree violation" in run(verify, succeeds=False)

    check_chains()
    run("labfabric ca rotate --root-key lab/root.key --reason drill")
    check_chains()

    run("labfabric backup --out facility.backup")
    run("age --decrypt --identity lab/root.key --output facility.plain facility.backup")
    plain = (tmp_path / "facility.plain").read_bytes()
    assert plain.startswith(b"labfabric backup ") and b"PRIVATE KEY" not in plain
    run("age --encrypt --identity lab/root.key --output again.backup facility.plain")
    for file in ["facility.plain", "again.backup"]:
        restore = f"labfabric restore --from {file} --dir from-{file}"
        assert "--root-key" in run(restore, succeeds=False)
        assert "Restored mhs://demo" in run(f"{restore} --root-key lab/root.key")
