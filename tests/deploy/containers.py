"""The real Compose, and a `docker` command, on Podman in the caller's network namespace."""

import os
import resource
import subprocess
from pathlib import Path

from ruamel.yaml import YAML

from tests.deploy.files import ROOT, TOOLS
from tests.harness.processes import Daemon
from tests.harness.waiting import wait_for

COMPOSE = ROOT / "deploy/compose"
_STORAGE = """
[storage]
driver = "overlay"
graphroot = "{images}/root"
runroot = "{images}/run"
"""
# Without the limits, Podman tries to raise them, and fails.
_ENGINE = """
[containers]
cgroups = "disabled"
default_ulimits = ["nofile={files}:{files}", "nproc=4096:4096"]
log_driver = "k8s-file"
http_proxy = false
[engine]
runtime = "crun"
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{directory}/tmp"
[network]
network_backend = "netavark"
network_config_dir = "{directory}/networks"
"""
_DOCKER = """#!/bin/sh
[ "$1" = compose ] && shift && exec {tools}/docker-compose "$@"
exec podman --remote --url "$DOCKER_HOST" "$@"
"""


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


class Engine:
    """Podman on the store of an `Images`. `env` leads `docker` and `docker compose` to it."""

    def __init__(self, images: Path, env: dict[str, str]):
        (directory := images / "engine").mkdir()
        socket, files = directory / "podman.sock", resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        (directory / "storage.conf").write_text(_STORAGE.format(images=images))
        (directory / "engine.conf").write_text(_ENGINE.format(files=files, directory=directory))
        (directory / "docker").write_text(_DOCKER.format(tools=TOOLS))
        (directory / "docker").chmod(0o755)
        self.env = env | {
            "PATH": f"{directory}:{os.environ['PATH']}",
            "DOCKER_HOST": f"unix://{socket}",
            "CONTAINERS_STORAGE_CONF": str(directory / "storage.conf"),
            "CONTAINERS_CONF": str(directory / "engine.conf"),
        }
        boot = [Path(__file__).with_name("boot-podman"), socket]
        self._podman = Daemon("podman", boot, self.env, directory)
        self._podman.spawn()
        wait_for(lambda: self.run("docker ps"), "Podman", explain=lambda: self._podman.log)

    def run(self, script: str, *, code=0, input="") -> str:
        """Run shell commands in the folder of the Compose files, and return all that they print."""
        result = subprocess.run(
            ["bash", "-ec", script],
            env=self.env,
            cwd=COMPOSE,
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert result.returncode == code, f"{script}\n{result.stdout[-4000:]}"
        return result.stdout

    def follow(self, block: str) -> str:
        """Run a block of the manual, except that the images have been built already."""
        lines = block.replace(" --build ", " --no-build ").splitlines()
        done = ("docker build", "cd deploy/compose", "export TOWPATH_TOKEN")
        # A reader types more slowly than a container starts.
        curl = 'curl() { command curl -sf --retry 60 --retry-delay 1 --retry-all-errors "$@"; }'
        return self.run("\n".join([curl, *(line for line in lines if not line.startswith(done))]))

    def clear(self) -> None:
        self.run("docker rm --all --force --time 0; docker volume prune --force")
        self.run("docker network prune --force")

    def close(self) -> None:
        self._podman.kill()
