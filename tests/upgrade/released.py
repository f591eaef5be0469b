"""The released Towpath, run on this interpreter from an archive of its package.

The archive is in the repository, because a shallow clone or an export has no history to take it
from. test_surface.py checks it against `TREE`. It was made with:

    git archive a0210ca towpath | gzip -9n > tests/upgrade/released.tar.gz
"""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
COMMIT = "a0210ca"
TREE = "75548fde997dbedd456da69faba44e7e9a816bb2"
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

    def take_over(self, daemon, **options) -> None:
        """Restart a controller or an agent on this release."""
        daemon.env |= self.env
        daemon.restart(**options)


def upgrade(daemon, env=None) -> None:
    """Restart a controller or an agent on the working tree."""
    del daemon.env["PYTHONPATH"]
    daemon.env |= env or {}
    daemon.restart()
