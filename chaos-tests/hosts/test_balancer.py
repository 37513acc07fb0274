"""The facility behind deploy/haproxy.cfg, while its members are killed."""

import json
import time

import pytest
from facility import BATH, ulid
from manual import DOCS
from network import BALANCER, MEMBERS
from waiting import eventually


@pytest.fixture
def balanced(facility, new_host):
    host = new_host("mhs").plug_in(BALANCER)
    facility.institution.certify(host)
    facility.equip(host)
    config = (DOCS.parent / "deploy/haproxy.cfg").read_text()
    # The namespace has no user but root.
    config = config.replace("/etc/haproxy", "/srv/mhs").replace("user haproxy", "")
    (host.home / "haproxy.cfg").write_text(config)
    host.run("cat api.key >> api.pem")
    host.start("haproxy -db -f haproxy.cfg")
    eventually(lambda: facility.is_ready("mhs"))
    return facility


def restart(facility, names):
    for name in names:
        facility.hosts[name].start("labfabric control --config control.toml")
    facility.until_sound()


def check_that_each_bench_is_scraped_at_the_balancers_own_address(balanced):
    viewer = {"Authorization": f"Bearer {balanced.token('viewer')}"}
    groups = json.loads(balanced.request("mhs", "GET", "/metrics/targets", None, viewer)[1])
    assert {tuple(group["targets"]) for group in groups} == {("mhs.lab.example:7400",)}
    scrape = "/metrics?bench=" + BATH.split("/")[3]
    assert scrape in [f"/metrics?bench={group['labels']['__param_bench']}" for group in groups]
    assert balanced.request("mhs", "GET", scrape, None, viewer)[0] == 200


def test_no_command_fails_when_a_member_dies_and_a_stop_passes_when_two_have(balanced):
    check_that_each_bench_is_scraped_at_the_balancers_own_address(balanced)
    facility, bath = balanced, balanced.bath
    session = facility.rpc("mhs", "mhs.session.open", device_ids=[BATH], ttl_s=600)["session_id"]
    on_bath = {"session_id": session, "device_id": BATH, "deadline_ms": 30_000}

    def write(**patch):
        method, command = "mhs.resource.write", {"command_id": ulid(), "patch": patch}
        return facility.answer("mhs", method, resource_id="bath", **command, **on_bath)

    bath.setpoints_received.clear()
    # One of them is the member that this client is kept to.
    for tens, name in enumerate(MEMBERS, start=1):
        facility.hosts[name].started[-1].kill()
        for units in range(10):
            assert write(setpoint=10 * tens + units)["result"]["status"] == "completed"
        restart(facility, [name])
    assert bath.setpoints_received == list(range(10, 40))

    assert write(circulating=True)["result"]["status"] == "completed"
    for name in ["c1", "c2"]:
        facility.hosts[name].started[-1].kill()
    eventually(lambda: not facility.is_ready("c3"))
    # Before and after the balancer's checks notice, the answer is the member's own.
    for _ in range(30):
        assert write(setpoint=50)["error"]["data"]["mhs_code"] == "MHS.TRANSPORT.UNAVAILABLE"
        time.sleep(0.1)
    assert bath.is_circulating
    facility.operate("labfabric estop no member is ready -e https://mhs.lab.example:7400")
    assert not bath.is_circulating

    restart(facility, ["c1", "c2"])
    assert facility.rpc("mhs", "mhs.safety.reset", **on_bath)["status"] == "completed"
