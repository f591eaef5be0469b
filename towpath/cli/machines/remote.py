"""One machine that `towpath setup` reaches with the user's own `ssh`."""

import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import click

from towpath.cli.machines.wheel import Wheel
from towpath.cli.output import note
from towpath.client.errors import TowpathError

# The login shell may not be a POSIX one, and sudo drops the variables that ssh has set.
_AS_ROOT = """
[ "$(id -u)" = 0 ] || sudo='sudo -n'
exec $sudo env SSH_CONNECTION="$SSH_CONNECTION" DEBIAN_FRONTEND=noninteractive \\
    sh -ec "umask 022; $0"
"""
# A file in /opt/towpath has the digest of the wheel that each part was last set up with.
_INSPECT = """
set -- $SSH_CONNECTION
echo "address=$3"
node=$(sed -n 's/^TOWPATH_NODE=//p' /etc/towpath/agent.env 2>/dev/null | tr -d '"')
echo "node=${node:-$(uname -n)}"
for part in controller agent; do
    if [ -e /etc/towpath/$part.env ] && systemctl -q is-enabled towpath-$part 2>/dev/null; then
        echo "has_$part=yes"
    fi
done
# After an upgrade of the system, its new Python no longer finds the package.
/opt/towpath/bin/python -I -c 'import towpath' 2>/dev/null || exit 0
for part in package controller agent; do
    if [ $part = package ] || systemctl -q is-active towpath-$part; then
        echo "$part=$(cat /opt/towpath/setup.$part 2>/dev/null)"
    fi
done
"""
_INSTALL_PACKAGE = """
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cat >"$directory/{name}"
if ! /opt/towpath/bin/pip --version >/dev/null 2>&1; then
    if ! python3 -c 'import ensurepip' 2>/dev/null; then
        apt-get update -qq && apt-get install -qq -y -o DPkg::Lock::Timeout=300 python3-venv
    fi
    python3 -m venv /opt/towpath
fi
# Two versions may have the same number. The first command only brings the dependencies.
pip='/opt/towpath/bin/pip install --quiet --disable-pip-version-check --no-input'
$pip --upgrade "$directory/{name}"
$pip --force-reinstall --no-deps "$directory/{name}"
"""
_ADMIN_TOKEN = """
sed -n 's/^TOWPATH_TOKEN=//p' /etc/towpath/controller.env | tr -d '"' | grep . ||
    cat /var/lib/towpath-controller/admin.token
"""


class Remote:
    def __init__(self, destination: str) -> None:
        self.destination = destination
        with self.step("connect"):
            self._facts = dict(
                line.split("=", 1) for line in self._run(_INSPECT).splitlines() if "=" in line
            )
        self.address, self.node = self._facts["address"], self._facts["node"]
        self.has_controller = "has_controller" in self._facts
        self.has_agent = "has_agent" in self._facts

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        note(f"{self.destination}: {name}")
        try:
            yield
        except (click.ClickException, TowpathError) as error:
            raise click.ClickException(
                f"{self.destination}: the step '{name}' failed. "
                f"Correct the cause and run this command again.\n{error}"
            ) from error

    def is_current(self, part: str, wheel: Wheel) -> bool:
        return self._facts.get(part) == wheel.digest

    def install_package(self, wheel: Wheel) -> None:
        if not self.is_current("package", wheel):
            with self.step("install Towpath"):
                self._install(
                    "package", wheel, _INSTALL_PACKAGE.format(name=wheel.name), wheel.data
                )

    def install_daemon(self, daemon: str, wheel: Wheel, *flags: str, token: str = "") -> None:
        """The token goes by standard input, since others can see a command line."""
        command = shlex.join(["/opt/towpath/bin/towpath", "install", daemon, *flags])
        script = f"read -r TOWPATH_TOKEN; export TOWPATH_TOKEN; {command}"
        self._install(daemon, wheel, script, f"{token}\n".encode())

    def admin_token(self) -> str:
        return self._run(_ADMIN_TOKEN).split()[-1]

    def agent_log(self) -> str:
        return self._run("journalctl --unit towpath-agent --lines=8 --output=cat")

    def host_name(self) -> str:
        """The name or address by which this computer knows the machine."""
        settings = (line.partition(" ") for line in _ssh("-G", "--", self.destination).splitlines())
        return next(value for name, _, value in settings if name == "hostname")

    def _install(self, part: str, wheel: Wheel, script: str, data: bytes) -> None:
        self._run(f"{script}\necho {wheel.digest} >/opt/towpath/setup.{part}", data)
        self._facts[part] = wheel.digest

    def _run(self, script: str, data: bytes = b"") -> str:
        command = shlex.join(["sh", "-c", _AS_ROOT, script])
        return _ssh("-T", "--", self.destination, command, data=data)


def _ssh(*arguments: str, data: bytes = b"") -> str:
    """ssh asks its own questions, such as about a new host key, on the terminal."""
    try:
        result = subprocess.run(["ssh", *arguments], input=data, capture_output=True)
    except FileNotFoundError:
        raise click.ClickException("There is no `ssh` here; install OpenSSH's client.") from None
    if result.returncode:
        said = result.stderr.decode(errors="replace").strip()[-1500:]
        remedy = "\nLog in as root, or as a user whose sudo needs no password."
        raise click.ClickException(said + (remedy if "sudo:" in said else ""))
    return result.stdout.decode(errors="replace")
