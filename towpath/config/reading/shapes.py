"""Finds the types that a pydantic model expects at a location in a document."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel

from towpath.config.errors import Location


def alternatives(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from alternatives(arguments[0])
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from alternatives(argument)
    else:
        yield annotation


def _fields(shape: Any) -> dict[str, Any]:
    is_model = (
        get_origin(shape) is None and isinstance(shape, type) and issubclass(shape, BaseModel)
    )
    fields = shape.model_fields if is_model else {}
    return {field.alias or name: field for name, field in fields.items()}


def _inside(shape: Any, part: str | int) -> Iterator[Any]:
    if get_origin(shape) in (dict, list):
        yield from alternatives(get_args(shape)[-1])
    elif field := _fields(shape).get(str(part)):
        yield from alternatives(field.annotation)


def shapes_at(model: type[BaseModel], location: Location) -> list[Any]:
    shapes: list[Any] = [model]
    for part in location:
        shapes = [inner for shape in shapes for inner in _inside(shape, part)]
    return shapes


def kinds_at(model: type[BaseModel], location: Location) -> set[Any]:
    """As `shapes_at`, with `list[str]` as `list`."""
    return {get_origin(shape) or shape for shape in shapes_at(model, location)}


def fields_at(model: type[BaseModel], location: Location) -> list[str]:
    """The field names that are allowed at a location.

    Where a list is expected, its items' fields count too, since one item may be written alone.
    """
    shapes = shapes_at(model, location)
    items = [item for shape in shapes if get_origin(shape) is list for item in _inside(shape, 0)]
    return [name for shape in shapes + items for name in _fields(shape)]
