"""Small bodies of requests and replies that only the API has."""

from typing import Any, Literal

from pydantic import Field

from towpath.config.app import MAX_REPLICAS
from towpath.config.settings import LogFormat, LogLevel
from towpath.config.strict import Strict
from towpath.wire.base import Wire
from towpath.wire.status import Role


class Scale(Strict):
    replicas: int = Field(ge=0, le=MAX_REPLICAS)


class Rollback(Strict):
    revision: int | None = Field(None, description="By default the last one that served.")


class Promote(Strict):
    revision: int | None = Field(None, description="Refuse unless this revision is the canary.")


class NewToken(Strict):
    role: Role


class NewLogging(Strict):
    level: LogLevel | None = None
    format: LogFormat | None = None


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
