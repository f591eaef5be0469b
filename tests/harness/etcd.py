"""A real etcd cluster on loopback addresses of its own.

with Etcd(tmp_path / "etcd", members=3) as etcd:
    run("towpath", "controller", "--store", etcd.store())
    etcd.leader().kill()
"""

import json
import signal
import subprocess
import time
from pathlib import Path

import trustme

from tests.harness.loopback import Loopback

CLIENT_PORT, PEER_PORT = 23790, 23800
START_TIMEOUT_S = 60


class Member:
    def __init__(self, host, directory):
        self.host = host
        self.address = f"{host}:{CLIENT_PORT}"
        self.directory = directory
        self.command = []
        self.process = None

    def start(self):
        """Also starts a killed member again, with its data."""
        with self.directory.with_suffix(".log").open("a") as output:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


class Etcd:
    """With `tls`, clients need `ca_file`, and `client_file` as their certificate and key."""

    def __init__(self, directory: Path, members=1, *, tls=False, flags=(), ip=None):
        directory.mkdir(parents=True, exist_ok=True)
        self._block = Loopback()
        self.members = [
            Member(ip or self._block.ip(n + 1), directory / f"m{n}") for n in range(members)
        ]
        self.ca_file, self.client_file = directory / "ca.pem", directory / "client.pem"
        self._scheme = "https" if tls else "http"
        self._client_flags = []
        flags = [*flags, *(self._set_up_tls(directory) if tls else [])]
        peers = ",".join(f"{m.host}=http://{m.host}:{PEER_PORT}" for m in self.members)
        for member in self.members:
            client, peer = f"{self._scheme}://{member.address}", f"http://{member.host}:{PEER_PORT}"
            member.command = [
                "etcd",
                f"--name={member.host}",
                f"--data-dir={member.directory}",
                f"--listen-client-urls={client}",
                f"--advertise-client-urls={client}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster={peers}",
                *flags,
            ]

    def __enter__(self):
        try:
            for member in self.members:
                member.start()
            self.wait_until_healthy()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        for member in self.members:
            member.kill()
        self._block.close()

    def store(self, prefix=""):
        """The value of `--store`."""
        return f"etcd://{','.join(member.address for member in self.members)}/{prefix}"

    def ctl(self, *arguments, members=None, stdin=""):
        """The output of `etcdctl`, which must succeed."""
        urls = ",".join(f"{self._scheme}://{m.address}" for m in members or self.members)
        done = subprocess.run(
            ["etcdctl", f"--endpoints={urls}", *self._client_flags, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=30,
        )
        if done.returncode:
            raise ChildProcessError(f"etcdctl {' '.join(arguments)}: {done.stderr}")
        return done.stdout

    def wait_until_healthy(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while True:
            try:
                self.ctl("endpoint", "health")
                return
            except ChildProcessError as error:
                ended = [m for m in self.members if m.process.poll() is not None]
                if ended or time.monotonic() > deadline:
                    output = (ended or self.members)[0].directory.with_suffix(".log").read_text()
                    raise AssertionError(f"etcd did not start:\n{output[-2000:]}") from error
                time.sleep(0.1)

    def leader(self):
        """The member that leads etcd itself. All must be running."""
        for entry in json.loads(self.ctl("endpoint", "status", "--write-out=json")):
            if entry["Status"].get("leader") == entry["Status"]["header"]["member_id"]:
                return next(m for m in self.members if entry["Endpoint"].endswith(m.address))
        raise AssertionError("etcd has no leader")

    def require_login(self, user, password, prefix):
        """Turn logins on. `user` may use the keys under `/prefix/`, and `ctl` acts as root."""
        self.ctl("user", "add", "root:root")
        self.ctl("user", "grant-role", "root", "root")
        self.ctl("user", "add", f"{user}:{password}")
        self.ctl("role", "add", user)
        self.ctl("role", "grant-permission", user, "--prefix", "readwrite", f"/{prefix}/")
        self.ctl("user", "grant-role", user, user)
        self.ctl("auth", "enable")
        self._client_flags.append("--user=root:root")

    def _set_up_tls(self, directory):
        authority = self.authority = trustme.CA()
        server_file = directory / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        server = authority.issue_cert(*(member.host for member in self.members))
        server.private_key_and_cert_chain_pem.write_to_path(server_file)
        client = authority.issue_cert("controller.test")
        client.private_key_and_cert_chain_pem.write_to_path(self.client_file)
        self._client_flags += [
            f"--cacert={self.ca_file}",
            f"--cert={self.client_file}",
            f"--key={self.client_file}",
        ]
        return [
            f"--cert-file={server_file}",
            f"--key-file={server_file}",
            f"--trusted-ca-file={self.ca_file}",
            "--client-cert-auth",
        ]
