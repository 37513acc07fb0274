"""Finding members. These benches can resolve no member's name, so their tokens do not help them."""

import contextlib
import re
import sys
from pathlib import Path

import manual
from doctor import doctor
from network import MEMBERS, Service
from waiting import eventually

BENCH = 'version = 1\ndata_dir = "data"\n[[device]]\nname = "scratch"\nvirtual = "register"\n'


def links(bench):
    """The member and address of each link that the bench has made."""
    return sorted(re.findall(r'linked member=(\w+) address="([^"]+):7401"', bench.said()))


def restart(facility, name):
    host = facility.hosts[name]
    host.started[-1].terminate()
    host.start("labfabric control --config control.toml")
    facility.until_sound()


def test_a_member_announced_twice_and_with_a_dead_address_is_linked_once(facility, new_host):
    c2, dead = facility.hosts["c2"], "10.7.0.2"
    with contextlib.ExitStack() as undo:
        undo.enter_context(c2.dropping(incoming=f"ip daddr {dead}"))
        c2.run(f"ip address add {dead}/24 dev eth0")
        undo.callback(c2.run, f"ip address delete {dead}/24 dev eth0")
        restart(facility, "c2")

        laptop = new_host("laptop").plug_in("10.7.0.30")
        script = Path(__file__).with_name("echo_announcement.py")
        argv = [*laptop.entering("--net"), sys.executable, script, "c2", dead]
        twin = Service(argv, laptop.environment, laptop.folder / "twin.log")
        laptop.started.append(twin)
        eventually(lambda: twin.has_said(f"announced {MEMBERS['c2']} {dead}"))

        b2 = new_host("b2", knows_names=False).plug_in("10.7.0.22")
        bench = b2.start(facility.prepare_bench(b2, BENCH))
        facility.until_linked("b2")
        facility.operate("labfabric write b2/scratch value=1 -e https://c2.lab.example:7400")
        report = doctor(b2, "--config bench.toml")
        report.says("ok", "multicast", "from c1, c2, c3")
        report.says("ok", "links", "reaches c1, c2, c3")
        assert links(bench) == sorted(MEMBERS.items())
        members = facility.rpc("c1", "x-fabric.status")["controls"]
        assert [member["name"] for member in members] == list(MEMBERS)


def test_members_that_are_first_heard_over_ipv6_are_reached_on_ipv4(facility, new_host):
    b6 = new_host("b6", knows_names=False).plug_in("10.7.0.26")
    with b6.dropping(incoming="ip daddr 224.0.0.251"):
        eventually(lambda: b6.run("ip -6 address show dev eth0 -tentative"))
        bench = b6.start(facility.prepare_bench(b6, BENCH))
        facility.until_linked("b6")
        assert links(bench) == sorted(MEMBERS.items())
        doctor(b6, "--config bench.toml").says("ok", "links", "reaches c1, c2, c3")


def test_a_bench_that_boots_unplugged_finds_the_members_and_follows_one_that_moves(
    facility, new_host
):
    b3, c3 = new_host("b3", knows_names=False), facility.hosts["c3"]
    bench = b3.start(facility.prepare_bench(b3, BENCH))
    eventually(lambda: bench.has_said("waiting for a control member"))
    b3.plug_in("10.7.0.23")
    facility.until_linked("b3")

    c3.unplug()
    c3.plug_in("10.7.0.113")
    try:
        eventually(lambda: ("c3", "10.7.0.113") in links(bench))
    finally:
        c3.unplug()
        c3.plug_in(MEMBERS["c3"])
    facility.until_sound()


def test_beyond_a_router_a_bench_asks_for_seeds_and_works_with_them(facility, new_host):
    b4 = new_host("b4", knows_names=False).plug_in("10.8.0.24")
    start = facility.prepare_bench(b4, BENCH)
    bench = b4.start(start)
    eventually(lambda: bench.has_said("set `seeds` under [discovery]"))
    doctor(b4, "--config bench.toml").says("warning", "multicast", "Set `seeds`")
    assert not facility.links_of("b4")
    bench.terminate()

    seeds = re.sub("mdns = .*\n", "", manual.block("seeds = [", page="links.md"))
    for name, address in MEMBERS.items():
        seeds = seeds.replace(f"{name}.lab.example", address)
    (b4.home / "bench.toml").write_text(BENCH + seeds)
    b4.start(start)
    facility.until_linked("b4")
    facility.operate("labfabric write b4/scratch value=1")
    report = doctor(b4, "--config bench.toml")
    report.says("ok", "multicast", "no member's announcement arrives, so the seeds serve")
    report.says("ok", "links", "reaches c1, c2, c3")
