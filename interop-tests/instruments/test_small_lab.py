"""One person's lab under `up`: adding instruments, confining their adapters, and restarting."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import oven as ovens
import pytest
from cable import Cable
from facility import SDK, Device, Facility, Refused, eventually, free_port, labfabric, succeed
from wiring import starter

LIBRARIES = "x-cap.labfabric.libraries_loaded.v1"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(SDK)}
MANIFEST = """
version = 1
name = "{name}"
title = "It reads what the test tells it to"
risk = "R0"

[adapter]
command = ["{python}", "{name}.py"]
files = ["{name}.py"]
timeout_ms = 60000
patience_ms = 60000
permissions.environment = ["PYTHONPATH", "OVEN_SECRET", "ONLY_HERE"]
{permissions}

[[resource]]
name = "main"
kind = "lab.meter"
property = [{{ name = "value", type = "string", wire.query = "value" }}]
"""
PROGRAM = """
import os, socket
from labfabric.adapter import Adapter

adapter = Adapter()

def is_refused(attempt):
    try:
        eval(attempt)
    except PermissionError:
        return True
    return False

@adapter.query
def value():
    return {expression}

adapter.serve()
"""


def adapter(folder, name, expression, permissions="", python=sys.executable):
    (folder / f"{name}.py").write_text(PROGRAM.format(expression=expression))
    text = MANIFEST.format(name=name, python=python, permissions=permissions)
    (folder / f"{name}.toml").write_text(text)
    return folder / f"{name}.toml"


def line_oven():
    oven = ovens.Oven()
    return oven, f"tcp://127.0.0.1:{ovens.serve_text(ovens.LineOven, oven)}"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Its folder is inside `home`, where the user keeps manifests and types commands."""
    home = tmp_path_factory.mktemp("home")
    (home / "oven.toml").write_text(starter("line", 20_000))
    with contextlib.closing(Facility(home)) as facility:
        facility.home = home
        yield facility


def add(lab, *arguments, environment=ENVIRONMENT):
    return labfabric("add", *arguments, cwd=lab.home, env=environment)


def added(lab, *arguments):
    ended = add(lab, *arguments, "--json")
    assert ended.returncode == 0, ended.stderr
    [device] = json.loads(ended.stdout)["added"]
    return Device(lab, device.rpartition("/")[2])


def software(lab, name):
    return [it["output"] for it in lab.receipts(name) if it["capability_id"] == LIBRARIES]


@pytest.mark.parametrize("declares_home", [False, True])
def test_an_adapter_cannot_read_its_benchs_key_or_open_an_undeclared_file_or_port(
    lab, name, stack, tmp_path, declares_home
):
    own, declared, other = (
        stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        for _ in range(3)
    )
    (lab.home / "notes.txt").write_text("mine")
    (lab.home / "lab.key").write_text("signs adapters")
    (tmp_path / "undeclared.txt").write_text("mine")
    allowed = [
        f"socket.create_connection(('127.0.0.1', {own}))",
        f"socket.create_connection(('127.0.0.1', {declared}))",
        "open(os.path.expanduser('~/cache'), 'w')",
    ]
    data = [it for it in (lab.folder / "b1/data").iterdir() if it.is_file()]
    assert {"identity.key", "local.token", "journal.redb"} <= {it.name for it in data}
    private = ["operator.token", "adapters.key", "c1/data/identity.key", "b1/bench.toml"]
    files = [*data, *(lab.folder / it for it in private), lab.home / "lab.key"]
    refused = [
        *(f"open({str(it)!r})" for it in [*files, tmp_path / "undeclared.txt"]),
        "open('lab/b1/bench.toml', 'a')",
        *(f"open('{name}.{it}', 'a')" for it in ["toml", "toml.sig"]),
        "open(f'/proc/{os.getppid()}/environ').read()",
        f"socket.create_connection(('127.0.0.1', {other}))",
        "socket.socket(type=socket.SOCK_DGRAM)",
    ]
    (allowed if declares_home else refused).append("open('notes.txt', 'a')")
    permissions = f'permissions.network = ["tcp:{declared}"]\n'
    permissions += 'permissions.paths = ["."]' if declares_home else ""
    report = f"''.join('R' if is_refused(it) else '-' for it in {allowed + refused!r})"
    manifest = adapter(lab.home, name, report, permissions)

    outcomes = added(lab, manifest, f"tcp://127.0.0.1:{own}").read()["value"]
    assert [
        it for it, how in zip(allowed + refused, outcomes, strict=True) if how == "R"
    ] == refused


