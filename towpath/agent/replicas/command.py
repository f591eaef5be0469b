"""From an app's `command` to the arguments of a process."""

import re
from collections.abc import Mapping

from towpath.config.app import REPLICA_VARIABLES
from towpath.config.shell import join_flag_lines

_NAMES = "|".join((*REPLICA_VARIABLES, "PID"))  # Only `stop_command` is given PID.
_REFERENCE = re.compile(rf"\$(?:({_NAMES})\b|\{{({_NAMES})\}})")

# These patterns cover only as much of the shell's grammar as a plain sequence of commands needs.
_WORD = r"""(?:[^\s'"\\;&|()`#<]|<(?!<)|(?<=[<>])&|\\.|'[^']*'|"(?:[^"\\`]|\\.)*")+"""
_TOKEN = re.compile(rf"(?:[ \t]|\\\n)*(?:(?P<separator>&&|;|\n)|(?P<word>{_WORD}))", re.DOTALL)
_UNCLOSED = re.compile(r"\$\([^)]*$|\$\{[^}]*$")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_NEEDS_THE_SHELL = re.compile(r"[!{}]|case|eval|for|if|trap|until|while")
_BUILT_IN = re.compile(
    r"[.:]|alias|break|cd|command|continue|echo|exec|exit|export|hash|read|readonly|return|set"
    r"|shift|source|time|times|type|ulimit|umask|unset|wait"
)


def arguments(command: str | list[str], environment: Mapping[str, str]) -> list[str]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", _with_exec(join_flag_lines(command))]
    return [
        _REFERENCE.sub(lambda found: environment.get(found[1] or found[2], found[0]), word)
        for word in command
    ]


def _with_exec(line: str) -> str:
    """The line with `exec` before its last command, or as typed if that could change its meaning.

    Without `exec`, Debian's sh stays as the server's parent, so status would show the shell's pid
    and not the signal that killed the server.
    """
    position, end = 0, len(line.rstrip())
    program: re.Match[str] | None = None
    while position < end:
        if not (token := _TOKEN.match(line, position)):
            return line
        position = token.end()
        if token["separator"]:
            program = None
        elif _UNCLOSED.search(token["word"]):
            return line
        elif program is None and not _ASSIGNMENT.match(token["word"]):
            program = token
            if _NEEDS_THE_SHELL.fullmatch(token["word"]):
                return line
    if program is None or _BUILT_IN.fullmatch(program["word"].strip("'\"")):
        return line
    return f"{line[: program.start('word')]}exec {line[program.start('word') :]}"
