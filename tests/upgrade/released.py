"""The released Towpath, run on this interpreter from an archive of its package.

The archive is in the repository, because a shallow clone or an export has no history to take it
from. test_surface.py checks it against `TREE`. It was made with:

    git archive c09be96 towpath | gzip -9n > tests/upgrade/released.tar.gz
"""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
COMMIT = "c09be96"
TREE = "32a9077b85d2645f66c24852feeb2d6813249e31"
"""Git's hash of the folder `towpath` in that commit."""


class Release:
    """A process whose environment has `env` runs this release in place of the working tree."""

    def __init__(self, directory: Path):
        directory.mkdir(exist_ok=True)
        subprocess.run(["tar", "-xf", HERE / "released.tar.gz", "-C", directory], check=True)
        self.directory = directory
        self.env = {"PYTHONPATH": str(directory)}
        # Were the working tree to win on the import path, every test would compare it with itself.
        found = subprocess.check_output(
            [sys.executable, "-B", "-P", "-c", "import towpath; print(towpath.__file__)"],
            env=self.env,
            text=True,
        )
        assert Path(found.strip()).is_relative_to(directory)

    def beside(self, env: dict) -> dict:
        """For a daemon that needs an import path of its own too, as fake GPUs do."""
        return env | {"PYTHONPATH": f"{self.directory}:{env['PYTHONPATH']}"}

    def take_over(self, daemon, **options) -> None:
        """Restart a controller or an agent on this release."""
        daemon.env |= self.env
        daemon.restart(**options)


def upgrade(daemon) -> None:
    """Restart a controller or an agent on the working tree."""
    if rest := daemon.env.pop("PYTHONPATH").partition(":")[2]:
        daemon.env["PYTHONPATH"] = rest
    daemon.restart()
