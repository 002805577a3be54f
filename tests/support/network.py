"""A private network of hosts on one bridge. Its namespaces have no names, and end with their processes."""

import os
import shutil
import subprocess

from tests.support.launch import unavailable

_HOLD = ["sh", "-c", "echo; exec cat"]
_NAME = 'hostname "$1"; mount --bind "$2" /etc/hosts; shift 2; exec "$@"'


class Network:
    ADDRESS = "10.0.0.254"  # of the bridge

    def __init__(self):
        self._ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
        if not self._ip or not shutil.which("unshare") or not shutil.which("nsenter"):
            unavailable("partitions need ip, unshare and nsenter")
        self._holders = []
        self._user = [] if os.geteuid() == 0 else ["--user"]
        self.inside = self._namespace([], ["--map-root-user"] if self._user else [])
        self._run(self.inside, "link add hub type bridge", f"address add {self.ADDRESS}/24 dev hub", "link set hub up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            holder.communicate()

    def add_host(self):
        """The words that run a command on the new host. Hosts are numbered from 1."""
        number, inside = len(self._holders), self._namespace(self.inside, [])
        cable = f"link add port{number} type veth peer name eth0 netns {self._holders[-1].pid}"
        self._run(self.inside, cable, f"link set port{number} master hub up")
        self._run(inside, f"address add 10.0.0.{number}/24 dev eth0", "link set eth0 up")
        return inside

    def add_named_host(self, name, hosts_file):
        """As `add_host`, with a name of its own, and `hosts_file` for its /etc/hosts. That file gets its address."""
        with hosts_file.open("a") as hosts:
            print(self.next_address, name, file=hosts)
        return [*self.add_host(), "unshare", "--mount", "--uts", "sh", "-ec", _NAME, "sh", name, hosts_file]

    @property
    def next_address(self):
        return f"10.0.0.{len(self._holders)}"

    def cut(self, number):
        """Packets vanish, and the host's own link stays up."""
        self._run(self.inside, f"link set port{number} nomaster")

    def mend(self, number):
        self._run(self.inside, f"link set port{number} master hub")

    def _namespace(self, wrapper, flags):
        command = [*wrapper, "unshare", "--net", *flags, *_HOLD]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not holder.stdout.readline():
            unavailable("this user may not make network namespaces")
        self._holders.append(holder)
        inside = ["nsenter", f"--target={holder.pid}", "--net", "--preserve-credentials", *self._user]
        self._run(inside, "link set lo up")
        return inside

    def _run(self, inside, *commands):
        subprocess.run([*inside, self._ip, "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)
