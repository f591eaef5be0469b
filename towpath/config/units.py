"""Values with units, as people write them: `5m`, `25%`, `2GiB`, `30000-31000`, `HOST:PORT`."""

import ipaddress
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, WithJsonSchema

from towpath.spec.units import NUMBER, Percentage, Seconds, format_duration, to_seconds

MAX_DURATION_S = 21 * 86400  # HAProxy's timers end at 24.8 days.


def parse_duration(value: object, most_s: float = MAX_DURATION_S) -> float:
    if (seconds := to_seconds(value)) > most_s:
        raise ValueError(f"{str(value).strip()} is too long; the most is {format_duration(most_s)}")
    return seconds


def parse_long_duration(value: object) -> float:
    """Parse a duration that may exceed `MAX_DURATION_S`, such as the lifetime of a key."""
    return _positive(parse_duration(value, 36_500 * 86400))


def format_size(size: int) -> str:
    return ByteSize(size).human_readable().replace(".0", "")


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("must be longer than 0s")
    return seconds


def _percent(value: object) -> float:
    match = re.fullmatch(rf"({NUMBER}) ?%", str(value).strip())
    if not match or not 0.01 <= round(float(match[1]), 4) < 100:
        raise ValueError(f"{value!r} is not a share; write one from 0.01% to below 100%, like 10%")
    return float(match[1])


def _count_or_percent(value: object) -> int | str:
    match = re.fullmatch(r"(\d{1,4}) ?(%?)", str(value).strip())
    if not match or (match[2] and int(match[1]) > 100):
        raise ValueError(f"{value!r} is neither a count like 2 nor a share like 25%")
    return f"{int(match[1])}%" if match[2] else int(match[1])


def _size(value: object) -> str:
    """Pydantic ignores what follows a size, and would read `2,5GiB` as 2 bytes."""
    match = re.fullmatch(r"(?i)(\d{1,18}(?:\.\d{1,9})?) ?([kmgt]i?)?b?", str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB, 2.5GiB or 8GB")
    return f"{match[1]}{match[2] or ''}b"


def _port_range(value: object) -> str:
    match = re.fullmatch(r"(\d{1,5}) ?- ?(\d{1,5})", str(value).strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= 65535:
        raise ValueError(f"{value!r} is not a port range; write it like 30000-31000")
    return f"{int(match[1])}-{int(match[2])}"


def ports_in(port_range: str) -> range:
    first, last = port_range.split("-")
    return range(int(first), int(last) + 1)


def join_address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def is_host(text: str) -> bool:
    """Whether a resolver accepts this name. For `a..b` it would raise UnicodeError, not OSError."""
    try:
        return bool(text.encode("idna")) and "/" not in text
    except UnicodeError:
        return False


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not is_host(host) or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"{address!r} is not an address; write it like 127.0.0.1:8080")
    return host.removeprefix("[").removesuffix("]"), int(port)


def _ip(text: str) -> str:
    try:
        # This rejects an IPv6 zone id (after the %), free text that would reach HAProxy's config.
        return str(ipaddress.ip_address(text.replace("%", " ")))
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address; write one like 127.0.0.1") from None


def _ip_and_port(address: str) -> str:
    host, port = split_address(address)
    if port == 0:
        raise ValueError(f"{address!r} has port 0; name the port that the server listens on")
    return join_address(_ip(host), port)


Duration = Annotated[Seconds, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[Duration, AfterValidator(_positive)]
LongDuration = Annotated[
    float,
    BeforeValidator(parse_long_duration),
    WithJsonSchema({"type": ["string", "number"], "examples": ["12h", "30d"]}),
]
Percent = Annotated[Percentage, BeforeValidator(_percent)]
CountOrPercent = Annotated[int | str, BeforeValidator(_count_or_percent)]
Size = Annotated[
    ByteSize,
    Field(le=10**18 - 1),  # So that a size, once written in bytes, can be read again.
    BeforeValidator(_size),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["2GiB"]}),
]
PortRange = Annotated[str, BeforeValidator(_port_range)]
Port = Annotated[int, Field(ge=0, le=65535)]
IpAddress = Annotated[str, AfterValidator(_ip)]
IpAndPort = Annotated[str, AfterValidator(_ip_and_port)]
HostAndPort = Annotated[str, AfterValidator(lambda text: join_address(*split_address(text)))]
