"""What users write about the one endpoint: models, providers, prices and browsers' origins."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from yarl import URL

from towpath.config.reading.scalars import with_json_types
from towpath.config.strict import Strict

MAX_MODEL_BYTES = 256
MAX_INFO_BYTES = 4096
MAX_FALLBACKS = 16
MAX_MODELS = 1024
"""The most models that one app or one key may list."""


def _model_name(name: str) -> str:
    if len(name.encode()) > MAX_MODEL_BYTES:
        raise ValueError(f"is longer than {MAX_MODEL_BYTES} bytes; shorten it")
    return name


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]{1,260}", origin):
        raise ValueError(
            f"{text[:80]!r} is not an origin; write it like https://chat.example.com, or * for any"
        )
    # A browser leaves the scheme's default port out of its Origin header.
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


ModelName = Annotated[str, Field(min_length=1), AfterValidator(_model_name)]
ModelNames = Annotated[
    list[ModelName],
    Field(max_length=MAX_MODELS),
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]
Origin = Annotated[str, AfterValidator(_origin)]


def _provider_url(text: str) -> str:
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("is not a URL; write it like https://api.openai.com/v1")
    if url.user or url.password or url.query_string or url.fragment:
        raise ValueError("has a user, a password or a query; leave those out, and name a secret")
    return str(url).rstrip("/")


def _small(info: dict[str, Any]) -> dict[str, Any]:
    info = {name: with_json_types(value) for name, value in info.items()}
    if "id" in info:
        raise ValueError("has id, which is the model's name; remove it")
    if len(json.dumps(info, allow_nan=False)) > MAX_INFO_BYTES:
        raise ValueError(f"is over {MAX_INFO_BYTES} bytes as JSON; shorten it")
    return info


ModelInfo = Annotated[dict[str, Any], AfterValidator(_small)]
Amount = Annotated[float, Field(ge=0, le=10**6, allow_inf_nan=False)]


class ProviderInput(Strict):
    url: Annotated[str, Field(max_length=1000), AfterValidator(_provider_url)] = Field(
        description="Its base URL, like `https://api.openai.com/v1`."
    )
    secret: str | None = Field(None, max_length=255, description="The secret that has its key.")


class PriceInput(Strict):
    input: Amount = Field(0, description="For input tokens.")
    output: Amount = Field(0, description="For output tokens.")
    cached: Amount | None = Field(
        None, description="For cached input tokens; by default as `input`."
    )
