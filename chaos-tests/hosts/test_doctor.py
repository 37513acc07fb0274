"""`labfabric doctor` on the faults that take a machine of their own."""

import os

import manual
from clock import Clock
from doctor import Report, doctor
from network import MEMBERS

BENCH = 'version = 1\ndata_dir = "disk/data"\ndiscovery.mdns = "off"\n'
RUNBOOK = "runbook-daily.md"


def test_the_runbooks_commands_find_the_deployed_facility_sound(facility):
    def typed(start):
        return f"{manual.line(start, page=RUNBOOK)} --json"

    member = Report(facility.attempt(typed("labfabric doctor --config /srv/c1")))
    member.says("ok", "certificates", "the API's certificate holds")
    member.says("ok", "links", "c1.lab.example:7401 (`link.advertise`) leads to this member")
    member.says("ok", "multicast", "from c2, c3")
    member.says("ok", "clocks", "agrees")
    bench = Report(facility.hosts["b1"].attempt(typed("labfabric doctor --config bench.toml")))
    bench.says("ok", "serial", "can be read and written")
    cluster = Report(facility.attempt(typed("labfabric doctor -e")))
    cluster.says("ok", "quorum", "3 of 3 voters")
    for finding in member.findings + bench.findings + cluster.findings:
        # Other tests leave benches offline, and the disk is that of whoever runs them.
        is_excused = finding["check"] == "disks" or finding["message"].endswith("is offline")
        assert finding["level"] in ["ok", "unchecked"] or is_excused, finding


def test_a_firewall_that_blocks_multicast_or_a_link_port_is_found(facility):
    b1 = facility.hosts["b1"]
    with b1.dropping(incoming="udp dport 5353"):
        doctor(b1, "--config bench.toml").says("warning", "multicast", "UDP port 5353")
    with b1.dropping(incoming=f"ip saddr {MEMBERS['c3']} tcp sport 7401"):
        doctor(b1, "--config bench.toml").says("warning", "links", "c3 is running, but")


def test_a_members_wrong_clock_and_wrong_advertised_address_are_found(facility):
    c2 = facility.hosts["c2"]
    options = f"--config control.toml {facility.equip(c2)}"
    doctor(c2, options, Clock(c2, 600).prefix).says("problem", "clocks", "ahead of the facility's")
    doctor(c2, options, Clock(c2, -5).prefix).says("warning", "clocks", "behind the facility's")
    report = doctor(c2, options, Clock(c2, -86_400).prefix)
    report.says("problem", "quorum", "Check this machine's clock")

    c2.run("sed 's/advertise = \"c2/advertise = \"c1/' control.toml > copied.toml")
    report = doctor(c2, "--config copied.toml")
    report.says("problem", "links", "does not lead to this member: c1 answers there")


def test_an_address_that_the_machine_lacks_is_found(new_host):
    host = new_host("moved")
    config = 'version = 1\ndata_dir = "data"\nlink.listen = "10.7.0.99:7401"\n'
    (host.home / "control.toml").write_text(config + 'discovery.mdns = "off"\n')
    doctor(host, "--config control.toml").says("problem", "ports", "that this machine has")


def test_a_disk_that_is_volatile_small_full_or_read_only_is_found(new_host):
    host = new_host("cramped")
    (host.home / "bench.toml").write_text(BENCH)
    host.run("mkdir disk; mount -t tmpfs -o size=200m none disk")
    report = doctor(host, "--config bench.toml")
    report.says("warning", "disks", "is in memory")
    report.says("warning", "disks", "200 MiB are free")

    host.run("mount -o remount,size=1m disk; head -c 1M /dev/zero > disk/filling")
    report = doctor(host, "--config bench.toml")
    report.says("problem", "disks", "0 MiB are free")
    report.says("problem", "disks", "no storage space")

    host.run("rm disk/filling; mount -o remount,ro disk")
    doctor(host, "--config bench.toml").says("problem", "disks", "read-only")


def test_a_serial_port_that_the_user_may_not_open_is_found(new_host):
    host = new_host("locked")
    ends = os.openpty()
    port = os.ttyname(ends[1])
    device = f'name = "bath"\nprofile = "julabo"\naddress = "serial://{port}"\nmode = "hardware"\n'
    (host.home / "bench.toml").write_text(f"{BENCH}[[device]]\n{device}")
    # Root may open anything.
    unprivileged = "setpriv --bounding-set=-all --inh-caps=-all"
    doctor(host, "--config bench.toml", unprivileged).says("ok", "serial", port)
    os.chmod(port, 0o400)
    doctor(host, "--config bench.toml", unprivileged).says("problem", "serial", "usermod -aG")
    for end in ends:
        os.close(end)
