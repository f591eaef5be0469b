"""Builds `/openapi.json` from the table of routes."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from towpath.controller.api.bodies import Health
from towpath.controller.api.routing import Route, Stream
from towpath.wire.status import Problem

_TEXT_TYPES = {str: "text/plain", Stream: "text/event-stream"}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    used = (kind for route in routes for kind in (route.reply, route.body))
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
    for route in routes:
        path = re.sub(r":[^}]*}", "}", route.path)
        operation = {
            "operationId": route.handler.__name__,
            "summary": route.handler.__doc__,
            "description": f"Least role: {route.role}.",
            "parameters": _parameters(path, route),
            "responses": responses(content(route.reply)),
        }
        if route.body:
            operation["requestBody"] = _json(schemas[route.body])
        paths.setdefault(path, {})[route.method.lower()] = operation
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


def _parameters(path: str, route: Route) -> list[dict[str, Any]]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    return in_path + [
        {"name": name, "in": "query", "schema": {"type": kind}}
        for name, kind in route.query.items()
    ]
