"""Machines made of namespaces. They share a bridge, and have no route to anything else."""

import ctypes
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import CHECKOUT, finish, wait_until

ADDRESSES = {"workstation": "10.213.0.1", "head": "10.213.0.2", "worker": "10.213.0.3"}
# The same path on every host, and another folder on each.
HOME = "/tmp/home"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])

_UNSHARE = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc")
_CLONE_NEWNET = 0x40000000


def require(*programs):
    """Skip unless hosts can be made, and the programs are there."""
    for program in ("unshare", "nsenter", "ip", *programs):
        if not shutil.which(program, path=PATH):
            pytest.skip(f"needs {program}, which .ci/install-programs installs")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make network, mount and PID namespaces")


class Host:
    """Has its own /tmp, /run, /dev/shm, home and processes. It ends if the test process does."""

    def __init__(self, name, folder):
        self.name, self.address, self.folder = name, ADDRESSES[name], folder
        self.home = self.outside(HOME)
        self.home.mkdir(parents=True)
        self._daemons = []
        self._init = subprocess.Popen(
            [*_UNSHARE, "--kill-child", "bash", "-ec", self._boot_script()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
        )
        assert self._init.stdout.readline() == b"up\n"
        (self._first,) = psutil.Process(self._init.pid).children()

    def outside(self, path):
        """Where the test process finds a path under the host's /tmp."""
        return self.folder / "disk" / Path(path).relative_to("/tmp")

    def start(self, *command, cwd=HOME, output=subprocess.PIPE, **variables):
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--uts", "--pid"]
        return subprocess.Popen(
            [*enter, "env", f"--chdir={cwd}", *map(str, command)],
            env={"PATH": PATH, "HOME": HOME, "LANG": "C.UTF-8", "COLUMNS": "200", **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **options):
        status, output = finish(self.start(*command, **options))
        assert status == 0, output
        return output

    def serve(self, name, *command, **options):
        """Run a daemon for as long as the host lasts, with its output in NAME.log."""
        with (self.folder / f"{name}.log").open("w") as log:
            self._daemons.append(self.start(*command, output=log, **options))

    def wait_for(self, name, port):
        """Wait until the daemon listens."""

        def listens():
            log = self.folder / f"{name}.log"
            assert all(daemon.poll() is None for daemon in self._daemons), log.read_text()
            with self.network(), socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(listens)

    @contextmanager
    def network(self):
        """Sockets that this thread opens in the block are the host's."""
        setns = ctypes.CDLL(None).setns
        with (
            open("/proc/thread-self/ns/net") as own,
            open(f"/proc/{self._first.pid}/ns/net") as its,
        ):
            assert setns(its.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), _CLONE_NEWNET) == 0

    def make_bridge(self):
        self._ip("link add lan up type bridge", f"address add {self.address}/24 dev lan")

    def plug_into(self, other):
        # A replacement has the same hardware address, so that no ARP entry goes stale.
        hardware = f"02:00:00:00:00:{int(self.address.rpartition('.')[2]):02x}"
        with open(f"/proc/{self._first.pid}/ns/net") as own:
            peer = f"peer name eth0 address {hardware} netns /dev/stdin"
            link = f"ip link add {self.name} up master lan type veth {peer}"
            enter = ["nsenter", f"--target={other._first.pid}", "--net"]
            subprocess.run([*enter, *link.split()], stdin=own, env={"PATH": PATH}, check=True)
        self._ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")

    def cut_power(self):
        """The cable goes first, so that no peer is told that its connections have closed."""
        self._ip("link delete eth0")
        self.close()

    def close(self):
        """The first process ends, and so the kernel kills all the others."""
        self._init.stdin.close()
        for process in (*self._daemons, self._init):
            process.wait()
        self._init.stdout.close()

    def _ip(self, *commands):
        self.run("sh", "-ec", "\n".join(f"ip {command}" for command in commands))

    def _boot_script(self):
        names = {**ADDRESSES, "localhost": "127.0.0.1"}
        names |= dict.fromkeys(("mlflow", "mlflow-database"), ADDRESSES["workstation"])
        accounts = [
            f"root:*:0:0::{HOME}:/bin/bash",
            f"postgres:*:999:999::{HOME}:/bin/sh",
            "sshd:*:100:65534::/run/sshd:/bin/false",
        ]
        files = {
            "hosts": [f"{address} {name}" for name, address in names.items()],
            "passwd": accounts,
            "resolv.conf": ["nameserver 127.0.0.1"],
        }
        commands = [["hostname", self.name], ["ip", "link", "set", "lo", "up"]]
        for name, lines in files.items():
            (self.folder / name).write_text("\n".join([*lines, ""]))
            if Path("/etc", name).exists():
                commands.append(["mount", "--bind", self.folder / name, f"/etc/{name}"])
        # The checkout and the programs may themselves be under /tmp.
        programs = [Path(entry).parent for entry in PATH.split(os.pathsep)]
        for needed in sorted({CHECKOUT, Path(sys.base_prefix), *programs}):
            if Path("/tmp") in needed.parents and needed.is_dir():
                self.outside(needed).mkdir(parents=True, exist_ok=True)
                commands.append(["mount", "--bind", needed, self.outside(needed)])
        commands.append(["mount", "--rbind", self.outside("/tmp"), "/tmp"])
        commands += [["mount", "-t", "tmpfs", "tmpfs", path] for path in ("/run", "/dev/shm")]
        # As the first process, the shell reaps orphans until its input closes.
        commands += [["mkdir", "/run/sshd"], ["echo", "up"], ["read"]]
        return "\n".join(shlex.join(map(str, command)) for command in commands)
