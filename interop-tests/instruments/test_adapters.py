"""An adapter's process: dying, hanging, being changed, and what it may see."""

import contextlib
import os
import signal

import pytest
from facility import Refused, eventually, labfabric, succeed, verdict
from wiring import Wiring, sign_adapter, starter


@pytest.fixture
def wiring(facility, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Wiring("adapter", facility, tmp_path, stack)


def process(device):
    eventually(device.try_to_read)
    return device.rpc("mhs.resource.read", resource_id="process")["state"]


def has_ended(pid):
    return not os.path.exists(f"/proc/{pid}")


def test_one_that_is_killed_in_mid_command_leaves_it_unknown(wiring, name):
    oven, device = wiring.oven, wiring.plug_in(name, timeout_ms=120_000)
    pid = process(device)["pid"]
    oven.after_purge = lambda: os.kill(pid, signal.SIGKILL)
    receipt = device.purge(10)
    assert verdict(receipt) == ("unknown", "MHS.OUTCOME.UNKNOWN")
    assert "its process ended" in receipt["error"]["message"]

    assert process(device)["pid"] != pid
    assert device.purge(20)["error"]["details"]["reason"] == "outcome_unresolved"
    assert oven.purges() == [10]


def test_one_that_keeps_dying_is_quarantined_until_a_reload(wiring, facility, name):
    device = wiring.plug_in(name, timeout_ms=120_000)
    for _ in range(5):
        pid = process(device)["pid"]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: has_ended(pid))
    with pytest.raises(Refused, match="quarantine"):
        device.read()
    wiring.oven.heating = True
    assert (device.stop()["status"], wiring.oven.heating) == ("completed", False)
    with pytest.raises(Refused, match="quarantine"):
        device.read()

    assert facility.reload()["changed"] == [device.id]
    assert process(device)["pid"] != pid


def test_one_that_misses_its_heartbeat_is_replaced_and_one_that_is_removed_ends(
    wiring, facility, name
):
    text = starter("adapter", 120_000).replace("[adapter]\n", "[adapter]\npatience_ms = 3000\n")
    device = facility.add(
        name, f'address = "{wiring.address}"\n{sign_adapter(wiring.folder, text)}'
    )
    frozen = process(device)["pid"]
    os.kill(frozen, signal.SIGSTOP)
    eventually(lambda: has_ended(frozen))

    pid = process(device)["pid"]
    facility.clear()
    eventually(lambda: has_ended(pid))


def test_it_sees_only_the_variables_that_its_manifest_names(wiring, name):
    seen = set(process(wiring.plug_in(name))["environment"].split())
    assert {"PYTHONPATH", "LABFABRIC_ADDRESS"} <= seen
    assert seen.isdisjoint({"OVEN_SECRET", "LABFABRIC"})


def test_what_it_prints_is_logged_and_its_secret_is_not(wiring, facility, name):
    keys = sign_adapter(wiring.folder, starter("adapter", 120_000))
    login = 'credentials = { user = "lab", secret_env = "OVEN_SECRET" }'
    device = facility.add(name, f'address = "{wiring.address}"\n{keys}\n{login}')
    eventually(device.try_to_read)
    assert "[secret] is wrong" in device.write(setpoint=30)["error"]["message"]

    def logs():
        return "".join(it.read_text() for it in facility.folder.parent.rglob("*log"))

    eventually(lambda: "logging in with [secret]" in logs())
    assert "s3same" not in logs() + str(facility.receipts(name))


def test_a_new_comment_keeps_its_process_and_new_code_does_not(wiring, facility, name):
    device, folder = wiring.plug_in(name), wiring.folder
    pid = process(device)["pid"]

    def sign_with_a_comment(file):
        (folder / file).write_text((folder / file).read_text() + "# new\n")
        succeed("adapter", "sign", folder / "oven.toml", "--key", folder / "key")
        facility.reload()

    sign_with_a_comment("oven.toml")
    assert process(device)["pid"] == pid
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    pid = process(device)["pid"]
    sign_with_a_comment("oven.py")
    assert process(device)["pid"] != pid


def test_only_what_the_named_key_signed_is_run(wiring, facility, name):
    device, folder = wiring.plug_in(name), wiring.folder

    def refusal():
        return labfabric("reload", "--config", facility.file).stderr

    for file, change, cause in [
        ("oven.toml", ("max = 120", "max = 900"), "manifest has changed"),
        ("oven.py", ("celsius)\n", "celsius * 2)\n"), '"oven.py" has changed'),
    ]:
        signed = (folder / file).read_text()
        (folder / file).write_text(signed.replace(*change))
        assert cause in refusal()
        (folder / file).write_text(signed)

    # A restart checks again.
    pid = process(device)["pid"]
    (folder / "oven.py").write_text("raise SystemExit")
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    with pytest.raises(Refused, match="has changed since it was signed"):
        device.read()

    succeed("keygen", folder / "other")
    succeed("adapter", "sign", folder / "oven.toml", "--key", folder / "other")
    assert "not signed by the key" in refusal()
