"""Small bodies of requests and replies that only the API has."""

from typing import Any, Literal

from pydantic import Field

from towpath.config.app import MAX_REPLICAS, AppSpec
from towpath.config.settings import LogFormat, LogLevel
from towpath.config.strict import Strict
from towpath.wire.base import Wire
from towpath.wire.status import Finding, Role, TokenInfo


class Done(Wire):
    pass


class Apps(Wire):
    apps: dict[str, AppSpec]


class Scale(Strict):
    replicas: int = Field(ge=0, le=MAX_REPLICAS)


class Rollback(Strict):
    revision: int | None = Field(None, description="By default the last one that served.")


class NewToken(Strict):
    role: Role


class Tokens(Wire):
    tokens: list[TokenInfo]


class NewLogging(Strict):
    level: LogLevel | None = None
    format: LogFormat | None = None


class Restored(Wire):
    cluster: str
    apps: int


class Findings(Wire):
    findings: list[Finding]


class ScrapeTargets(Wire):
    targets: list[str]
    labels: dict[str, str]


class Health(Wire):
    status: Literal["leader", "follower"]


class PollReply(Wire):
    cluster: str
    term: int
    cursor: str
    kind: Literal["snapshot", "delta", "unchanged"]
    value: dict[str, Any] | None = None
    patches: list[dict[str, Any]] | None = None
