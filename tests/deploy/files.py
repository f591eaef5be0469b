"""The files that these tests use: the manual's commands, installed tools, and scratch space."""

import re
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


def code_blocks(page: str, language: str) -> list[str]:
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands_in_table(page: str) -> dict[str, str]:
    """The rows that have a purpose, and a command for it that uses systemd."""
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(r"^\| ([^|]+) \| `([^`]*ctl [^`]*)` \|$", text, re.MULTILINE))
