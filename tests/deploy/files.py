"""The files that these tests use: installed tools and scratch space."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools/bin"
DEBIAN = ROOT / ".tools/debian"


@contextmanager
def in_memory(directory: Path) -> Iterator[Path]:
    """Mount a tmpfs there. On a slow disk, unpacking and deleting a Debian takes a minute."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3g", "tmpfs", directory], check=True)
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)
