"""Host names, of which one like `*.example.com` stands for all with one more label."""

from collections.abc import Container


def is_wildcard(host: str) -> bool:
    return host.startswith("*.")


def wildcard_of(host: str) -> str:
    return f"*.{host.partition('.')[2]}"


def is_covered(host: str, names: Container[str]) -> bool:
    return host in names or wildcard_of(host) in names
