"""What users write about the one endpoint: the names of models, and the origins of browsers."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

MAX_MODEL_BYTES = 256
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