def test_a_secret_that_a_reload_brings_is_taken_from_a_running_adapter(lab, name, tmp_path):
    secret = tmp_path / "oven.password"
    secret.write_text("s3same")
    attempt = f"open({str(secret)!r})"
    report = f"str([is_refused({attempt!r}), 'OVEN_SECRET' in os.environ])"
    device = added(lab, adapter(lab.home, name, report, f'permissions.paths = ["{tmp_path}"]'))
    assert device.read()["value"] == "[False, True]"

    text = starter("http", 20_000).replace('name = "oven"', 'name = "web"')
    (lab.home / "web.toml").write_text(text)
    for login in (["--secret-file", secret], ["--secret-env", "OVEN_SECRET"]):
        address = f"http://127.0.0.1:{ovens.serve_http(ovens.Oven(), 'Bearer s3same')}"
        environment = ENVIRONMENT | {"OVEN_SECRET": "s3same"}
        ended = add(lab, "web.toml", address, *login, environment=environment)
        assert ended.returncode == 0, ended.stderr
    assert eventually(Device(lab, name).try_to_read)["value"] == "[True, False]"


def test_no_entry_opens_what_others_of_the_facility_keep_secret(tmp_path):
    for name in ["lab/b2", "lab/c1", "private"]:
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "lab/up.toml").write_text("")
    (tmp_path / "lab/b2/bench.toml").write_text(
        '[[device]]\ncredentials = { secret_file = "../../private/password" }\n'
    )
    (tmp_path / "lab/c1/control.toml").write_text(f'api.tls.key = "{tmp_path}/private/tls.pem"')
    hidden = ["private/password", "private/tls.pem", "private/mail.secret", "lab.key"]
    names = [*hidden, "private/notes", "own.key"]
    for name in names:
        (tmp_path / name).write_text("text")
    report = f"' '.join(it for it in {names!r} if is_refused(f'open({{it!r}})'))"
    manifest = adapter(tmp_path, "meter", report, 'permissions.paths = ["ro:*", "ro:own.key"]')
    shown = succeed("profile", "probe", manifest, env=ENVIRONMENT)
    assert f'main.value = "{" ".join(hidden)}"' in shown


def test_the_record_names_the_libraries_and_whether_it_was_confined(lab, name):
    added(lab, adapter(lab.home, name, "__import__('paho.mqtt').__name__"))
    late = eventually(lambda: [it for it in software(lab, name) if "paho_mqtt" in it["libraries"]])
    assert late[0]["libraries"]["paho_mqtt"] == version("paho-mqtt")
    assert late[0]["libraries"]["python"] == sys.version.split()[0]
    assert late[0]["confined"]

    manifest = adapter(lab.home, f"{name}-free", "open('oven.toml').read(1)")
    assert added(lab, manifest, "--unconfined").read()["value"] == "#"
    assert not eventually(lambda: software(lab, f"{name}-free"))[0]["confined"]


@pytest.mark.parametrize(
    ("expression", "told"),
    [
        ("open('oven.toml')", "add it to `files`, or its folder to `permissions.paths`"),
        ("open('/dev/ptmx')", "add it to `permissions.devices`"),
        ("socket.socket(type=socket.SOCK_DGRAM)", "to `permissions.network`"),
        ("int('two volts')", "ValueError: invalid literal for int() with base 10: 'two volts'"),
        ("0\nimport helper", "Permission denied: 'HOME/helper.py'\"; the adapter is confined"),
    ],
)
def test_a_failure_is_told_with_its_remedy_and_changes_nothing(lab, name, expression, told):
    (lab.home / "helper.py").write_text("")
    before, manifest = lab.file.read_bytes(), adapter(lab.home, name, expression)
    ended = add(lab, manifest)
    assert ended.returncode == 1
    assert told.replace("HOME", str(lab.home)) in ended.stderr
    assert lab.file.read_bytes() == before
    assert not Path(f"{manifest}.sig").exists()


def test_what_only_the_bench_cannot_read_is_taken_out_again(lab, name):
    before = lab.file.read_bytes()
    manifest = adapter(lab.home, name, "os.environ['ONLY_HERE']")
    ended = add(lab, manifest, environment=ENVIRONMENT | {"ONLY_HERE": "yes"})
    assert "the bench cannot read it" in ended.stderr and "KeyError" in ended.stderr
    assert lab.file.read_bytes() == before
    with pytest.raises(Refused):
        Device(lab, name)


