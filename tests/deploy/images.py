"""Builds images with buildah, which needs no engine, on a Debian 12 that stands in for Docker's."""

import subprocess
from pathlib import Path

from tests.deploy.files import DEBIAN

OFFLINE_PIP = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels"}


class Images:
    """A store of its own in `directory`. It needs root, and a way to Debian's packages."""

    def __init__(self, directory: Path):
        self.directory = directory
        self._store = ["--root", directory / "root", "--runroot", directory / "run"]
        base = self._buildah("from", "scratch")
        self._buildah("add", base, DEBIAN / "base.tar", "/")
        variables = OFFLINE_PIP | {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"}
        self._buildah("config", *(f"--env={k}={v}" for k, v in variables.items()), base)
        self._buildah("commit", "--format=docker", "--rm", base, "docker.io/library/debian:12-slim")

    def build(self, dockerfile: Path, *tags: str) -> None:
        self._buildah(
            *("build", "--isolation=chroot", "--format=docker", "--pull-never"),
            *(f"--tag=docker.io/library/{tag}" for tag in tags),
            *(f"--volume={(DEBIAN / 'wheels').resolve()}:/wheels:ro", f"--file={dockerfile}"),
            dockerfile.parent,
        )

    def close(self) -> None:
        self._buildah("rm", "--all")
        self._buildah("rmi", "--all", "--force")

    def _buildah(self, *arguments) -> str:
        command = ["buildah", *self._store, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr
        return result.stdout.strip()
