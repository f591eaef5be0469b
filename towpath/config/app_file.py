"""Reads an app file, and describes one to editors."""

from pathlib import Path
from typing import Any

from towpath.config.app import COMMANDS, AppFile, AppInput
from towpath.config.errors import ConfigError
from towpath.config.reading.document import Document, read_document
from towpath.config.shell import folded_into_a_comment
from towpath.config.validation import validate

_IGNORED = ("x-", "$schema")
"""Top-level keys with these prefixes are ignored. They are for YAML anchors and for editors."""
_MAY_BE_BLANK = (
    *("env", "hosts", "links", "models", "nodes"),
    *("node_labels", "probe_headers", "secrets", "warmup"),
)
"""These fields may be blank, which is what remains when a user comments out their last entry."""
_TAKEN = {
    "route": "{} is already the route of {}, on line {}; change one of them",
    "models": "{!r} is already a model of {}, on line {}; rename one of them",
}
_FROM_LLAMA_SWAP = {
    "cmd": "command",
    "cmdStop": "stop_command",
    "aliases": "models",
    "checkEndpoint": "health",
    "healthCheckTimeout": "start_timeout",
    "ttl": "replicas: {min: 0, max: 1, idle_after: DURATION}",
    "useModelName": "served_model",
    "concurrencyLimit": "max_ongoing_requests",
}


def read_app_file(path: Path) -> tuple[AppFile, Document]:
    """Return the apps, and the document that can find the line of a later error about them."""
    document = read_document(path, AppFile)
    try:
        tree = _meaningful(document.tree)
        app_file = validate(AppFile, tree)
        _check_comments(tree)
        _check_owners(app_file, document)
    except ConfigError as error:
        raise document.locate(error) from None
    return app_file, document


def _meaningful(tree: object) -> object:
    if not isinstance(tree, dict):
        return tree
    top = {key: value for key, value in tree.items() if not key.startswith(_IGNORED)}
    if isinstance(apps := top.get("apps"), dict):
        top["apps"] = {name: _without_blanks(name, app) for name, app in apps.items()}
    if "apps" not in top:
        if _is_for_llama_swap(top):
            remedy = "write each model under apps:, as docs/reference/llama-swap.md shows"
            raise ConfigError(f"is in llama-swap's format; {remedy}", ("models",))
        for name, app in top.items():
            if isinstance(app, dict) and app.keys() & {"command", "targets"}:
                raise ConfigError("is an app; indent it under a line that says apps:", (name,))
    return top


def _is_for_llama_swap(top: dict[str, Any]) -> bool:
    models = top.get("models")
    return isinstance(models, dict) and any(
        isinstance(model, dict) and "cmd" in model for model in models.values()
    )


def _without_blanks(name: str, app: object) -> object:
    if isinstance(app, dict):
        for field in app:
            if ours := _FROM_LLAMA_SWAP.get(field):
                raise ConfigError(f"unknown field; write `{ours}` instead", ("apps", name, field))
        return {k: value for k, value in app.items() if value is not None or k not in _MAY_BE_BLANK}
    if name in AppInput.model_fields:
        raise ConfigError("is a field of an app; indent it under an app's name", ("apps", name))
    return app


def _check_comments(tree: Any) -> None:
    for name, app in tree["apps"].items():
        for field in COMMANDS:
            if lost := folded_into_a_comment(app.get(field) or ""):
                raise ConfigError(
                    f"has {lost} behind a #, where the shell ignores it, because YAML joins these "
                    "lines into one; write the command after |, or remove the comment",
                    ("apps", name, field),
                )


def _check_owners(app_file: AppFile, document: Document) -> None:
    """No two apps may have the same route or the same model."""
    owners: dict[tuple[str, str], str] = {}
    for name, spec in app_file.to_specs().items():
        for field, values in (("route", spec.claims(name)), ("models", spec.models)):
            for value in values:
                if (owner := owners.setdefault((field, value), name)) != name:
                    line = document.line_of(("apps", owner, field))
                    raise ConfigError(
                        _TAKEN[field].format(value, owner, line), ("apps", name, field)
                    )


def app_file_schema() -> dict[str, Any]:
    """What editors can check. `read_app_file` checks more, such as fields that exclude others."""
    schema = AppFile.model_json_schema()
    fields = schema["$defs"]["AppInput"]["properties"]
    # An editor sees numbers and booleans where the reader sees text.
    scalar = {"type": ["string", "number", "boolean", "null"]}
    for name in ("env", "node_labels", "probe_headers"):
        fields[name] |= {"type": ["object", "null"], "additionalProperties": scalar}
    fields["links"]["type"] = ["object", "null"]
    for name in ("hosts", "models", "nodes", "secrets"):
        fields[name]["type"] = ["array", "null"]
    for name in COMMANDS:
        description = fields[name]["description"]
        fields[name] = {
            "type": ["string", "array", "null"],
            "items": scalar,
            "description": description,
        }
    schema["patternProperties"] = {"^(x-|\\$schema)": {}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
