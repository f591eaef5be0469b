"""Everything that commands print. Control characters in users' text are made harmless."""

import json
import math
import re
import sys
import time
from collections.abc import Mapping, Sequence

import click

Row = Mapping[str, object]
"""The cells of one line of a table, by heading."""

# Control characters other than tab and line feed, characters that reorder or break a line, and
# unpaired surrogates.
_UNSAFE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    "green": "RUNNING HEALTHY ALIVE SUCCEEDED ok",
    "yellow": "PENDING DEPLOYING STARTING CANARY DEGRADED DRAINING STOPPING SILENT DELETING",
    "red": "FAILED UNHEALTHY BACKOFF LOST TIMED_OUT",
}
_STYLES = {word: colour for colour, words in _COLOURS.items() for word in words.split()}


def harmless(text: str) -> str:
    """Make untrusted text safe for a terminal: drop colours, and spell out other escapes.

    Lines after the first are indented, so that none can be mistaken for the command's own output.
    """
    text = click.unstyle(text).replace("\r\n", "\n").rstrip("\r\n")
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", "\n    ")


def say(text: str = "") -> None:
    """A result, on standard output."""
    click.echo(harmless(text))


def note(text: str) -> None:
    """Progress or trouble, on standard error."""
    click.echo(harmless(text), err=True)


def say_json(document: object, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(document, indent=indent).replace("\x7f", "\\u007f"))


def say_table(rows: Sequence[Row], if_empty: str = "") -> None:
    """One line per row, whatever the terminal's width. Empty columns are left out."""
    if not rows:
        return say(if_empty)
    cells = [
        {name: harmless(str(value)).replace("\n", " ") for name, value in row.items()}
        for row in ({k: v for k, v in row.items() if v not in (None, "")} for row in rows)
    ]
    widths = {
        name: max(len(name), *lengths)
        for name in rows[0]
        if (lengths := [len(row[name]) for row in cells if name in row])
    }
    lines = [click.style("  ".join(n.ljust(w) for n, w in widths.items()).rstrip(), bold=True)]
    for row in cells:
        lines.append("  ".join(_cell(row.get(n, "-"), w) for n, w in widths.items()).rstrip())
    return click.echo("\n".join(lines))


def _cell(text: str, width: int) -> str:
    coloured = text in _STYLES and sys.stdout.isatty()
    return (click.style(text, fg=_STYLES[text]) if coloured else text) + " " * (width - len(text))


def local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def amount(money: float | None) -> str | None:
    """Two decimals, or two digits where it is less than a hundredth."""
    return f"{money:.{max(2, 1 - math.floor(math.log10(money)))}f}" if money else None
