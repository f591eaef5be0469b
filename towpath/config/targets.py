"""An entry of an app's `targets`: an IP address or a host name, and a port."""

import ipaddress
import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

from towpath.config.units import join_address, split_address

# The last label is not a number: resolvers read "10.1" or "0x7f" as an address in an old notation.
_NAME = re.compile(r"(?=.{1,254}$)([a-z0-9_-]{1,63}\.)*(?!\d+\.?$|0x)[a-z0-9_-]{1,63}\.?")


def is_ip(text: str) -> bool:
    try:
        # An IPv6 zone id, after the %, is free text that would reach HAProxy's config.
        ipaddress.ip_address(text.replace("%", " "))
    except ValueError:
        return False
    return True


def names_in(targets: Iterable[str] | None) -> set[str]:
    """The host names among these targets, which must be resolved before a proxy can use them."""
    return {name for name, _ in map(split_address, targets or ()) if not is_ip(name)}


def _target(address: str) -> str:
    name, port = split_address(address)
    if port == 0:
        raise ValueError(f"{address!r} has port 0; name the port that the server listens on")
    if is_ip(name):
        return join_address(str(ipaddress.ip_address(name)), port)
    if not _NAME.fullmatch(name.lower()):
        raise ValueError(
            f"{name[:80]!r} is neither an IP address nor a host name; "
            "write a target like 127.0.0.1:8080 or web:8080"
        )
    return join_address(name.lower(), port)


TargetAddress = Annotated[str, AfterValidator(_target)]
