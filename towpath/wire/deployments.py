"""What the API tells of deployments and secrets."""

from typing import Literal

from pydantic import Field

from towpath.wire.base import Wire
from towpath.wire.status import Change


class Deployment(Wire):
    id: int
    at: float
    by: str | None = None
    message: str | None = None
    commit: str | None = None
    project: str | None = None
    apps: dict[str, int | None]
    """The revision of each app that it changed, or None for one that it deleted."""
    fields: dict[str, list[str]] = {}
    """The fields that it changed, for each app that was there before and after."""
    outcome: Literal["RUNNING", "SUCCEEDED", "FAILED", "REPLACED"] = "RUNNING"


class Deployments(Wire):
    deployments: list[Deployment]


class SecretInfo(Wire):
    name: str
    set_at: float
    by: str | None = None
    apps: list[str] = []


class Secrets(Wire):
    secrets: list[SecretInfo]


class SecretsSet(Wire):
    changed: list[str]
    apps: dict[str, Change]


class SecretValues(Wire):
    """Only a node gets these, and only those that its assignment names."""

    values: dict[str, str] = Field(repr=False)
    """By `secret_key`."""


def secret_key(name: str, version: int) -> str:
    return f"{name}@{version}"
