"""`towpath setup`, over a real sshd, on two booted machines without Python or HAProxy."""

import os
import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.deploy.files import in_memory
from tests.deploy.machine import CHECKOUT, Machine
from tests.harness import web
from tests.harness.traffic.load import Load
from tests.harness.waiting import wait_for
from tests.manual.pages import follow, opening

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

HELLO = {"command": "python3 server.py", "cwd": f"{CHECKOUT}/examples/hello", "replicas": 2}
HELLO |= {"env": {"GREETING": "Hello"}, "min_healthy": 0}
SSH_CONFIG = """
Host {name}
    HostName {address}
    IdentityFile {directory}/key
    UserKnownHostsFile {directory}/known_hosts
    BatchMode yes
"""


@pytest.fixture
def machines(network, cluster):
    """The `ssh` of `cluster.cli` knows them by name. One lets root in, and one a user with sudo."""
    directory, machines = cluster.directory, {}
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-f", directory / "key"], check=True)
    # ssh finds its config by the user database, which a test must not change.
    script = f'#!/bin/sh\necho "$@" >>{directory}/ssh.log\n'
    script += f'exec {shutil.which("ssh")} -F {directory}/ssh_config "$@"\n'
    (directory / "ssh").write_text(script)
    (directory / "ssh").chmod(0o755)
    cluster.env["PATH"] = f"{directory}:{os.environ['PATH']}"
    cluster.token = ""
    (directory / "roots").mkdir()
    with ExitStack() as stack:
        roots = stack.enter_context(in_memory(directory / "roots"))
        for name, home in {"one": "/root", "two": "/home/admin"}.items():
            host = network.add_host(name)
            machine = machines[name] = stack.enter_context(closing(Machine(roots, name)))
            with host.inside():
                machine.boot()
            machine.run("useradd --create-home admin; usermod --password '*' admin")
            machine.write(f"{home}/.ssh/authorized_keys", (directory / "key.pub").read_text())
            key = machine.path("/etc/ssh/ssh_host_ed25519_key.pub").read_text()
            with (directory / "ssh_config").open("a") as config:
                config.write(
                    SSH_CONFIG.format(name=name, address=host.address, directory=directory)
                )
            with (directory / "known_hosts").open("a") as known:
                known.write(f"{host.address} {key}")
        yield machines


def test_setup_makes_a_cluster_adds_to_it_and_upgrades_it(cluster, network, machines):
    urls = [f"http://{host.address}" for host in network.hosts.values()]

    def setup(*destinations):
        command = cluster.spawn_cli("setup", *destinations)
        return command.process.wait(600), command.log

    code, said = setup("root@one", "admin@two")
    assert code == 1 and "admin@two: the step 'connect' failed" in said and "sudo" in said
    machines["two"].write("/etc/sudoers.d/admin", "admin ALL=(ALL) NOPASSWD: ALL\n")

    code, said = setup("root@one")
    assert code == 0 and "you are logged in" in said, said
    machines["two"].run("hostname one")
    code, said = setup("admin@two")
    assert code == 1 and "already has a node called one" in said, said
    machines["two"].run("hostname two")
    code, said = setup("admin@two")
    assert code == 0 and "root@one" not in said, said
    cluster.cli("apply", cluster.app_file({"hello": HELLO}), "--wait")
    for url in urls:
        wait_for(lambda url=url: web.request("GET", f"{url}/hello").text.endswith("on two\n"))

    def started():
        show = "systemctl show --value -p MainPID towpath-controller towpath-agent"
        return {pid for machine in machines.values() for pid in machine.run(show).split()} - {"0"}

    before = started()
    ours = {"root@10.0.0.1 admin@10.0.0.2": "root@one admin@two"}
    example = opening("cluster").replacing(ours | {"http://10.0.0.2": urls[1]})
    cluster.app_file({"web": HELLO | {"route": "/"}})
    assert "Hello from web-" in follow(cluster, example, cluster.directory)
    assert started() == before
    for machine in machines.values():  # This is how another version leaves them.
        machine.run("for part in /opt/towpath/setup.*; do echo other >$part; done")
    with Load(urls, "/hello") as load:
        said = follow(cluster, opening("upgrade").replacing(ours), cluster.directory)
    assert started() != before, said
    load.assert_clean()

    # This is how a wrong address, and then a new Python, leave a machine.
    broken = "sed -i s/:7400/:1/ /etc/towpath/agent.env; mv /opt/towpath/lib/python3* /opt/old"
    machines["two"].run(f"systemctl stop towpath-agent; {broken}")
    code, said = setup("admin@two", "--controller-address", network.hosts["one"].address)
    assert code == 0, said

    admin = machines["one"].path("/var/lib/towpath-controller/admin.token").read_text().strip()
    agents = [machine.run("cat /etc/towpath/agent.env") for machine in machines.values()]
    tokens = [admin, *(text.split('TOWPATH_TOKEN="')[1].split('"')[0] for text in agents)]
    seen = (cluster.directory / "ssh.log").read_text()
    seen += "".join(machine.run("journalctl") for machine in machines.values())
    assert admin not in "".join(agents) and not [token for token in tokens if token in seen]
    assert "agent" not in cluster.cli("token", "list").stdout
