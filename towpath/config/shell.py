"""Shell commands that are written over several lines, with flags on lines of their own.

To a shell, each such line is a new command, so the server would start without those flags.
`join_flag_lines` mends that. `folded_into_a_comment` finds a mistake for which an app file is
refused, and `lost_flags` warns of text that is probably a mistake, but may be meant.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from towpath.config.reading.scalars import Folded

_HERE_DOCUMENT = re.compile(r"""<<(-?)[ \t]*((?:[^\s;&|()<>'"]|'[^']*'|"[^"]*")+)""")
_CLOSERS = {"$((": "))", "${": "}", "'": "'", '"': '"', "`": "`"}
_SPECIAL = re.compile(r"""\\.|\$\(\(|\$[({]|<<<|<<|[\n#'"`()}]""", re.DOTALL)
_FLAG = re.compile(r"(?:^|\s)(--?[A-Za-z][\w-]*)")
_FIRST_WORD = re.compile(r"[^#][\w-]*")
_ESCAPED_SPACE = re.compile(r"(?:^|\s)\\[ \t]+[-#]")
_INNER_SCRIPT = re.compile(r"""sh\s+-\w*c\s+(?:'([^']*)'|"([^"]*)")""")
_ENDS_A_COMMAND = re.compile(r"(?<![;\\]);$|(?<!\\)[&|]$")
_STARTS_A_COMMAND = re.compile(r"(?:[;&|(){]|\b(?:then|else|do|in))$")
_COMPOUND = re.compile(r"\s*(?:if|elif|then|else|for|while|until|do|case|\{|\(|\S+\))(?:\s|$)")


@dataclass
class _Line:
    """What the shell reads as one line. Quotes and backslashes may carry it over several."""

    code: str
    comment: str = ""
    here_documents: str = ""
    """The text of the here-documents that the line opens, with the line feed before it."""

    @property
    def text(self) -> str:
        return self.code + self.comment + self.here_documents

    @property
    def indent(self) -> int:
        return len(self.code) - len(self.code.lstrip())

    @property
    def starts_with_flag(self) -> bool:
        return self.code.lstrip().startswith("-")

    @property
    def takes_flags(self) -> bool:
        return not self.here_documents and not _ENDS_A_COMMAND.search(self.code.rstrip())


def _end_of_code(script: str, position: int) -> tuple[int, list[re.Match[str]]]:
    """Find the comment or line feed that ends a line's code, and the here-documents before it."""
    closers: list[str] = []  # These end the quotes and expansions that are open, innermost last.
    opened: list[re.Match[str]] = []
    line_start, escape_end = position, None
    while token := _SPECIAL.search(script, position):
        text, start, position = token[0], token.start(), token.end()
        inside = closers[-1] if closers else None
        if inside == "'":
            position = start + 1  # A backslash is plain text here.
        if inside and script.startswith(inside, start):
            position = start + len(closers.pop())
        elif inside in ("'", "`") or (inside == '"' and text in ("'", "(")):
            continue
        elif text in _CLOSERS:
            closers.append(_CLOSERS[text])
        elif inside:
            closers += [")"] * (text in ("(", "$("))
        elif text == "\n":
            return start, opened
        elif text == "#":
            # Only a # at the start of a word begins a comment.
            if start == line_start or (start != escape_end and script[start - 1] in " \t\n;&|("):
                return start, opened
        elif text == "<<" and (found := _HERE_DOCUMENT.match(script, start)):
            opened.append(found)
            position = found.end()
        elif text in ("\\ ", "\\\t", "\\;"):
            escape_end = position
    return len(script), opened


def _lines(script: str) -> Iterator[_Line]:
    start = 0
    while start <= len(script):
        code_end, opened = _end_of_code(script, start)
        end = comment_end = _line_end(script, code_end)
        for operator in opened:
            delimiter, strip_tabs = re.sub(r"""['"\\]""", "", operator[2]), operator[1]
            while end < len(script):
                line = script[end + 1 : (end := _line_end(script, end + 1))]
                if (line.lstrip("\t") if strip_tabs else line) == delimiter:
                    break
        yield _Line(script[start:code_end], script[code_end:comment_end], script[comment_end:end])
        start = end + 1


def _line_end(script: str, position: int) -> int:
    return end if (end := script.find("\n", position)) >= 0 else len(script)


def code_of_lines(script: str) -> Iterator[tuple[int, str]]:
    """The offset and the code of each line that has any, without comments and here-documents."""
    offset = 0
    for line in _lines(script):
        if line.code.strip():
            yield offset, line.code
        offset += len(line.text) + 1


def join_flag_lines(script: str) -> str:
    """Make each line that starts with `-` continue the last line before it that has code.

    Comments and blank lines between the two are dropped. Quotes and here-documents stay as typed.
    """
    kept: list[_Line] = []
    last = None  # This is the index in `kept` of the last line that has code.
    for line in _lines(script):
        if line.starts_with_flag and last is not None and kept[last].takes_flags:
            # A backslash at the end was meant to continue the line, and is no longer needed.
            head = kept[last].code.rstrip()
            if (len(head) - len(head.rstrip("\\"))) % 2:
                head = head[:-1].rstrip()
            line.code = f"{head} {line.code.lstrip()}"
            del kept[last:]
        if line.code.strip():
            last = len(kept)
        kept.append(line)
    return "\n".join(line.text for line in kept)


def folded_into_a_comment(command: str | Sequence[str]) -> str | None:
    """How a line begins that was typed as code, but that YAML has joined to a comment before it."""
    for script in [command] if isinstance(command, str) else _inner_scripts(command):
        if not isinstance(script, Folded):
            continue
        parts = [script, *_inner_scripts(script)]
        comments = "\n".join(line.comment for part in parts for line in _lines(part))
        for before, line in pairwise(typed.strip() for typed in script.typed_lines):
            if "#" in before and (word := _FIRST_WORD.match(line)):
                joined = f"{before[before.rindex('#') :]} {word[0]}"
                if joined in comments:
                    return word[0]
    return None


def lost_flags(command: str | Sequence[str]) -> list[str]:
    """A warning, with its remedy, for each way in which flags would not reach their program."""
    problems = [problem for script in _inner_scripts(command) for problem in _in_inner(script)]
    before = None
    for line in _lines(command) if isinstance(command, str) else ():
        problems += _in_line(line, before)
        if line.code.strip():
            before = line
    return list(dict.fromkeys(problems))


def _inner_scripts(command: str | Sequence[str]) -> list[str]:
    """The scripts that a command gives to `sh -c`."""
    if isinstance(command, str):
        found = (each for line in _lines(command) for each in _INNER_SCRIPT.finditer(line.code))
        return [each[1] or each[2] or "" for each in found]
    words = zip(command, command[1:], command[2:], strict=False)
    return [text for a, b, text in words if a.endswith("sh") and re.fullmatch(r"-\w*c", b)]


def _in_line(line: _Line, before: _Line | None) -> Iterator[str]:
    """Warnings name a flag and never its value, which may be a secret."""
    # This is a real comment, unless some other program has folded the lines for the API.
    if line.code.strip() and not line.indent and (flag := _FLAG.search(line.comment)):
        yield (
            f"has {flag[1]} behind a #, where the shell ignores it; "
            "if that is meant, put the comment on a line of its own"
        )
    if _ESCAPED_SPACE.search(line.code):
        yield (
            "has a backslash before a space, which makes that space part of an argument; "
            "remove it, since a line that starts with - needs no backslash before it"
        )
    if "\xa0-" in line.code:
        yield "has a no-break space before a flag, as text from a web page may; retype that space"
    if before is None or not line.code.strip():
        return
    if line.starts_with_flag and not before.takes_flags:
        yield (
            f"has a line that starts with {_flag_name(line)} after the end of a command; "
            "move it before the ;, &, | or here-document"
        )
    elif _is_stray_argument(line, before):
        yield (
            "has an indented line that does not start with -, which the shell runs as a new "
            "command; if it is an argument, end the line before it with a backslash"
        )


def _is_stray_argument(line: _Line, before: _Line) -> bool:
    if line.starts_with_flag or not line.indent or line.indent < before.indent:
        return False
    if _STARTS_A_COMMAND.search(before.code.rstrip()) or _COMPOUND.match(before.code):
        return False
    return before.starts_with_flag or line.indent > before.indent


def _in_inner(script: str) -> Iterator[str]:
    """Check the script of an inner `sh -c`, whose lines are not joined."""
    for line in _lines(script):
        if line.starts_with_flag:
            yield (
                f"has {_flag_name(line)} on a line of its own in the script of sh -c, which runs "
                "it as a new command; end the line before it with a backslash"
            )
            return


def _flag_name(line: _Line) -> str:
    flag = _FLAG.match(line.code.lstrip())
    return flag[1] if flag else "-"
