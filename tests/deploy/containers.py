"""Runs built images without an engine, each in network, mount and process namespaces."""

import os
import secrets
import subprocess
from graphlib import TopologicalSorter
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from ruamel.yaml import YAML

from tests.deploy.files import ROOT, TOOLS
from tests.harness.processes import MARKER, Daemon, kill_marked
from tests.harness.waiting import wait_for

COMPOSE = ROOT / "deploy/compose"


def compose_config(*files, env):
    options = [word for file in files for word in ("--file", COMPOSE / file)]
    return subprocess.run(
        [TOOLS / "docker-compose", *options, "config"],
        env={"PATH": os.environ["PATH"], **env},
        capture_output=True,
        text=True,
    )


def services_of(*files, env):
    config = compose_config(*files, env=env)
    assert (config.returncode, config.stderr) == (0, "")
    return YAML(typ="safe").load(config.stdout)["services"]


def _published_and_own(port: str | dict) -> tuple[int, int]:
    if isinstance(port, dict):
        return int(port["published"]), port["target"]
    *_, published, own = port.removesuffix("/tcp").split(":")
    return int(published), int(own)


class Container(Daemon):
    """A Compose service. Only its volume, /tmp and /dev can be written."""

    def __init__(self, name, service, image, host, directory, neighbours):
        self.host, self._config, self._marker = host, image.config, f"{secrets.token_hex(8)}/"
        self.ports = dict(map(_published_and_own, service.get("ports", [])))
        self._uid, self._gid = image.config["User"].split(":")
        (mounted_at,) = image.config["Volumes"]
        volume, hosts = directory / f"{name}.volume", directory / f"{name}.hosts"
        self.volume = volume
        # Docker fills a new volume from the image, with its owner and mode.
        subprocess.run(["cp", "-a", f"{image.root}{mounted_at}", volume], check=True)
        names = "".join(f"{other.address} {other.name}\n" for other in neighbours)
        hosts.write_text(f"127.0.0.1 localhost\n{names}")
        (image.root / "etc/hosts").touch()
        command = host.command(
            *("bwrap", "--ro-bind", image.root, "/", "--proc", "/proc", "--dev", "/dev"),
            *("--ro-bind", "/sys", "/sys", "--ro-bind", hosts, "/etc/hosts"),
            *("--perms", "1777", "--tmpfs", "/tmp", "--bind", volume, mounted_at),
            *("--unshare-pid", "--as-pid-1", "--chdir", image.config["WorkingDir"] or "/"),
            *("--unshare-uts", "--hostname", service.get("hostname", "0123456789ab")),
            *("setpriv", f"--reuid={self._uid}", f"--regid={self._gid}", "--clear-groups"),
            *("--no-new-privs", "--bounding-set=-all"),
            *(["tini", "--"] if service.get("init") else []),  # Docker's init is tini too.
            *image.config["Entrypoint"],
            *service.get("command", image.config["Cmd"] or []),
        )
        env = dict(variable.split("=", 1) for variable in image.config["Env"])
        env |= service.get("environment", {}) | {MARKER: self._marker}
        super().__init__(name, command, env, directory)

    @property
    def main(self) -> psutil.Process:
        """The container's first process. `pid` is bubblewrap's, which passes its exit code on."""
        return wait_for(lambda: psutil.Process(self.pid).children(), explain=lambda: self.log)[0]

    def terminate(self) -> int:
        self.main.terminate()
        return self.exit_code()

    def destroy(self) -> None:
        kill_marked(self._marker)
        if self.process:
            self.exit_code()

    def exec(self, *words):
        inside = ["--mount", "--net", "--pid", "--uts", "--root", "--wd"]
        user = [f"--setuid={self._uid}", f"--setgid={self._gid}"]
        return subprocess.run(
            ["nsenter", f"--target={self.main.pid}", *inside, *user, *words],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def wait_healthy(self):
        kind, *check = self._config["Healthcheck"]["Test"]
        assert kind == "CMD"

        def healthy():
            return not self.running or self.exec(*check).returncode == 0

        wait_for(healthy, f"{self.name} to be healthy", interval_s=0.3, explain=lambda: self.log)
        assert self.running, self.log


class Project:
    def __init__(self, network, directory, images_by_dockerfile):
        self._network, self._directory, self._images = network, directory, images_by_dockerfile
        self.containers = {}

    def start(self, services):
        hosts = {name: self._network.add_host(name) for name in services}
        networks = {name: set(each.get("networks", ["default"])) for name, each in services.items()}
        for name, service in services.items():
            neighbours = [hosts[other] for other in services if networks[other] & networks[name]]
            build = service["build"]
            image = self._images[Path(build["context"], build.get("dockerfile", "Dockerfile"))]
            self.containers[name] = Container(
                name, service, image, hosts[name], self._directory, neighbours
            )
        needs = {name: service.get("depends_on", {}) for name, service in services.items()}
        for name in TopologicalSorter(needs).static_order():
            for other, terms in needs[name].items():
                assert terms["condition"] == "service_healthy"
                self.containers[other].wait_healthy()
            self.containers[name].spawn()

    def follow(self, block: str) -> str:
        """Run the `curl` and `exec` lines of a block of the manual, and return what they print."""
        printed = ""
        for line in block.splitlines():
            match line.split():
                case ["docker", "exec", name, *words] | ["docker", "compose", "exec", name, *words]:
                    result = self[name].exec(*words)
                case ["curl", url]:
                    port = urlsplit(url).port
                    options = ["--noproxy", "*", "--connect-to", f":{port}:{self._behind(port)}"]
                    result = subprocess.run(["curl", *options, url], capture_output=True, text=True)
                case _:
                    continue
            assert result.returncode == 0, result
            printed += result.stdout
        return printed

    def _behind(self, published: int) -> str:
        """The address to which an engine would forward this port."""
        (container,) = (each for each in self.containers.values() if published in each.ports)
        return f"{container.host.address}:{container.ports[published]}"

    def __getitem__(self, name):
        return self.containers[name]

    def close(self):
        for container in self.containers.values():
            container.destroy()
