"""A YAML or JSON file that a user wrote, which can say on which line a mistake is."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from towpath.config.errors import ConfigError, Location
from towpath.config.reading.json_tree import line_in_json, parse_json
from towpath.config.reading.limits import MAX_BYTES
from towpath.config.text import to_text

STDIN = Path("-")


@dataclass(frozen=True)
class Document:
    name: str
    tree: object
    line_of: Callable[[Location], int]

    def place(self, location: Location) -> str:
        return f"{self.name}:{self.line_of(location)}"

    def locate(self, error: ConfigError) -> ConfigError:
        return error.found_in(self.place(error.location))


def read_document(path: Path, model: type[BaseModel]) -> Document:
    """JSON if the name ends in .json, otherwise YAML. It is not yet checked against `model`."""
    name = "<stdin>" if path == STDIN else str(path)
    text = _read_text(path, name)
    return _json(name, text) if path.suffix.lower() == ".json" else _yaml(name, text, model)


def read_limited(path: Path, limit: int) -> bytes:
    """Read a file, or standard input for `-`. Reading stops as soon as it is over the limit."""
    try:
        with sys.stdin.buffer if path == STDIN else path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path} ({error.strerror}); check the path") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is over the limit of {limit // 2**20} MiB; make it smaller")
    return data


def _read_text(path: Path, name: str) -> str:
    try:
        return to_text(read_limited(path, MAX_BYTES))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError("is not UTF-8; save it as UTF-8", source=f"{name}:{line}") from None


def _json(name: str, text: str) -> Document:
    line_of = partial(line_in_json, text)
    try:
        return Document(name, parse_json(text), line_of)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"is not valid JSON at column {error.colno} ({error.msg}); correct it, "
            "and note that JSON has no comments and no comma before } or ]",
            source=f"{name}:{error.lineno}",
        ) from None
    except ConfigError as error:
        raise error.found_in(f"{name}:{line_of(error.location) if error.location else 1}") from None


def _yaml(name: str, text: str, model: type[BaseModel]) -> Document:
    # This import is slow, and a daemon without a config file never needs it.
    from towpath.config.reading.yaml_tree import YamlReader

    reader = YamlReader(text, model)
    try:
        return Document(name, reader.read(), reader.line_of)
    except ConfigError as error:
        raise error.found_in(f"{name}:{reader.line}") from None
