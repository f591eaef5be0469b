"""Reads the manual's examples from its pages, and runs them."""

import itertools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
_NUMBERS = itertools.count(1)


@dataclass(frozen=True)
class Passage:
    """A page, or a part of one."""

    text: str

    def blocks(self, language: str) -> list[str]:
        return re.findall(rf"(?ms)^```{language}\n(.*?)^```", self.text)

    def block(self, language: str) -> str:
        (only,) = self.blocks(language)
        return only

    def replacing(self, changes: dict) -> "Passage":
        """Each old text must occur, so that no edit of a page can leave a real host in a test."""
        text = self.text
        for old, new in changes.items():
            assert old in text, f"The example no longer has {old!r}."
            text = text.replace(old, str(new))
        return Passage(text)


def page(path: str) -> Passage:
    return Passage((DOCS / path).read_text())


def opening(guide: str) -> Passage:
    """What a guide has before its first section. test_pages.py looks for calls of this."""
    return Passage(page(f"guides/{guide}.md").text.partition("\n## ")[0])


def start(cluster, script: str, directory: Path, env=None):
    """Run commands as a reader would, in `directory`, with this cluster's `towpath`."""
    path = os.pathsep.join([str(Path(sys.executable).parent), cluster.env["PATH"]])
    command = ["env", f"--chdir={directory}", "bash", "-eo", "pipefail", "-c", script]
    name = f"example-{next(_NUMBERS)}"  # Each name has a log, which a later test must not see.
    return cluster.spawn(name, *command, env={"PATH": path, **(env or {})})


def run(cluster, script: str, directory: Path, env=None) -> str:
    """The output of commands that must all succeed."""
    shell = start(cluster, script, directory, env)
    assert shell.process.wait(600) == 0, shell.log
    return shell.log


def follow(cluster, example: Passage, directory: Path, env=None) -> str:
    """Save an example's app file, if it has one, and run its commands."""
    for app_file in example.blocks("yaml"):
        (directory / "apps.yaml").write_text(app_file)
    return run(cluster, example.block("sh"), directory, env)
