"""Real etcd servers."""

import secrets
import shutil
import socket
import subprocess

import grpc
import trustme
from pyetcd import etcdrpc

from tests.support.launch import find_server, wait_for


def free_port():
    """Below the range that the kernel hands out, so that nothing takes it while its server is down."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port := 10000 + secrets.randbelow(19000)))
            except OSError:
                continue
            return port


class Certificates:
    def __init__(self, folder):
        authority = trustme.CA()
        self.authority, self.certificate, self.key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
        issued = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(self.authority)
        issued.cert_chain_pems[0].write_to_path(self.certificate)
        issued.private_key_pem.write_to_path(self.key)
        self.conf = {"ca_cert": self.authority, "ssl_cert": self.certificate, "ssl_cert_key": self.key}


class Etcd:
    def __init__(self, folder, members=1, address="127.0.0.1", tls=False, flags=(), wrapper=()):
        self._program = find_server("etcd")
        self.addresses = [f"{address}:{free_port()}" for _ in range(members)]
        self.endpoint = ",".join(self.addresses)
        self.certificates = Certificates(folder) if tls else None
        self.processes = {}
        self._folder = folder
        self._peers = [f"http://127.0.0.1:{free_port()}" for _ in range(members)]
        self._flags = [*flags]
        self._wrapper = wrapper
        if certificates := self.certificates:
            self._flags += [f"--cert-file={certificates.certificate}", f"--key-file={certificates.key}"]
            self._flags += ["--client-cert-auth", f"--trusted-ca-file={certificates.authority}"]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        stopped = [member for member in range(len(self.addresses)) if member not in self.processes]
        for member in stopped:
            url = f"{'https' if self.certificates else 'http'}://{self.addresses[member]}"
            flags = {
                "name": member,
                "data-dir": self._folder / f"data-{member}",
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": self._peers[member],
                "initial-advertise-peer-urls": self._peers[member],
                "initial-cluster": ",".join(f"{number}={peer}" for number, peer in enumerate(self._peers)),
                "heartbeat-interval": 50,
                "election-timeout": 500,
            }
            command = [*self._wrapper, self._program, *(f"--{name}={value}" for name, value in flags.items())]
            with self._log(member).open("w") as log:
                self.processes[member] = subprocess.Popen([*command, *self._flags], stdout=log, stderr=log)
        wait_for(lambda: all(self._is_serving(member) for member in stopped))

    def kill(self, *members):
        for member in members or list(self.processes):
            process = self.processes.pop(member)
            process.kill()
            process.wait()

    def wipe(self):
        self.kill()
        for data in self._folder.glob("data-*"):
            shutil.rmtree(data)

    def channel(self, member=0):
        return grpc.insecure_channel(self.addresses[member], [("grpc.enable_http_proxy", 0)])

    def leader(self):
        for member in self.processes:
            with self.channel(member) as channel:
                status = etcdrpc.MaintenanceStub(channel).Status(etcdrpc.StatusRequest(), 10)
            if status.leader == status.header.member_id:
                return member
        return None

    def require_login(self, user, password, prefix=b"/perdure/"):
        with self.channel() as channel:
            auth = etcdrpc.AuthStub(channel)
            for name, its_password in (("root", secrets.token_hex()), (user, password)):
                auth.UserAdd(etcdrpc.AuthUserAddRequest(name=name, password=its_password))
                auth.RoleAdd(etcdrpc.AuthRoleAddRequest(name=name))
                auth.UserGrantRole(etcdrpc.AuthUserGrantRoleRequest(user=name, role=name))
            permission = {"permType": "READWRITE", "key": prefix, "range_end": prefix[:-1] + b"0"}
            auth.RoleGrantPermission(etcdrpc.AuthRoleGrantPermissionRequest(name=user, perm=permission))
            auth.AuthEnable(etcdrpc.AuthEnableRequest())

    def _log(self, member):
        return self._folder / f"etcd-{member}.log"

    def _is_serving(self, member):
        log = self._log(member).read_text()
        assert self.processes[member].poll() is None, log
        return "ready to serve client requests" in log
