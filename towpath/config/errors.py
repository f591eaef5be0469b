"""The error for anything that a user wrote."""

import difflib
from collections.abc import Iterable

Location = tuple[str | int, ...]
"""Keys and list indexes, from the root of a document."""


class ConfigError(Exception):
    """One sentence with the place, the cause and the remedy."""

    def __init__(self, problem: str, location: Location = (), *, source: str | None = None) -> None:
        self.problem = problem
        self.location = location
        self.field: str | None = ".".join(_shown(part) for part in location) or None
        sentence = ": ".join(part for part in (source, self.field, problem) if part)
        super().__init__(sentence if sentence.endswith((".", "?")) else f"{sentence}.")

    def found_in(self, source: str) -> "ConfigError":
        return ConfigError(self.problem, self.location, source=source)


def _shown(part: str | int) -> str:
    text = str(part)[:80]
    return text if text and text.isprintable() else repr(text)


def nearest(word: str, names: Iterable[str]) -> str | None:
    """The name that `word` most likely misspells or shortens."""
    known = {name.lower(): name for name in names}
    word = word[:80].lower()
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.7) or [
        name for name in known if min(len(word), len(name)) > 2 and (word in name or name in word)
    ]
    return known[close[0]] if close else None
