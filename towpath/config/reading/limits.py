"""How large a document may be. The limit of a single field is declared with that field."""

from towpath.config.errors import ConfigError, Location

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
MAX_ENTRIES = 10_000
"""The most entries in one mapping or list."""
MAX_VALUES = 500_000
"""The most values in one document, counted with YAML's aliases expanded."""


def check_depth(location: Location) -> None:
    if len(location) > MAX_DEPTH:
        raise ConfigError(f"is nested over {MAX_DEPTH} levels deep; flatten it", location[:4])


def check_entries(count: int, location: Location) -> None:
    if count > MAX_ENTRIES:
        raise ConfigError(f"has more than {MAX_ENTRIES:,} entries; remove some", location)


def check_values(count: int) -> None:
    if count > MAX_VALUES:
        raise ConfigError(f"the document has more than {MAX_VALUES:,} values; split it")
