"""Recognizes the paths of an app's `sleep` requests, which no client may reach.

Servers differ in how they read a path: they decode it, ignore case, merge slashes, resolve `..`,
or drop `;parameters`. So a path is reduced to its words, and is refused if a hidden path's words
are among them, in order. haproxy/lua/guarding.lua does the same.
"""

import re
from collections.abc import Iterable
from urllib.parse import unquote

DECODINGS = 3
"""Each proxy in front of a server may decode the path once more."""


def words(path: str) -> list[str]:
    """Runs of letters, digits, `_` and `-`. Each byte outside ASCII is a word, written in hex."""
    for _ in range(DECODINGS):
        path = unquote(path, encoding="latin-1")
    path = re.sub(r"[^\x00-\x7f]", lambda byte: f" {ord(byte[0]) % 256:x} ", path)
    return re.findall(r"[a-z0-9_-]+", path.lower())


def simplified(target: str) -> str:
    """How a hidden path is published: `/Admin//sleep?level=1` becomes `/admin/sleep`."""
    return "/" + "/".join(words(target.partition("?")[0]))


def is_hidden(path: str, hidden_paths: Iterable[str]) -> bool:
    found = words(path)
    return any(_contains(found, words(hidden)) for hidden in hidden_paths)


def _contains(found: list[str], hidden: list[str]) -> bool:
    if not hidden:  # The path `/` hides only itself.
        return not found
    rest = iter(found)
    return all(word in rest for word in hidden)
