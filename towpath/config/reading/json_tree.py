"""JSON as a tree of mappings, lists and text. Numbers stay as they were typed: 1.10 is "1.10"."""

import itertools
import json
import re
from collections.abc import Iterator

from towpath.config.errors import ConfigError, Location
from towpath.config.reading.limits import MAX_DEPTH, check_depth, check_entries, check_values
from towpath.config.reading.scalars import Unquoted

_TOKEN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}\[\],]|[^\s{}\[\],]+')


def parse_json(text: str) -> object:
    """Raises `json.JSONDecodeError` for bad syntax, and `ConfigError` past a limit."""
    try:
        raw = json.loads(
            text,
            object_pairs_hook=tuple,
            parse_int=Unquoted,
            parse_float=Unquoted,
            parse_constant=str,
        )
    except RecursionError:
        raise ConfigError(f"the JSON is nested over {MAX_DEPTH} levels deep; flatten it") from None
    return _tree(raw, (), itertools.count(1))


def _tree(raw: object, location: Location, counter: Iterator[int]) -> object:
    check_values(next(counter))
    if not isinstance(raw, tuple | list):
        return Unquoted(json.dumps(raw)) if isinstance(raw, bool) else raw
    check_depth(location)
    check_entries(len(raw), location)
    if isinstance(raw, list):
        return [_tree(item, (*location, index), counter) for index, item in enumerate(raw)]
    members = {}
    for key, item in raw:
        if key in members:
            raise ConfigError("is given twice; remove one of them", (*location, key))
        members[key] = _tree(item, (*location, key), counter)
    return members


def line_in_json(text: str, location: Location) -> int:
    """The line of a location in valid JSON, or of its nearest ancestor if it is absent.

    For a key that is given twice, this is the later line.
    """
    here: list[str | int] = []
    found_depth = found_at = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("}", "]"):
            here.pop()
        elif token[0] == ",":
            if isinstance(here[-1], int):
                here[-1] += 1
        else:
            if token[2]:
                here[-1] = json.loads(token[1])
            begins = token[2] or not here or isinstance(here[-1], int)
            if begins and len(here) >= found_depth and tuple(here) == location[: len(here)]:
                found_depth, found_at = len(here), token.start()
            if token[0] in ("{", "["):
                here.append("" if token[0] == "{" else 0)
            if len(here) > MAX_DEPTH:
                break
    return text.count("\n", 0, found_at) + 1
