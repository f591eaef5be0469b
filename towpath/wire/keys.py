"""What the controller's API takes and tells about keys, usage and models."""

from typing import Literal

from pydantic import Field

from towpath.config.endpoint import ModelNames
from towpath.config.names import Name
from towpath.config.strict import Strict
from towpath.config.units import LongDuration
from towpath.wire.base import Wire
from towpath.wire.gateway import KeyLimits, UsageRow

OTHERS = "*"
"""The key and model of the row into which the smallest old rows of usage are merged."""


class KeyChange(Strict):
    """In a change, a member that is left out stays as it is, and null removes a limit."""

    models: ModelNames | None = Field(None, min_length=1, description="By default all.")
    requests_per_minute: int | None = Field(None, ge=1, le=10**9)
    tokens_per_day: int | None = Field(None, ge=1, le=10**15)
    expires: LongDuration | None = Field(None, description="From now, like 30d; by default never.")
    budget_per_month: float | None = Field(None, gt=0, le=10**9, description="For the UTC month.")
    max_concurrent: int | None = Field(None, ge=1, le=10**6, description="Requests at once.")
    priority: int | None = Field(None, ge=-1000, le=1000, description="Higher goes first.")


class NewKey(KeyChange):
    name: Name


class KeyInfo(KeyLimits):
    state: Literal["ACTIVE", "EXPIRED", "REVOKED"]
    spent: float = 0
    """The cost of its requests in this UTC month."""
    stopped_by: Literal["budget_per_month", "tokens_per_day"] | None = None
    """The limit that an active key has used up."""
    created_at: float
    revoked_at: float | None = None


class CreatedKey(KeyInfo):
    secret: str
    """Only this answer has it."""
    url: str | None = None
    """The endpoint on one node, if any runs a proxy. The key opens it on every other node too."""
    warnings: list[str] = []


class ChangedKey(KeyInfo):
    warnings: list[str] = []


class Keys(Wire):
    keys: list[KeyInfo]
    warnings: list[str] = Field([], exclude_if=lambda warnings: not warnings)
    """Names the nodes that the latest change has not reached."""


class RevokedKey(Wire):
    warnings: list[str] = []


class Usage(Wire):
    usage: list[UsageRow]
    since: float | None = None
    """When the earliest period in the totals began. None if they go back to the first request."""


class ModelStatus(Wire):
    model: str
    app: str
    state: Literal["LOADED", "ASLEEP", "WAITING", "IDLE", "STOPPED", "FAILED"]
    """WAITING means that a replica is wanted and none is ready yet. IDLE means none is wanted.

    STOPPED means that no request will wake it, and FAILED that its app cannot start.
    """
    loaded: list[str] = []
    """For each ready replica its node, and for each of the app's `targets` its address."""
    asleep: list[str] = []
    """For each sleeping replica, its node."""
    waiting: int = 0
    """Requests that wait for a replica."""
    message: str = ""


class Models(Wire):
    models: list[ModelStatus]
