"""How large a document may be. Limits of single fields stand with the fields."""

from towpath.config.errors import ConfigError, Location

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
MAX_ENTRIES = 10_000
"""In one mapping or list."""
MAX_VALUES = 500_000
"""In one document, with YAML's aliases written out."""


def check_depth(location: Location) -> None:
    if len(location) > MAX_DEPTH:
        raise ConfigError(f"is nested over {MAX_DEPTH} levels deep; flatten it", location[:4])


def check_entries(count: int, location: Location) -> None:
    if count > MAX_ENTRIES:
        raise ConfigError(f"has more than {MAX_ENTRIES:,} entries; remove some", location)


def check_values(count: int) -> None:
    if count > MAX_VALUES:
        raise ConfigError(f"the document has more than {MAX_VALUES:,} values; split it")
