"""Text that remembers how it was written, for the few fields in which that matters."""

import json
import re

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
}


class Unquoted(str):
    """Text that stood in YAML or JSON without quotes, such as `1` as opposed to `"1"`."""


class Folded(str):
    """Text whose lines YAML has joined with spaces, as it does after `>` and between quotes."""

    typed_lines: list[str]


def with_json_types(tree: object) -> object:
    """The tree with each unquoted number, boolean and null converted. Other text stays text."""
    if isinstance(tree, dict):
        return {key: with_json_types(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [with_json_types(item) for item in tree]
    if not isinstance(tree, Unquoted):
        return tree
    return json.loads(tree) if _NUMBER.fullmatch(tree) else _WORDS.get(tree, str(tree))
