"""What the tests of deployment read: the manual's commands, and what the scripts have installed."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools/bin"
DEBIAN = ROOT / ".tools/debian"


def code_blocks(page: str, language: str) -> list[str]:
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands_in_table(page: str) -> dict[str, str]:
    """The rows that have a purpose, and a command for it that uses systemd."""
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(r"^\| ([^|]+) \| `([^`]*ctl [^`]*)` \|$", text, re.MULTILINE))
