import hashlib
import json
import os
import pathlib
import pickle
import ssl
import subprocess

import labfabric
import pytest
from labfabric import settings
from stand_in import result


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("127.0.0.1:7400", "does not start with"),
        ("", "does not start with"),
        ("http://127.0.0.1:port", "Port"),
        ("http://me:secret@127.0.0.1", "no user name"),
        ("http://local host", "no spaces"),
        ("http://a..b", "empty"),
        ([], "from 1 to 64"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause(url, cause):
    with pytest.raises(labfabric.RequestError, match=cause) as raised:
        labfabric.connect(url)
    assert "secret" not in str(raised.value)


def test_a_token_is_not_sent_unencrypted_off_loopback():
    with pytest.raises(labfabric.AuthError, match="TRANSPORT_INSECURE"):
        labfabric.connect("http://c1.lab.example:7400", token="t")


def test_a_bad_token_file_is_named(tmp_path):
    (tmp_path / "empty").touch()
    for name, cause in [("missing", "No such file"), ("empty", "not one word")]:
        with pytest.raises(labfabric.RequestError, match=f"{name}.*{cause}"):
            labfabric.connect(token_file=tmp_path / name)


def test_settings_come_from_the_environment(facility, monkeypatch, tmp_path):
    with open(facility.layout["token_files"]["viewer"]) as file:
        (tmp_path / "my token").write_bytes(f"\ufeff{file.read().strip()}\r\n".encode())
    monkeypatch.setenv("MHS_TOKEN_FILE", str(tmp_path / "my token"))
    monkeypatch.setenv("MHS_ENDPOINTS", f"stdio:other, {facility.urls[1].replace('http', 'mhs')}/")
    with labfabric.connect() as client:
        assert client.hello()["x-fabric"]["member"] == "c2"
    monkeypatch.setenv("MHS_TOKEN", "wrong")
    with labfabric.connect() as client, pytest.raises(labfabric.AuthError) as raised:
        client.hello()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert copy.code == "MHS.AUTH.UNAUTHENTICATED" and copy.remediation


def test_https_trusts_only_the_named_ca(stand_in, tmp_path):
    certificate, key = tmp_path / "api.pem", tmp_path / "api.key"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=api"
    names = "-addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*f"{request} {names}".split(), "-out", certificate, "-keyout", key], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    member = stand_in(result(endpoint_id="mhs://f"), tls)
    with pytest.raises(labfabric.TransportError, match="ca_file"):
        labfabric.connect(member.url, token="t").hello()
    assert member.requests == []
    with labfabric.connect(member.url, token="t", ca_file=certificate) as client:
        assert client.hello() == client.hello() == {"endpoint_id": "mhs://f"}
    with pytest.raises(labfabric.RequestError, match="api.key"):
        labfabric.connect(member.url, ca_file=key)


def test_an_artifact_must_match_its_digest(stand_in):
    digest = f"sha256:{hashlib.sha256(b'image').hexdigest()}"
    with labfabric.connect(stand_in((200, b"image")).url) as client:
        assert client.artifact("mhs://f/b1/camera", digest) == b"image"
    with (
        labfabric.connect(stand_in((200, b"other")).url) as client,
        pytest.raises(labfabric.MhsError, match="CHAIN_BROKEN"),
    ):
        client.artifact("mhs://f/b1/camera", digest)


def test_a_remembered_token_goes_only_to_the_remembered_addresses():
    file = pathlib.Path(os.environ["LABFABRIC_LOGIN"])
    urls = ["https://c1.example:7400", "https://c2.example:7400"]
    file.write_text(json.dumps({"version": 1, "endpoints": urls, "token": "a", "ca_file": "/ca"}))

    def chosen(*urls, token=None):
        return settings.connection(urls, token, None, None)

    assert chosen() == settings.Connection(urls, "a", "/ca")
    assert chosen(f"{urls[1]}/", token="b") == settings.Connection(urls[1:], "b", "/ca")
    mixed = chosen(urls[0], "https://other.example")
    assert (mixed.token, mixed.ca_file) == (None, None)

    file.write_text("{")
    assert chosen(urls[0], token="b").token == "b"
    with pytest.raises(labfabric.MhsError, match="labfabric login"):
        chosen()
