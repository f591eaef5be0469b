"""Daemon settings from their sources: a flag beats a variable, which beats the config file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from towpath.config.errors import ConfigError
from towpath.config.reading.document import read_document
from towpath.config.reading.shapes import kinds_at, shapes_at
from towpath.config.validation import M, validate


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return f"TOWPATH_{name.upper()}"


@dataclass(frozen=True)
class _Given:
    value: object
    source: str
    directory: Path = Path()
    """The directory that a relative path in the value starts from."""


def load_settings(
    model: type[M], flags: Mapping[str, object], environ: Mapping[str, str], config: Path | None
) -> M:
    """`flags` has only those that were given. An empty variable counts as unset."""
    given = _from_file(model, config) if config else {}
    for name in model.model_fields:
        if name in flags:
            given[name] = _Given(flags[name], flag_of(name))
        elif text := environ.get(variable_of(name), "").strip():
            given[name] = _Given(text, variable_of(name))
    try:
        return validate(model, {name: _shaped(model, name, each) for name, each in given.items()})
    except ConfigError as error:
        if error.location and (culprit := given.get(str(error.location[0]))):
            raise error.found_in(culprit.source) from None
        raise


def _from_file(model: type[BaseModel], path: Path) -> dict[str, _Given]:
    document = read_document(path, model)
    tree = {} if document.tree is None else document.tree
    if not isinstance(tree, dict):
        raise document.locate(ConfigError("must be a mapping of settings, like log_level: debug"))
    given: dict[str, _Given] = {}
    for key, value in tree.items():
        name = key.replace("-", "_")
        if name in given:
            raise document.locate(ConfigError("is given twice; remove one of them", (key,)))
        given[name] = _Given(value, document.place((key,)), path.parent)
    # A blank stands for the default, as it does in a variable.
    return {
        name: each
        for name, each in given.items()
        if each.value is not None or name not in model.model_fields
    }


def _shaped(model: type[BaseModel], name: str, given: _Given) -> object:
    """Split text into a list or labels where the setting is one, and make paths absolute."""
    kinds, value = kinds_at(model, (name,)), given.value
    if kinds & {list, dict} and isinstance(value, str | tuple):
        joined = value if isinstance(value, str) else ",".join(value)
        items = [item.strip() for item in joined.split(",") if item.strip()]
        value = [] if items == ["none"] else items
    if dict in kinds and isinstance(value, list):
        return _pairs(name, value)
    if Path in kinds:
        return _path(name, value, given.directory)
    if isinstance(value, list) and Path in shapes_at(model, (name, 0)):
        return [_path(name, item, given.directory) for item in value]
    return value


def _pairs(name: str, items: list[Any]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, equals, value = str(item).partition("=")
        if not equals:
            raise ConfigError(f"{key[:80]!r} has no value; write it as KEY=VALUE", (name,))
        if key in pairs:
            raise ConfigError("is given twice; remove one of them", (name, key))
        pairs[key] = value
    return pairs


def _path(name: str, value: object, directory: Path) -> object:
    if not isinstance(value, str):
        return value
    try:
        path = Path(value).expanduser()
    except (RuntimeError, ValueError):
        raise ConfigError("names an unknown user's home; write the whole path", (name,)) from None
    if not value or "\0" in value:
        raise ConfigError(f"{value[:80]!r} is not a path; write one, or leave it out", (name,))
    return (directory / path).absolute()
