"""From an app's `command` to the arguments of a process."""

import re
from collections.abc import Mapping

from towpath.config.shell import code_of_lines, join_flag_lines
from towpath.spec.run import REPLICA_VARIABLES

# Only `stop_command` is given PID.
_NAMES = "|".join((*REPLICA_VARIABLES, "TOWPATH_GPU_SHARE", "PID"))
_REFERENCE = re.compile(rf"\$(?:({_NAMES})\b|\{{({_NAMES})\}})")

# These patterns cover only as much of the shell's grammar as a plain sequence of commands needs.
_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`"
_QUOTED = r"""'[^']*'|"(?:[^"\\`]|\\.)*"|\\."""
_WORD = rf"""(?:{_SUBSTITUTION}|{_QUOTED}|[^\s'"\\;&|()`<]|<(?!<)|(?<=[<>])&)+"""
_TOKEN = re.compile(rf"(?:[ \t]|\\\n)*(?:(?P<separator>&&?|\|\||;)|(?P<word>{_WORD}))", re.DOTALL)
_UNCLOSED = re.compile(r"\$\([^)]*$|\$\{[^}]*$")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_REDIRECTION = re.compile(r"\d*[<>]")
_NEEDS_THE_SHELL = re.compile(r"[!{}]|case|do|done|elif|else|esac|eval|fi|for|if|then|until|while")
_TRAP_OR_ALIAS = re.compile(r"(?:^|[;&|(){]|\b(?:then|else|do)\b)\s*(?:trap|alias)\s")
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


def stopping_at_errors(command: str | list[str]) -> str | list[str]:
    """Without `set -e`, a failure on any line but the last would count as a success."""
    return f"set -e; {command}" if isinstance(command, str) else command


def _with_exec(script: str) -> str:
    """The script with `exec` before its last command, or as typed if that could change its meaning.

    Without `exec`, Debian's sh stays as the server's parent. `$PID` and status would then have the
    shell's pid, and status would not show the signal that killed the server.
    """
    lines = list(code_of_lines(script))
    if not lines or any(_TRAP_OR_ALIAS.search(code) for _, code in lines):
        return script
    offset, code = lines[-1]
    if (program := _last_program(code)) is None:
        return script
    # `exec` cannot run a function or a built-in command such as `kill`. Only the shell knows which
    # names those are: for them, `command -v` prints a name without a slash.
    prefix = f"$(case $(command -v {program['word']}) in (''|*/*) echo exec;; esac) "
    if re.search(r"\$\(|`", program["word"]):
        prefix = "exec "  # Asking the shell would run the substitution a second time.
    start = offset + program.start("word")
    return script[:start] + prefix + script[start:]


def _last_program(line: str) -> re.Match[str] | None:
    """The token that names the last command, if the line is a plain sequence of commands."""
    position, end = 0, len(line.rstrip())
    program: re.Match[str] | None = None
    while position < end:
        if not (token := _TOKEN.match(line, position)):
            return None
        position = token.end()
        if token["separator"]:
            program = None
        elif _UNCLOSED.search(token["word"]):
            return None
        elif program is None and not _ASSIGNMENT.match(token["word"]):
            program = token
            if _NEEDS_THE_SHELL.fullmatch(token["word"]):
                return None
    if program is None or _BUILT_IN.fullmatch(program["word"].strip("'\"")):
        return None
    return None if _REDIRECTION.match(program["word"]) else program
