"""Simulates two hosts, as network namespaces that are joined by a single link."""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

ADDRESSES = ("192.0.2.1", "192.0.2.2")
LEADER = "leader.lockstep.test"
CLONE_NEWNET = 0x40000000


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True, timeout=30)


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


class TwoHosts:
    """The two namespaces. Host 0 is the leader."""

    def __init__(self, folder):
        self.names = [f"lockstep-{folder.name}-{number}" for number in range(2)]
        self._files = [folder / name for name in self.names]
        # Each host has its own /etc/hosts, in which its own name means loopback, as on Debian.
        # The second host cannot resolve the leader's name until `publish_name`.
        self._files[0].write_text(f"127.0.0.1 localhost\n127.0.1.1 {LEADER} {os.uname()[1]}\n")
        self._files[1].write_text(f"127.0.0.1 localhost\n127.0.1.1 {os.uname()[1]}\n")

    def python(self, number):
        """Return the start of a command line that runs Python on this host."""
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        inside = ["ip", "netns", "exec", self.names[number]]
        return [*inside, "sh", "-c", script, self._files[number], sys.executable]

    def publish_name(self):
        """Let the second host resolve the leader's name."""
        with self._files[1].open("a") as file:
            file.write(f"{ADDRESSES[0]} {LEADER}\n")

    def cut(self):
        """Drop all packets on the link, without either host being told."""
        for name in self.names:
            command = f"tc -n {name} qdisc add dev link0 root pfifo limit 0"
            if subprocess.run(command.split(), capture_output=True, timeout=30).returncode:
                _ip(f"-n {name} link set link0 down")


@contextmanager
def two_hosts():
    """Create the hosts, or skip the test. Inside the block, this thread is on host 0."""
    with ExitStack() as stack:
        hosts = TwoHosts(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        first, second = hosts.names
        try:
            for name in hosts.names:
                _ip(f"netns add {name}")
                stack.callback(_ip, f"netns delete {name}")
            _ip(f"link add link0 netns {first} type veth peer name link0 netns {second}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for name, address in zip(hosts.names, ADDRESSES, strict=True):
            _ip(f"-n {name} address add {address}/24 dev link0")
            _ip(f"-n {name} link set link0 up")
            _ip(f"-n {name} link set lo up")
        stack.callback(_enter, stack.enter_context(open("/proc/thread-self/ns/net")))
        _enter(stack.enter_context(open(f"/run/netns/{first}")))
        yield hosts
