"""Small bodies of requests and replies that only the API has."""

from typing import Any, Literal

from pydantic import Field

from towpath.config.app import Replicas, Text, Variable
from towpath.config.names import Name
from towpath.config.settings import LogFormat, LogLevel
from towpath.config.strict import Strict
from towpath.config.units import LongDuration
from towpath.wire.base import Wire
from towpath.wire.status import Role


class Scale(Strict):
    replicas: Replicas = Field(description="A count, or a range to autoscale in.")


class Rollback(Strict):
    revision: int | None = Field(None, description="By default the last one that served.")


class Promote(Strict):
    revision: int | None = Field(None, description="Refuse unless this revision is the canary.")


class Undo(Strict):
    id: int | None = Field(None, description="By default the last deployment.")
    project: Name | None = Field(None, description="Take the last one of this project.")


class NewRun(Strict):
    command: list[Text] | None = Field(None, max_length=1024, description="By default the job's.")
    node: Name | None = None
    terminal: bool = False


class NewSecrets(Strict):
    secrets: dict[Variable, Text] = Field(max_length=1000, description="Values by name.")


class NewToken(Strict):
    role: Role
    name: str | None = Field(None, min_length=1, max_length=100, description="Whose it is.")
    expires: LongDuration | None = Field(None, description="From now, like 90d; by default never.")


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