def test_changed_code_is_signed_again_unless_another_key_signed_it(lab, name):
    manifest = adapter(lab.home, name, "'old'")
    added(lab, manifest)
    adapter(lab.home, name, "'new'")
    assert f"changed: mhs://demo/b1/{name}" in add(lab, manifest).stdout
    assert Device(lab, name).read()["value"] == "new"

    theirs = adapter(lab.home, f"{name}-theirs", "'old'")
    succeed("keygen", lab.home / "vendor.key")
    succeed("adapter", "sign", theirs, "--key", lab.home / "vendor.key")
    adapter(lab.home, f"{name}-theirs", "'new'")
    assert "since another key signed it" in add(lab, theirs).stderr
    assert added(lab, theirs, "--key", "vendor.key").read()["value"] == "new"


def test_a_serial_port_that_is_plugged_in_again_is_opened_again(lab, name, stack, tmp_path):
    port = ovens.serve_text(ovens.LineOven, ovens.Oven())
    cables = [Cable(port, tmp_path / "tty")]
    stack.callback(lambda: cables[-1].unplug())
    opens = "os.close(os.open(os.environ['LABFABRIC_ADDRESS'][9:], os.O_RDWR | os.O_NOCTTY))"
    manifest = adapter(lab.home, name, f"{opens} or 'open'")
    device = added(lab, manifest, f"serial://{tmp_path}/tty")
    cables.append(Cable(port, tmp_path / "next"))
    (tmp_path / "next").rename(tmp_path / "tty")
    cables[0].socat.kill()
    assert eventually(device.try_to_read)["value"] == "open"


def test_a_bench_named_by_its_file_keeps_the_users_text_and_arms_nothing_unasked(lab, name):
    oven, address = line_oven()
    lab.file.write_text(lab.file.read_text() + "\n# Ask Ann before you change this.\n")
    lab.file.chmod(0o640)
    before = lab.file.read_text()
    device = added(lab, "oven.toml", address, "--config", lab.file, "--name", name)
    assert lab.file.read_text().startswith(before)
    assert lab.file.stat().st_mode & 0o777 == 0o640
    assert (device.write(setpoint=30)["status"], oven.log) == ("rejected", [])

    absent = f"tcp://127.0.0.1:{free_port()}"
    assert "--no-probe" in add(lab, "oven.toml", absent).stderr
    assert added(lab, "oven.toml", absent, "--no-probe").name == "oven"


@pytest.mark.parametrize("python", ["python3", "/usr/bin/python3"])
def test_the_usual_interpreters_need_no_setting(tmp_path, python):
    manifest = adapter(tmp_path, "plain", "__import__('ssl').__name__", python=python)
    assert 'main.value = "ssl"' in succeed("profile", "probe", manifest, env=ENVIRONMENT)


@contextlib.contextmanager
def up(home, *options):
    command = [os.environ["LABFABRIC"], "up", "--dir", ".", "--port", "0", "--json", *options]
    with subprocess.Popen(command, cwd=home, env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            connection = ["-e", url, "--token-file", home / "operator.token", "--json"]
            yield lambda *words: json.loads(succeed(*words, *connection))
        finally:
            process.terminate()


def test_up_keeps_what_was_attached_and_added_across_restarts(tmp_path):
    (tmp_path / "oven.toml").write_text(starter("line", 20_000))
    (left, at_left), (right, at_right), (_, at_third) = (line_oven() for _ in range(3))
    report = """str(is_refused("open('b1/data/identity.key')"))"""
    adapter(tmp_path, "meter", report, 'permissions.paths = ["."]')
    attached = [f"oven.toml={at_left}", f"oven.toml={at_right}", "b2/dmm=meter.toml"]
    attach = [word for it in attached for word in ("--attach", it)]
    with up(tmp_path, "--controls", "1", "--benches", "2", *attach):
        succeed("add", "oven.toml", at_third, "--bench", "b2", "--name", "kiln", cwd=tmp_path)
    member, bench = tmp_path / "c1/control.toml", tmp_path / "b1/bench.toml"
    member.write_text(member.read_text().replace("# allowed_hosts", "allowed_hosts"))
    mine = '\n# Mine.\n[[device]]\nname = "spare"\nvirtual = "register"\n'
    bench.write_text(bench.read_text() + mine)

    with up(tmp_path, "--no-simulated") as command:
        listed = [it["device_id"].split("demo/")[1] for it in command("devices")]
        assert sorted(listed) == ["b1/oven", "b1/oven-2", "b1/spare", "b2/dmm", "b2/kiln"]
        command("write", "b1/oven-2", "setpoint=40")
        assert (left.setpoint, right.setpoint) == (25, 40)
        assert command("read", "b2/dmm")["state"] == {"value": "True"}
    assert mine in bench.read_text()
    assert "\nallowed_hosts" in member.read_text()

    with up(tmp_path, "--simulated") as command:
        assert command("read", "b2/psu")
