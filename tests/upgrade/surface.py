"""Prints the public surface of the `towpath` on the import path, as sorted lines.

A release is compatible with an earlier one only if it prints every line of that one.
"""

import inspect

import click

from towpath import client
from towpath.cli.program import towpath
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.up import UpSettings
from towpath.controller.api import server
from towpath.controller.api.openapi import describe

OPERATIONS = getattr(server, "OPERATIONS", None) or server.ROUTES  # The earlier name.


def commands(command, path):
    yield f"command {path}"
    for parameter in command.params:
        for name in [*parameter.opts, *parameter.secondary_opts]:
            yield f"flag {path} {name}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def members(schema, schemas, path):
    """The members of a JSON schema, with their types, defaults and allowed values."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        others = {key: value for key, value in schemas.items() if key != name}
        yield from members(schemas.get(name, {}), others, path)
    for key in ("type", "default", "const"):
        if key in schema and not isinstance(schema[key], dict):
            yield f"{path} has {key} {schema[key]}"
    yield from (f"{path} may be {value}" for value in schema.get("enum", ()))
    for name, member in schema.get("properties", {}).items():
        yield from members(member, schemas, f"{path}.{name}")
    inner = [schema.get("items"), schema.get("additionalProperties")]
    inner += schema.get("patternProperties", {}).values()
    for each in inner:
        if isinstance(each, dict):
            yield from members(each, schemas, f"{path}[]")
    for each in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        yield from members(each, schemas, path)


def routes():
    for route in OPERATIONS:
        yield f"route {route.method} {route.path} for the role {route.role}"
        yield from (f"parameter {route.method} {route.path} {name}" for name in route.query)
    description = describe(OPERATIONS)
    schemas = description["components"]["schemas"]
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            bodies = {"body": operation.get("requestBody", {}), **operation["responses"]}
            for part, body in bodies.items():
                for content in body.get("content", {}).values():
                    yield from members(content["schema"], schemas, f"JSON {method} {path} {part} ")


def settings():
    for kind in (ControllerSettings, AgentSettings, UpSettings):
        schema = kind.model_json_schema()
        yield from members(schema, schema.get("$defs", {}), f"setting {kind.__name__}")


def python_names():
    for name in client.__all__:
        yield f"Python {name}"
        if inspect.isclass(kind := getattr(client, name)):
            yield from (f"Python {name} is a {base.__name__}" for base in kind.__mro__)
            for field in inspect.get_annotations(kind):
                yield f"Python {name}.{field}"
            for member, value in vars(kind).items():
                if member == "__init__" or not member.startswith("_"):
                    yield f"Python {name}.{member}"
                    if inspect.isfunction(value):
                        parameters = inspect.signature(value).parameters
                        yield from (f"Python {name}.{member}({each})" for each in parameters)


if __name__ == "__main__":
    print(
        "\n".join(sorted({*commands(towpath, "towpath"), *routes(), *settings(), *python_names()}))
    )
