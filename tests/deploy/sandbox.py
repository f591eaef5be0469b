"""A command as another user, in a file system that has only the system's programs and Towpath."""

import secrets
import sys
from pathlib import Path

import psutil

from tests.harness.processes import MARKER, Daemon, kill_marked
from tests.harness.waiting import wait_for

ROOT = Path(__file__).parents[2]
INSTALLED_AT = "/opt/towpath"


def mount(source, destination, *, writable=False):
    """Without `--dir`, bubblewrap makes parents that only root may enter."""
    kind = "--bind" if writable else "--ro-bind"
    return ["--dir", Path(destination).parent, kind, source, destination]


class Sandbox(Daemon):
    """Everything is read-only but what `options`, which are bubblewrap's, make writable."""

    def __init__(
        self, name, host, directory, command, *, env, options, uid, groups, capabilities=()
    ):
        self._marker = f"{secrets.token_hex(8)}/"
        system = ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/sys"]
        # The environment's scripts name the checkout and the interpreter by their real paths.
        towpath = sorted({sys.base_prefix, sys.prefix, str(ROOT / "towpath")})
        kept = "".join(f",+{name.lower().removeprefix('cap_')}" for name in capabilities)
        words = [
            *("bwrap", "--proc", "/proc", "--dev", "/dev"),
            *(word for path in system for word in ("--ro-bind-try", path, path)),
            *mount(sys.prefix, INSTALLED_AT),
            *options,
            *(word for path in towpath if path != "/usr" for word in mount(path, path)),
            *("--remount-ro", "/"),
            *("setpriv", f"--reuid={uid}", f"--regid={groups[0]}", "--no-new-privs"),
            f"--groups={','.join(map(str, groups))}",
            *(f"--{kind}=-all{kept}" for kind in ("bounding-set", "inh-caps", "ambient-caps")),
            *command,
        ]
        super().__init__(name, host.command(*words), env | {MARKER: self._marker}, directory)
        self.host = host

    @property
    def main(self) -> psutil.Process:
        """The command itself. `pid` is bubblewrap's, which passes its exit code on."""
        return wait_for(lambda: psutil.Process(self.pid).children(), explain=lambda: self.log)[0]

    def terminate(self) -> int:
        self.main.terminate()
        return self.exit_code()

    def destroy(self) -> None:
        kill_marked(self._marker)
        if self.process:
            self.exit_code()
