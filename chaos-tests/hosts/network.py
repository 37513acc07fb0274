"""Hosts with their own interfaces, firewall and /srv, on two subnets.

The tests' own namespace is the switch of both subnets, the router between them, and a client.
The router passes no multicast.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

SUBNETS = {"lab": "10.7.0", "annex": "10.8.0"}
MEMBERS = {"c1": "10.7.0.11", "c2": "10.7.0.12", "c3": "10.7.0.13"}
LOCAL_NAMES = "127.0.0.1 localhost\n"
BALANCER = "10.7.0.10"
NAMED = MEMBERS | {"mhs": BALANCER}
NAMES = LOCAL_NAMES + "".join(f"{ip} {name}.lab.example\n" for name, ip in NAMED.items())


def shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE).stdout


class Network:
    def __init__(self, folder):
        addressed = [it for it in json.loads(shell("ip -json address")) if it["addr_info"]]
        is_enclosed = os.getpid() == 1 and not addressed
        assert is_enclosed, "these tests change the network, so start them with `run`"
        self.folder = folder
        (folder / "bin").mkdir()
        shutil.copy(os.environ["LABFABRIC"], folder / "bin/labfabric")
        (folder / "hosts").write_text(NAMES)
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
        shell(f"""
            mount --bind {folder}/hosts /etc/hosts
            mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
            ip link set lo up
            echo 1 > /proc/sys/net/ipv4/ip_forward
        """)
        for bridge, subnet in SUBNETS.items():
            shell(f"""
                ip link add name {bridge} up type bridge mcast_snooping 0
                ip address add {subnet}.1/24 dev {bridge}
            """)


class Host:
    """Its commands run in /srv/NAME, which the tests see as `home`."""

    def __init__(self, network, name, knows_names=True):
        self.name, self.started = name, []
        self.folder = network.folder / name
        self.home = self.folder / "srv" / name
        self.home.mkdir(parents=True)
        (self.folder / "hosts").write_text(NAMES if knows_names else LOCAL_NAMES)
        self.environment = {"PATH": f"{network.folder}/bin:{os.environ['PATH']}"}
        boot = f"""
            mount --bind {self.folder}/hosts /etc/hosts
            mount --bind {self.folder}/srv /srv
            mount -t tmpfs none /dev/shm
            ip link set lo up
            cd /srv/{name}
            echo booted
            exec cat
        """
        # The namespaces last as long as this process does.
        self.keeper = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self.keeper.stdout.readline() == b"booted\n"

    def plug_in(self, address):
        subnet = address.rpartition(".")[0]
        bridge = next(name for name, prefix in SUBNETS.items() if prefix == subnet)
        shell(f"""
            ip link add name to-{self.name} type veth peer name eth0 netns {self.keeper.pid}
            ip link set to-{self.name} master {bridge} up
        """)
        self.run(f"""
            ip address add {address}/24 dev eth0
            ip link set eth0 up
            ip route add default via {subnet}.1
        """)
        return self

    def unplug(self):
        shell(f"ip link delete to-{self.name}")

    def entering(self, *namespaces):
        return ["nsenter", "--target", str(self.keeper.pid), *namespaces]

    def attempt(self, script):
        argv = [*self.entering("--net", "--mount", "--wd"), "sh", "-ec", script]
        return subprocess.run(
            argv,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def run(self, script):
        finished = self.attempt(script)
        assert finished.returncode == 0, (script, finished.stdout, finished.stderr)
        return finished.stdout

    def start(self, command):
        log = self.folder / f"{len(self.started)}.log"
        argv = [*self.entering("--net", "--mount", "--wd"), "sh", "-c", f"exec {command}"]
        self.started.append(Service(argv, self.environment, log))
        return self.started[-1]

    @contextlib.contextmanager
    def dropping(self, *, incoming, outgoing=None):
        """Its firewall drops the packets that these nftables expressions match."""
        chains = [
            f"chain {hook} {{ type filter hook {hook} priority 0; {match} drop; }}"
            for hook, match in [("input", incoming), ("output", outgoing)]
            if match
        ]
        rules = "\n".join(["table inet fault {", *chains, "}"])
        self.run(f"echo '{rules}' | nft -f -")
        try:
            yield
        finally:
            self.run("nft delete table inet fault")

    def switch_off(self):
        for service in self.started:
            service.kill()
            print(f"--- {self.name}", *service.said().splitlines()[-30:], sep="\n")
        self.keeper.communicate()


class Service:
    def __init__(self, argv, environment, log: Path):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                argv, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def said(self):
        return self.log.read_text()

    def has_said(self, text):
        assert self.process.poll() is None, self.said()
        return text in self.said()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(timeout=60) == 0, self.said()

    def kill(self):
        self.process.kill()
        self.process.wait()
