"""Turns a tree of text into a model, or pydantic's complaints into one sentence."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from towpath.config.errors import ConfigError, Location, nearest
from towpath.config.reading.shapes import fields_at

M = TypeVar("M", bound=BaseModel)

_MAPPING = "must be a mapping of names to values, not {given}"
_WORDING = {
    "missing": "is missing; add it",
    "dict_type": _MAPPING,
    "model_type": _MAPPING,
    "list_type": "must be a list like [a, b], not {given}",
    "string_type": "must be text, not {given}; put it in quotes",
    "string_unicode": "is not valid Unicode; remove its unpaired \\u escape",
    "string_too_long": "is longer than {max_length:,} characters; shorten it",
    "string_too_short": "is empty; give it a value",
    "too_long": "has more than {max_length:,} entries; remove some",
    "too_short": "is empty; give it an entry",
    "int_parsing": "must be a whole number, not {given}",
    "int_type": "must be a whole number, not {given}",
    "float_parsing": "must be a number like 2 or 0.5, not {given}",
    "float_type": "must be a number like 2 or 0.5, not {given}",
    "bool_parsing": "must be true or false, not {given}",
    "bool_type": "must be true or false, not {given}",
    "greater_than": "must be above {gt:g}, not {given}",
    "greater_than_equal": "must be at least {ge:g}, not {given}",
    "less_than_equal": "must be at most {le:g}, not {given}",
    "ip_any_network": "must be a network like 10.0.0.0/8, not {given}",
}


def validate(model: type[M], tree: object) -> M:
    try:
        return model.model_validate(tree)
    except ValidationError as invalid:
        # A misspelt field is often the cause of the other complaints.
        error = min(invalid.errors(include_url=False), key=lambda e: e["type"] != "extra_forbidden")
        location = _location(error, tree)
        raise ConfigError(_problem(error, model, location), location) from None


def _location(error: ErrorDetails, tree: Any) -> Location:
    """Pydantic's location, less the parts that the user never wrote, such as union tags."""
    location: list[str | int] = []
    for part in error["loc"]:
        keys = range(len(tree)) if isinstance(tree, list) else tree
        if isinstance(keys, dict | range) and part in keys:
            location.append(part)
            tree = tree[part]
    return (*location, error["loc"][-1]) if error["type"] == "missing" else tuple(location)


def _problem(error: ErrorDetails, model: type[BaseModel], location: Location) -> str:
    kind, value, context = error["type"], error["input"], error.get("ctx", {})
    if kind == "extra_forbidden":
        return _unknown_field(model, location)
    if value is None:
        return "has no value; give it one" if location else "the document is empty; fill it in"
    if kind == "value_error":
        return _shortened(str(context["error"]))
    if kind == "literal_error":
        match = nearest(str(value), re.findall(r"'([^']*)'", context["expected"]))
        problem = f"must be {context['expected']}, not {_given(value)}"
        return f"{problem}; did you mean {match}?" if match else problem
    if kind in _WORDING:
        problem = _WORDING[kind].format(given=_given(value), **context)
        return problem if location else f"the document {problem}"
    return error["msg"].replace("Input should", "must", 1)


def _unknown_field(model: type[BaseModel], location: Location) -> str:
    name, known = str(location[-1]), fields_at(model, location[:-1])
    if "\xa0" in name:
        return "has no-break spaces, as text from a web page may; replace them with ordinary ones"
    if match := nearest(name, known):
        return f"unknown field; did you mean {match}?"
    if len(known) <= 8:
        return f"unknown field; here there can only be {', '.join(known)}"
    return "unknown field; remove it, or check its indentation"


def _given(value: object) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    # A user may have written NAME=VALUE in place of a mapping. The value may be a secret.
    return _shortened(repr(re.sub(r"(?s)=.*", "=...", str(value))), 60)


def _shortened(text: str, length: int = 300) -> str:
    """Cut from the middle, because a message ends with its remedy."""
    return text if len(text) <= length else f"{text[: length // 3]}...{text[-length // 2 :]}"
