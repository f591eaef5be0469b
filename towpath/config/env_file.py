"""Files of `NAME=VALUE` lines. An error names a line but never quotes it, as it may be secret."""

import io
import re

from dotenv.parser import parse_stream

from towpath.spec.run import REPLICA_VARIABLES

MAX_BYTES = 2**20

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def parse_env_file(text: str) -> dict[str, str]:
    """Raises `ValueError`, whose message can follow the file's name and a comma."""
    variables = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        name, value, (source, line) = binding.key, binding.value, binding.original
        if name is None and not binding.error:
            continue
        # The parser's line number is that of the blank lines before the binding.
        line += source.removesuffix(source.lstrip()).count("\n")
        if name is None or value is None or not _NAME.fullmatch(name) or "\0" in value:
            raise ValueError(f"line {line}, is not NAME=VALUE; correct or remove that line")
        if name in REPLICA_VARIABLES:
            raise ValueError(f"line {line}, sets {name}, as Towpath does; remove that line")
        variables[name] = value
    return variables
