"""Keeps a spec readable by the agents and clients of an earlier release.

They reject a spec that has an unknown field, even at its default. So a field that came later is
left out of every document until it is used, and the controller lets an app use it only when every
agent knows it.
"""

from functools import cache
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

SPEC_VERSION = 2
"""The version of specs that this release reads. A release that adds a field or value raises it."""


class _AddedIn(NamedTuple):
    version: int


def added_in(version: int, default: Any, **constraints: Any) -> Any:
    """Declare a field that specs have had since `version`. Otherwise it is like `Field`."""
    field = Field(default, exclude_if=lambda value: value == default, **constraints)
    field.metadata.append(_AddedIn(version))
    return field


@cache
def _added_fields(kind: type[BaseModel]) -> list[tuple[str, Any, int]]:
    return [
        (name, field.default, mark.version)
        for name, field in kind.model_fields.items()
        for mark in field.metadata
        if isinstance(mark, _AddedIn)
    ]


def added_fields_in_use(spec: BaseModel) -> dict[str, int]:
    """The later fields that are not at their default, each with the version that added it."""
    return {
        name: version
        for name, default, version in _added_fields(type(spec))
        if getattr(spec, name) != default
    }
