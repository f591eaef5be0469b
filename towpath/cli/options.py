"""The daemons' flags, made from the fields of their settings."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel, ByteSize, PlainSerializer

from towpath.config.reading.shapes import kinds_at, shapes_at
from towpath.config.sources import flag_of, load_settings
from towpath.config.units import format_size
from towpath.config.validation import M
from towpath.spec.units import format_duration

EPILOG = """Each setting can also come from a variable, such as TOWPATH_STATE_DIR, or from the
--config file, as state_dir. A flag beats a variable, which beats the file."""

_METAVARS = {
    "listen": "HOST:PORT",
    "advertise": "URL",
    "controller": "URL[,URL]",
    "address": "IP",
    "bind": "IP",
    "gpus": "ID[=SIZE],...",
    "trusted_proxies": "CIDR[,CIDR]",
    "plain_http": "CIDR[,CIDR]",
    "acme_directory": "URL",
    "http_port_range": "FIRST-LAST",
    "grpc_port_range": "FIRST-LAST",
}
_KINDS = {Path: "PATH", ByteSize: "SIZE", dict: "KEY=VALUE", int: "N", float: "N"}


def config_option(description: str) -> Callable[[Any], Any]:
    path = click.Path(path_type=Path, readable=False)
    return click.option("--config", type=path, envvar="TOWPATH_CONFIG", help=description)


def setting_options(
    model: type[BaseModel], without: Collection[str] = ()
) -> Callable[[click.Command], click.Command]:
    def add(command: click.Command) -> click.Command:
        config_option("A YAML or JSON file of settings.")(command)
        names = sorted(name for name in model.model_fields if name not in without)
        command.params += [_option(model, name) for name in names]
        command.epilog = EPILOG
        return command

    return add


def settings_from(model: type[M], options: dict[str, Any]) -> M:
    flags = {name: value for name, value in options.items() if value not in (None, ())}
    return load_settings(model, flags, os.environ, flags.pop("config", None))


def default_of(model: type[BaseModel], name: str) -> str | None:
    """A setting's default as a user would write it. None if empty or dependent on the machine."""
    field = model.model_fields[name]
    value = field.default
    if field.default_factory or value in (None, [], {}):
        return None
    if _is_duration(model, name):
        return format_duration(value)
    if isinstance(value, ByteSize):
        return format_size(value)
    if isinstance(value, bool):
        return str(value).lower()
    return ",".join(value) if isinstance(value, list) else str(value)


def _is_duration(model: type[BaseModel], name: str) -> bool:
    """A duration is a float that is written like `90s`, and no other setting has a serializer."""
    return any(isinstance(item, PlainSerializer) for item in model.model_fields[name].metadata)


def _option(model: type[BaseModel], name: str) -> click.Option:
    """Make a setting's flag. The settings model checks its value, as it does a variable's."""
    flag, kinds = flag_of(name), kinds_at(model, (name,))
    description = model.model_fields[name].description or ""
    if default := default_of(model, name):
        description += f" [default: {default}]"
    if bool in kinds:
        return click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=description)
    shapes = shapes_at(model, (name,))
    choices = [word for shape in shapes if get_origin(shape) is Literal for word in get_args(shape)]
    return click.Option(
        [flag],
        metavar="|".join(choices) or _metavar(model, name),
        multiple=bool(kinds & {list, dict}),
        type=click.Path(readable=False) if _metavar(model, name) == "PATH" else str,
        shell_complete=_completer(choices) if choices else None,
        help=description,
    )


def _completer(choices: list[str]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    return lambda _context, _option, start: [word for word in choices if word.startswith(start)]


def _metavar(model: type[BaseModel], name: str) -> str:
    if _is_duration(model, name):
        return "DURATION"
    kinds = kinds_at(model, (name,)) | kinds_at(model, (name, 0))
    return _METAVARS.get(name) or next((_KINDS[kind] for kind in _KINDS if kind in kinds), "TEXT")
