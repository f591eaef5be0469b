"""The base of every document that is sent or stored."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Wire(BaseModel):
    """Unknown fields are ignored, so that daemons of different releases can work together."""

    model_config = ConfigDict(
        frozen=True, defer_build=True, validate_by_name=True, serialize_by_alias=True
    )

    def document(self) -> dict[str, Any]:
        """As JSON data. It has no null member, which a merge patch could not carry."""
        return self.model_dump(mode="json", exclude_none=True)
