"""Installs packages from conda-forge into a folder of .tools, unless they are there already."""

import argparse
import asyncio
import fcntl
import os
import shutil
from pathlib import Path

from rattler import VirtualPackage, install, solve

TOOLS = (Path(__file__).parents[1] / ".tools").resolve()


async def create(prefix: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="its name in .tools")
    parser.add_argument("specs", nargs="+", metavar="spec", help="a package, such as nodejs>=22")
    arguments = parser.parse_args()
    prefix, wanted = TOOLS / arguments.folder, " ".join(arguments.specs)
    # The stamp is written last, so the folder of an interrupted run is made anew.
    stamp = prefix / "installed.txt"
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{arguments.folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"Installing {wanted} from conda-forge into .tools/{arguments.folder}.", flush=True)
        stamp.unlink(missing_ok=True)
        if prefix.exists():
            shutil.rmtree(prefix)
        asyncio.run(create(prefix, arguments.specs))
        stamp.write_text(wanted)


if __name__ == "__main__":
    main()
    # Rattler's threads may still call into Python, and would crash it if it were shutting down.
    os._exit(0)
