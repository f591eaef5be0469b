"""The base of every model that a user writes."""

from pydantic import BaseModel, ConfigDict


class Strict(BaseModel):
    """Something that a user wrote, where an unknown field is a mistake."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
    )
