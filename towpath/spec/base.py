"""The base of every model that one process writes and another reads."""

from pydantic import BaseModel, ConfigDict


class Tolerant(BaseModel):
    """Unknown members are ignored, so that programs of different releases can work together."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True
    )
