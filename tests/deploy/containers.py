"""Runs Compose services without an engine, each in network, mount and process namespaces.

No image is built. The Dockerfile's last stage gives the user, the variables, the files copied from
the checkout, the commands and the health check; this machine's programs stand in for its RUN lines.
"""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path

from ruamel.yaml import YAML

from tests.deploy.sandbox import ROOT, Sandbox, mount
from tests.harness.waiting import wait_for

COMPOSE = ROOT / "deploy/compose"
TOOLS = ROOT / ".tools/bin"
DOCKER_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def compose_config(*files, env):
    options = [word for file in files for word in ("--file", COMPOSE / file)]
    return subprocess.run(
        [TOOLS / "docker-compose", *options, "config"],
        env={"PATH": os.environ["PATH"], **env},
        capture_output=True,
        text=True,
    )


@dataclass
class Image:
    env: dict = field(default_factory=lambda: {"PATH": DOCKER_PATH})
    files: dict = field(default_factory=dict)
    user: str = "0:0"
    workdir: str = "/"
    volume: str = ""
    entrypoint: list = field(default_factory=list)
    cmd: list = field(default_factory=list)
    healthcheck: list = field(default_factory=list)


def read_image(dockerfile: Path) -> Image:
    for line in dockerfile.read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        match instruction:
            case "FROM":
                image = Image()
            case "ENV":
                image.env |= dict(word.split("=", 1) for word in shlex.split(rest))
            case "COPY" if not rest.startswith("--from"):
                *sources, destination = rest.split()
                image.files[destination] = dockerfile.parent / sources[0]
            case "USER" | "WORKDIR" | "VOLUME":
                setattr(image, instruction.lower(), rest)
            case "ENTRYPOINT" | "CMD" | "HEALTHCHECK":
                setattr(image, instruction.lower(), json.loads(rest[rest.index("[") :]))
    return image


class Container(Sandbox):
    def __init__(self, name, service, host, directory, neighbours):
        build = service["build"]
        self.image = image = read_image(
            Path(build["context"], build.get("dockerfile", "Dockerfile"))
        )
        self._uid, self._gid = image.user.split(":")
        volume, hosts = directory / f"{name}.volume", directory / f"{name}.hosts"
        volume.mkdir()
        os.chown(volume, int(self._uid), int(self._gid))
        names = "".join(f"{other.address} {other.name}\n" for other in neighbours)
        hosts.write_text(f"127.0.0.1 localhost\n{names}")
        options = [
            *("--unshare-pid", "--as-pid-1", "--unshare-uts"),
            *("--hostname", service.get("hostname", "0123456789ab"), "--chdir", image.workdir),
            *("--ro-bind", hosts, "/etc/hosts", "--perms", "1777", "--tmpfs", "/tmp"),
            *mount(volume, image.volume, writable=True),
            *("--tmpfs", "/usr/local/bin"),
            *(word for to, source in image.files.items() for word in mount(source, to)),
        ]
        super().__init__(
            name,
            host,
            directory,
            [*image.entrypoint, *service.get("command", image.cmd)],
            env=image.env | service.get("environment", {}),
            options=options,
            uid=self._uid,
            groups=[self._gid],
        )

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
        def healthy():
            return not self.running or self.exec(*self.image.healthcheck).returncode == 0

        wait_for(healthy, f"{self.name} to be healthy", interval_s=0.3, explain=lambda: self.log)
        assert self.running, self.log


class Project:
    def __init__(self, network, directory):
        self._network, self._directory = network, directory
        self.containers = {}

    def up(self, *files, env):
        config = compose_config(*files, env=env)
        assert config.returncode == 0, config.stderr
        self.start(YAML(typ="safe").load(config.stdout)["services"])

    def start(self, services):
        hosts = {name: self._network.add_host(name) for name in services}
        networks = {name: set(each.get("networks", ["default"])) for name, each in services.items()}
        for name, service in services.items():
            neighbours = [hosts[other] for other in services if networks[other] & networks[name]]
            self.containers[name] = Container(
                name, service, hosts[name], self._directory, neighbours
            )
        needs = {name: service.get("depends_on", {}) for name, service in services.items()}
        for name in TopologicalSorter(needs).static_order():
            for other, terms in needs[name].items():
                assert terms["condition"] == "service_healthy"
                self.containers[other].wait_healthy()
            self.containers[name].spawn()

    def __getitem__(self, name):
        return self.containers[name]

    def close(self):
        for container in self.containers.values():
            container.destroy()
