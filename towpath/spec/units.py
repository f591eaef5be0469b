"""Durations and shares, which are numbers in Python, and text like `5m` and `25%` in JSON."""

import re
from functools import lru_cache
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

NUMBER = r"\d+(?:\.\d+)?"

_UNITS_S = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_AMOUNT = re.compile(rf"({NUMBER}) ?(ms|s|m|h|d) ?")


def to_seconds(value: object) -> float:
    """Read a bare number of seconds, or text such as `1m30s`."""
    text = str(value).strip()
    if re.fullmatch(NUMBER, text):
        seconds = float(text)
    elif re.fullmatch(f"(?:{_AMOUNT.pattern})+", text):
        seconds = sum(float(number) * _UNITS_S[unit] for number, unit in _AMOUNT.findall(text))
    else:
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 30s, 5m or 2h")
    return round(seconds, 3)


@lru_cache(maxsize=256)  # Every stored app has several, and nearly all are defaults.
def format_duration(seconds: float) -> str:
    for unit, size in _UNITS_S.items():
        if size >= 1 and seconds >= size and seconds % size == 0:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds * 1000:.0f}ms" if seconds else "0s"


Seconds = Annotated[
    float,
    BeforeValidator(to_seconds),
    PlainSerializer(format_duration, when_used="json"),
    WithJsonSchema({"type": ["string", "number"], "examples": ["30s", "5m"]}),
]
Percentage = Annotated[
    float,
    BeforeValidator(lambda value: str(value).removesuffix("%")),
    PlainSerializer(lambda share: f"{share:g}%"),
    WithJsonSchema({"type": "string", "pattern": "%$"}),
]
