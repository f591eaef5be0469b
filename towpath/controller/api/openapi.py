"""Builds `/openapi.json` from the table of operations."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from towpath.controller.api.bodies import Health
from towpath.controller.api.operations import Operation, Stream
from towpath.wire.status import Problem

_TEXT_TYPES = {str: "text/plain", Stream: "text/event-stream"}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def describe(operations: Sequence[Operation]) -> dict[str, Any]:
    used = (kind for operation in operations for kind in (operation.reply, operation.body))
    kinds = dict.fromkeys([Problem, Health, *(k for k in used if k and k not in _TEXT_TYPES)])
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}

    def responses(success: dict[str, Any]) -> dict[str, Any]:
        problem = {"description": "The cause and the remedy.", **_json(schemas[Problem])}
        return {"200": {"description": "Done.", **success}, "default": problem}

    def content(reply: Any) -> dict[str, Any]:
        if reply in _TEXT_TYPES:
            return {"content": {_TEXT_TYPES[reply]: {"schema": {"type": "string"}}}}
        return _json(schemas[reply])

    paths: dict[str, dict[str, Any]] = {
        "/healthz": {
            "get": {
                "summary": "Whether this controller leads or knows the leader.",
                "security": [],
                "responses": responses(_json(schemas[Health])),
            }
        },
    }
    for operation in operations:
        path = re.sub(r":[^}]*}", "}", operation.path)
        described = {
            "operationId": operation.handler.__name__,
            "summary": operation.handler.__doc__,
            "description": f"Least role: {operation.role}.",
            "parameters": _parameters(path, operation),
            "responses": responses(content(operation.reply)),
        }
        if operation.body:
            described["requestBody"] = _json(schemas[operation.body])
        paths.setdefault(path, {})[operation.method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {"title": "Towpath controller", "version": version("towpath")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _parameters(path: str, operation: Operation) -> list[dict[str, Any]]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    return in_path + [
        {"name": name, "in": "query", "schema": {"type": kind}}
        for name, kind in operation.query.items()
    ]
