"""The base of every document that is sent or stored."""

from typing import Any

from towpath.spec.base import Tolerant


class Wire(Tolerant):
    def document(self) -> dict[str, Any]:
        """As JSON data. It has no null member, which a merge patch could not carry."""
        return self.model_dump(mode="json", exclude_none=True)
