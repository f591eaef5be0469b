"""The rules for the HTTP requests that an app has the agent send: `warmup` and `sleep`."""

import json
import re
from string import Template
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from towpath.config.reading.scalars import with_json_types
from towpath.config.strict import Strict
from towpath.config.units import PositiveDuration, Size

MAX_REQUESTS_IN_A_LIST = 16
MAX_BODY_BYTES = 64 * 1024
MAX_HEADERS = 32

_REQUEST_LINE = re.compile(r"(GET|HEAD|POST|PUT|PATCH|DELETE) +(/[!-~]{0,1000})")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")
_SET_BY_THE_AGENT = ("connection", "content-length", "transfer-encoding")


class RequestInput(Strict):
    """A method and a path, with an optional JSON body."""

    model_config = ConfigDict(serialize_by_alias=True)

    request: str = Field(description="A method and a path, like POST /v1/completions.")
    body: JsonValue = Field(None, alias="json", description="The body, sent as JSON.")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        return {"request": value} if isinstance(value, str) else value

    @field_validator("request")
    @classmethod
    def _method_and_path(cls, text: str) -> str:
        if not (found := _REQUEST_LINE.fullmatch(text.strip())):
            raise ValueError(
                f"{text[:80]!r} is not a request; write a method and a path, like POST /warm"
            )
        return f"{found[1]} {found[2]}"

    @field_validator("body", mode="before")
    @classmethod
    def _sendable(cls, body: object) -> object:
        body = with_json_types(body)
        try:
            size = len(json.dumps(body, allow_nan=False, ensure_ascii=False).encode())
        except (TypeError, ValueError):
            raise ValueError("is not valid JSON; check its numbers and \\u escapes") from None
        if size > MAX_BODY_BYTES:
            raise ValueError(f"is larger than {MAX_BODY_BYTES // 1024} KiB; send less")
        return body


def _header_name(name: str) -> str:
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError(f"{name[:80]!r} is not a header name; write one like Authorization")
    if name.lower() in _SET_BY_THE_AGENT:
        raise ValueError(f"the agent sets {name} itself; remove it")
    return name


def is_header_value(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _header_value(value: str) -> str:
    """The errors do not quote the value, which may be a secret."""
    if not is_header_value(value := value.strip()):
        raise ValueError("is not one line of ASCII text; correct it")
    if not Template(value).is_valid():
        raise ValueError("has a $ that starts no variable; write $NAME, or $$ for a dollar sign")
    return value


# One request is kept as a list of one. A merge patch replaces a list whole, and so keeps the
# nulls of a JSON body, which it would drop from a mapping.
Requests = Annotated[
    list[RequestInput],
    Field(max_length=MAX_REQUESTS_IN_A_LIST),
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=str | RequestInput | list[str | RequestInput],
    ),
]
Headers = Annotated[
    dict[
        Annotated[str, AfterValidator(_header_name)],
        Annotated[str, Field(max_length=8192), AfterValidator(_header_value)],
    ],
    Field(max_length=MAX_HEADERS),
]


class SleepInput(Strict):
    request: Requests = Field(min_length=1, description="The requests that put it to sleep.")
    wake: Requests = Field(min_length=1, description="The requests that wake it.")
    gpu_memory: Size = Field(ByteSize(0), description="What it keeps on each GPU while asleep.")
    timeout: PositiveDuration = Field(60, description="Time to fall asleep, and time to wake.")
