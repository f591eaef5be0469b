"""Installs a daemon on this machine as a systemd service. Doing so again upgrades it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

import click
from dotenv import dotenv_values

from towpath.system.files import write_private

SETTINGS = Path("/etc/towpath")
CONTROLLER_STATE = Path("/var/lib/towpath-controller")
_PROGRAM_IN_UNITS = "/opt/towpath/bin/towpath"
_LINK = Path("/usr/local/bin/towpath")


def check_machine() -> Path:
    """Returns the path of the program that the units are to run."""
    if os.geteuid() != 0:
        raise click.ClickException("Installing a service needs root; run this with sudo.")
    if not Path("/run/systemd/system").is_dir():
        raise click.ClickException("This machine does not run systemd; see docs/guides/docker.md.")
    program = Path(sys.executable).with_name("towpath")
    paths = (program, Path(sys.executable).resolve(), Path(__file__))
    hidden = any(path.is_relative_to(top) for path in paths for top in ("/home", "/root", "/tmp"))
    if hidden or not program.exists() or not re.fullmatch(r"[\w./-]+", str(program)):
        raise click.ClickException(
            f"The services cannot run Towpath from {program.parent}; install it with "
            "`python3 -m venv /opt/towpath && /opt/towpath/bin/pip install .`, and use that."
        )
    return program


def saved_settings(daemon: str) -> dict[str, str | None]:
    return dotenv_values(SETTINGS / f"{daemon}.env", interpolate=False)


def install_haproxy() -> None:
    if shutil.which("haproxy", path=f"{os.defpath}:/usr/local/sbin:/usr/sbin"):
        return
    if not shutil.which("apt-get"):
        raise click.ClickException("HAProxy is missing; install version 2.6 or later first.")
    _run("apt-get", "update", "-qq")
    _run("apt-get", "install", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300", "haproxy")
    _run("systemctl", "disable", "--now", "haproxy")  # The agent runs its own.


def install_daemon(daemon: str, program: Path, variables: Mapping[str, str]) -> None:
    """Settings that are not among the `variables` stay as they are."""
    unit, settings = f"towpath-{daemon}.service", SETTINGS / f"{daemon}.env"
    text = settings.read_text() if settings.exists() else _shipped(settings.name)
    for name, value in variables.items():
        quoted = re.sub(r'(["\\`$])', r"\\\1", value)
        text = re.sub(rf"(?m)^{name}=.*\n?", "", text).rstrip("\n") + f'\n{name}="{quoted}"\n'
    SETTINGS.mkdir(exist_ok=True)
    write_private(settings, text.encode())
    _write(Path("/etc/sysusers.d/towpath.conf"), _shipped("towpath.sysusers"))
    _write(
        Path("/etc/systemd/system", unit), _shipped(unit).replace(_PROGRAM_IN_UNITS, str(program))
    )
    if not os.path.lexists(_LINK):
        _LINK.symlink_to(program)
    _run("systemd-sysusers")
    _run("systemctl", "daemon-reload")
    _run("systemctl", "enable", unit)
    if subprocess.run(["systemctl", "restart", unit], capture_output=True).returncode:
        log = _run("journalctl", "--unit", unit, "--lines=8", "--output=cat")
        raise click.ClickException(f"The {daemon} did not start; its log ends:\n{log}")


def _shipped(name: str) -> str:
    return files(__package__).joinpath("units", name).read_text("utf-8")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o644)


def _run(*command: str) -> str:
    variables = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    result = subprocess.run(
        command, env=variables, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise click.ClickException(f"`{' '.join(command)}` failed: {result.stderr.strip()[-600:]}")
    return result.stdout
